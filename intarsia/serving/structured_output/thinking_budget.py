"""Enforces `thinking_token_budget` with token masks, which the sampler's programs already take."""

from typing import Self

import numpy as np
from jaxtyping import UInt32

from intarsia.serving.engine.features.masks import Grammar
from intarsia.serving.engine.request.request import Request
from intarsia.serving.reasoning.thinking import Thinking
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.sampling_params import SamplingParams

_FIELD = "thinking_token_budget"


def check_thinking_budget(params: SamplingParams, thinking: Thinking | None) -> None:
    """Refuses a budget that could not be obeyed."""
    if params.thinking_token_budget is None:
        return
    if thinking is None:
        raise InputError(f"{_FIELD} needs --reasoning-parser.", _FIELD)
    end_tag = thinking.format.end_tag
    if params.allowed_token_ids and not set(thinking.end_ids) <= set(params.allowed_token_ids):
        raise InputError(f"{_FIELD} ends the reasoning with {end_tag}, which allowed_token_ids rules out.", _FIELD)
    is_spelled = len(thinking.end_ids) > 1
    if any(end_tag in word or (is_spelled and word.strip() in end_tag) for word in params.bad_words or ()):
        raise InputError(f"{_FIELD} ends the reasoning with {end_tag}, which bad_words rules out.", _FIELD)


class ThinkingBudget(Grammar):
    """Forces the end tag once the budget is spent, and otherwise defers to the request's own grammar."""

    def __init__(self, request: Request, thinking: Thinking, mask_words: int, tokenizer: Tokenizer) -> None:
        self._grammar = request.get(Grammar)
        self._thinking = thinking
        self._mask_words = mask_words
        self._tokenizer = tokenizer
        self._is_thinking = thinking.state_after(request.prompt.ids[: request.sent_length]) == "thinking"
        self._has_answer = False
        self._tokens_left = request.params.thinking_token_budget or 0
        self._was_forced = False
        self._consumed = 0

    @property
    def failure(self) -> str | None:
        return self._grammar.failure if self._grammar else None

    def fork(self) -> Self:
        other = super().fork()
        other._grammar = self._grammar and self._grammar.fork()
        return other

    def token_mask(self, output_ids: list[int]) -> UInt32[np.ndarray, " words"] | None:
        for index in range(self._consumed, len(output_ids)):
            self._consume(output_ids, index)
        self._consumed = len(output_ids)

        if self._is_thinking and self._tokens_left <= 0:
            self._was_forced = True
            end_ids = self._thinking.end_ids
            written = _count_written(end_ids[:-1], output_ids, len(output_ids))
            return ~self._mask_of(end_ids[written])
        if self._grammar:
            return self._grammar.token_mask(output_ids)
        if self._was_forced:
            return self._ban_on_reopening(output_ids[-1])
        return None

    def _consume(self, output_ids: list[int], index: int) -> None:
        thinking = self._thinking
        token = output_ids[index]
        if self._is_thinking:
            if thinking.ends_at(output_ids, index):
                self._is_thinking = False
            else:
                self._tokens_left -= 1
        elif thinking.format.may_recur or not self._has_answer:
            written = _count_written(thinking.opening_ids, output_ids, index + 1)
            if written == len(thinking.opening_ids):
                self._is_thinking = True
                self._tokens_left += thinking.label_length  # The label is not reasoning.
            elif not (written or self._tokenizer.token_text(token).isspace()):
                self._has_answer = True

    def _ban_on_reopening(self, last_token: int) -> UInt32[np.ndarray, " words"] | None:
        """Bans the opening of more reasoning, since a model that was interrupted tends to start thinking again."""
        first, *rest = self._thinking.opening_ids
        if not rest:
            return self._mask_of(first)
        # Other Harmony headers and other spelled tags begin with the same token, so the ban is on the second.
        if last_token == first:
            return self._mask_of(rest[0])
        return None

    def _mask_of(self, token: int) -> UInt32[np.ndarray, " words"]:
        mask = np.zeros(self._mask_words, np.uint32)
        word, bit = divmod(token, 32)
        mask[word] = 1 << bit
        return mask


def _count_written(tag_ids: list[int], output_ids: list[int], end: int) -> int:
    """Counts how many of a tag's first tokens the output has just before `end`."""
    for count in range(min(len(tag_ids), end), 0, -1):
        if output_ids[end - count : end] == tag_ids[:count]:
            return count
    return 0
