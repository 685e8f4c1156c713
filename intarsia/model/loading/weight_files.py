"""The tensors in safetensors and `torch.save` files, read a block at a time.

A file is mapped anew for each read, since pages that stay mapped would count as a second copy of the weights.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from intarsia.formats import torch_file
from intarsia.formats.types import SAFETENSORS_TYPES, FormatError

Index = tuple[slice, ...]
_FLOATS = ("float16", "bfloat16", "float32", "float64")


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[Index], np.ndarray]


# A tensor's type is checked only when it is opened, so one that the model does not use may have any type.
OpenTensor = Callable[[], StoredTensor]


def index_file(path: Path) -> dict[str, OpenTensor]:
    """The file's tensors, by the names that it gives them."""
    if not path.exists():
        raise ValueError(f"{path.parent} has no {path.name}.")
    if path.suffix == ".safetensors":
        with _open_safetensors(path) as file:
            return {name: partial(_safetensors_tensor, path, name) for name in file.keys()}  # noqa: SIM118
    tensors = _index_torch(path)
    return {name: partial(_torch_tensor, path, name, tensor) for name, tensor in tensors.items()}


def read_file(path: Path) -> dict[str, np.ndarray]:
    """Reads every tensor at once, so it is for small files."""
    everything = (slice(None),)
    return {name: open_tensor().read(everything) for name, open_tensor in index_file(path).items()}


def _safetensors_tensor(path: Path, name: str) -> StoredTensor:
    def read(index: Index) -> np.ndarray:
        with _open_safetensors(path) as file:
            return file.get_slice(name)[index]

    with _open_safetensors(path) as file:
        tensor = file.get_slice(name)
        type_code = tensor.get_dtype()
        _check_float(name, SAFETENSORS_TYPES.get(type_code, type_code))
        return StoredTensor(tuple(tensor.get_shape()), read)


def _open_safetensors(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise _damaged(path, error) from None


def _torch_tensor(path: Path, name: str, tensor: torch_file.TorchTensor) -> StoredTensor:
    def read(index: Index) -> np.ndarray:
        mapped_file = np.memmap(path, mode="r")
        return tensor.view(mapped_file)[index].copy()

    _check_float(name, tensor.dtype.name)
    return StoredTensor(tensor.shape, read)


def _index_torch(path: Path) -> dict[str, torch_file.TorchTensor]:
    with path.open("rb") as file:
        try:
            return torch_file.index_state_dict(file)
        except FormatError as error:
            raise ValueError(f"{path} {error}.") from None
        except Exception as error:  # a parser fails in many ways on a damaged file
            raise _damaged(path, error) from error


def _check_float(name: str, dtype: str) -> None:
    if dtype not in _FLOATS:
        raise ValueError(f"{name} is {dtype}; quantized weights are not supported.")


def _damaged(path: Path, cause: Exception) -> ValueError:
    return ValueError(f"{path} is damaged ({cause}). Delete it and download it again.")
