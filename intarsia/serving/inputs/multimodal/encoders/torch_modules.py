"""Calls and updates an encoder that is a `torch.nn.Module`. Whoever has one has imported torch, so we never do."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from intarsia.formats.types import is_float
from intarsia.model.adapters.stored import without_wrappers
from intarsia.model.loading import weight_files
from intarsia.serving.inputs.tensors.in_memory import index_arrays, named_arrays
from intarsia.serving.inputs.tensors.torch_types import is_torch_module

_FILE_IN_FOLDER = "model.safetensors"


def call(module: Any, inputs: list[Any]) -> Any:
    """Calls a torch module with tensors that are placed and typed as its weights are, and anything else with arrays."""
    torch: Any = sys.modules.get("torch")
    with torch.no_grad() if torch else nullcontext():
        if not is_torch_module(module):
            return module(*inputs)
        weight = next((one for one in module.parameters() if one.is_floating_point()), torch.zeros(0))
        tensors = [one if isinstance(one, bytes) else _as_tensor(one, weight) for one in inputs]
        with _in_eval_mode(module):
            return module(*tensors)


@contextmanager
def _in_eval_mode(module: Any) -> Iterator[None]:
    """Switches dropout off for one call, and gives the module back to its owner in the mode that it had."""
    modes = {part: part.training for part in module.modules()}
    if not any(modes.values()):
        yield
        return
    module.eval()
    try:
        yield
    finally:
        module.train(modes[module])  # A module may do more in this call than set its flag.
        for part, is_training in modes.items():
            part.training = is_training


def checked_state(module: Any, source: Any) -> dict[str, Any]:
    """Reads a part of the module's state dict from arrays or from a file. Raises ValueError if it does not fit."""
    served = module.state_dict()
    state = {}
    by_plain_name = {without_wrappers(name): name for name in served}
    for given_name, open_tensor in _index(source).items():
        name = given_name if given_name in served else by_plain_name.get(without_wrappers(given_name), given_name)
        if name not in served:
            raise ValueError(f"The encoder has no tensor {name}.")
        stored = open_tensor()
        if stored.shape != tuple(served[name].shape):
            raise ValueError(f"{name} has the shape {stored.shape}; expected {tuple(served[name].shape)}.")
        state[name] = _as_tensor(np.array(stored.read(())), served[name])
        if not state[name].isfinite().all():
            raise ValueError(f"{name} has NaN, infinity or a value too large for its type.")
    return state


def _index(source: Any) -> Mapping[str, weight_files.OpenTensor]:
    if not isinstance(source, str | os.PathLike):
        return index_arrays(named_arrays(source))
    path = Path(source).expanduser()
    return weight_files.index_file(path / _FILE_IN_FOLDER if path.is_dir() else path)


def _as_tensor(array: np.ndarray, like: Any) -> Any:
    torch: Any = sys.modules["torch"]
    if not is_float(array.dtype):
        return torch.from_numpy(array).to(like.device)
    # torch reads none of NumPy's added float types.
    return torch.from_numpy(array if array.dtype.kind == "f" else array.astype(np.float32)).to(like)
