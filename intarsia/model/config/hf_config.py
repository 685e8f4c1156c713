"""Reads a model's config.json with the user's overrides, as a transformers config and as a `ModelSpec`."""

import json
import logging
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from intarsia.formats.json_file import read_json
from intarsia.model.blocks.score_head import ScoreHead
from intarsia.model.config.overrides import override_rope, with_overridden_fields
from intarsia.model.config.schemes import with_expected_schemes, with_stored_schemes
from intarsia.model.config.score_heads import HEAD_ENDINGS, read_score_head
from intarsia.model.families import FAMILIES, WITH_PER_LAYER_CONFIG, ultravox
from intarsia.model.families.lacking import LACKING
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.model.loading.linked import LINK_KEYS
from intarsia.model.loading.tensor_reader import TensorReader
from intarsia.model.modalities.modality import Modality
from intarsia.model.params import params_in
from intarsia.model.quantization import find_quantization_config, read_quantization
from intarsia.model.spec import ModelSpec

logger = logging.getLogger(__name__)

# Some libraries keep their quantization_config in a file of its own, which does not name its method.
_METHOD_OF_FILE = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_ARCHITECTURE_ENDINGS = ("forcausallm", "forconditionalgeneration", "lmheadmodel", "model", "textmodel", *HEAD_ENDINGS)


def read_config(
    folder: Path, overrides: Mapping[str, Any], links: Mapping[str, Checkpoint] | None = None
) -> tuple[Any, ModelSpec]:
    """Reads a folder's config, whichever version of transformers wrote it."""
    return parse_config(folder, read_config_json(folder, links), overrides)


def read_config_json(folder: Path, links: Mapping[str, Checkpoint] | None = None) -> dict[str, Any]:
    """Reads config.json, and adds the parts that are kept in other files or in the checkpoint's `links`."""
    config = _read_versioned(folder)
    for part, other in (links or {}).items():
        try:
            config[part] = read_config_json(other.small_files())
        except ValueError as error:
            key = LINK_KEYS[part]
            raise ValueError(f"The model's {key} cannot be loaded; hf_overrides can name another. {error}") from error
    if config.get("model_type") == "qwen3_asr" and "thinker_config" in config:
        config = _out_of_thinker(config)
    if not find_quantization_config(config) and (beside := _quantization_beside(folder)):
        config["quantization_config"] = beside
    return config


def _quantization_beside(folder: Path) -> dict[str, Any] | None:
    """Reads a quantization_config that has a file of its own."""
    for file, method in _METHOD_OF_FILE.items():
        if not (folder / file).exists():
            continue
        content = read_json(folder / file)
        # GPTQ's and AWQ's files are often left beside widened weights, so one of another width must not refuse those.
        if method == "modelopt" or content.get("bits", content.get("w_bit")) == 4:
            return {"quant_method": method} | content
    return None


def _read_versioned(folder: Path) -> dict[str, Any]:
    """Reads config.json, or the file that it names for the installed version of transformers."""
    config = read_json(folder / "config.json")
    if "configuration_files" not in config:
        return config
    import transformers

    config, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    config.pop("configuration_files", None)
    return config


def _out_of_thinker(config: dict[str, Any]) -> dict[str, Any]:
    """Flattens the config of Qwen3-ASR's first checkpoints, and gives its parts transformers' model types."""
    thinker = config.pop("thinker_config")
    for part, model_type in (("audio_config", "qwen3_asr_encoder"), ("text_config", "qwen3")):
        thinker[part] = thinker.get(part, {}) | {"model_type": model_type}
    return thinker | config


def parse_config(folder: Path, as_written: Mapping[str, Any], overrides: Mapping[str, Any]) -> tuple[Any, ModelSpec]:
    """Has transformers parse the content of a config.json, and builds the model. The folder is only named in errors."""
    written = with_overridden_fields(as_written, overrides)
    _check_family(written.get("model_type"), written.get("architectures"))
    quantization = read_quantization(written)
    try:
        hf_config = _as_transformers_config(written)
    except Exception as error:  # transformers' validators raise classes of their own.
        raise ValueError(f"{folder / 'config.json'} is not a valid config: {error}") from error
    hf_config.name_or_path = folder
    text_config = hf_config.get_text_config()
    override_rope(text_config, overrides)
    if getattr(text_config, "rope_parameters", None):
        text_config.standardize_rope_params()  # transformers' models do this once more, and it can change the rope.
    _check_supported(text_config)
    spec = FAMILIES[hf_config.model_type](hf_config).with_score_head(read_score_head(hf_config))
    return hf_config, with_expected_schemes(replace(spec, quantization=quantization))


