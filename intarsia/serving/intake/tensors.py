"""Reads tensors as clients send them, without torch, and without running or trusting anything in them.

The readers give views of the payload, whatever shape it declares. Nothing of that shape is allocated until the
caller has checked it.
"""

import io
import json
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pybase64

from intarsia.formats import torch_file
from intarsia.formats.types import SAFETENSORS_TYPES, FormatError, element_type
from intarsia.serving.errors import InputError

# The keys of a request under which a string is a file.
TENSOR_FIELDS = ("prompt_embeds", "data", "image_embeds", "image_positions")
_NPY_MAGIC = b"\x93NUMPY"
_NPY_KEYS = (
    ("descr", r"""['"]?([^'"]{1,16})"""),
    ("fortran_order", "(True|False)"),
    ("shape", r"\(([\d\s,L]{0,512})\)"),
)
_TO_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_MAX_HEADER_BYTES = 2**20
_FORMATS = "torch.save, .npy or safetensors"


@dataclass(frozen=True)
class Base64:
    """Base64 text that is still a part of a larger buffer."""

    text: memoryview


def to_array(value: Any, field: str) -> np.ndarray:
    """From a file's bytes, their base64, or an array of NumPy, JAX or torch on any device."""
    if isinstance(value, str | Base64):
        value = decode_base64(value, field)
    try:
        if isinstance(value, bytes | bytearray):
            return _from_file(bytes(value))
        return _from_torch(value) if hasattr(value, "detach") else _from_array(value)
    except FormatError as error:
        raise InputError(f"{field} {error}.", field) from None


def to_file(rows: Any) -> bytes:
    """As safetensors, which has bfloat16."""
    if str(getattr(rows, "dtype", "")) == "torch.bfloat16":
        rows = _from_torch(rows).astype(element_type("bfloat16"))
    array = to_array(rows, "The array")
    array = (
        array.astype(array.dtype.newbyteorder("<"), order="C", copy=False) if array.dtype.byteorder == ">" else array
    )
    code = next((code for code, name in SAFETENSORS_TYPES.items() if name == array.dtype.name), None)
    if code is None:
        raise InputError(f"The array has the element type {array.dtype.name}; expected numbers.")
    header = json.dumps({"rows": {"dtype": code, "shape": array.shape, "data_offsets": [0, array.nbytes]}}).encode()
    header += b" " * (-len(header) % 8)
    return b"".join([len(header).to_bytes(8, "little"), header, array.ravel().view(np.uint8).data])


def to_npy_text(array: np.ndarray) -> str:
    np.save(file := io.BytesIO(), array)
    return pybase64.b64encode_as_string(file.getbuffer())


def decode_base64(given: str | Base64, field: str, of: str = f"a {_FORMATS} file") -> bytes:
    text = given.text if isinstance(given, Base64) else given.encode("ascii", "replace")
    try:
        return pybase64.b64decode(text, validate=True)
    except ValueError:
        pass
    # Tools wrap lines, browsers add a data: prefix, and URLs use another alphabet and no padding.
    text = bytes(text)
    if text[:64].lstrip().lower().startswith(b"data:"):
        text = text.partition(b",")[2]
    try:
        bare = text.translate(_TO_STANDARD_ALPHABET, b" \t\r\n").rstrip(b"=")
        return pybase64.b64decode(bare + b"=" * (-len(bare) % 4), validate=True)
    except ValueError:
        raise InputError(f"{field} is not valid base64; expected the base64 of {of}.", field) from None


def _from_file(data: bytes) -> np.ndarray:
    if data.startswith(_NPY_MAGIC):
        kind, read = ".npy", _from_npy
    elif data[8:9] == b"{" and int.from_bytes(data[:8], "little") < 2**32:
        kind, read = "safetensors", _from_safetensors
    elif data.startswith((b"PK", b"\x80")):
        kind, read = "torch.save", torch_file.read
    else:
        raise FormatError(f"holds {len(data)} bytes of no known format; expected a {_FORMATS} file")
    try:
        return read(data)
    except FormatError:
        raise
    except Exception:  # parsers fail in many ways on damaged input, and their messages may quote it
        raise FormatError(f"is a damaged {kind} file of {len(data)} bytes; expected a whole one") from None


def _from_npy(data: bytes) -> np.ndarray:
    """Not with NumPy's reader, which hands the header to Python's compiler, whose warnings quote it in the log."""
    start = {b"\1\0": 10, b"\2\0": 12, b"\3\0": 12}[data[6:8]]
    body = start + int.from_bytes(data[8:start], "little")
    header = data[start : min(body, 2**14)].decode("latin-1")
    [kind], [order], [sizes] = (re.findall(rf"""['"]{key}['"]\s*:\s*{value}""", header) for key, value in _NPY_KEYS)
    if not re.fullmatch(r"[<>|=]?([biuc]\d\d?|f(2|4|8|16)|V2)", kind):
        found = "objects" if kind.endswith("O") else "another element type"
        raise FormatError(f"is a .npy file of {found}; expected floats (send 8-bit ones as safetensors)")
    # V2 is how NumPy saves JAX's bfloat16, for which it has no code.
    dtype = element_type("bfloat16") if kind.endswith("V2") else np.dtype(kind)
    shape = [int(size) for size in re.findall(r"\d+", sizes)]
    return np.frombuffer(data, dtype, math.prod(shape), body).reshape(shape, order="F" if order == "True" else "C")


def _from_safetensors(data: bytes) -> np.ndarray:
    """Not through the library, which copies every tensor while holding the interpreter lock."""
    body = 8 + int.from_bytes(data[:8], "little")
    if body > _MAX_HEADER_BYTES:
        raise FormatError(f"is a safetensors file with a header of {body} bytes; expected that of one tensor")
    tensors = [entry for name, entry in json.loads(data[8:body]).items() if name != "__metadata__"]
    if len(tensors) != 1:
        raise FormatError(f"is a safetensors file of {len(tensors)} tensors; expected exactly one")
    [tensor] = tensors
    if tensor["data_offsets"] != [0, len(data) - body] or min(tensor["shape"], default=0) < 0:
        raise ValueError("the tensor does not fill the file")
    dtype = element_type(SAFETENSORS_TYPES.get(tensor["dtype"], tensor["dtype"]))
    return np.frombuffer(memoryview(data)[body:], dtype).reshape(tensor["shape"])


def _from_torch(tensor: Any) -> np.ndarray:
    if str(tensor.layout) != "torch.strided":
        raise FormatError(torch_file.SPARSE)
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        raise FormatError(torch_file.NOT_PLAIN)
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    # NumPy lacks torch's narrow floats, and float32 holds each of them exactly.
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()


def _from_array(value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        array = np.asarray(None)
    if array.dtype == object:
        raise FormatError(f"is a {type(value).__name__} that makes no array; expected a NumPy, JAX or torch tensor")
    return array
