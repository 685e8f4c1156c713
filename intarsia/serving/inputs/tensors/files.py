"""Parses tensor files without torch, and without running or trusting anything in them.

Each parser returns a view of the payload, whatever shape it declares. Nothing of that shape is allocated until the
caller has checked it.
"""

import json
import math
import re
from collections.abc import Callable

import numpy as np

from intarsia.formats import torch_file
from intarsia.formats.types import SAFETENSORS_TYPES, FormatError, element_type

FORMAT_NAMES = "torch.save, .npy or safetensors"

_NPY_MAGIC = b"\x93NUMPY"
_NPY_HEADER_START_BY_VERSION = {b"\1\0": 10, b"\2\0": 12, b"\3\0": 12}
_MAX_NPY_HEADER_END = 2**14
_MAX_SAFETENSORS_HEADER_BYTES = 2**20


def read_tensor_file(data: bytes) -> np.ndarray:
    detected = _detect_format(data)
    if detected is None:
        raise FormatError(f"holds {len(data)} bytes of no known format; expected a {FORMAT_NAMES} file")
    format_name, parse = detected
    try:
        return parse(data)
    except FormatError:
        raise
    except Exception:  # Parsers fail in many ways on damaged input, and their messages may quote it.
        raise FormatError(f"is a damaged {format_name} file of {len(data)} bytes; expected a whole one") from None


def is_tensor_file(head: bytes) -> bool:
    return _detect_format(head) is not None


def _detect_format(data: bytes) -> tuple[str, Callable[[bytes], np.ndarray]] | None:
    if data.startswith(_NPY_MAGIC):
        return ".npy", _parse_npy
    if data[8:9] == b"{" and int.from_bytes(data[:8], "little") < 2**32:
        return "safetensors", _parse_safetensors
    if data.startswith((b"PK", b"\x80")):  # These begin a zip archive and a bare pickle.
        return "torch.save", torch_file.read
    return None


def _parse_npy(data: bytes) -> np.ndarray:
    # NumPy's own reader hands the header to Python's compiler, whose warnings would quote it in the log.
    header_start = _NPY_HEADER_START_BY_VERSION[data[6:8]]
    body_start = header_start + int.from_bytes(data[8:header_start], "little")
    header = data[header_start : min(body_start, _MAX_NPY_HEADER_END)].decode("latin-1")

    type_code = _npy_header_value(header, "descr", r"""['"]?([^'"]{1,16})""")
    fortran_order = _npy_header_value(header, "fortran_order", "(True|False)")
    sizes = _npy_header_value(header, "shape", r"\(([\d\s,L]{0,512})\)")

    dtype = _npy_dtype(type_code)
    shape = [int(size) for size in re.findall(r"\d+", sizes)]
    values = np.frombuffer(data, dtype, count=math.prod(shape), offset=body_start)
    return values.reshape(shape, order="F" if fortran_order == "True" else "C")


def _npy_header_value(header: str, key: str, pattern: str) -> str:
    [value] = re.findall(rf"""['"]{key}['"]\s*:\s*{pattern}""", header)
    return value


def _npy_dtype(type_code: str) -> np.dtype:
    if not re.fullmatch(r"[<>|=]?([biuc]\d\d?|f(2|4|8|16)|V2)", type_code):
        found = "objects" if type_code.endswith("O") else "another element type"
        raise FormatError(f"is a .npy file of {found}; expected floats (send 8-bit ones as safetensors)")
    if type_code.endswith("V2"):  # NumPy has no code for JAX's bfloat16, and saves it as two raw bytes.
        return element_type("bfloat16")
    return np.dtype(type_code)


def _parse_safetensors(data: bytes) -> np.ndarray:
    # The safetensors library would copy every tensor while holding the interpreter lock.
    body_start = 8 + int.from_bytes(data[:8], "little")
    if body_start > _MAX_SAFETENSORS_HEADER_BYTES:
        raise FormatError(f"is a safetensors file with a header of {body_start} bytes; expected that of one tensor")
    header = json.loads(data[8:body_start])
    tensors = [entry for name, entry in header.items() if name != "__metadata__"]
    if len(tensors) != 1:
        raise FormatError(f"is a safetensors file of {len(tensors)} tensors; expected exactly one")

    [tensor] = tensors
    if tensor["data_offsets"] != [0, len(data) - body_start] or min(tensor["shape"], default=0) < 0:
        raise ValueError("the tensor does not fill the file")
    dtype = element_type(SAFETENSORS_TYPES.get(tensor["dtype"], tensor["dtype"]))
    return np.frombuffer(memoryview(data)[body_start:], dtype).reshape(tensor["shape"])
