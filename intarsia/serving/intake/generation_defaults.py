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
_TAKEN = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_READ = (*_TAKEN, "max_new_tokens", "eos_token_id", "do_sample")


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
        """An end of text is an id, a list of ids or None."""
        own = read_json(folder / _FILE) if (folder / _FILE).exists() else {}
        operators = _checked_override(options.override_generation_config or {})
        if options.generation_config not in ("auto", "vllm"):
            operators = read_json(Path(options.generation_config).expanduser() / _FILE) | operators
        chosen = (own if options.generation_config == "auto" else {}) | operators
        if ignored := [name for name in _not_taken(chosen) if name in LACKING or name in RENAMED]:
            logger.warning("The generation config sets %s, which is ignored.", ", ".join(ignored))
        chosen["max_tokens"] = chosen.get("max_new_tokens")
        sampling = {name: chosen[name] for name in (*_TAKEN, "max_tokens") if chosen.get(name) is not None}
        try:
            SamplingParams(**sampling)
        except InputError as error:
            raise ValueError(f"In the generation config, {error}") from None

        given = (eos_of_tokenizer, own.get("eos_token_id", eos_of_config), operators.get("eos_token_id"))
        eos_ids = {token for ids in given for token in (ids if isinstance(ids, list) else [ids]) if token is not None}
        return cls(sampling, frozenset(eos_ids), operators.get("max_new_tokens"))


def _checked_override(given: dict[str, Any]) -> dict[str, Any]:
    """A file is written for transformers too, but what the operator typed is meant for us."""
    if lacking := _not_taken(given):
        raise ValueError(f"override_generation_config cannot set {lacking[0]}; it takes {', '.join(_READ)}.")
    return given | {"temperature": 0} if given.get("do_sample") is False else given


def _not_taken(config: dict[str, Any]) -> list[str]:
    """The options that ask for something and would have no effect."""
    others = {name: value for name, value in config.items() if name not in (*_READ, *HARMLESS)}
    return [name for name, value in others.items() if value not in (None, *LACKING.get(name, ()))]
