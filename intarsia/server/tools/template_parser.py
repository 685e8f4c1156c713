"""Finds the calls of a format that has a template, and has transformers' `ResponseParser` read each one.

`ResponseParser` sees one call at a time, and only once it has ended. Fed the whole stream, it would end a call at a
tag inside a string, and lose its place at a call that it cannot read.
"""

import json
import re
from typing import Any

from intarsia.server.tools.schemas import FunctionSchema, FunctionSchemas
from intarsia.server.tools.tool_format import CallTemplate, ToolCallDelta, ToolFormat
from intarsia.serving.reasoning import without_beginning_of

# What `ResponseParser` and `json` raise at text that is no call.
_PARSE_ERRORS = (KeyError, RecursionError, ValueError)
_JSON_START = re.compile(r"\{|\[\s*\{")

_Function = dict[str, Any]  # a name and arguments


class TemplateToolParser:
    """Splits one choice's text into content and tool calls. Each call comes whole, in one delta.

    The result is the same however the text is cut into deltas. A malformed or cut-off call is content.
    """

    def __init__(self, tool_format: ToolFormat, schemas: FunctionSchemas, allow_parallel: bool) -> None:
        assert tool_format.template is not None
        self._format = tool_format
        self._template = tool_format.template
        self._schemas = schemas
        self._allow_parallel = allow_parallel

        # A call ends with its end tag, or else where the next one starts.
        self._tags = [tag for tag in (tool_format.start_tag, tool_format.end_tag) if tag]
        any_tag = "|".join(map(re.escape, self._tags))
        self._string_or_tag = re.compile(f"{self._template.string_pattern}|(?P<tag>{any_tag})", re.DOTALL)

        self.call_count = 0
        self._text = ""  # what has not been given out
        self._opening: str | None = None  # within a call, its start tag and the white space before that
        self._searched = 0  # the length of the call's text that is known not to end it
        self._follows_call = False

    def feed(self, text: str, is_last: bool) -> tuple[str, list[ToolCallDelta]]:
        """Returns the new content, and the new calls."""
        self._text += text
        content = ""
        deltas: list[ToolCallDelta] = []
        while True:
            if self._opening is None:
                content += self._take_content(is_last)
            opening = self._opening
            if opening is None:
                return content, deltas
            call_text = self._take_call(is_last)
            if call_text is None:
                return content, deltas

            functions = read_calls(call_text, self._template, self._schemas)
            if not functions:
                content += opening + call_text
            self._follows_call = bool(functions)
            for function in functions:
                if self._allow_parallel or self.call_count == 0:
                    call_id = self._format.new_call_id()
                    deltas.append({"index": self.call_count, "id": call_id, "type": "function", "function": function})
                    self.call_count += 1

    def _take_content(self, is_last: bool) -> str:
        """Takes the text up to the next call. The white space around a call is not content."""
        if self._follows_call:
            self._text = self._text.lstrip()
        before, start_tag, after = self._text.partition(self._format.start_tag)
        if start_tag:
            content = before.rstrip()
            self._opening = before[len(content) :] + start_tag
            self._text = after
            self._searched = 0
            return content

        content = before
        if not is_last:
            content = without_beginning_of(self._format.start_tag, before)[0].rstrip()
        self._text = before[len(content) :]
        if content:
            self._follows_call = False
        return content

    def _take_call(self, is_last: bool) -> str | None:
        """Takes the call's text, with its end tag. None if the call has not ended."""
        end = self._find_call_end()
        if end is None:
            if not is_last:
                return None
            end = len(self._text)
        if not self._format.end_tag:
            end = _end_of_json(self._text[:end])
        call_text = self._text[:end]
        self._text = self._text[end:]
        self._opening = None
        return call_text

    def _find_call_end(self) -> int | None:
        # Only a new tag can end the call. Without this check, each delta would cost a scan of the whole call.
        searched = self._searched
        self._searched = len(self._text)
        if all(self._text.find(tag, max(searched - len(tag) + 1, 0)) < 0 for tag in self._tags):
            return None
        for match in self._string_or_tag.finditer(self._text):
            if match["tag"] == self._format.start_tag:
                return match.start()
            if match["tag"]:
                return match.end()
        return None


def read_calls(text: str, template: CallTemplate, schemas: FunctionSchemas) -> list[_Function]:
    """The calls in the text after a start tag, with their arguments as JSON. Empty unless all are well formed."""
    if template.normalize:
        text = template.normalize(text)
    for field in template.fields:
        try:
            # The first reading tells which types to look up, and the second casts to them.
            untyped = _parse(text, field, tools=[])
            tools = _argument_types(untyped, schemas)
            functions = [_as_openai(function, tools) for function in _parse(text, field, list(tools.values()))]
        except _PARSE_ERRORS:
            continue
        if functions:
            return functions
    return []


def _parse(text: str, field: dict[str, Any], tools: list[dict[str, Any]]) -> list[_Function]:
    from transformers.utils.chat_parsing import ResponseParser

    response_template = {"start_anchor_pattern": r"\A", "fields": {"calls": field}}
    parser = ResponseParser(response_template, prefix="", tools=tools)
    parser.feed(text)
    message, _ = parser.finalize()

    calls = message.get("calls", [])
    functions = [call["function"] for call in (calls if isinstance(calls, list) else [calls])]
    for function in functions:
        if not (isinstance(function["name"], str) and isinstance(function["arguments"], dict)):
            raise ValueError("A call needs a name, and an object as its arguments.")
    return functions


def _argument_types(functions: list[_Function], schemas: FunctionSchemas) -> dict[str, dict[str, Any]]:
    """A tool for each name, that has only the types of the given arguments. `ResponseParser` follows no `$ref`."""
    tools: dict[str, dict[str, Any]] = {}
    for function in functions:
        name = function["name"]
        schema = schemas.get(name, FunctionSchema(None))
        tool = tools.setdefault(name, {"name": name, "parameters": {"properties": {}}})
        for key in function["arguments"]:
            tool["parameters"]["properties"][key] = {"type": schema.argument_types(key)}
    return tools


def _as_openai(function: _Function, tools: dict[str, dict[str, Any]]) -> _Function:
    name = function["name"]
    arguments = function["arguments"]
    for key, schema in tools[name]["parameters"]["properties"].items():
        # `ResponseParser` casts strings to other types, but not the other way.
        wants_string = set(schema["type"]) - {"null"} == {"string"}
        if wants_string and isinstance(arguments.get(key), int | float):
            arguments[key] = json.dumps(arguments[key])
    arguments_json = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + arguments_json).encode()  # raises at a lone surrogate, which no response can hold
    return {"name": name, "arguments": arguments_json}


def _end_of_json(text: str) -> int:
    """In a format without an end tag, a call ends with its JSON. If it has none, the call is all of the text."""
    start = _JSON_START.search(text)
    if start is None:
        return len(text)
    try:
        return json.JSONDecoder().raw_decode(text, start.start())[1]
    except _PARSE_ERRORS:
        return len(text)
