"""Receives a request's body, as JSON or as a multipart form.

FastAPI's own body handling would parse on the event loop, which stalls other streams, and would keep the body until
the response ends.
"""

import re
from collections.abc import Container
from contextlib import suppress
from typing import Any

from fastapi import Request
from pydantic_core import from_json

from intarsia.server.admission import Claim
from intarsia.server.errors import ApiError, compressed_body, malformed_body
from intarsia.server.json_parser import map_tensor_fields, parse_json
from intarsia.server.multipart import Form

MAX_BODY_BYTES = 2**30
_COMPRESSIONS = re.compile(r"\b(gzip|deflate|br|zstd|compress)\b", re.IGNORECASE)
_ATTACHMENT_PREFIX = "attachment:"
_LONGEST_SCALAR = 64

# A body that has arrived but is not parsed yet: the chunks of its JSON, or a multipart form.
RawBody = list[bytes] | Form


async def read_body(request: Request, claim: Claim) -> RawBody:
    if compression := _COMPRESSIONS.search(request.headers.get("content-encoding", "")):
        raise compressed_body(compression[1])

    # Refuse a declared size that cannot fit at once, but reserve only what has arrived.
    # That way, a client that never sends its body holds nothing.
    declared_size = int(request.headers.get("content-length", 0))
    _reserve(claim, declared_size)
    _reserve(claim, 0)

    content_type = request.headers.get("content-type", "")
    is_multipart = content_type.lower().startswith("multipart/form-data")
    received: RawBody = Form(content_type) if is_multipart else []
    size = 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            _reserve(claim, size)
            received.append(chunk)
    except BaseException:
        received.clear()  # or the traceback would keep the bytes until the next garbage collection
        raise
    return received


def parse(received: RawBody) -> Any:
    """Empties `received`, and returns the request as JSON values."""
    if isinstance(received, Form):
        return _parse_form(received)
    return parse_json(received)


def parse_upload(received: RawBody, declared: Container[str]) -> dict[str, Any]:
    """Empties `received`, and returns a form's fields: `file` as bytes, and the rest as text.

    Validation converts the declared ones. Any other is read as JSON if it can be, to see whether it changes anything.
    """
    if not isinstance(received, Form):
        raise malformed_body("The body must be a multipart form, with the audio in the field file.")
    fields: dict[str, Any] = {}
    for name, content in received.take_fields().items():
        name = name.removesuffix("[]")
        fields[name] = content if name == "file" else content.decode(errors="replace") or None
        if name not in declared:
            with suppress(ValueError):
                fields[name] = from_json(content[:_LONGEST_SCALAR])
    return fields


def _reserve(claim: Claim, size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is larger than {MAX_BODY_BYTES} bytes; send it in several requests.")
    claim(1, size)


def _parse_form(form: Form) -> Any:
    """Replaces each tensor that is given as "attachment:NAME" with the bytes of the form's field NAME."""
    request_json, attachments = form.take()

    def resolve(text: str) -> str | bytes:
        if not text.startswith(_ATTACHMENT_PREFIX):
            return text
        name = text.removeprefix(_ATTACHMENT_PREFIX)
        if name not in attachments:
            raise malformed_body(f"The multipart form has no field named {name[:64]!r}.")
        return attachments[name]

    return map_tensor_fields(parse_json([request_json]), resolve)
