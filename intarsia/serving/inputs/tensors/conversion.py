"""Converts between NumPy arrays and tensors as clients send them: arrays of any library, files, or files in base64."""

import io
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from intarsia.formats import torch_file
from intarsia.formats.types import SAFETENSORS_TYPES, FormatError, element_type
from intarsia.serving.inputs.tensors.files import FORMAT_NAMES, read_tensor_file
from intarsia.serving.types.errors import InputError

# Under these keys of a request, a string is a file in base64.
TENSOR_FIELDS = (
    "prompt_embeds",
    "data",
    "image_embeds",
    "image_positions",
    "video_embeds",
    "video_positions",
    "audio_embeds",
    "keys",
    "values",
)
STEERING_ROWS = "rows"  # Under this key, a string is such a file only within steering.

_TO_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_SAFETENSORS_CODES = {name: code for code, name in SAFETENSORS_TYPES.items()}


@dataclass(frozen=True)
class Base64:
    """Holds base64 text that has not been copied out of a larger buffer."""

    text: memoryview

    def __reduce__(self) -> tuple[Any, ...]:
        return _base64_of, (bytes(self.text),)


def _base64_of(text: bytes) -> Base64:
    return Base64(memoryview(text))


def to_array(value: Any, field: str) -> np.ndarray:
    """Reads a file's bytes, their base64, or an array of NumPy, JAX or torch on any device.

    A file gives a view of its payload, so check the shape before copying.
    """
    if isinstance(value, str | Base64):
        value = decode_base64(value, field)
    try:
        if isinstance(value, bytes | bytearray):
            return read_tensor_file(bytes(value))
        if hasattr(value, "detach"):
            return _from_torch(value)
        return _from_array_like(value)
    except FormatError as error:
        raise InputError(f"{field} {error}.", field) from None


def is_array_of_numbers(value: Any) -> bool:
    """Returns True for integers or floats in an array of NumPy, JAX or torch, and reads none of them."""
    return is_array_of_rows(value) or "int" in _type_name(value)


def is_array_of_rows(value: Any) -> bool:
    return "float" in _type_name(value)


def _type_name(value: Any) -> str:
    """Returns the name of an array's element type, or an empty text for anything else."""
    return str(getattr(value, "dtype", "")) if getattr(value, "ndim", 0) else ""


def to_file(rows: Any) -> bytes:
    """Writes an array as safetensors, which has bfloat16 where .npy does not."""
    if str(getattr(rows, "dtype", "")) == "torch.bfloat16":
        rows = _from_torch(rows).astype(element_type("bfloat16"))
    array = to_array(rows, "The array")
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"), order="C", copy=False)
    code = _SAFETENSORS_CODES.get(array.dtype.name)
    if code is None:
        raise InputError(f"The array has the element type {array.dtype.name}; expected numbers.")

    entry = {"dtype": code, "shape": array.shape, "data_offsets": [0, array.nbytes]}
    header = json.dumps({"rows": entry}).encode()
    header += b" " * (-len(header) % 8)  # The padding aligns the body.
    body = array.ravel().view(np.uint8).data
    return b"".join([len(header).to_bytes(8, "little"), header, body])


def to_npy_text(array: np.ndarray) -> str:
    """Writes an array as the base64 of a .npy file."""
    file = io.BytesIO()
    np.save(file, array)
    return encode_base64(file.getbuffer())


def encode_base64(content: bytes | memoryview) -> str:
    import pybase64  # It is imported here, so that an engine that is given only arrays runs without it.

    return pybase64.b64encode_as_string(content)


def decode_base64(given: str | Base64, field: str, of: str = f"a {FORMAT_NAMES} file") -> bytes:
    """Decodes base64 in any common dialect. `of` names the expected content in the error."""
    import pybase64

    text = given.text if isinstance(given, Base64) else given.encode("ascii", "replace")
    try:
        return pybase64.b64decode(text, validate=True)
    except ValueError:
        pass
    try:
        return pybase64.b64decode(_to_standard_base64(bytes(text)), validate=True)
    except ValueError:
        raise InputError(f"{field} is not valid base64; expected the base64 of {of}.", field) from None


def _to_standard_base64(text: bytes) -> bytes:
    # Tools wrap lines, browsers add a data: prefix, and URLs use another alphabet and no padding.
    if text[:64].lstrip().lower().startswith(b"data:"):
        text = text.partition(b",")[2]
    unpadded = text.translate(_TO_STANDARD_ALPHABET, delete=b" \t\r\n").rstrip(b"=")
    return unpadded + b"=" * (-len(unpadded) % 4)


def _from_torch(tensor: Any) -> np.ndarray:
    if str(tensor.layout) != "torch.strided":
        raise FormatError(torch_file.SPARSE)
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        raise FormatError(torch_file.NOT_PLAIN)
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()  # NumPy lacks torch's narrow floats, and float32 holds each of them exactly.
    return tensor.numpy()


def _from_array_like(value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        array = None
    if array is None or array.dtype == object:
        raise FormatError(f"is a {type(value).__name__} that makes no array; expected a NumPy, JAX or torch tensor")
    return array
