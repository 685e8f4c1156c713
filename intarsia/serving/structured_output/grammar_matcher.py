"""Enforces structured outputs: llguidance says which tokens may come next, and the sampler masks the rest."""

import math
import os
import subprocess
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from cachetools.func import ttl_cache
from jaxtyping import Int, UInt32

from intarsia.serving.engine.features.masks import Grammar, TokenMask
from intarsia.serving.engine.request.constraints import LogitConstraints
from intarsia.serving.reasoning.harmony import Harmony, HarmonyMatcher
from intarsia.serving.reasoning.thinking import State, Thinking
from intarsia.serving.structured_output.grammar import FIELD, to_lark
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.sampling_params import AnswerOrCalls, StructuredOutputsParams

# llguidance's own limits give up on 500 optional properties, and on a counted repeat of `\w+` in a real vocabulary.
_MAX_ITEMS_IN_ROW = 2**14
_STEP_LEXER_FUEL = 2**21
# Without this, llguidance tokenizes forced text itself, and may demand an added token that it then does not accept.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'

_MAX_CHARACTERS_WITHOUT_TRIAL = 2048
_TRIAL_SECONDS = 10
# A trial may time out only because the machine is busy, so its verdict does not stand for ever.
_VERDICT_SECONDS = 600
# The trial has a quarter of a thread's usual stack, so that a grammar that passes has room to spare.
_TRIAL = """
import sys, threading, llguidance
grammar = sys.stdin.buffer.read().decode()
threading.stack_size(2**21)
threading.Thread(target=lambda: llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar).compute_bitmask()).start()
"""


class MatcherGrammar(Grammar):
    """Follows one request through its grammar. The output has to fit any one of the matchers.

    The model's thinking, if any, comes first and is not constrained.
    """

    def __init__(
        self,
        matchers: list[Any],
        constraints: LogitConstraints,
        mask_words: int,
        thinking: Thinking | None,
        state: State,
    ) -> None:
        self._matchers = matchers
        self._constraints = constraints
        self._mask_words = mask_words
        self._thinking = thinking
        self._state = state
        self._opening_left: list[
            int
        ] = []  # The model has begun to spell out its start tag, and these tokens must follow.
        self._consumed = 0
        self._failure: str | None = None

    @property
    def failure(self) -> str | None:
        """Returns why llguidance gave up, if it did."""
        return self._failure

    def fork(self) -> Self:
        other = super().fork()
        other._matchers = [matcher.deep_copy() for matcher in self._matchers]
        return other

    def _find_failure(self) -> str | None:
        for matcher in self._matchers:
            if matcher.is_error():
                return f"{FIELD} became too complex to follow: {_error_of(matcher)}"
        return None

    def token_mask(self, output_ids: list[int]) -> TokenMask:
        """Returns a mask with a set bit for each token that may not come next, or None if any token may."""
        for index in range(self._consumed, len(output_ids)):
            self._consume(output_ids, index)
        self._consumed = len(output_ids)

        early_stops = self._constraints.early_stops(len(output_ids))
        if self._state == "thinking" and not (self._opening_left or len(early_stops)):
            return None
        allowed = self._allowed_tokens()
        allowed_without_stops = _clear_bits(allowed, early_stops)
        if allowed_without_stops.any():
            return ~allowed_without_stops
        return ~allowed  # The grammar has nothing to add, so the output ends short of min_tokens.

    def _consume(self, output_ids: list[int], index: int) -> None:
        token = output_ids[index]
        if self._opening_left:
            self._opening_left = self._opening_left[1:]
        elif self._thinking and self._state == "thinking":
            if self._thinking.ends_at(output_ids, index):
                self._state = "answering"
        elif self._thinking and self._state == "undecided" and token == self._thinking.start_id:
            self._state = "thinking"
            self._opening_left = self._thinking.opening_ids[1:]
        else:
            self._state = "answering"
            fitting = [matcher for matcher in self._matchers if matcher.consume_token(token)]
            if fitting:  # Otherwise the failed matchers stay, since they can say why.
                self._matchers = fitting

    def _allowed_tokens(self) -> UInt32[np.ndarray, " words"]:
        allowed = np.zeros(self._mask_words, np.uint32)
        if self._opening_left:
            _set_bit(allowed, self._opening_left[0])
            return allowed
        if self._state == "thinking":
            return ~allowed
        for matcher in self._matchers:
            allowed |= np.frombuffer(matcher.compute_bitmask(), np.uint32)[: self._mask_words]
        self._failure = self._find_failure()
        if self._failure:  # A failed matcher allows the end of text, as if the output were complete.
            allowed[:] = 0
        elif self._thinking and self._state == "undecided":
            _set_bit(allowed, self._thinking.start_id)
        return allowed


