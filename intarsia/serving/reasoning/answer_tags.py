"""Drops the tags that some models put around their answer, such as `<response>` and `</response>`."""

import re

from intarsia.serving.reasoning.thinking import Split, Splitter, without_beginning_of


class AnswerUnwrapper:
    """Passes on what another splitter gives, without the answer's tags and the line breaks that belong to them.

    The start tag must begin the answer, and only a tool call may follow the end tag. Elsewhere both are text.
    """

    def __init__(self, splitter: Splitter, start_tag: str, end_tag: str, call_tag: str) -> None:
        self._splitter = splitter
        self._start_tag = start_tag
        self._end_tag = end_tag
        self._call_tag = call_tag
        self._end_before_call = re.compile(rf"\n?{re.escape(end_tag)}\s*(?={re.escape(call_tag)})")
        # This method reads the next text of the answer, and returns what can be given out.
        self._read = self._read_start
        self._held = ""  # This text may belong to a tag.

    def feed(self, text: str, is_last: bool) -> Split:
        split = self._splitter.feed(text, is_last)
        answer = self._held + split.answer
        self._held = ""
        return split._replace(answer=self._read(answer, is_last))

    def _read_start(self, text: str, is_last: bool) -> str:
        stripped = text.lstrip()
        if self._start_tag.startswith(stripped) and not is_last:
            self._held = text
            return ""
        if not stripped.startswith(self._start_tag):
            self._read = self._read_rest
            return text
        self._read = self._read_within
        return self._read(stripped.removeprefix(self._start_tag).removeprefix("\n"), is_last)

    def _read_within(self, text: str, is_last: bool) -> str:
        if self._call_tag and (end := self._end_before_call.search(text)):
            self._read = self._read_rest
            return text[: end.start()] + text[end.end() :]
        if is_last:
            if text.rstrip().endswith(self._end_tag):
                return text.rstrip().removesuffix(self._end_tag).removesuffix("\n")
            return text
        certain = self._without_possible_end(text)
        self._held = text.removeprefix(certain)
        return certain

    def _read_rest(self, text: str, is_last: bool) -> str:
        return text

    def _without_possible_end(self, text: str) -> str:
        """Strips an ending that may turn out to be the answer's end tag, with what stands around that."""
        before_call = without_beginning_of(self._call_tag, text)[0].rstrip()
        if before_call.endswith(self._end_tag):
            return before_call.removesuffix(self._end_tag).removesuffix("\n")
        return without_beginning_of(self._end_tag, text)[0].removesuffix("\n")
