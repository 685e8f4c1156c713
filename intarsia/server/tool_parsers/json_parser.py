"""Finds the calls of a format in which each is one JSON object, and streams their arguments."""

import re
from collections.abc import Collection

from intarsia.server.tool_parsers.arguments import to_json
from intarsia.server.tool_parsers.content_joiner import ContentJoiner
from intarsia.server.tool_parsers.literals import read_literal
from intarsia.server.tool_parsers.readers.literal_calls import call_from_object
from intarsia.server.tool_parsers.schemas import FunctionSchema
from intarsia.server.tool_parsers.tool_format import READ_ERRORS, ToolCallDelta, ToolFormat
from intarsia.serving.reasoning.thinking import without_beginning_of

# This matches a call that begins with its name, up to the brace of its arguments. Only such a call can be streamed.
_CALL_PREFIX = re.compile(r'\{\s*"name"\s*:\s*"([\w.\-]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


class JsonToolParser:
    """Splits one choice's text into content and tool calls.

    The result is the same however the text is cut into deltas. What looked like a call and was none is content.
    """

    def __init__(
        self, tool_format: ToolFormat, names: Collection[str], allow_parallel: bool, is_forced: bool = False
    ) -> None:
        """Starts before any text. `is_forced` says that a grammar allows the model nothing but calls."""
        self._format = tool_format
        self._names = names
        self._allow_parallel = allow_parallel
        self._is_forced = is_forced

        before_brace = re.escape(tool_format.start_tag) or rf"\A\s*(?:{re.escape(tool_format.optional_tag)})?"
        after_brace = re.escape(tool_format.end_tag) or ";"
        self._call_start = re.compile(rf"{before_brace}\s*(?=\{{)")
        self._call_end = re.compile(rf"\A\s*{after_brace}")

        self.call_count = 0
        self._content = ContentJoiner()
        self._held_text = ""  # This is not yet known to be content, since it may belong to a tag.
        self._has_content = False
        self._awaits_end_tag = False
        self._call: _CallScanner | None = None  # This is the call that is being read.

    def feed(self, text: str, is_last: bool) -> tuple[str, list[ToolCallDelta]]:
        """Returns the new content, and the new deltas of tool calls."""
        deltas = self._split(text, is_last)
        content = self._content.take(is_last)
        if self._is_forced:
            content = ""  # It could only be a call that was cut short.
        return content, deltas

    def _split(self, text: str, is_last: bool) -> list[ToolCallDelta]:
        deltas: list[ToolCallDelta] = []
        while True:
            if self._call is None:
                text = self._read_until_call(text, is_last)
            call = self._call
            if call is None:
                return deltas

            text, arguments = call.scan(text)
            has_ended = call.is_complete or is_last
            if call.name is None and has_ended:
                arguments = call.parse_whole()

            if self._is_tool_call(call):
                if delta := self._next_delta(call, arguments):
                    deltas.append(delta)
            elif has_ended:
                self._add_content(call.leading_text + call.text)

            if not has_ended:
                return deltas
            self._call = None

    def _read_until_call(self, text: str, is_last: bool) -> str:
        """Reads the content before the next call, and returns the text from that call's opening brace on.

        If a call begins, this sets `_call`.
        """
        text = self._held_text + text
        self._held_text = ""

        # The end tag or separator after a call is not content.
        if self._awaits_end_tag:
            may_become_end_tag = self._format.end_tag.startswith(text.lstrip())
            if may_become_end_tag:
                if not is_last:
                    self._held_text = text
                return ""
            text = self._call_end.sub("", text)
            self._awaits_end_tag = False

        # In a format without tags, no call can follow content.
        call_may_start = bool(self._format.start_tag) or not self._has_content
        if call_may_start and (match := self._call_start.search(text)):
            self._add_content(text[: match.start()])
            self._call = _CallScanner(leading_text=match[0])
            return text[match.end() :]

        content = text
        if call_may_start and not is_last:
            content = self._strip_possible_call_start(text)
        self._held_text = text[len(content) :]
        self._add_content(content)
        return ""

    def _add_content(self, content: str) -> None:
        self._content.add(content)
        if content.strip():
            self._has_content = True

    def _strip_possible_call_start(self, text: str) -> str:
        """Strips what a call could still follow: a start tag and white space, or the beginning of a start tag."""
        start_tag = self._format.start_tag
        if not start_tag and self._format.optional_tag.startswith(text.strip()):
            return ""
        stripped = text.rstrip()
        if stripped.endswith(start_tag):
            return stripped.removesuffix(start_tag)
        return without_beginning_of(start_tag, text)[0]

    def _is_tool_call(self, call: "_CallScanner") -> bool:
        if call.name is None:
            return False
        # Without tags, only the name tells a call from an answer that happens to be JSON.
        return bool(self._format.start_tag) or call.name in self._names

    def _next_delta(self, call: "_CallScanner", arguments: str) -> ToolCallDelta | None:
        """Returns a call's next delta, if any. The first has its id and name, and later ones only more arguments."""
        delta: ToolCallDelta
        if not call.is_announced:
            call.is_announced = True
            self.call_count += 1
            self._content.add_call()
            self._awaits_end_tag = True
            function = {"name": call.name, "arguments": arguments}
            delta = {"id": self._format.new_call_id(), "type": "function", "function": function}
        elif arguments:
            delta = {"function": {"arguments": arguments}}
        else:
            return None
        if self.call_count > 1 and not self._allow_parallel:
            return None
        delta["index"] = self.call_count - 1
        return delta


class _CallScanner:
    """Reads one JSON object just closely enough to tell where its arguments end, and where it ends itself."""

    def __init__(self, leading_text: str) -> None:
        self.leading_text = leading_text  # The start tag and whitespace are content if this is no call.
        self.text = ""
        self.name: str | None = None
        self.is_complete = False
        self.is_announced = False  # This is True once its first delta has been made.
        self._depth = 0
        self._in_string = False
        self._is_escaped = False
        self._in_arguments = False

    def scan(self, text: str) -> tuple[str, str]:
        """Returns the text that follows the object, and the new text of its arguments."""
        arguments = ""
        for index, character in enumerate(text):
            if character == "<" and self._depth == 1 and not self._in_string:
                # This is the next tag, so the model has left out the object's closing brace.
                self.is_complete = True
                return text[index:], arguments
            self.text += character
            if self._in_string:
                if self._is_escaped:
                    self._is_escaped = False
                elif character == "\\":
                    self._is_escaped = True
                elif character == '"':
                    self._in_string = False
            elif character == '"':
                self._in_string = True
            elif character == "{":
                self._open_object()
            elif character == "}":
                self._depth -= 1

            if self._in_arguments:
                arguments += character
                self._in_arguments = self._depth > 1
            if self._depth == 0:
                self.is_complete = True
                return text[index + 1 :], arguments
        return "", arguments

    def parse_whole(self) -> str:
        """Parses a call that does not begin with its name. It sets `name`, and returns the arguments."""
        try:
            call = call_from_object(read_literal(self.text))
            arguments_json = to_json(call.arguments, FunctionSchema(None).values)
        except READ_ERRORS:
            return ""
        self.name = call.name
        return arguments_json

    def _open_object(self) -> None:
        self._depth += 1
        if self._depth == 2 and (prefix := _CALL_PREFIX.fullmatch(self.text)):
            self.name = prefix[1]
            self._in_arguments = True
