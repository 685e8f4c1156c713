"""The option `speculative_config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class SpeculativeConfig:
    """The fields are vLLM's."""

    num_speculative_tokens: int
    prompt_lookup_min: int
    prompt_lookup_max: int
    # A fuller step is limited by arithmetic and not by reading weights, so wrong drafts cost it real time.
    disable_by_batch_size: int

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "SpeculativeConfig":
        method = given.get("method") or given.get("model")
        if method not in ("ngram", "[ngram]"):
            raise ValueError(f"The speculative_config method {method!r} is not supported; 'ngram' is.")
        if unknown := given.keys() - {"method", "model", *cls.__annotations__}:
            raise ValueError(f"The speculative_config keys {sorted(unknown)} are not supported.")
        longest = given.get("prompt_lookup_max") or given.get("prompt_lookup_min") or 5
        config = cls(
            num_speculative_tokens=given.get("num_speculative_tokens") or 0,
            prompt_lookup_min=given.get("prompt_lookup_min") or longest,
            prompt_lookup_max=longest,
            disable_by_batch_size=given.get("disable_by_batch_size") or 8,
        )
        are_counts = all(type(value) is int and value > 0 for value in vars(config).values())
        if not are_counts or config.prompt_lookup_min > config.prompt_lookup_max:
            raise ValueError("speculative_config needs num_speculative_tokens, and 1 <= prompt_lookup_min <= its max.")
        return config