def _as_transformers_config(written: dict[str, Any]) -> Any:
    import transformers

    if written["model_type"] == "kimi_k2":  # transformers knows it only by the name of its design.
        return load_auto_config(written | {"model_type": "deepseek_v3"})
    if written["model_type"] != "ultravox":
        return load_auto_config(written)
    # transformers has no class for Ultravox.
    parts = {
        part: load_auto_config({"model_type": default_type} | (written.get(part) or {}))
        for part, default_type in (("text_config", "llama"), ("audio_config", "whisper"))
    }
    config = transformers.PreTrainedConfig(**ultravox.CONFIG_DEFAULTS | written | dict.fromkeys(parts))
    config.model_type = written["model_type"]
    config.audio_config = parts["audio_config"]
    config.text_config = parts["text_config"].get_text_config()
    return config


def load_auto_config(written: Mapping[str, Any]) -> Any:
    """Passes a config through a file, since transformers applies some of its rules only to what it reads itself."""
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(written, default=_as_json))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _as_json(value: Any) -> Any:
    """Writes an override that is a NumPy value, a path or a torch type as a config file would have it."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value).removeprefix("torch.")


def as_stored(spec: ModelSpec, tensors: TensorReader) -> ModelSpec:
    """Returns the model, corrected by what its weight files hold."""
    return with_stored_schemes(with_stored_head(spec, tensors), tensors)


def is_stored(modality: Modality, tensors: TensorReader) -> bool:
    """Returns False if the weight files hold nothing of a tower. One that lacks only some tensors is damaged."""
    names = (name for param in params_in(modality.params()) for name, _ in param.named_tensors())
    return any(map(tensors.has, names))


def with_stored_head(spec: ModelSpec, tensors: TensorReader) -> ModelSpec:
    """Ties or unties the head, as the weight files demand."""
    if isinstance(spec.score_head, ScoreHead):
        return spec
    if not spec.head.is_tied and not tensors.has(spec.head.tensor):
        # Embedding models are saved without a head. The embedding stands in, and nothing may be generated.
        return spec.without_head()
    if not spec.head.is_tied or tensors.tie(spec.embedding.tensor, spec.head.tensor):
        return spec
    logger.warning("The config sets tie_word_embeddings, but the weights hold a head of their own, which is used.")
    return spec.with_tied_head(False)


def _check_supported(hf: Any) -> None:
    """Refuses the keys that we lack and that transformers obeys in every family."""
    if hf.to_dict().get("per_layer_config") and hf.model_type not in WITH_PER_LAYER_CONFIG:
        raise ValueError("The model's config sets per_layer_config, which is not supported.")
    if not getattr(hf, "is_causal", True):
        raise ValueError("The model's config sets is_causal to false, which is not supported.")


def _check_family(model_type: Any, architectures: list[str] | None) -> None:
    """Refuses a model type that we lack, and an unknown architecture, which may need code of its own."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    if block := LACKING.get(str(model_type)):
        raise ValueError(f"The model_type {model_type!r} is not supported, since Intarsia has no block for {block}.")
    supported = f"is not supported; these model types are: {', '.join(sorted(FAMILIES))}."
    stems = [*FAMILIES, *(CONFIG_MAPPING_NAMES.get(name, name).removesuffix("Config") for name in FAMILIES)]
    known = {_plain(stem) + ending for stem in stems for ending in _ARCHITECTURE_ENDINGS}
    if architectures and known.isdisjoint(map(_plain, architectures)):
        raise ValueError(f"The architecture {architectures[0]} {supported}")
    if str(model_type) not in FAMILIES:
        raise ValueError(f"The model_type {model_type!r} {supported}")


def _plain(name: str) -> str:
    """Returns one spelling of an architecture, which may be saved as LLaMAForCausalLM or FSDPLlamaForCausalLM."""
    return name.lower().replace("_", "").removeprefix("fsdp")
