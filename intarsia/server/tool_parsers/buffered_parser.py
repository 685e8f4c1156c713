"""Finds the calls of a format whose arguments must be converted to JSON, and reads each once it has ended."""

import re
from typing import NamedTuple

from intarsia.server.tool_parsers.arguments import to_json
from intarsia.server.tool_parsers.content_joiner import ContentJoiner
from intarsia.server.tool_parsers.schemas import FunctionSchema, FunctionSchemas
from intarsia.server.tool_parsers.tool_format import READ_ERRORS, ToolCallDelta, ToolFormat
from intarsia.serving.reasoning.thinking import without_beginning_of_any


class _ConvertedCall(NamedTuple):
    function: dict[str, str]  # It has a name and arguments.
    own_id: str | None


class BufferedToolParser:
    """Splits one choice's text into content and tool calls. Each call comes whole, in one delta.

    The result is the same however the text is cut into deltas. A malformed or cut-off call is content.
    """

    def __init__(self, tool_format: ToolFormat, schemas: FunctionSchemas, allow_parallel: bool) -> None:
        assert tool_format.reader is not None
        self._format = tool_format
        self._reader = tool_format.reader
        self._schemas = schemas
        self._allow_parallel = allow_parallel

        self._openings = tool_format.openings
        self._any_opening = re.compile("|".join(map(re.escape, self._openings)))
        # A call has ended by its end tag, or else where the next one starts.
        self._tags = [tag for tag in (tool_format.start_tag, tool_format.end_tag) if tag]
        any_tag = "|".join(map(re.escape, self._tags))
        self._string_or_tag = re.compile(f"{self._reader.string_pattern}|(?P<tag>{any_tag})", re.DOTALL)

        self.call_count = 0
        self._call_ids: set[str] = set()
        self._content = ContentJoiner()
        self._text = ""  # This has not been given out yet.
        self._start_tag: str | None = None  # This is None outside a call, and empty if the model left it out.
        self._searched = 0  # This much of the call's text is known not to end it.

    def feed(self, text: str, is_last: bool) -> tuple[str, list[ToolCallDelta]]:
        """Returns the new content, and the new calls."""
        self._text += text
        deltas: list[ToolCallDelta] = []
        while True:
            if self._start_tag is None:
                self._read_content(is_last)
            if self._start_tag is None or (end := self._find_call_end(is_last)) is None:
                return self._content.take(is_last), deltas
            for function, own_id in self._take_calls(end):
                if self._allow_parallel or self.call_count == 0:
                    call_id = self._take_id(own_id)
                    deltas.append({"index": self.call_count, "id": call_id, "type": "function", "function": function})
                    self.call_count += 1

    def _take_id(self, own_id: str | None) -> str:
        """Returns the id that the model wrote, or a new one if it wrote none or repeats one."""
        if own_id is None or own_id in self._call_ids:
            return self._format.new_call_id()
        self._call_ids.add(own_id)
        return own_id

    def _read_content(self, is_last: bool) -> None:
        """Reads the text up to the next call. If one begins, this sets `_start_tag`."""
        content = self._text
        self._text = ""
        if opening := self._any_opening.search(content):
            content, call = content[: opening.start()], content[opening.start() :]
            self._text = call.removeprefix(self._format.start_tag)
            self._start_tag = call[: len(call) - len(self._text)]
            self._searched = 0
        elif not is_last:
            content, self._text = without_beginning_of_any(self._openings, content)
        self._content.add(content)

    def _find_call_end(self, is_last: bool) -> int | None:
        """Returns a place by which the call has ended, or None if it may go on."""
        # Only a new tag can end the call. Without this check, each delta would cost a scan of the whole call.
        has_new_tag = any(self._text.find(tag, max(self._searched - len(tag) + 1, 0)) >= 0 for tag in self._tags)
        self._searched = len(self._text)
        if not (has_new_tag or is_last):
            return None
        for match in self._string_or_tag.finditer(self._text):
            if match["tag"] == self._format.start_tag:
                return match.start()
            if match["tag"]:
                return match.end()
        return len(self._text) if is_last else None

    def _take_calls(self, end: int) -> list[_ConvertedCall]:
        """Takes the calls that the text begins with. If it begins with none, all of it up to `end` is content."""
        try:
            calls, end = self._read_calls(self._text[:end])
        except READ_ERRORS:
            calls = []
            self._content.add(f"{self._start_tag}{self._text[:end]}")
        else:
            self._content.add_call()
        self._text = self._text[end:]
        self._start_tag = None
        return calls

    def _read_calls(self, text: str) -> tuple[list[_ConvertedCall], int]:
        calls, length = self._reader.read(text, self._schemas)
        if not calls:
            raise ValueError("The list of calls is empty.")
        converted = []
        for name, arguments, own_id in calls:
            # Without a start tag, only the name tells a call from an answer that shows the format.
            if not self._start_tag and name not in self._schemas:
                raise ValueError(f"{name} is not among the tools.")
            schema = self._schemas.get(name, FunctionSchema(None))
            function = {"name": name, "arguments": to_json(arguments, schema.values)}
            converted.append(_ConvertedCall(function, own_id))
        return converted, length
