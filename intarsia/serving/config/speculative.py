"""Reads the option `speculative_config`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from intarsia.serving.config.option_fields import is_integer_from

NGRAM = "ngram"
METHODS = (NGRAM, "draft_model", "mtp", "eagle3", "dflash")
_DEFAULT_LOOKUP = 5
# A fuller step is limited by arithmetic and not by reading weights, so wrong drafts cost it real time.
_DEFAULT_NGRAM_BATCH = 8
_COUNTS = ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max", "disable_by_batch_size")
_CHOICES = {"draft_sample_method": ("probabilistic", "greedy"), "rejection_sample_method": ("standard",)}
# These tune vLLM's own runner, and mean nothing here.
_IGNORED = (
    "attention_backend",
    "disable_padded_drafter_batch",
    "draft_tensor_parallel_size",
    "enforce_eager",
    "max_model_len",
    "moe_backend",
)


@dataclass(frozen=True)
class SpeculativeConfig:
    """Says how draft tokens are proposed, with vLLM's fields."""

    method: str | None = None  # With None, the drafter's own config says.
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: int = 0  # This is the most that a step drafts. With 0, the drafter's config says.
    # Each entry has a first and a last batch size, and their number of drafts. If it is empty, that is measured.
    num_speculative_tokens_per_batch_size: tuple[tuple[int, int, int], ...] = ()
    disable_by_batch_size: int | None = None
    draft_sample_method: str = "probabilistic"
    rejection_sample_method: str = "standard"
    prompt_lookup_min: int = _DEFAULT_LOOKUP
    prompt_lookup_max: int = _DEFAULT_LOOKUP

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "SpeculativeConfig":
        """Checks the option's dict, and fills in the defaults. A value of None means the default."""
        fields = {name: value for name, value in given.items() if value is not None and name not in _IGNORED}
        for name, value in fields.items():
            fields[name] = _checked(name, value)
        if table := fields.get("num_speculative_tokens_per_batch_size"):
            fields.setdefault("num_speculative_tokens", max(count for _, _, count in table))
        if fields.get("method") == NGRAM:
            fields = _with_ngram_defaults(fields)
        elif lookups := [name for name in fields if name.startswith("prompt_lookup")]:
            raise ValueError(f'In speculative_config, {lookups[0]} is only for "method": "ngram".')
        elif fields.get("model") == NGRAM:
            raise ValueError('In speculative_config, "model": "ngram" is not supported; use "method": "ngram".')
        elif "model" not in fields and fields.get("method") != "mtp":
            raise ValueError("speculative_config needs a model, unless its method is mtp or ngram.")
        return cls(**fields)

    def most_drafts_for(self, batch_size: int) -> int:
        """Returns the limit that the options set on each request's draft, in a step with this many decodes."""
        if batch_size > (self.disable_by_batch_size or batch_size):
            return 0
        table = self.num_speculative_tokens_per_batch_size
        # A size that the table leaves out has the count of the entry before it.
        reached = [count for first, _, count in table if first <= batch_size]
        return min([self.num_speculative_tokens, *reached[-1:]])


def _checked(name: str, value: Any) -> Any:
    if name not in SpeculativeConfig.__annotations__:
        known = ", ".join(SpeculativeConfig.__annotations__)
        raise ValueError(f"The speculative_config key {name!r} is not supported; it takes {known}.")
    if name == "method":
        method = "mtp" if str(value).endswith("_mtp") else value  # vLLM also names the family's kind.
        if method not in METHODS:
            advice = f'use "method": "ngram", or one of {", ".join(METHODS[1:])}'
            raise ValueError(f"The speculative_config method {value!r} is not supported; {advice}.")
        return method
    if name == "num_speculative_tokens_per_batch_size":
        return _checked_table(value)
    if name in ("model", "revision"):
        if not (isinstance(value, str | os.PathLike) and os.fspath(value)):
            raise ValueError(f"In speculative_config, {name} must be a name or a path, got {value!r}.")
        return os.fspath(value)
    if name in _COUNTS and not is_integer_from(1, value):
        raise ValueError(f"In speculative_config, {name} must be an integer from 1 up, got {value!r}.")
    if name in _CHOICES and value not in _CHOICES[name]:
        raise ValueError(f"In speculative_config, {name} must be {' or '.join(_CHOICES[name])}, got {value!r}.")
    return value


def _checked_table(given: Any) -> tuple[tuple[int, int, int], ...]:
    def is_entry(entry: Any) -> bool:
        is_triple = isinstance(entry, list | tuple) and len(entry) == 3
        return is_triple and all(is_integer_from(0, number) for number in entry) and entry[0] <= entry[1]

    if not (isinstance(given, list | tuple) and all(map(is_entry, given)) and any(entry[2] for entry in given)):
        raise ValueError(
            "In speculative_config, num_speculative_tokens_per_batch_size must be a list of "
            f"[first batch size, last batch size, draft tokens], with some draft tokens, got {given!r:.200}."
        )
    return tuple(sorted(map(tuple, given)))


def _with_ngram_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    fields = dict(given)
    if "model" in fields:
        raise ValueError('In speculative_config, "method": "ngram" takes no model.')
    if "num_speculative_tokens" not in fields:
        raise ValueError("speculative_config needs num_speculative_tokens.")
    if "num_speculative_tokens_per_batch_size" not in fields:
        fields.setdefault("disable_by_batch_size", _DEFAULT_NGRAM_BATCH)
    fields.setdefault("prompt_lookup_max", fields.get("prompt_lookup_min", _DEFAULT_LOOKUP))
    fields.setdefault("prompt_lookup_min", fields["prompt_lookup_max"])
    if fields["prompt_lookup_min"] > fields["prompt_lookup_max"]:
        raise ValueError("In speculative_config, prompt_lookup_min is above prompt_lookup_max.")
    return fields
