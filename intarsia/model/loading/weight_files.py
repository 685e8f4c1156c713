"""Reads the tensors in safetensors and `torch.save` files, a block at a time.

A file is mapped anew for each read, since pages that stay mapped would count as a second copy of the weights.
"""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from intarsia.formats import torch_file
from intarsia.formats.types import SAFETENSORS_TYPES, FormatError, element_type

Index = tuple[slice, ...]
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_LENGTH_BYTES = 8  # A safetensors file begins with its header's length, in this many bytes.


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    # The axes that the index lacks are read whole. A tensor of an update that stays on its device gives JAX arrays.
    read: Callable[[Index], np.ndarray]

    def section(self, start: int, length: int) -> "StoredTensor":
        """Returns a stretch of the first axis as a tensor of its own."""

        def read(index: Index) -> np.ndarray:
            wanted = range(start, start + length)[index[0] if index else slice(None)]
            return self.read((slice(wanted.start, wanted.stop), *index[1:]))

        return StoredTensor((length, *self.shape[1:]), self.dtype, read)


# A tensor's type is checked only when it is opened, so one that the model does not use may have any type.
OpenTensor = Callable[[], StoredTensor]


class PinnedFile:
    """A file that is read long after it was indexed, and that a trainer may have saved over since."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()  # A link or the working directory may change too.
        self._version = self._current_version()

    def check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise ValueError(f"{self._path} has been changed or removed since it was loaded.")

    def copy_of(self, view: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Copies the part of the file's bytes that `view` selects."""
        self.check_unchanged()
        block = np.array(view(np.memmap(self._path, mode="r")), order="C")
        self.check_unchanged()
        return block

    def _current_version(self) -> tuple[int, int] | None:
        if not self._path.exists():
            return None
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns


def index_file(path: Path) -> dict[str, OpenTensor]:
    """Returns the file's tensors, by the names that it gives them."""
    if not path.exists():
        raise ValueError(f"{path.parent} has no {path.name}.")
    pinned = PinnedFile(path)
    if path.suffix == ".safetensors":
        return _index_safetensors(path, pinned)
    return {name: partial(_torch_tensor, pinned, tensor) for name, tensor in _index_torch(path).items()}


def read_floats(tensors: Mapping[str, OpenTensor]) -> dict[str, np.ndarray]:
    """Reads every tensor at once, so it is for small files."""
    return {name: check_float(name, open_tensor()).read(()) for name, open_tensor in tensors.items()}


def check_float(name: str, tensor: StoredTensor) -> StoredTensor:
    if tensor.dtype.name not in _FLOATS:
        raise ValueError(f"{name} is {tensor.dtype.name}, and no quantization_config says how to read that.")
    return tensor


def _index_safetensors(path: Path, pinned: PinnedFile) -> dict[str, OpenTensor]:
    """Lists a safetensors file's tensors.

    The library checks the header, and then it is read here, since the library gives NumPy no FP8.
    """
    try:
        with safetensors.safe_open(path, framework="numpy") as checked:
            names = checked.keys()
    except safetensors.SafetensorError as error:
        raise _damaged(path, error) from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        return {name: partial(_safetensors_tensor, pinned, file.tell(), name, header[name]) for name in names}


def _safetensors_tensor(file: PinnedFile, data_start: int, name: str, entry: Mapping[str, Any]) -> StoredTensor:
    if entry["dtype"] not in SAFETENSORS_TYPES:
        raise ValueError(f"{name} has the element type {entry['dtype']}, which is not supported.")
    shape = tuple(entry["shape"])
    dtype = element_type(SAFETENSORS_TYPES[entry["dtype"]])

    def read(index: Index) -> np.ndarray:
        return file.copy_of(lambda data: np.ndarray(shape, dtype, data, data_start + entry["data_offsets"][0])[index])

    return StoredTensor(shape, dtype, read)


def _torch_tensor(file: PinnedFile, tensor: torch_file.TorchTensor) -> StoredTensor:
    def read(index: Index) -> np.ndarray:
        return file.copy_of(lambda data: tensor.view(data)[index])

    return StoredTensor(tensor.shape, tensor.dtype, read)


def _index_torch(path: Path) -> dict[str, torch_file.TorchTensor]:
    with path.open("rb") as file:
        try:
            return torch_file.index_state_dict(file)
        except FormatError as error:
            raise ValueError(f"{path} {error}.") from None
        except Exception as error:  # A parser fails in many ways on a damaged file.
            raise _damaged(path, error) from error


def _damaged(path: Path, cause: Exception) -> ValueError:
    return ValueError(f"{path} is damaged ({cause}). Delete it and download it again.")
