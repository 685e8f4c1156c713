"""Structured outputs: llguidance says which tokens may come next, and the sampler bans the rest."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from jaxtyping import UInt32

from intarsia.serving.errors import InputError
from intarsia.serving.reasoning import Thinking
from intarsia.serving.sampling_params import StructuredOutputsParams
from intarsia.serving.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 2**20
_FIELD = "structured_outputs"
_SURELY_SAFE, _TRIAL_SECONDS = 2048, 10
# With a quarter of a thread's usual stack, so that what passes has room to spare.
_TRIAL = """
import sys, threading, llguidance
grammar = sys.stdin.buffer.read().decode()
threading.stack_size(2**21)
threading.Thread(target=lambda: llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar).compute_bitmask()).start()
"""


class Grammar:
    """One request's progress through its grammar. The model's thinking, if any, comes first and is free."""

    def __init__(self, matcher: Any, thinking: Thinking | None, state: str) -> None:
        self._matcher, self._thinking, self._state, self._consumed = matcher, thinking, state, 0

    def banned_after(self, output_ids: list[int]) -> UInt32[np.ndarray, " words"] | None:
        for token in output_ids[self._consumed :]:
            if self._thinking and self._state == "thinking":
                self._state = "answering" if token == self._thinking.end_id else "thinking"
            elif self._thinking and self._state == "undecided" and token == self._thinking.start_id:
                self._state = "thinking"
            else:
                self._state = "answering"
                self._matcher.consume_token(token)
        self._consumed = len(output_ids)
        if self._state == "thinking":
            return None
        banned = ~np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        if self._matcher.is_error():  # it would allow the end of text, as if the output were complete
            banned[:] = 2**32 - 1
        elif self._thinking and self._state == "undecided":
            banned[self._thinking.start_id // 32] &= ~np.uint32(1 << self._thinking.start_id % 32)
        return banned


class GrammarCompiler:
    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Sequence[int], thinking: Thinking | None
    ) -> None:
        self._tokenizer, self._vocab_size, self._thinking = tokenizer, vocab_size, thinking
        self._eos_ids = sorted(token for token in eos_ids if 0 <= token < vocab_size)

    def compile(self, params: StructuredOutputsParams) -> Any:
        """A matcher for `start` to copy."""
        from llguidance import LLMatcher

        if not self._eos_ids:
            raise InputError(f"{_FIELD} needs a model with an end-of-text token.", _FIELD)
        try:
            grammar = _translated(params)
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{_FIELD} is not valid: {str(error)[:500]}", _FIELD) from None
        if len(grammar) > _SURELY_SAFE:
            _try_elsewhere(grammar)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        if not matcher.is_error():
            matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise InputError(f"{_FIELD} cannot be used: {matcher.get_error().splitlines()[0][:500]}", _FIELD)
        return matcher

    def start(self, matcher: Any, prompt_ids: np.ndarray) -> Grammar:
        state = self._thinking.state_after(prompt_ids) if self._thinking else "answering"
        return Grammar(matcher.deep_copy(), self._thinking, state)

    @cached_property
    def _vocabulary(self) -> Any:
        """Made on first use, since it takes up to a second."""
        from llguidance import LLTokenizer

        size = max(self._vocab_size, self._tokenizer.backend.get_vocab_size())
        try:
            return LLTokenizer(self._tokenizer.backend.to_str(), size, self._eos_ids)
        except ValueError as error:
            raise InputError(f"{_FIELD} does not work with this model's tokenizer: {error}", _FIELD) from None


@lru_cache(64)
def _try_elsewhere(grammar: str) -> None:
    """llguidance recurses along a chain of rules, and a long one overflows the stack, which ends the process."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        command = [sys.executable, "-c", _TRIAL]
        subprocess.run(
            command, input=grammar.encode(), capture_output=True, timeout=_TRIAL_SECONDS, check=True, env=environment
        )
    except subprocess.SubprocessError:
        raise InputError(
            f"{_FIELD} is nested too deeply, or takes over {_TRIAL_SECONDS} s to compile.", _FIELD
        ) from None


def _translated(params: StructuredOutputsParams) -> str:
    import llguidance

    given: Any = (
        params.regex or params.grammar or params.choice or ({"type": "object"} if params.json_object else params.json)
    )
    given = given.model_json_schema() if hasattr(given, "model_json_schema") else given
    text = given if isinstance(given, str) else json.dumps(given)
    if (length := len(text) + len(params.whitespace_pattern or "")) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"it has {length} characters; expected at most {MAX_GRAMMAR_CHARACTERS}.")
    if params.choice:
        return llguidance.LLMatcher.grammar_from_lark(
            "start: CHOICE\nCHOICE: " + " | ".join(map(literal, params.choice))
        )
    if params.regex:
        return llguidance.LLMatcher.grammar_from_regex(text)
    if params.grammar:
        try:
            return llguidance.grammar_from("grammar", text)  # Lark or GBNF
        except Exception as error:  # its GBNF parser raises plain Exception
            raise ValueError(str(error)) from None
    schema = json.loads(text)
    options: Any = {"whitespace_flexible": not params.disable_any_whitespace}
    if params.whitespace_pattern:
        options["whitespace_pattern"] = params.whitespace_pattern
    schema = _closed(schema) if params.disable_additional_properties else schema
    return llguidance.LLMatcher.grammar_from_json_schema(json.dumps({} if schema is True else schema), options)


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
