"""Reads the calls of the formats whose arguments are literals: Gemma 4, LFM2, Mistral and Harmony."""

import re

from intarsia.server.tool_parsers.literals import (
    CONSTANTS,
    GEMMA_OPEN_STRING,
    GEMMA_QUOTE,
    Bare,
    GemmaReader,
    LiteralReader,
    Value,
    read_literal,
    string_of,
)
from intarsia.server.tool_parsers.schemas import FunctionSchemas
from intarsia.server.tool_parsers.tool_format import NAME, Call

# This matches a JSON string, as far as it has been written.
_JSON_STRING = r'"(?:[^"\\]+|\\.)*+"?'
_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_CALL_KEYS = {"name", "type", "id"}


def call_from_object(value: Value) -> Call:
    """Reads a call that is one object, with a name and arguments. The arguments may be JSON within a string."""
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        raise ValueError("A call needs a name.")
    given = [value[key] for key in _ARGUMENT_KEYS if key in value]
    if not given:
        if value.keys() - _OTHER_CALL_KEYS:
            raise ValueError("The arguments are under an unknown key, and would be lost.")
        return Call(name, {})

    arguments = given[0]
    if isinstance(arguments, str):
        arguments = read_literal(arguments or "{}")
    if isinstance(arguments, Bare) and CONSTANTS.get(arguments.text) == "null":
        arguments = {}
    if not isinstance(arguments, dict):
        raise ValueError("The arguments must be an object.")
    return Call(name, arguments)


class GemmaCalls:
    """Reads `call:NAME{KEY:VALUE,...}`."""

    string_pattern = f"{GEMMA_OPEN_STRING}(?:{re.escape(GEMMA_QUOTE)})?"

    def read(self, text: str, schemas: FunctionSchemas) -> tuple[list[Call], int]:
        reader = GemmaReader(text)
        name = reader.expect(rf"call:\s*({NAME})\s*\{{")[1]
        arguments = reader.members()
        reader.expect(r"<tool_call\|>|\Z")
        return [Call(name, arguments)], reader.position


class MistralCalls:
    """Reads `NAME[ARGS]{...}`, or the older list of objects."""

    string_pattern = _JSON_STRING

    def read(self, text: str, schemas: FunctionSchemas) -> tuple[list[Call], int]:
        reader = LiteralReader(text)
        if head := reader.take(rf"({NAME})\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*\{{"):
            calls = [Call(head[1], reader.members())]
        elif reader.take(r"\["):
            calls = [call_from_object(reader.value()) for _ in reader.items_until(r"\]")]
        else:
            calls = [call_from_object(reader.value())]
        return calls, reader.position


class HarmonyCalls:
    """Reads a message to a function, from its header on."""

    string_pattern = _JSON_STRING

    def read(self, text: str, schemas: FunctionSchemas) -> tuple[list[Call], int]:
        reader = LiteralReader(text)
        header = reader.expect(rf"(?>[^{{]*?to=(?P<namespace>functions\.)?(?P<name>{NAME})).*?<\|message\|>\s*\{{")
        # The model may leave out the namespace, which its built-in tools, such as `python`, do not have either.
        if not header["namespace"] and header["name"] not in schemas:
            raise ValueError("The recipient is no function.")
        arguments = reader.members()
        reader.expect(r"<\|call\|>|\Z")
        return [Call(header["name"], arguments)], reader.position


_KEYWORD = r"[^\s=,(){}\[\]'\"]+"
_PYTHON_END = r"(?:<\|tool_call_end\|>|\Z)"
# An argument is followed by another one, another call, or the end of the list.
_AFTER_ARGUMENT = rf"\s*+(?:,\s*{_KEYWORD}\s*=|,?\s*\)\s*(?:,\s*{NAME}\s*\(|,?\s*\]\s*{_PYTHON_END}))"
# LFM2's chat template does not escape the quotes in a string. So one ends it only if the call can go on from there.
# Such a string holds no tag of a call, or else a malformed call would swallow the next.
_LOOSE_STRING = (
    r"(?P<raw>r)?(?!'''|\"\"\")(?P<quote>['\"])"
    rf"(?P<body>(?:\\[^<]|\\(?=<)|(?!<\|tool_call_)[^\\])*?)(?P=quote)(?={_AFTER_ARGUMENT})"
)


class PythonCalls:
    """Reads `[NAME(KEY=VALUE, ...), ...]`."""

    string_pattern = "|".join(
        [rf"=\s*{_LOOSE_STRING}", r"'''.*?(?:'''|\Z)", r'""".*?(?:"""|\Z)', _JSON_STRING, r"'(?:[^'\\]+|\\.)*+'?"]
    )

    def read(self, text: str, schemas: FunctionSchemas) -> tuple[list[Call], int]:
        reader = LiteralReader(text)
        reader.expect(r"\[")
        calls = [self._call(reader) for _ in reader.items_until(r"\]")]
        reader.expect(_PYTHON_END)
        return calls, reader.position

    def _call(self, reader: LiteralReader) -> Call:
        name = reader.expect(rf"({NAME})\s*\(")[1]
        arguments: dict[str, Value] = {}
        for _ in reader.items_until(r"\)"):
            key = reader.expect(rf"({_KEYWORD})\s*=")[1]
            if string := reader.take(_LOOSE_STRING):
                arguments[key] = string_of(string)
            else:
                arguments[key] = reader.value()
        return Call(name, arguments)
