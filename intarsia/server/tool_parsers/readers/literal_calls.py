"""Reads the calls of the formats whose arguments are literals, such as JSON or Python's."""

import re
from collections.abc import Callable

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


def call_from_cohere_object(value: Value) -> Call:
    """Reads a call whose name is under `tool_name`. Its id only counts the calls, so the client gets a new one."""
    if not isinstance(value, dict) or "tool_name" not in value:
        raise ValueError("A call needs a tool_name.")
    others = {key: member for key, member in value.items() if key not in ("tool_name", "tool_call_id")}
    return call_from_object(others | {"name": value["tool_name"]})


def call_from_only_member(value: Value) -> Call:
    """Reads a call that is written as `{NAME: ARGUMENTS}`."""
    if not isinstance(value, dict) or len(value) != 1:
        raise ValueError("A call must be an object with one member.")
    [(name, arguments)] = value.items()
    return call_from_object({"name": name, "arguments": arguments})


class ListedCalls:
    """Reads a JSON list that has an object for each call."""

    string_pattern = _JSON_STRING

    def __init__(
        self, end_tag: str = "", opening: str = r"\[", to_call: Callable[[Value], Call] = call_from_object
    ) -> None:
        """Describes the list. `opening` matches what stands between the start tag and the first object."""
        self._end_tag = end_tag
        self._opening = opening
        self._to_call = to_call

    def read(self, text: str, schemas: FunctionSchemas) -> tuple[list[Call], int]:
        reader = LiteralReader(text)
        reader.expect(self._opening)
        calls = [self._to_call(reader.value()) for _ in reader.items_until(r"\]")]
        if self._end_tag:
            reader.expect(rf"{re.escape(self._end_tag)}|\Z")
        return calls, reader.position


class HeadedCall:
    """Reads one call whose name stands in a header, before the JSON object of its arguments."""

    string_pattern = _JSON_STRING

    def __init__(self, header: str, footer: str) -> None:
        """Takes the patterns around the arguments. The header has the group `name`, and may have `id`."""
        self._header = header
        self._footer = footer

    def read(self, text: str, schemas: FunctionSchemas) -> tuple[list[Call], int]:
        reader = LiteralReader(text)
        header = reader.expect(self._header)
        arguments: dict[str, Value] = {}
        if reader.take(r"\{"):
            arguments = reader.members()
        reader.expect(self._footer)
        return [Call(header["name"], arguments, header.groupdict().get("id"))], reader.position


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
# This matches a Python string, as far as it has been written.
_PYTHON_STRING = "|".join([r"'''.*?(?:'''|\Z)", r'""".*?(?:"""|\Z)', _JSON_STRING, r"'(?:[^'\\]+|\\.)*+'?"])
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

    string_pattern = rf"=\s*{_LOOSE_STRING}|{_PYTHON_STRING}"

    def read(self, text: str, schemas: FunctionSchemas) -> tuple[list[Call], int]:
        reader = LiteralReader(text)
        reader.expect(r"\[")
        calls = [_read_python_call(reader, _read_loose_value) for _ in reader.items_until(r"\]")]
        reader.expect(_PYTHON_END)
        return calls, reader.position


class PythonCall:
    """Reads one `NAME(KEY=VALUE, ...)`, whose strings are properly escaped."""

    string_pattern = _PYTHON_STRING

    def read(self, text: str, schemas: FunctionSchemas) -> tuple[list[Call], int]:
        reader = LiteralReader(text)
        call = _read_python_call(reader, LiteralReader.value)
        return [call], reader.position


def _read_python_call(reader: LiteralReader, read_value: Callable[[LiteralReader], Value]) -> Call:
    name = reader.expect(rf"({NAME})\s*\(")[1]
    arguments: dict[str, Value] = {}
    for _ in reader.items_until(r"\)"):
        key = reader.expect(rf"({_KEYWORD})\s*=")[1]
        arguments[key] = read_value(reader)
    return Call(name, arguments)


def _read_loose_value(reader: LiteralReader) -> Value:
    if string := reader.take(_LOOSE_STRING):
        return string_of(string)
    return reader.value()
