"""Helps to send rows to a server and to read them back. Importing this loads neither JAX nor torch."""

import json
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from intarsia.serving.inputs.tensors.conversion import STEERING_ROWS, TENSOR_FIELDS, encode_base64, to_array, to_file

__all__ = ["decode_rows", "encode_rows", "json_body", "multipart_body"]


def encode_rows(rows: Any) -> str:
    """Encodes an array for a JSON field such as `prompt_embeds`.

    Args:
        rows: A NumPy, JAX or torch array, on any device.

    Returns:
        The base64 of a safetensors file. It keeps the array's shape and element type, bfloat16 included.

    Raises:
        InputError: If `rows` is not an array of numbers.
    """
    return encode_base64(to_file(rows))


def decode_rows(text: str) -> np.ndarray:
    """Decodes an array that a server has sent, such as a response's `hidden_states` or `embeds`.

    Args:
        text: The base64 of a .npy, safetensors or `torch.save` file.

    Returns:
        A writable NumPy array.

    Raises:
        InputError: If `text` is not base64, or holds no such file.
    """
    return to_array(text, "The text").copy()


def json_body(body: Mapping[str, Any]) -> dict[str, Any]:
    """Makes a request that holds arrays and `bytes` fit to be sent as JSON.

    Args:
        body: The request's fields. Arrays and `bytes` may be at any depth.

    Returns:
        A copy in which `bytes` are base64, and so are the arrays under `prompt_embeds`, `data`, `image_embeds`,
        `image_positions`, `video_embeds`, `video_positions`, `audio_embeds`, `keys` and `values`, and the `rows` of
        `steering`. Any other array, such as one of token ids or a hook's argument, becomes a list.

    Raises:
        InputError: If an array under one of those keys does not hold numbers.
    """
    return _replace_binary(body, encode_base64)


def multipart_body(body: Mapping[str, Any]) -> tuple[bytes, dict[str, str]]:
    """Makes a multipart request that carries arrays and `bytes` raw, which saves the time and size of base64.

    Args:
        body: The request's fields, as for `json_body`. What that would turn into base64 becomes an attachment.

    Returns:
        The content and the headers to post, as in `httpx.post(url, content=content, headers=headers)`.

    Raises:
        InputError: If an array that is to be attached does not hold numbers.
        TypeError: If another value cannot be written as JSON.
    """
    attachments: dict[str, bytes] = {}

    def attach(content: bytes) -> str:
        name = str(len(attachments))
        attachments[name] = content
        return f"attachment:{name}"

    request = json.dumps(_replace_binary(body, attach)).encode()
    fields = {"request": request, **attachments}

    boundary = secrets.token_hex(24)
    segments = []
    for name, content in fields.items():
        field_header = f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n'
        segments += [field_header.encode(), content, b"\r\n"]
    segments.append(f"--{boundary}--\r\n".encode())

    headers = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
    return b"".join(segments), headers


def _key_within(outer: str, name: str) -> str:
    """Returns the key by which a dict's item is treated. Hooks and their arguments may have any names."""
    if outer == "hooks":
        return outer
    return "data" if (outer, name) == ("steering", STEERING_ROWS) else name


def _replace_binary(value: Any, as_text: Callable[[bytes], str], key: str = "") -> Any:
    """Copies a value, with `as_text` applied to its bytes and tensors. `key` is the dict key that it stands under."""
    if isinstance(value, Mapping):
        return {name: _replace_binary(item, as_text, _key_within(key, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_binary(item, as_text, key) for item in value]
    if isinstance(value, bytes):
        return as_text(value)
    if not hasattr(value, "shape"):
        return value
    if key in TENSOR_FIELDS and value.shape:
        return as_text(to_file(value))
    return value.tolist()  # This is a scalar, or an array that the server wants as a list, such as token ids.
