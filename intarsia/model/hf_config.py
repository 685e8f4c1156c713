"""A model's config.json, with the user's overrides, as transformers reads it and as our decoder needs it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from intarsia.model.checkpoint import read_json
from intarsia.model.config import DecoderConfig
from intarsia.model.families import FAMILIES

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
    return hf_config, family(hf_config)


def _overridden(written: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A nested config keeps the fields that are not named, and a language model's gets those at the top too."""
    changes = dict(overrides)
    if isinstance(written.get("text_config"), dict):
        of_text = {name: value for name, value in changes.items() if name not in _NOT_OF_THE_TEXT_MODEL}
        changes = {name: value for name, value in changes.items() if not name.startswith("rope_")}
        changes["text_config"] = of_text | (changes.get("text_config") or {})
    elif "text_config" in changes:  # Qwen2.5-VL's older configs are flat
        changes |= changes.pop("text_config") or {}
    for name in ("text_config", "vision_config"):
        if isinstance(written.get(name), dict) and isinstance(changes.get(name), Mapping):
            changes[name] = _overridden(written[name], changes[name])

    result = dict(written)
    if changes.keys() & {"rope_scaling", "rope_theta"}:  # transformers 4's words, on what 5 may have written
        if "full_attention" in (newer := dict(result.pop("rope_parameters", None) or {})):
            raise ValueError("This model has rope_parameters per layer type: override rope_parameters instead.")
        result |= {"rope_theta": newer.pop("rope_theta"), "rope_scaling": newer} if newer else {}
    for name in changes.keys() & {"rope_scaling", "rope_parameters"}:
        changes[name] = _rescaled(result.get(name) or result.get("rope_scaling") or {}, changes[name] or {}) or None
    if "rope_parameters" in changes:
        result.pop("rope_scaling", None)  # which transformers would prefer
    return result | changes


def _rescaled(rope: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """A new scaling keeps the frequencies that it scales."""
    if "full_attention" in rope:
        if not new.keys() <= rope.keys():
            raise ValueError(f"This model has rope_parameters for each of {', '.join(rope)}: override those by name.")
        return {kind: _rescaled(own, new[kind]) if kind in new else own for kind, own in rope.items()}
    return {name: rope[name] for name in ("rope_theta", "mrope_section") if name in rope} | dict(new)


def _causal_architecture(model_type: str | None) -> str:
    """By its spelling, since transformers' own table needs torch. The last match is the one with images."""
    stem = str(model_type).removesuffix("_text").replace("_", "") + "for"
    names = [name for name in FAMILIES if name.lower().replace("_", "").startswith(stem)]
    return names[0 if str(model_type).endswith("_text") else -1] if names else f"of model_type {model_type!r}"
