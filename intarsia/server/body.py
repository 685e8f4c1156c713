"""Reads a JSON body without stalling other streams.

FastAPI would parse it on the event loop and keep it until the response ends. And any JSON parser holds the
interpreter lock throughout, so long base64 strings are lifted out first, and stay views of the body.
"""

import re
import secrets
from collections.abc import Callable
from typing import Any

from fastapi import Request
from pydantic_core import from_json

from intarsia.server.admission import Claim
from intarsia.server.errors import ApiError
from intarsia.server.multipart import Form
from intarsia.serving.intake.tensors import TENSOR_FIELDS, Base64

MAX_BODY_BYTES, MAX_VALUES = 2**30, 2**24
GZIP_START = b"\x1f\x8b"
_COMPRESSIONS = re.compile(r"\b(gzip|deflate|br|zstd|compress)\b", re.IGNORECASE)
_WINDOW = 2**20  # bytes searched while holding the lock
_WAYS = ("body", "prompt_embeds", "prompt_parts", "messages", "content", "image_embeds")
_BASE64_START = re.compile(rb'"[A-Za-z0-9+/]{4096}')


async def read_body(request: Request, claim: Claim) -> list[bytes] | Form:
    def check(size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise ApiError(413, f"The body is larger than {MAX_BODY_BYTES} bytes; send it in several requests.")
        claim(1, size)

    if compression := _COMPRESSIONS.search(request.headers.get("content-encoding", "")):
        raise _compressed(compression[1])
    # The declared size is refused at once, but not kept: a client that never sends it holds nothing.
    check(int(request.headers.get("content-length", 0)))
    check(size := 0)
    kind = request.headers.get("content-type", "")
    chunks: list[bytes] | Form = Form(kind) if kind.lower().startswith("multipart/form-data") else []
    try:
        async for chunk in request.stream():
            check(size := size + len(chunk))
            chunks.append(chunk)
    except BaseException:
        chunks.clear()  # the traceback would hold them until the garbage is collected
        raise
    return chunks


def parse(received: list[bytes] | Form) -> Any:
    if not isinstance(received, Form):
        return parse_json(received)
    request, fields = received.take()

    def attached(text: str) -> Any:
        if not text.startswith("attachment:"):
            return text
        if (name := text.removeprefix("attachment:")) not in fields:
            raise ApiError(400, f"The multipart form has no field named {name[:64]!r}.", kind="Bad Request")
        return fields[name]

    return _with_tensors(parse_json([request]), attached)


def parse_json(chunks: list[bytes]) -> Any:
    """Empties `chunks`. A long string in a tensor field comes back as `Base64`."""
    raw = b"".join(chunks).removeprefix(b"\xef\xbb\xbf")
    chunks.clear()
    if raw.startswith(GZIP_START):
        raise _compressed("gzip")
    rest, lifted = _lift_base64(raw)
    # Parsed, a value takes up to 30 times its bytes.
    if sum(rest.count(mark, at, at + _WINDOW) for at in range(0, len(rest), _WINDOW) for mark in b",[{") > MAX_VALUES:
        raise ApiError(413, f"The body has more than {MAX_VALUES} values; send rows as base64, or split the request.")
    if lifted:
        try:
            content = _with_tensors(from_json(rest), lambda name: lifted.pop(name, name))
            if not lifted:
                return content
        except ValueError:
            pass
    # What looked like a tensor was elsewhere, as inside a text, or the body is at fault.
    try:
        return from_json(raw, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", kind="Bad Request") from None


def _compressed(how: str) -> ApiError:
    return ApiError(400, f"The body is compressed ({how}), which is not supported; send it plain.", kind="Bad Request")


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


def _with_tensors(value: Any, replaced: Callable[[str], Any], key: str = "body") -> Any:
    """Follows only the keys that lead to tensors: a schema or a tool may use the same names."""
    if isinstance(value, dict) and key in _WAYS:
        return {name: _with_tensors(item, replaced, name) for name, item in value.items()}
    if isinstance(value, list) and key in _WAYS:
        return [_with_tensors(item, replaced, key) for item in value]
    return replaced(value) if key in TENSOR_FIELDS and isinstance(value, str) else value
