"""The options that speak of particular tokens, checked against the model and indexed once for all samples."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float, Int

from intarsia.serving.errors import InputError
from intarsia.serving.sampling_params import SamplingParams


class LogitConstraints:
    def __init__(
        self, params: SamplingParams, vocab_size: int, eos_ids: Iterable[int] = (), bad_words: Sequence[list[int]] = ()
    ) -> None:
        for name in ("stop_token_ids", "allowed_token_ids", "logprob_token_ids", "logit_bias"):
            check_ids(list(getattr(params, name) or ()), name, vocab_size)
        check_ids([token for word in bad_words for token in word], "bad_words", vocab_size)
        self._vocab_size = vocab_size
        self._min_tokens = params.min_tokens
        self._has_grammar = params.structured_outputs is not None

        stop_ids = set(params.stop_token_ids or ())
        if not params.ignore_eos or self._has_grammar:  # a grammar can end only with the end of text
            stop_ids.update(token for token in eos_ids if 0 <= token < vocab_size)
        self.stop_ids = frozenset(stop_ids)
        self._stop_array = _array(stop_ids)

        # A mask is made on the host at every step. Penalties and the bias are sent once, and applied on the device.
        has_thinking_budget = params.thinking_token_budget is not None
        self.has_mask = bool(bad_words or params.min_tokens or self._has_grammar or has_thinking_budget)
        self.has_penalties = bool(params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty)
        self.adjusts_logits = self.has_penalties or bool(params.logit_bias or params.allowed_token_ids)

        biases = params.logit_bias or {}
        self._allowed_ids = _array(params.allowed_token_ids or ())
        self._biased_ids = _array(biases)
        self._biases = np.array(list(biases.values()), np.float32)

        last_tokens = defaultdict(list)
        for word in bad_words:
            last_tokens[tuple(word[:-1])].append(word[-1])
        self._banned_after_prefix = {prefix: _array(tokens) for prefix, tokens in last_tokens.items()}
        self._prefix_lengths = set(map(len, last_tokens))

    def bias(self) -> Float[np.ndarray, " vocab"]:
        bias = np.full(self._vocab_size, -np.inf if len(self._allowed_ids) else 0, np.float32)
        bias[self._allowed_ids] = 0
        bias[self._biased_ids] += self._biases
        return bias

    def early_stops(self, generated: int) -> Int[np.ndarray, " banned"]:
        """The stop tokens, until there are `min_tokens`."""
        return self._stop_array if generated < self._min_tokens else _NO_IDS

    def banned_ids(self, output_ids: list[int]) -> Int[np.ndarray, " banned"]:
        """What may not come next: a stop before `min_tokens`, or the last token of a bad word."""
        # A grammar bans early stops itself, since only it knows whether the output can go on.
        banned = [_NO_IDS if self._has_grammar else self.early_stops(len(output_ids))]
        for length in self._prefix_lengths:
            tail = tuple(output_ids[-length:]) if length else ()
            if tail in self._banned_after_prefix:
                banned.append(self._banned_after_prefix[tail])
        return np.concatenate(banned)


def check_ids(ids: Sequence[int] | np.ndarray, field: str, vocab_size: int) -> None:
    if len(ids) and not 0 <= np.min(ids) <= np.max(ids) < vocab_size:
        raise InputError(f"{field} has a token id outside the vocabulary; expected 0 to {vocab_size - 1}.", field)


def _array(ids: Iterable[int]) -> Int[np.ndarray, " ids"]:
    return np.fromiter(ids, np.uint32)


_NO_IDS = _array(())
