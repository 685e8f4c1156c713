"""Reads weights that a caller holds in memory as a checkpoint's are read: a block at a time, and only when asked."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from intarsia.model.loading.weight_files import Index, OpenTensor, StoredTensor
from intarsia.serving.inputs.tensors.conversion import to_array
from intarsia.serving.inputs.tensors.on_device import DeviceTensor, is_deleted

_FORMS = "a folder, or a mapping or iterable of (name, array)"


def named_arrays(source: Any) -> dict[str, Any]:
    """Returns the source's arrays by name, and copies none."""
    if not isinstance(source, Iterable):
        raise ValueError(f"The source must be {_FORMS}, got {type(source).__name__}.")
    arrays = {}
    for pair in source.items() if isinstance(source, Mapping) else source:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ValueError(f"The source must be {_FORMS}, but holds a {type(pair).__name__}.")
        name, array = pair
        if not hasattr(array, "shape"):
            raise ValueError(f"{name} must be a NumPy, JAX or torch array, got {type(array).__name__}.")
        if is_deleted(array):
            raise ValueError(f"{name} has been deleted, as an array is that was donated to a training step.")
        arrays[name] = array
    if not arrays:
        raise ValueError("The source holds no tensor.")
    return arrays


def index_arrays(arrays: Mapping[str, Any], stay_on_device: bool = False) -> dict[str, OpenTensor]:
    """Returns tensors whose blocks are NumPy arrays. With `stay_on_device`, those of a JAX array are JAX arrays."""
    tensors: dict[str, OpenTensor] = {}
    for name, array in arrays.items():
        if stay_on_device and isinstance(array, jax.Array):
            array = DeviceTensor(array)
        if isinstance(array, DeviceTensor):
            tensors[name] = partial(array.open, stay_on_device)
        else:
            tensors[name] = partial(_open, name, array)
    return tensors


def _open(name: str, array: Any) -> StoredTensor:
    def read(index: Index) -> np.ndarray:
        if hasattr(array, "detach"):
            return to_array(array.detach()[index], name)
        return np.asarray(to_array(array, name)[index])  # Slicing a JAX array itself would compile a program.

    shape = tuple(array.shape)
    return StoredTensor(shape, read((slice(1),) * len(shape)).dtype, read)


@dataclass(frozen=True)
class AdapterInMemory:
    """Stands for a PEFT folder."""

    config: dict[str, Any]
    arrays: dict[str, Any]

    @classmethod
    def of(cls, source: Any, config: Any) -> "AdapterInMemory":
        """Makes an adapter of a `PeftModel`, or of its tensors and its config."""
        if hasattr(source, "peft_config"):
            peft = sys.modules["peft"]  # Whoever has such a model has imported peft.
            config = config or source.active_peft_config
            source = peft.get_peft_model_state_dict(source, adapter_name=source.active_adapter)
        if hasattr(config, "to_dict"):
            config = config.to_dict()
        if not isinstance(config, Mapping):
            raise ValueError("Tensors need a config beside them: a LoraConfig, or the dict of adapter_config.json.")
        return cls({"peft_type": "LORA", **config}, named_arrays(source))

    def adapter_config(self) -> dict[str, Any]:
        return self.config

    def index_adapter(self) -> dict[str, OpenTensor]:
        return index_arrays(self.arrays)