class GrammarCompiler:
    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Sequence[int], thinking: Thinking | None
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._thinking = thinking
        self._eos_ids = sorted(token for token in eos_ids if 0 <= token < vocab_size)

    def compile(self, params: StructuredOutputsParams) -> list[Any]:
        """Makes llguidance matchers, which `start` copies for each request."""
        if not self._eos_ids:
            raise InputError(f"{FIELD} needs a model with an end-of-text token.", FIELD)
        grammars = [to_lark(params)]
        if isinstance(params, AnswerOrCalls):
            # In one grammar with two branches, the lexer would commit to a call at the first bytes that both share.
            grammars.append(to_lark(StructuredOutputsParams(grammar=params.calls)))
        return [self._make_matcher(grammar + _NO_FORCING) for grammar in grammars]

    def start(
        self, matchers: list[Any], constraints: LogitConstraints, prompt_ids: Int[np.ndarray, " tokens"]
    ) -> MatcherGrammar:
        state = self._thinking.state_after(prompt_ids) if self._thinking else "answering"
        copies = [matcher.deep_copy() for matcher in matchers]
        mask_words = math.ceil(self._vocab_size / 32)
        if isinstance(self._thinking, Harmony) and state != "answering":
            copies = [HarmonyMatcher(copy, self._thinking, state, mask_words) for copy in copies]
            state = "answering"  # These matchers follow the reasoning themselves.
        return MatcherGrammar(copies, constraints, mask_words, self._thinking, state)

    def _make_matcher(self, lark: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        grammar = LLMatcher.grammar_from_lark(lark)
        if len(grammar) > _MAX_CHARACTERS_WITHOUT_TRIAL and (fault := _try_in_subprocess(grammar)):
            raise InputError(f"{FIELD} {fault}.", FIELD)
        limits = LLParserLimits(
            max_items_in_row=_MAX_ITEMS_IN_ROW, step_lexer_fuel=_STEP_LEXER_FUEL, verbose_errors=False
        )
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # Some faults show only in the first mask.
        if matcher.is_error():
            raise InputError(f"{FIELD} cannot be used: {_error_of(matcher)}", FIELD)
        return matcher

    @cached_property
    def _vocabulary(self) -> Any:
        """Builds llguidance's view of the tokenizer on first use, since that takes up to a second."""
        from llguidance import LLTokenizer

        size = max(self._vocab_size, self._tokenizer.backend.get_vocab_size())
        try:
            return LLTokenizer(self._tokenizer.backend.to_str(), size, self._eos_ids)
        except ValueError as error:
            raise InputError(f"{FIELD} does not work with this model's tokenizer: {error}", FIELD) from None


def _set_bit(words: UInt32[np.ndarray, " words"], token: int) -> None:
    word, bit = divmod(token, 32)
    words[word] |= np.uint32(1 << bit)


def _clear_bits(mask: UInt32[np.ndarray, " words"], tokens: Int[np.ndarray, " tokens"]) -> UInt32[np.ndarray, " words"]:
    cleared = mask.copy()
    bits = np.uint32(1) << (tokens % 32)
    np.bitwise_and.at(cleared, tokens // 32, ~bits)
    return cleared


def _error_of(matcher: Any) -> str:
    # The lines after the first quote the grammar and the output.
    return matcher.get_error().splitlines()[0][:500]


@ttl_cache(maxsize=64, ttl=_VERDICT_SECONDS)
def _try_in_subprocess(grammar: str) -> str | None:
    """Returns why a grammar would crash or stall this process, or None if it is safe.

    llguidance overflows the stack on a long chain of rules. The fault is not raised, since that would not be cached.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _TRIAL]
    try:
        trial = subprocess.run(
            command, input=grammar.encode(), capture_output=True, timeout=_TRIAL_SECONDS, env=environment
        )
    except subprocess.TimeoutExpired:
        return f"takes over {_TRIAL_SECONDS} s to compile"
    if trial.returncode < 0:  # A signal ended it.
        return "is nested too deeply"
    if trial.returncode:
        raise RuntimeError(f"The process that tries grammars failed: {trial.stderr.decode(errors='replace')}")
    return None
