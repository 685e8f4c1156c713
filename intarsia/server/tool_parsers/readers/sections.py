"""Reads the formats that put all the calls of a turn between one pair of tags."""

import re

from intarsia.server.tool_parsers.literals import LiteralReader
from intarsia.server.tool_parsers.schemas import FunctionSchemas
from intarsia.server.tool_parsers.tool_format import Call, CallReader


class Section:
    """Reads one call after another, up to the end tag. If any is malformed, it reads none."""

    def __init__(self, call_reader: CallReader, end_tag: str) -> None:
        self._call_reader = call_reader
        self._end = rf"{re.escape(end_tag)}|\Z"
        self.string_pattern = call_reader.string_pattern

    def read(self, text: str, schemas: FunctionSchemas) -> tuple[list[Call], int]:
        reader = LiteralReader(text)
        calls: list[Call] = []
        while not reader.take(self._end):
            new_calls, length = self._call_reader.read(text[reader.position :], schemas)
            calls += new_calls
            reader.position += length
        return calls, reader.position
