"""Checks the form of the options that reach into the model. Their arrays are read once the model is known."""

from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from intarsia.serving.types.errors import InputError

BEFORE_NORM = "before_norm"  # As a `hidden_states_layer`, this is the last layer's output.
HiddenStatesLayer = int | str | list[int | str]

_STEERING_OPTIONS = ("positions", "scale", "mode", "start", "norm_match")
_STEERING_MODES = ("add", "set", "project")


def as_layers(given: Any) -> HiddenStatesLayer:
    if isinstance(given, str) or not isinstance(given, Iterable):
        return _as_layer(given)
    if layers := [_as_layer(layer) for layer in given]:
        return layers
    raise InputError("hidden_states_layer is an empty list; expected at least one layer.", "hidden_states_layer")


def as_steering(given: Any) -> list[dict[str, Any]] | None:
    """Copies the dicts, without the keys that are None."""
    if given is None:
        return None
    if not isinstance(given, list | tuple) or not all(isinstance(entry, Mapping) for entry in given):
        raise InputError("steering must be a list of dicts, each with a layer and rows.", "steering")
    entries = [{key: value for key, value in entry.items() if value is not None} for entry in given]
    for index, entry in enumerate(entries):
        _check_steering_entry(entry, f"steering[{index}]")
    return entries or None


def as_hooks(given: Any) -> dict[str, Any] | None:
    """Returns each hook's arguments by its name. A bare name gets None, which stands for the default."""
    if given is None:
        return None
    if isinstance(given, list | tuple) and all(isinstance(name, str) for name in given):
        given = dict.fromkeys(given)
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError("hooks must map the names of the engine's hooks to their arguments, or list names.", "hooks")
    return dict(given) or None


def _as_layer(given: Any) -> int | str:
    if isinstance(given, Integral):
        return int(given)
    if isinstance(given, str) and given == BEFORE_NORM:
        return given
    message = f"hidden_states_layer must be an integer or {BEFORE_NORM!r}, or a list of those."
    raise InputError(message, "hidden_states_layer")


def _check_steering_entry(entry: Mapping[str, Any], field: str) -> None:
    if not {"layer", "rows"} <= entry.keys() <= {"layer", "rows", *_STEERING_OPTIONS}:
        options = ", ".join(_STEERING_OPTIONS)
        raise InputError(f"{field} must have a layer and rows, and may have these: {options}.", "steering")
    if not _is_integer(entry["layer"]):
        raise InputError(f"{field}.layer must be an integer.", "steering")
    scale: Any = entry.get("scale", 1)
    if not (isinstance(scale, Real) and scale < 1e38 and -float(scale) < 1e38):
        raise InputError(f"{field}.scale must be a finite number.", "steering")
    if not _is_among(entry.get("mode", "add"), _STEERING_MODES):
        raise InputError(f"{field}.mode must be one of {', '.join(_STEERING_MODES)}.", "steering")
    start = entry.get("start", 0)
    if not (_is_integer(start) or _is_among(start, ("generated",))):
        raise InputError(f"{field}.start must be a position or 'generated'.", "steering")
    if not isinstance(entry.get("norm_match", False), bool):
        raise InputError(f"{field}.norm_match must be True or False.", "steering")


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_among(value: Any, names: tuple[str, ...]) -> bool:
    return isinstance(value, str) and value in names
