"""Structured outputs: llguidance says which tokens may come next, and the sampler bans the rest."""

import json
import math
import os
import subprocess
import sys
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from jaxtyping import UInt32

from intarsia.serving.engine.constraints import LogitConstraints
from intarsia.serving.errors import InputError
from intarsia.serving.reasoning import State, Thinking
from intarsia.serving.sampling_params import AnswerOrCalls, StructuredOutputsParams
from intarsia.serving.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 2**20
_FIELD = "structured_outputs"
_SURELY_SAFE, _TRIAL_SECONDS = 2048, 10
# llguidance's own limits give up on 500 optional properties, and on a counted repeat of `\w+` in a real vocabulary.
_MAX_ITEMS_IN_ROW = 2**14
_STEP_LEXER_FUEL = 2**21
# Or else llguidance tokenizes forced text itself, and may demand an added token that it then does not accept.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
# With a quarter of a thread's usual stack, so that what passes has room to spare.
_TRIAL = """
import sys, threading, llguidance
grammar = sys.stdin.buffer.read().decode()
threading.stack_size(2**21)
threading.Thread(target=lambda: llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar).compute_bitmask()).start()
"""


class Grammar:
    """One request's progress through its grammar. The model's thinking, if any, comes first and is free."""

    def __init__(
        self, matchers: list[Any], rules: LogitConstraints, words: int, thinking: Thinking | None, state: State
    ) -> None:
        """The output has to fit any one of the matchers. A mask has `words` words."""
        self._matchers = matchers
        self._rules = rules
        self._words = words
        self._thinking = thinking
        self._state = state
        self._consumed = 0

    @property
    def failure(self) -> str | None:
        """Why llguidance gave up, if it did."""
        for matcher in self._matchers:
            if matcher.is_error():
                return f"{_FIELD} became too complex to follow: {_cause(matcher)}"
        return None

    def token_mask(self, output_ids: list[int]) -> UInt32[np.ndarray, " words"] | None:
        for token in output_ids[self._consumed :]:
            self._consume(token)
        self._consumed = len(output_ids)
        early_stops = self._rules.early_stops(len(output_ids))
        if self._state == "thinking" and not len(early_stops):
            return None
        allowed = self._allowed()
        going_on = allowed.copy()
        np.bitwise_and.at(going_on, early_stops // 32, ~(np.uint32(1) << early_stops % 32))
        # Where the grammar has nothing to add, the output ends short of min_tokens.
        return ~going_on if going_on.any() else ~allowed

    def _consume(self, token: int) -> None:
        if self._thinking and self._state == "thinking":
            self._state = "answering" if token == self._thinking.end_id else "thinking"
        elif self._thinking and self._state == "undecided" and token == self._thinking.start_id:
            self._state = "thinking"
        else:
            self._state = "answering"
            fitting = [matcher for matcher in self._matchers if matcher.consume_token(token)]
            self._matchers = fitting or self._matchers  # if none fits, they stay to say why

    def _allowed(self) -> UInt32[np.ndarray, " words"]:
        allowed = np.zeros(self._words, np.uint32)
        if self._state == "thinking":
            return ~allowed
        for matcher in self._matchers:
            allowed |= np.frombuffer(matcher.compute_bitmask(), np.uint32)[: self._words]
        if self.failure:  # a failed matcher allows the end of text, as if the output were complete
            allowed[:] = 0
        elif self._thinking and self._state == "undecided":
            allowed[self._thinking.start_id // 32] |= np.uint32(1 << self._thinking.start_id % 32)
        return allowed


class GrammarCompiler:
    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Sequence[int], thinking: Thinking | None
    ) -> None:
        self._tokenizer, self._vocab_size, self._thinking = tokenizer, vocab_size, thinking
        self._eos_ids = sorted(token for token in eos_ids if 0 <= token < vocab_size)

    def compile(self, params: StructuredOutputsParams) -> list[Any]:
        """Matchers for `start` to copy."""
        if not self._eos_ids:
            raise InputError(f"{_FIELD} needs a model with an end-of-text token.", _FIELD)
        grammars = [_as_lark(params)]
        if isinstance(params, AnswerOrCalls):
            # Not one grammar with two branches: its lexer would commit to a call at the first bytes that they share.
            grammars.append(_as_lark(StructuredOutputsParams(grammar=params.calls)))
        return [self._matcher(grammar + _NO_FORCING) for grammar in grammars]

    def start(self, matchers: list[Any], rules: LogitConstraints, prompt_ids: np.ndarray) -> Grammar:
        state = self._thinking.state_after(prompt_ids) if self._thinking else "answering"
        copies = [matcher.deep_copy() for matcher in matchers]
        return Grammar(copies, rules, math.ceil(self._vocab_size / 32), self._thinking, state)

    def _matcher(self, lark: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        grammar = LLMatcher.grammar_from_lark(lark)
        if len(grammar) > _SURELY_SAFE:
            _try_elsewhere(grammar)
        limits = LLParserLimits(
            max_items_in_row=_MAX_ITEMS_IN_ROW, step_lexer_fuel=_STEP_LEXER_FUEL, verbose_errors=False
        )
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise InputError(f"{_FIELD} cannot be used: {_cause(matcher)}", _FIELD)
        return matcher

    @cached_property
    def _vocabulary(self) -> Any:
        """Made on first use, since it takes up to a second."""
        from llguidance import LLTokenizer

        size = max(self._vocab_size, self._tokenizer.backend.get_vocab_size())
        try:
            return LLTokenizer(self._tokenizer.backend.to_str(), size, self._eos_ids)
        except ValueError as error:
            raise InputError(f"{_FIELD} does not work with this model's tokenizer: {error}", _FIELD) from None


def _cause(matcher: Any) -> str:
    """Only the first line, since the others quote the grammar and the output."""
    return matcher.get_error().splitlines()[0][:500]


@lru_cache(64)
def _try_elsewhere(grammar: str) -> None:
    """llguidance recurses along a chain of rules, and a long one overflows the stack, which ends the process."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _TRIAL]
    try:
        trial = subprocess.run(
            command, input=grammar.encode(), capture_output=True, timeout=_TRIAL_SECONDS, env=environment
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"{_FIELD} takes over {_TRIAL_SECONDS} s to compile.", _FIELD) from None
    if trial.returncode < 0:  # ended by a signal
        raise InputError(f"{_FIELD} is nested too deeply.", _FIELD)
    if trial.returncode:
        raise RuntimeError(f"The process that tries grammars failed: {trial.stderr.decode(errors='replace')}")


def _as_lark(params: StructuredOutputsParams) -> str:
    import llguidance

    text = _given_text(params)
    if (length := len(text) + len(params.whitespace_pattern or "")) > MAX_GRAMMAR_CHARACTERS:
        raise _invalid(f"it has {length} characters; expected at most {MAX_GRAMMAR_CHARACTERS}.")
    if params.choice:
        return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, params.choice))
    if params.regex:
        return f"start: /{llguidance.regex_to_lark(text, use_ascii='')}/"
    if params.grammar:
        try:
            return llguidance.grammar_from("grammar", text)  # Lark or GBNF
        except ValueError as error:
            raise _invalid(error) from None
    return f"start: %json {_schema(text, params)}"


def _given_text(params: StructuredOutputsParams) -> str:
    given: Any = params.regex or params.grammar or params.choice or params.json
    if params.json_object:
        given = {"type": "object"}
    if hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    try:
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        text.encode()  # fails on a lone surrogate
    except (RecursionError, TypeError, ValueError) as error:
        raise _invalid(error) from None
    return text


def _schema(text: str, params: StructuredOutputsParams) -> str:
    """With the options for llguidance inside it."""
    try:
        schema = json.loads(text)
        if params.disable_additional_properties:
            schema = _closed(schema)
    except (RecursionError, ValueError) as error:
        raise _invalid(error) from None
    if schema is True:
        schema = {}
    if not isinstance(schema, dict) or not isinstance(schema.get("x-guidance", {}), dict):
        raise _invalid("a schema, and its x-guidance, must be an object.")
    options: dict[str, Any] = {"whitespace_flexible": not params.disable_any_whitespace}
    if params.whitespace_pattern:
        options["whitespace_pattern"] = params.whitespace_pattern
    return json.dumps(schema | {"x-guidance": options | schema.get("x-guidance", {})})


def _invalid(cause: object) -> InputError:
    return InputError(f"{_FIELD} is not valid: {str(cause)[:500]}", _FIELD)


def literal(text: str) -> str:
    """As a Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _closed(schema: Any, is_schema: bool = True) -> Any:
    """With additional properties ruled out wherever properties are listed."""
    if isinstance(schema, list):
        return [_closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if not is_schema:
        return {name: _closed(item) for name, item in schema.items()}
    names, data = ("properties", "patternProperties", "$defs", "definitions"), ("const", "enum", "default")
    closed = {key: value if key in data else _closed(value, key not in names) for key, value in schema.items()}
    return (
        closed | {"additionalProperties": schema.get("additionalProperties", False)}
        if "properties" in schema
        else closed
    )
