"""The options that speak of particular tokens, checked against the model and indexed once for all samples."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Float, Int

from intarsia.serving.errors import InputError
from intarsia.serving.sampling_params import SamplingParams


class TokenRules:
    def __init__(
        self, params: SamplingParams, vocab_size: int, eos_ids: Iterable[int] = (), bad_words: Sequence[list[int]] = ()
    ) -> None:
        for name in ("stop_token_ids", "allowed_token_ids", "logprob_token_ids", "logit_bias"):
            check_ids(list(getattr(params, name) or ()), name, vocab_size)
        check_ids([token for word in bad_words for token in word], "bad_words", vocab_size)
        ends = (
            ()
            if params.ignore_eos and not params.structured_outputs
            else (token for token in eos_ids if 0 <= token < vocab_size)
        )
        self.stop_ids = frozenset((*ends, *(params.stop_token_ids or ())))
        self.has_bans = bool(bad_words or params.min_tokens or params.structured_outputs)
        self.has_penalties = bool(params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty)
        self.has_bias = bool(params.logit_bias or params.allowed_token_ids)

        self._vocab_size, self._min_tokens = vocab_size, params.min_tokens
        self._has_grammar = params.structured_outputs is not None
        self._stop_ids, self._allowed = _array(self.stop_ids), _array(params.allowed_token_ids or ())
        biases: Mapping[int, float] = params.logit_bias or {}
        self._biased, self._biases = _array(biases), np.array(list(biases.values()), np.float32)
        endings = defaultdict(list)
        for word in bad_words:
            endings[tuple(word[:-1])].append(word[-1])
        self._endings = {beginning: _array(last) for beginning, last in endings.items()}
        self._beginning_lengths = set(map(len, endings))

    def bias(self) -> Float[np.ndarray, " vocab"]:
        bias = np.full(self._vocab_size, -np.inf if len(self._allowed) else 0, np.float32)
        bias[self._allowed] = 0
        bias[self._biased] += self._biases
        return bias

    def early_stops(self, generated: int) -> Int[np.ndarray, " banned"]:
        """The stop tokens, until there are `min_tokens`."""
        return self._stop_ids if generated < self._min_tokens else self._stop_ids[:0]

    def banned_after(self, output_ids: list[int]) -> Int[np.ndarray, " banned"]:
        """What may not come next: a stop before `min_tokens`, or the last token of a bad word."""
        # A grammar bans early stops itself, since only it knows whether the output can go on.
        banned = [self._stop_ids[:0] if self._has_grammar else self.early_stops(len(output_ids))]
        tails = (tuple(output_ids[-length:] if length else ()) for length in self._beginning_lengths)
        return np.concatenate(banned + [self._endings[tail] for tail in tails if tail in self._endings])


def check_ids(ids: Sequence[int] | np.ndarray, field: str, vocab_size: int) -> None:
    if len(ids) and not 0 <= np.min(ids) <= np.max(ids) < vocab_size:
        raise InputError(f"{field} has a token id outside the vocabulary; expected 0 to {vocab_size - 1}.", field)


def _array(ids: Iterable[int]) -> Int[np.ndarray, " ids"]:
    return np.fromiter(ids, np.uint32)
