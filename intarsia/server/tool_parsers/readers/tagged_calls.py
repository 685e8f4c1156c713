"""Reads the calls of the formats that put each argument between tags, such as Qwen3-Coder's and GLM's.

These formats have no escapes, and models sometimes leave a closing tag out. So a tag within a value is text, unless
what follows it shows that it is not.
"""

import re
from collections.abc import Set
from typing import NamedTuple

from intarsia.server.tool_parsers.literals import LiteralReader, Untyped, Value, literal_or_none
from intarsia.server.tool_parsers.schemas import FunctionSchemas
from intarsia.server.tool_parsers.tool_format import Call


class _Argument(NamedTuple):
    key: str
    opening: str  # These are the tags before the value.
    text: str


class TaggedCalls:
    def __init__(
        self,
        first_tag: str,
        head: str,
        opening: str,
        closing: str,
        tail: str,
        inner_call: str,
        last_tags: str,
        padding: str = "",
    ) -> None:
        """Builds a format's patterns. Each argument but `padding` is a regular expression.

        Args:
            first_tag: What stands before the head of a later call.
            head: What begins a call. Its one group is the name.
            opening: The tags before a value. Its one group is the key.
            closing: The tag after a value.
            tail: What ends a call.
            inner_call: A whole call within a value, as far as it has been written.
            last_tags: All the tags that end a call, which also end a value whose closing tag is missing.
            padding: What belongs to the tags, once on each side of a value.
        """
        self._head = head
        self._tail = tail
        self._padding = padding

        end_of_value = rf"{closing}(?=\s*(?:{opening}|{tail}))"
        next_call = rf"{first_tag}\s*{head}\s*(?:{opening}|{tail})"
        # The tags that end a call are a part of the value, unless another call or nothing follows them.
        end_without_closing = rf"(?={last_tags}\s*(?:\Z|{next_call}))"
        value = rf"(?:[^<]+|{inner_call}|(?!{end_of_value}|{end_without_closing})<)*+"
        self._argument = rf"{opening}(?P<value>{value})(?:{end_of_value}|{end_without_closing})"
        self._inner_opening = re.compile(f"{inner_call}|{opening}", re.DOTALL)
        # More text may still show that tags at its very end were a part of the value.
        self.string_pattern = rf"{opening}{value}(?:{last_tags}\s*\Z)?"

    def read(self, text: str, schemas: FunctionSchemas) -> tuple[list[Call], int]:
        reader = LiteralReader(text)
        name = reader.expect(self._head)[1]
        given: dict[str, _Argument] = {}
        while match := reader.take(self._argument):
            key = match[1].strip()
            given[key] = _Argument(key, text[match.start() : match.start("value")], match["value"])
        reader.expect(self._tail)

        listed_keys: Set[str] = set()
        if name in schemas:
            listed_keys = schemas[name].values.keys
        arguments: dict[str, Value] = {}
        for whole in given.values():
            for argument in self._split_unclosed(whole, listed_keys, given.keys()):
                arguments[argument.key] = self._value_of(argument)
        return [Call(name, arguments)], reader.position

    def _value_of(self, argument: _Argument) -> Value:
        return Untyped(argument.text.removeprefix(self._padding).removesuffix(self._padding))

    def _split_unclosed(self, whole: _Argument, listed_keys: Set[str], given_keys: Set[str]) -> list[_Argument]:
        """Splits a value at each argument that begins within it, because a closing tag is missing."""
        key, opening, value = whole
        arguments = []
        start = 0
        for tag in self._inner_opening.finditer(value):
            if tag[1] is None:  # The match is a whole call.
                continue
            next_key = tag[1].strip()
            is_missing = next_key not in given_keys and (next_key in listed_keys or not listed_keys)
            if is_missing and not self._is_within_line(tag, value):
                arguments.append(_Argument(key, opening, value[start : tag.start()]))
                key = next_key
                opening = tag[0]
                start = tag.end()
        return [*arguments, _Argument(key, opening, value[start:])]

    def _is_within_line(self, tag: re.Match[str], value: str) -> bool:
        """Tells whether a tag has text on both sides, although the model puts its real tags on lines of their own."""
        if not (self._padding and value.startswith(self._padding)):
            return False
        return not (value.endswith(self._padding, 0, tag.start()) or value.startswith(self._padding, tag.end()))


class TypedTaggedCalls(TaggedCalls):
    """Reads DeepSeek's DSML, in which an argument's tag says whether its value is a string."""

    def _value_of(self, argument: _Argument) -> Value:
        if 'string="true"' in argument.opening:
            return argument.text
        if 'string="false"' in argument.opening and (literal := literal_or_none(argument.text)) is not None:
            return literal
        return Untyped(argument.text)
