"""Parses a JSON body without stalling other threads.

Any JSON parser holds the GIL for as long as it runs. So long base64 strings are swapped for short placeholders before
parsing, and come back afterwards as views of the body.
"""

import codecs
import json
import re
import secrets
from collections.abc import Callable
from functools import partial
from itertools import chain
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from typing import Any

from pydantic_core import from_json

from intarsia.server.http.errors import ApiError, compressed_body, malformed_body
from intarsia.serving.inputs.tensors.conversion import STEERING_ROWS, TENSOR_FIELDS, Base64

MAX_VALUES = 2**24
_MOST_VALUES_AT_ONCE = 2**19  # This many take a native parser some tens of milliseconds.
_DEEPEST = 200
_SURROGATE = re.compile("[\ud800-\udfff]")
GZIP_MAGIC = b"\x1f\x8b"

# Searches go window by window, so that none holds the GIL for long.
_WINDOW = 2**20
_MIN_BASE64_LENGTH = 4096
_BASE64_START = re.compile(rb'"[A-Za-z0-9+/]{%d}' % _MIN_BASE64_LENGTH)
# These fields hold the queries and the documents of a request for scores.
PAIR_FIELDS = ("query", "queries", "documents", "items", "text_1", "text_2", "data_1", "data_2")
_KEYS_ABOVE_TENSORS = (
    *PAIR_FIELDS,
    "body",
    "prompt_embeds",
    "prompt_parts",
    "system",
    "messages",
    "content",
    "image_embeds",
    "video_embeds",
    "input_audio",
    "audio_embeds",
    "sampling_params",
    "steering",
    "input",
    "output",
)


def parse_json(chunks: list[bytes], note_size: Callable[[int], None] = lambda size: None) -> Any:
    """Parses the JSON in `chunks`, and empties that list.

    A long string in a tensor field comes back as `Base64`, and `note_size` is told the size of the rest.
    """
    raw = b"".join(chunks).removeprefix(codecs.BOM_UTF8)
    chunks.clear()
    if raw.startswith(GZIP_MAGIC):
        raise compressed_body("gzip")

    shortened, extracted = _extract_base64(raw)
    # Once parsed, a value takes up to 30 times the memory of its text.
    value_count = _estimate_value_count(shortened)
    if value_count > MAX_VALUES:
        raise ApiError(413, f"The body has more than {MAX_VALUES} values; send rows as base64, or split the request.")
    load = _load_in_python if value_count > _MOST_VALUES_AT_ONCE else partial(from_json, cache_strings="keys")

    if extracted:
        try:
            content = map_tensor_fields(load(shortened), lambda text: extracted.pop(text, text))
            if not extracted:  # Every placeholder was in a tensor field.
                note_size(len(shortened))
                return content
        except ValueError:
            pass

    # Nothing was extracted, or what looked like a tensor was something else, such as text, or the JSON is invalid.
    note_size(len(raw))
    try:
        return load(raw)
    except ValueError as error:
        raise malformed_body(f"The body is not valid JSON: {error}.") from None


def map_tensor_fields(value: Any, replace: Callable[[str], Any], key: str = "body") -> Any:
    """Applies `replace` to each string in a tensor field.

    It follows only the keys that can lead to a tensor, since a schema or a tool may use the same field names.
    """
    if isinstance(value, dict) and value.get("type") == "tool_use":  # Its `input` has a call's arguments.
        return value
    if isinstance(value, dict) and key == "steering" and isinstance(value.get(STEERING_ROWS), str):
        return value | {STEERING_ROWS: replace(value[STEERING_ROWS])}
    if isinstance(value, dict) and key in _KEYS_ABOVE_TENSORS:
        return {name: map_tensor_fields(item, replace, name) for name, item in value.items()}
    if isinstance(value, list) and key in _KEYS_ABOVE_TENSORS:
        return [map_tensor_fields(item, replace, key) for item in value]
    if isinstance(value, str) and key in TENSOR_FIELDS:
        return replace(value)
    return value


def _load_in_python(raw: bytes) -> Any:
    """Parses JSON in pure Python, which takes thirty times as long but gives other threads their turns."""
    decoder: Any = json.JSONDecoder()
    decoder.scan_once = py_make_scanner(decoder)
    try:
        content = decoder.decode(raw.decode())
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    _check_as_pydantic(content, depth=0)
    return content


def _check_as_pydantic(value: Any, depth: int) -> None:
    """Refuses deep nesting and lone surrogates, which Python's parser takes but which could not be written back."""
    if depth > _DEEPEST:
        raise ValueError("it is nested too deeply")
    if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
        raise ValueError("it has a lone surrogate")
    if isinstance(value, dict | list):
        items = chain(value, value.values()) if isinstance(value, dict) else value
        for item in items:
            _check_as_pydantic(item, depth + 1)


def _extract_base64(raw: bytes) -> tuple[bytes, dict[str, Base64]]:
    """Returns the JSON with a random placeholder for each long base64 string, and those strings by placeholder."""
    segments = []
    extracted = {}
    copied_until = 0
    cursor = 0
    while cursor < len(raw):
        match = _BASE64_START.search(raw, cursor, cursor + _WINDOW + _MIN_BASE64_LENGTH)
        if not match:
            cursor += _WINDOW
            continue
        start = match.start() + 1  # This skips the opening quote.
        end = _find(raw, b'"', match.end(), len(raw))
        if end is None:
            break
        has_escapes = _find(raw, b"\\", start, end) is not None
        if not has_escapes:  # Escapes need the real parser.
            placeholder = secrets.token_hex(16)
            extracted[placeholder] = Base64(memoryview(raw)[start:end])
            segments.append(raw[copied_until:start])
            segments.append(placeholder.encode())
            copied_until = end
        cursor = end + 1
    segments.append(raw[copied_until:])
    return b"".join(segments), extracted


def _find(raw: bytes, byte: bytes, start: int, end: int) -> int | None:
    for window_start in range(start, end, _WINDOW):
        index = raw.find(byte, window_start, min(window_start + _WINDOW, end))
        if index >= 0:
            return index
    return None


def _estimate_value_count(raw: bytes) -> int:
    """Counts the commas and opening brackets, since every value inside a list or an object follows one."""
    count = 0
    for window_start in range(0, len(raw), _WINDOW):
        for mark in b",[{":
            count += raw.count(mark, window_start, window_start + _WINDOW)
    return count
