"""Reads the calls of the formats that put each argument between tags: Qwen3-Coder's and GLM's.

These formats have no escapes, and models sometimes leave a closing tag out. So a tag within a value is text, unless
what follows it shows that it is not.
"""

import re
from collections.abc import Set

from intarsia.server.tool_parsers.literals import LiteralReader, Untyped, Value
from intarsia.server.tool_parsers.schemas import FunctionSchemas
from intarsia.server.tool_parsers.tool_format import Call


class TaggedCalls:
    def __init__(
        self, head: str, opening: str, closing: str, tail: str, inner_call: str, last_tags: str, padding: str = ""
    ) -> None:
        """Builds a format's patterns. Each argument but `padding` is a regular expression.

        Args:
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
        next_call = rf"<tool_call>\s*{head}\s*(?:{opening}|{tail})"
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
        values: dict[str, str] = {}
        while argument := reader.take(self._argument):
            values[argument[1].strip()] = argument["value"]
        reader.expect(self._tail)

        listed_keys: Set[str] = set()
        if name in schemas:
            listed_keys = schemas[name].values.keys
        arguments: dict[str, Value] = {}
        for first_key, value in values.items():
            for key, own_text in self._split_unclosed(first_key, value, listed_keys, values.keys()):
                arguments[key] = Untyped(own_text.removeprefix(self._padding).removesuffix(self._padding))
        return [Call(name, arguments)], reader.position

    def _split_unclosed(
        self, key: str, value: str, listed_keys: Set[str], given_keys: Set[str]
    ) -> list[tuple[str, str]]:
        """Splits a value at each argument that begins within it, because a closing tag is missing."""
        arguments = []
        start = 0
        for tag in self._inner_opening.finditer(value):
            if tag[1] is None:  # The match is a whole call.
                continue
            next_key = tag[1].strip()
            is_missing = next_key not in given_keys and (next_key in listed_keys or not listed_keys)
            if is_missing and not self._is_within_line(tag, value):
                arguments.append((key, value[start : tag.start()]))
                key = next_key
                start = tag.end()
        return [*arguments, (key, value[start:])]

    def _is_within_line(self, tag: re.Match[str], value: str) -> bool:
        """Tells whether a tag has text on both sides, although the model puts its real tags on lines of their own."""
        if not (self._padding and value.startswith(self._padding)):
            return False
        return not (value.endswith(self._padding, 0, tag.start()) or value.startswith(self._padding, tag.end()))
