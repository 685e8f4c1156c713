"""A model's config.json, with the user's overrides, as transformers reads it and as a `ModelSpec`."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from intarsia.formats.json_file import read_json
from intarsia.model.families import FAMILIES, WITH_PER_LAYER_CONFIG, ultravox
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.model.loading.linked import LINK_KEYS
from intarsia.model.loading.quantized.schemes import with_expected_schemes, with_stored_schemes
from intarsia.model.loading.tensor_reader import TensorReader
from intarsia.model.quantization import read_quantization
from intarsia.model.spec import ModelSpec

logger = logging.getLogger(__name__)

_MODELOPT_CONFIG = "hf_quant_config.json"
_ROPE = ("rope_parameters", "rope_scaling", "rope_theta")  # the last two are transformers 4's words
_ARCHITECTURE_ENDINGS = ("forcausallm", "forconditionalgeneration", "lmheadmodel", "model", "textmodel")
_TOWER_CONFIGS = ("vision_config", "audio_config")
_NOT_OF_THE_TEXT_MODEL = ("model_type", "architectures", "text_config", *_TOWER_CONFIGS)


def read_config(
    folder: Path, overrides: Mapping[str, Any], links: Mapping[str, Checkpoint] | None = None
) -> tuple[Any, ModelSpec]:
    """Whichever version of transformers wrote it."""
    return parse_config(folder, read_config_json(folder, links), overrides)


def read_config_json(folder: Path, links: Mapping[str, Checkpoint] | None = None) -> dict[str, Any]:
    """With the parts that are kept elsewhere. `links` is the checkpoint's."""
    config = read_json(folder / "config.json")
    for part, other in (links or {}).items():
        try:
            config[part] = read_config_json(other.small_files())
        except ValueError as error:
            key = LINK_KEYS[part]
            raise ValueError(f"The model's {key} cannot be loaded; hf_overrides can name another. {error}") from error
    if config.get("model_type") == "qwen3_asr" and "thinker_config" in config:
        config = _out_of_thinker(config)
    # ModelOpt may keep its quantization_config in a file of its own.
    if not config.get("quantization_config") and (folder / _MODELOPT_CONFIG).exists():
        config["quantization_config"] = {"quant_method": "modelopt"} | read_json(folder / _MODELOPT_CONFIG)
    return config


def _out_of_thinker(config: dict[str, Any]) -> dict[str, Any]:
    """Qwen3-ASR's first checkpoints nest their config, and name its parts' types as transformers does not."""
    thinker = config.pop("thinker_config")
    for part, model_type in (("audio_config", "qwen3_asr_encoder"), ("text_config", "qwen3")):
        thinker[part] = thinker.get(part, {}) | {"model_type": model_type}
    return thinker | config


def parse_config(folder: Path, as_written: Mapping[str, Any], overrides: Mapping[str, Any]) -> tuple[Any, ModelSpec]:
    """The folder is only named in errors."""
    written = _overridden(as_written, overrides)
    family = _find_family(written.get("model_type"), written.get("architectures"))
    quantization = read_quantization(written)
    try:
        hf_config = _as_transformers_config(written)
    except Exception as error:  # transformers' validators raise classes of their own
        raise ValueError(f"{folder / 'config.json'} is not a valid config: {error}") from error
    # Only now, when transformers has brought the file's many spellings into one form.
    of_text = {**overrides, **(overrides.get("text_config") or {})}
    if rope := {name: of_text[name] for name in _ROPE if name in of_text}:
        text = hf_config.get_text_config()
        text.rope_parameters = _with_rope_overrides(text.rope_parameters, rope)
        text.standardize_rope_params()
    _check_supported(hf_config.get_text_config())
    return hf_config, with_expected_schemes(replace(family(hf_config), quantization=quantization))


def _as_transformers_config(written: dict[str, Any]) -> Any:
    import transformers

    if written["model_type"] != "ultravox":
        return transformers.AutoConfig.for_model(**written)
    # transformers has no class for it.
    parts = {
        part: transformers.AutoConfig.for_model(**{"model_type": default_type} | (written.get(part) or {}))
        for part, default_type in (("text_config", "llama"), ("audio_config", "whisper"))
    }
    config = transformers.PreTrainedConfig(**ultravox.CONFIG_DEFAULTS | written | dict.fromkeys(parts))
    config.model_type = written["model_type"]
    config.audio_config = parts["audio_config"]
    config.text_config = parts["text_config"].get_text_config()
    return config


def as_stored(spec: ModelSpec, tensors: TensorReader) -> ModelSpec:
    """The model, corrected by what its weight files hold."""
    return with_stored_schemes(with_stored_head(spec, tensors), tensors)


def with_stored_head(spec: ModelSpec, tensors: TensorReader) -> ModelSpec:
    if not spec.head.is_tied or tensors.tie(spec.embedding.tensor, spec.head.tensor):
        return spec
    logger.warning("The config sets tie_word_embeddings, but the weights hold a head of their own, which is used.")
    return replace(spec, head=replace(spec.head, is_tied=False))


def _check_supported(hf: Any) -> None:
    """Keys that transformers obeys in every family."""
    if hf.to_dict().get("per_layer_config") and hf.model_type not in WITH_PER_LAYER_CONFIG:
        raise ValueError("The model's config sets per_layer_config, which is not supported.")
    if not getattr(hf, "is_causal", True):
        raise ValueError("The model's config sets is_causal to false, which is not supported.")


def _overridden(written: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A nested config keeps the fields that are not named, and a language model's gets those at the top too."""
    changes = {name: value for name, value in overrides.items() if name not in _ROPE}
    for name in ("text_config", *_TOWER_CONFIGS):
        _check_mapping(changes.get(name, {}), name)
    if isinstance(written.get("text_config"), dict):
        of_text = {name: value for name, value in changes.items() if name not in _NOT_OF_THE_TEXT_MODEL}
        changes["text_config"] = _overridden(written["text_config"], of_text | changes.get("text_config", {}))
    elif "text_config" in changes:  # Qwen2.5-VL's older configs are flat
        return _overridden(written, changes.pop("text_config") | changes)
    for name in changes.keys() & _TOWER_CONFIGS:
        changes[name] = (written.get(name) or {}) | changes[name]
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


def _find_family(model_type: Any, architectures: list[str] | None) -> Callable[[Any], ModelSpec]:
    """By the model_type, as in transformers. An architecture that we do not know may need code of its own."""
    supported = f"is not supported; these model types are: {', '.join(FAMILIES)}."
    known = {_plain(name) + ending for name in FAMILIES for ending in _ARCHITECTURE_ENDINGS}
    if architectures and known.isdisjoint(map(_plain, architectures)):
        raise ValueError(f"The architecture {architectures[0]} {supported}")
    if str(model_type) not in FAMILIES:
        raise ValueError(f"The model_type {model_type!r} {supported}")
    return FAMILIES[model_type]


def _plain(name: str) -> str:
    """Old checkpoints spell an architecture in other ways, as in LLaMAForCausalLM."""
    return name.lower().replace("_", "")
