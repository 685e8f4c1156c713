"""Helpers for sending rows to a server and reading them back. Importing this loads neither JAX nor torch."""

import json
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pybase64

from intarsia.serving.intake.tensors import TENSOR_FIELDS, to_array, to_file

__all__ = ["decode_rows", "encode_rows", "json_body", "multipart_body"]


def encode_rows(rows: Any) -> str:
    """A NumPy, JAX or torch array as the text that a JSON field takes. It keeps its type, bfloat16 included."""
    return pybase64.b64encode_as_string(to_file(rows))


def decode_rows(text: str) -> np.ndarray:
    """The array in a response's `hidden_states` or `embeds`."""
    return to_array(text, "The text").copy()


def json_body(body: Mapping[str, Any]) -> dict[str, Any]:
    """The body with each array and each `bytes` in it encoded."""
    return _replaced(body, pybase64.b64encode_as_string)


def multipart_body(body: Mapping[str, Any]) -> tuple[bytes, dict[str, str]]:
    """The content and headers of a request that carries the body's arrays and `bytes` raw."""
    fields: dict[str, bytes] = {}

    def attach(content: bytes) -> str:
        fields[name := str(len(fields))] = content
        return f"attachment:{name}"

    request, boundary = json.dumps(_replaced(body, attach)).encode(), secrets.token_hex(24)
    pieces = []
    for name, content in {"request": request, **fields}.items():
        pieces += [f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n'.encode(), content, b"\r\n"]
    return b"".join([*pieces, f"--{boundary}--\r\n".encode()]), {
        "Content-Type": f"multipart/form-data; boundary={boundary}"
    }


def _replaced(value: Any, by: Callable[[bytes], str], key: str = "") -> Any:
    if isinstance(value, Mapping):
        return {name: _replaced(item, by, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(item, by, key) for item in value]
    if isinstance(value, bytes):
        return by(value)
    if not hasattr(value, "shape"):
        return value
    return by(to_file(value)) if key in TENSOR_FIELDS and value.shape else value.tolist()  # such as token ids
