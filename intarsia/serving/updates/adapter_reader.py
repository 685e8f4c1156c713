"""Reads adapters, and knows which of them an update of the model has outdated.

Plain LoRA stands apart from the model's weights. DoRA is merged with them, and so is whatever changes a table, a norm
or a tower.
"""

import threading
import weakref
from typing import Any

from intarsia.model.loading.tensor_reader import ReadTensor, watched
from intarsia.serving.device.adapter_weights import naming_adapter, read_adapter
from intarsia.serving.device.startup import Setup
from intarsia.serving.engine.adapter_slots import Adapter
from intarsia.serving.intake.memory_tensors import AdapterInMemory


class AdapterReader:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._read_base = setup.read_tensor
        self._updated_in_memory: set[str] = set()  # the files no longer have these
        self._adapters: weakref.WeakSet[Adapter] = weakref.WeakSet()
        self._lock = threading.Lock()

    def __call__(self, name: str, source: Any) -> Adapter:
        used = set()

        def on_read(tensor: str) -> None:
            if tensor in self._updated_in_memory:
                raise ValueError(
                    f"It must be merged with {tensor}, which was updated from memory. Update from a folder instead."
                )
            used.add(tensor)

        setup = self._setup
        with self._lock, naming_adapter(name):
            files = source if isinstance(source, AdapterInMemory) else setup.checkpoint.beside(source)
            adapter = read_adapter(files, setup.model, setup.limits, watched(self._read_base, on_read))
            adapter.name = name
            adapter.base_tensors = frozenset(used)
            self._adapters.add(adapter)
        return adapter

    def model_updated(self, changed: set[str], files: ReadTensor | None) -> None:
        """`files` has all the model's tensors now, unless the update came from memory."""
        with self._lock:
            if files is None:
                self._updated_in_memory |= changed
            else:
                self._read_base = files
                self._updated_in_memory = set()
            for adapter in self._adapters:
                if not changed.isdisjoint(adapter.base_tensors):
                    adapter.is_outdated = True
