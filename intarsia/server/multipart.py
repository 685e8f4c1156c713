"""A request as a multipart form: its JSON in the field `request`, and each tensor raw in a field of its own."""

import io
from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from intarsia.server.errors import ApiError

_MOST_FIELDS, _MOST_HEADER_BYTES = 2**15, 2**13


class Form:
    """Sorts the bytes into fields as they arrive, in memory. So little is left to do after the last."""

    def __init__(self, content_type: str) -> None:
        self._fields: dict[str, io.BytesIO] = {}
        self._headers, self._content, self._is_whole = b"", io.BytesIO(), False
        callbacks: Any = {
            "on_header_value": self._add_to_headers,
            "on_header_end": lambda: self._add_to_headers(b"\n", 0, 1),
            "on_headers_finished": self._begin_field,
            "on_part_data": lambda data, start, end: self._content.write(memoryview(data)[start:end]),
            "on_end": lambda: setattr(self, "_is_whole", True),
        }
        try:
            self._parser = MultipartParser(parse_options_header(content_type)[1][b"boundary"], callbacks)
        except (KeyError, FormParserError):
            raise _bad("has no usable boundary in its Content-Type") from None

    def append(self, chunk: bytes) -> None:
        try:
            self._parser.write(chunk)
        except FormParserError:
            raise _bad("is malformed") from None

    def take(self) -> tuple[bytes, dict[str, bytes]]:
        """The JSON, and the other fields by name."""
        if not self._is_whole or "request" not in self._fields:
            raise _bad("needs a field named request, with the JSON" if self._is_whole else "ends too early")
        fields = {name: content.getvalue() for name, content in self._fields.items()}
        self.clear()
        return fields.pop("request"), fields

    def clear(self) -> None:
        self._fields, self._content = {}, io.BytesIO()

    def _add_to_headers(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]
        if len(self._headers) > _MOST_HEADER_BYTES:
            raise _bad("has a field whose headers are too long")

    def _begin_field(self) -> None:
        values = [parse_options_header(value) for value in self._headers.split(b"\n")]
        names = [
            options[b"name"].decode(errors="replace")
            for kind, options in values
            if kind == b"form-data" and b"name" in options
        ]
        if not names or names[0] in self._fields or len(self._fields) == _MOST_FIELDS:
            raise _bad(f"needs a different name for each field, and may have {_MOST_FIELDS}")
        self._headers, self._content = b"", self._fields.setdefault(names[0], io.BytesIO())


def _bad(problem: str) -> ApiError:
    return ApiError(400, f"The multipart form {problem}.", kind="Bad Request")
