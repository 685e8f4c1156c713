"""What a model's generation_config.json says about sampling and stopping."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from intarsia.formats.json_file import read_json
from intarsia.serving.config import EngineConfig
from intarsia.serving.errors import InputError
from intarsia.serving.intake.generate_options import HARMLESS, LACKING, RENAMED
from intarsia.serving.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

_FILE = "generation_config.json"
# These have the same name in `SamplingParams`.
_SAMPLING_OPTIONS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_SUPPORTED_OPTIONS = (*_SAMPLING_OPTIONS, "max_new_tokens", "eos_token_id", "do_sample")


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: dict[str, Any]
    eos_ids: frozenset[int]
    # The operator's max_new_tokens is a cap; the model's own is only a default.
    max_tokens_cap: int | None

    @classmethod
    def read(
        cls, options: EngineConfig, folder: Path, eos_of_tokenizer: Any, eos_of_config: Any
    ) -> "GenerationDefaults":
        """Merges the model's generation config with the operator's. Each `eos_of_*` is an id, a list or None."""
        model_config = read_json(folder / _FILE) if (folder / _FILE).exists() else {}
        operator_config = _read_operator_config(options)
        config = operator_config
        if options.generation_config == "auto":
            config = model_config | operator_config
        _warn_of_ignored_options(config)
        sampling = _sampling_defaults(config)

        eos_of_model = model_config.get("eos_token_id", eos_of_config)
        eos_ids = _union_of_ids(eos_of_tokenizer, eos_of_model, operator_config.get("eos_token_id"))
        return cls(sampling, eos_ids, max_tokens_cap=operator_config.get("max_new_tokens"))


def _read_operator_config(options: EngineConfig) -> dict[str, Any]:
    override = options.override_generation_config or {}
    # A file is written for transformers too, so it only gets a warning. What the operator typed is meant for us.
    if unsupported := _unsupported_options(override):
        raise ValueError(
            f"override_generation_config cannot set {unsupported[0]}; it takes {', '.join(_SUPPORTED_OPTIONS)}."
        )
    if override.get("do_sample") is False:
        override = override | {"temperature": 0}
    if options.generation_config in ("auto", "vllm"):
        return override
    return read_json(Path(options.generation_config).expanduser() / _FILE) | override


def _warn_of_ignored_options(config: dict[str, Any]) -> None:
    ignored = [name for name in _unsupported_options(config) if name in LACKING or name in RENAMED]
    if ignored:
        logger.warning("The generation config sets %s, which is ignored.", ", ".join(ignored))


def _unsupported_options(config: dict[str, Any]) -> list[str]:
    """Lists the options that ask for something and would have no effect."""
    unsupported = []
    for name, value in config.items():
        if name in _SUPPORTED_OPTIONS or name in HARMLESS:
            continue
        neutral_values = (None, *LACKING.get(name, ()))
        if value not in neutral_values:
            unsupported.append(name)
    return unsupported


def _sampling_defaults(config: dict[str, Any]) -> dict[str, Any]:
    sampling = {name: config[name] for name in _SAMPLING_OPTIONS if config.get(name) is not None}
    if config.get("max_new_tokens") is not None:
        sampling["max_tokens"] = config["max_new_tokens"]
    try:
        SamplingParams(**sampling)  # a bad value should fail the start, and not every request
    except InputError as error:
        raise ValueError(f"In the generation config, {error}") from None
    return sampling


def _union_of_ids(*given: Any) -> frozenset[int]:
    union = set()
    for ids in given:
        union.update(ids if isinstance(ids, list) else [ids])
    union.discard(None)
    return frozenset(union)
