"""Guesses a request's next tokens from where its last few occurred before.

A guess is checked by drawing at each of its positions as usual, and holds as far as the draws agree with it. A draw
depends only on the seed, the index and the logits, so up to rounding, guessing does not change the output.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from intarsia.serving.engine.prompt import Prompt

_NO_ID = chr(sys.maxunicode)


@dataclass(frozen=True)
class Speculation:
    """The fields of vLLM's `speculative_config`."""

    num_speculative_tokens: int
    prompt_lookup_min: int
    prompt_lookup_max: int
    # A fuller step is limited by arithmetic and not by reading weights, so wrong guesses cost it real time.
    disable_by_batch_size: int

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Speculation":
        if (method := given.get("method") or given.get("model")) not in ("ngram", "[ngram]"):
            raise ValueError(f"The speculative_config method {method!r} is not supported; 'ngram' is.")
        if unknown := given.keys() - {"method", "model", *cls.__annotations__}:
            raise ValueError(f"The speculative_config keys {sorted(unknown)} are not supported.")
        longest = given.get("prompt_lookup_max") or given.get("prompt_lookup_min") or 5
        sizes: list[Any] = [given.get("num_speculative_tokens"), given.get("prompt_lookup_min") or longest, longest]
        sizes.append(given.get("disable_by_batch_size") or 8)
        if not all(type(size) is int and size > 0 for size in sizes) or sizes[1] > sizes[2]:
            raise ValueError("speculative_config needs num_speculative_tokens, and 1 <= prompt_lookup_min <= its max.")
        return cls(*sizes)


class Guesser:
    def __init__(self, how: Speculation, prompt: Prompt) -> None:
        self._how, self._prompt_length = how, len(prompt)
        # A character for each id, since searching a text is fast.
        self._seen = "".join(map(chr, np.where(prompt.has_id, prompt.ids, ord(_NO_ID)).tolist()))

    def guess(self, output_ids: list[int], most: int) -> list[int]:
        self._seen += "".join(map(chr, output_ids[len(self._seen) - self._prompt_length :]))
        seen, most = self._seen, min(most, self._how.num_speculative_tokens)
        for length in range(self._how.prompt_lookup_max, self._how.prompt_lookup_min - 1, -1):
            if (at := seen.find(seen[-length:], 0, -1)) >= 0:
                return list(map(ord, seen[at + length : at + length + most].partition(_NO_ID)[0]))
        return []
