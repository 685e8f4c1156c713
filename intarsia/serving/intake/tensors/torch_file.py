"""Reads the one tensor in a `torch.save` file, zip or legacy.

The pickle inside is parsed as inert data. `pickle.Unpickler` is not used even with an allow-list, since a few
bytes can make it allocate gigabytes.
"""

import io
import pickletools
import re
import struct
import zipfile
import zlib
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from intarsia.serving.intake.tensors.types import TORCH_STORAGE_TYPES, FormatError, element_type

SPARSE = "is a sparse tensor; expected a dense one (call .to_dense() first)"
NOT_PLAIN = "is a quantized, nested or meta tensor; expected a plain one of floats"

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the padding that follow it
_MAX_OPCODES = 2000  # a tensor takes about 60
_LITERALS = re.compile(r"(BIN|SHORT_BIN)?(INT[12]?|LONG[14]?|FLOAT|UNICODE8?|STRING|BYTES8?)")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(frozen=True)
class _Name:
    """A global that the pickle refers to. It is never imported."""

    module: str
    name: str


@dataclass(frozen=True)
class _Call:
    """A call that the pickle asks for. It is never made."""

    function: _Name
    arguments: tuple[Any, ...]


def read(data: bytes) -> np.ndarray:
    return _read_zip(data) if data.startswith(b"PK") else _read_legacy(data)


def _read_zip(data: bytes) -> np.ndarray:
    archive = zipfile.ZipFile(io.BytesIO(data))
    records = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "data.pkl" not in records:
        raise FormatError("is a zip archive that torch.save did not write; in place of np.savez, use np.save")

    def record(name: str) -> memoryview:
        entry = records[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise FormatError("is a compressed archive; expected it uncompressed, as torch.save writes it")
        # A view, since `archive.read` would copy it while holding the interpreter lock.
        start = entry.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(data, entry.header_offset))
        content = memoryview(data)[start : start + entry.file_size]
        if entry.CRC not in (0, zlib.crc32(content)):  # torch can be told to write no checksums
            raise ValueError("a wrong checksum")
        return content

    tensor = _find_tensor(_parse(io.BytesIO(record("data.pkl"))))
    if "byteorder" in records and record("byteorder") != b"little":
        raise FormatError("was saved on a big-endian machine; expected little-endian (or send a .npy file)")
    return _view(tensor, record(f"data/{tensor.arguments[0][2]}"))


def _read_legacy(data: bytes) -> np.ndarray:
    """Five pickles (magic, version, platform, the object, storage keys), then each storage after its length."""
    file = io.BytesIO(data)
    if _parse(file) != _LEGACY_MAGIC:
        raise FormatError("is a plain pickle; expected what torch.save, np.save or safetensors writes")
    _, _, saved, keys = (_parse(file) for _ in range(4))
    tensor = _find_tensor(saved)
    _, storage_type, key, _, length = tensor.arguments[0][:5]
    size = length * _storage_type(storage_type).itemsize
    if keys != [key] or int.from_bytes(file.read(8), "little") != length or file.tell() + size > len(data):
        raise ValueError("the storage is not the one that the tensor names")
    return _view(tensor, memoryview(data)[file.tell() :][:size])


def _find_tensor(saved: Any) -> _Call:
    """Looks through parameters, subclasses and device wrappers to the plain tensor."""
    while isinstance(saved, _Call) and saved.function.module in ("torch._utils", "torch._tensor"):
        name, arguments = saved.function.name, saved.arguments
        if name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return saved
        if name in (
            "_rebuild_parameter",
            "_rebuild_parameter_with_state",
            "_rebuild_device_tensor_from_cpu_tensor",
        ):
            saved = arguments[0]
        elif name == "_rebuild_from_type_v2":
            saved = _Call(arguments[0], arguments[2])
        elif name == "_rebuild_sparse_tensor":
            raise FormatError(SPARSE)
        else:
            raise FormatError(NOT_PLAIN)
    kind = "an object" if isinstance(saved, _Call | _Name) else f"a {type(saved).__name__}"
    raise FormatError(f"holds {kind}; expected one tensor, saved by itself")


def _storage_type(storage: _Name) -> np.dtype:
    return element_type(TORCH_STORAGE_TYPES[storage.name])


def _view(tensor: _Call, storage: memoryview) -> np.ndarray:
    reference, offset, shape, strides, _requires_grad, _hooks, *rest = tensor.arguments
    dtype = element_type(rest.pop(0).name) if tensor.function.name.endswith("v3") else _storage_type(reference[1])
    if any(rest):
        raise FormatError("is a lazily negated or conjugated view; expected a plain tensor (save its .clone())")
    if len(shape) != len(strides) or not all(type(n) is int and n >= 0 for n in (offset, *shape, *strides)):
        raise ValueError("not a strided layout")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if 0 in shape:
        return np.empty(shape, dtype)
    if (last + 1) * dtype.itemsize > len(storage):
        raise ValueError("the tensor reaches past its storage")
    return np.ndarray(shape, dtype, storage, offset * dtype.itemsize, [stride * dtype.itemsize for stride in strides])


def _parse(file: io.BytesIO) -> Any:
    """One pickle. Dicts come back empty or with their keys alone: no tensor needs what is in them."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop(count: int) -> tuple[Any, ...]:
        return tuple(reversed([stack.pop() for _ in range(count)]))

    for opcode, argument, _ in islice(pickletools.genops(file), _MAX_OPCODES):
        match opcode.name:
            case "STOP":
                return stack.pop()
            case "PROTO" | "FRAME":
                pass
            case name if _LITERALS.fullmatch(name) or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if opcode.name == "EMPTY_LIST" else {})
            case "MARK":
                marks.append(len(stack))
            case "TUPLE":
                stack.append(pop(len(stack) - marks.pop()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(pop(int(opcode.name[-1])))
            case "APPEND" | "APPENDS":
                items = pop(1 if opcode.name == "APPEND" else len(stack) - marks.pop())
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = pop(2 if opcode.name == "SETITEM" else len(stack) - marks.pop())
                if isinstance(stack[-1], dict):
                    stack[-1].update((key, None) for key in items[::2] if isinstance(key, str))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL":
                stack.append(_Name(*str(argument).split(" ")))
            case "STACK_GLOBAL":
                stack.append(_Name(*pop(2)))
            case "REDUCE" | "NEWOBJ":
                stack.append(_Call(*pop(2)))
            case "BUILD":
                stack.pop()
            case "BINPERSID":
                pass  # the id stays, and stands for the storage
            case _:
                break
    raise FormatError("holds other objects than a tensor; expected one tensor, saved by itself")
