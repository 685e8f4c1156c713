"""Guesses a request's next tokens from where its last few occurred before.

A guess is checked by drawing at each of its positions as usual, and holds as far as the draws agree with it. A draw
depends only on the seed, the index and the logits, so the output is what it would be without guessing.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from intarsia.serving.prompt import Prompt

_ID = np.dtype(np.int32)


@dataclass(frozen=True)
class Speculation:
    """The fields of vLLM's `speculative_config`."""

    num_speculative_tokens: int
    prompt_lookup_min: int
    prompt_lookup_max: int

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Speculation":
        if (method := given.get("method") or given.get("model")) not in ("ngram", "[ngram]"):
            raise ValueError(f"The speculative_config method {method!r} is not supported; 'ngram' is.")
        if unknown := given.keys() - {"method", "model", *cls.__annotations__}:
            raise ValueError(f"The speculative_config keys {sorted(unknown)} are not supported.")
        longest = given.get("prompt_lookup_max") or given.get("prompt_lookup_min") or 5
        sizes: list[Any] = [given.get("num_speculative_tokens"), given.get("prompt_lookup_min") or longest, longest]
        if not all(isinstance(size, int) and size > 0 for size in sizes) or sizes[1] > sizes[2]:
            raise ValueError("speculative_config needs num_speculative_tokens, and 1 <= prompt_lookup_min <= its max.")
        return cls(*sizes)


class Guesser:
    def __init__(self, how: Speculation, prompt: Prompt) -> None:
        self._how, self._prompt_length = how, len(prompt)
        # Bytes, whose search is fast. A row without an id is -1, and is never guessed.
        self._seen = bytearray(np.where(prompt.has_id, prompt.ids, -1).astype(_ID).tobytes())

    def guess(self, output_ids: list[int], most: int) -> list[int]:
        seen, size, most = self._seen, _ID.itemsize, min(most, self._how.num_speculative_tokens)
        seen += np.array(output_ids[len(seen) // size - self._prompt_length :], _ID).tobytes()
        for length in range(min(self._how.prompt_lookup_max, len(seen) // size), self._how.prompt_lookup_min - 1, -1):
            ending = seen[-length * size :]
            at = seen.find(ending, 0, -size)
            while at > 0 and at % size:
                at = seen.find(ending, at + 1, -size)
            if at >= 0:
                following = [*np.frombuffer(seen[at + len(ending) : at + len(ending) + most * size], _ID).tolist(), -1]
                return following[: following.index(-1)]
        return []
