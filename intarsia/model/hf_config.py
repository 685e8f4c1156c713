"""A model's config.json, with the user's overrides, as transformers reads it and as our decoder needs it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from intarsia.model.checkpoint import read_json
from intarsia.model.config import DecoderConfig
from intarsia.model.families import FAMILIES

_ROPE = ("rope_parameters", "rope_scaling", "rope_theta")  # the last two are transformers 4's words
_NOT_OF_THE_TEXT_MODEL = ("model_type", "architectures", "text_config", "vision_config")


def read_config(folder: Path, overrides: Mapping[str, Any]) -> tuple[Any, DecoderConfig]:
    """Whichever version of transformers wrote it."""
    import transformers

    written = _overridden(read_json(folder / "config.json"), overrides)
    names = written.get("architectures") or [_causal_architecture(written.get("model_type"))]
    family = next((FAMILIES[name] for name in names if name in FAMILIES), None)
    if family is None:
        raise ValueError(f"The architecture {names[0]} is not supported; these are: {', '.join(FAMILIES)}.")
    try:
        hf_config = transformers.AutoConfig.for_model(**written)
    except Exception as error:  # transformers' validators raise classes of their own
        raise ValueError(f"{folder / 'config.json'} is not a valid config: {error}") from error
    # Only now, when transformers has brought the file's many spellings into one form.
    of_text = {**overrides, **(overrides.get("text_config") or {})}
    if rope := {name: of_text[name] for name in _ROPE if name in of_text}:
        text = hf_config.get_text_config()
        text.rope_parameters = _with_rope_overrides(text.rope_parameters, rope)
        text.standardize_rope_params()
    return hf_config, family(hf_config)


def _overridden(written: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A nested config keeps the fields that are not named, and a language model's gets those at the top too."""
    changes = {name: value for name, value in overrides.items() if name not in _ROPE}
    for name in ("text_config", "vision_config"):
        _check_mapping(changes.get(name, {}), name)
    if isinstance(written.get("text_config"), dict):
        of_text = {name: value for name, value in changes.items() if name not in _NOT_OF_THE_TEXT_MODEL}
        changes["text_config"] = _overridden(written["text_config"], of_text | changes.get("text_config", {}))
    elif "text_config" in changes:  # Qwen2.5-VL's older configs are flat
        return _overridden(written, changes.pop("text_config") | changes)
    if "vision_config" in changes:
        changes["vision_config"] = (written.get("vision_config") or {}) | changes["vision_config"]
    return {**written, **changes}


def _with_rope_overrides(rope: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    new = given.get("rope_parameters", given.get("rope_scaling", {}))
    new = {"rope_type": "default"} if new is None else _check_mapping(new, "rope_parameters or rope_scaling")
    new = {**new, **({"rope_theta": given["rope_theta"]} if "rope_theta" in given else {})}
    if "full_attention" not in rope:
        return _rescaled(rope, new)
    by_layer = new if new.keys() <= rope.keys() else {"full_attention": new}  # as transformers 4 took Gemma's
    return {kind: _rescaled(own, _check_mapping(by_layer.get(kind, {}), kind)) for kind, own in rope.items()}


def _rescaled(rope: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Another type of scaling keeps only the frequencies that it scales."""
    if kind := new.get("rope_type") or new.get("type"):
        rope = {name: rope[name] for name in ("rope_theta", "mrope_section") if name in rope} | {"rope_type": kind}
    elif "factor" in new and rope["rope_type"] == "default":
        raise ValueError("In hf_overrides, the rope's factor needs a rope_type.")
    return {**rope, **new}


def _check_mapping(value: Any, name: str) -> Any:
    if not isinstance(value, dict):
        raise ValueError(f"In hf_overrides, {name} must be a dict, got {type(value).__name__}.")
    return value


def _causal_architecture(model_type: str | None) -> str:
    """By its spelling, since transformers' own table needs torch. The last match is the one with images."""
    stem = str(model_type).removesuffix("_text").replace("_", "") + "for"
    names = [name for name in FAMILIES if name.lower().replace("_", "").startswith(stem)]
    return names[0 if str(model_type).endswith("_text") else -1] if names else f"of model_type {model_type!r}"
