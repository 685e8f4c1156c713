"""Reads a JSON body without stalling other streams.

FastAPI would parse it on the event loop and keep it until the response ends. And any JSON parser holds the
interpreter lock throughout, so long base64 strings are lifted out first, and stay views of the body.
"""

import re
import secrets
from typing import Any

from fastapi import Request
from pydantic_core import from_json

from intarsia.server.errors import ApiError
from intarsia.serving.tensors import Base64

MAX_BODY_BYTES = 2**30
_WINDOW = 2**20  # bytes searched while holding the lock
_TENSOR_FIELDS = ("prompt_embeds", "data", "image_embeds", "image_positions")
_BASE64_START = re.compile(rb'"[A-Za-z0-9+/]{4096}')


async def read_body(request: Request) -> list[bytes]:
    chunks, size = [], int(request.headers.get("content-length", 0))
    if size <= MAX_BODY_BYTES:
        size = 0
        async for chunk in request.stream():
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_BODY_BYTES:
                break
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is larger than {MAX_BODY_BYTES} bytes; send it in several requests.")
    return chunks


def parse_json(chunks: list[bytes]) -> Any:
    """Empties `chunks`. A long string in a tensor field comes back as `Base64`."""
    raw = b"".join(chunks).removeprefix(b"\xef\xbb\xbf")
    chunks.clear()
    rest, lifted = _lift_base64(raw)
    if lifted:
        try:
            content = _put_back(from_json(rest), lifted)
            if not lifted:
                return content
        except ValueError:
            pass
    # What looked like a tensor was elsewhere, as inside a text, or the body is at fault.
    try:
        return from_json(raw, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", kind="Bad Request") from None


def _lift_base64(raw: bytes) -> tuple[bytes, dict[str, Base64]]:
    kept, lifted, copied, at = [], {}, 0, 0
    while at < len(raw):
        if not (found := _BASE64_START.search(raw, at, at + _WINDOW + 4096)):
            at += _WINDOW
            continue
        start, at = found.start() + 1, _find(raw, b'"', found.end(), len(raw))
        if at < len(raw) and _find(raw, b"\\", start, at) == at:  # escapes need the real parser
            lifted[name := secrets.token_hex(16)] = Base64(memoryview(raw)[start:at])
            kept += [raw[copied:start], name.encode()]
            copied = at
        at += 1
    return b"".join([*kept, raw[copied:]]), lifted


def _find(raw: bytes, byte: bytes, start: int, end: int) -> int:
    places = (raw.find(byte, at, min(at + _WINDOW, end)) for at in range(start, end, _WINDOW))
    return next((place for place in places if place >= 0), end)


def _put_back(value: Any, lifted: dict[str, Base64], in_tensor_field: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _put_back(item, lifted, key in _TENSOR_FIELDS) for key, item in value.items()}
    if isinstance(value, list):
        return [_put_back(item, lifted, in_tensor_field) for item in value]
    return lifted.pop(value, value) if in_tensor_field and isinstance(value, str) else value
