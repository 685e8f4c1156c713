"""Reads adapters, and knows which of them an update of the model has outdated.

Plain LoRA stands apart from the model's weights. DoRA is merged with them, and so is whatever changes a table, a norm
or a tower.
"""

import threading
import weakref
from typing import Any, NamedTuple

from intarsia.model.adapters.stored import StoredAdapter
from intarsia.model.loading.tensor_reader import ReadTensor, watched
from intarsia.serving.engine.features.lora import Adapter
from intarsia.serving.inputs.tensors.in_memory import AdapterInMemory
from intarsia.serving.pooling.served_head import ServedHead
from intarsia.serving.worker.adapter_weights import naming_adapter, read_adapter
from intarsia.serving.worker.startup.bootstrap import Setup


class _Base(NamedTuple):
    """Says where the served weights can be read."""

    read: ReadTensor
    updated_in_memory: frozenset[str] = frozenset()  # The files no longer have these tensors' values.


class AdapterReader:
    def __init__(self, setup: Setup, head: ServedHead | None = None) -> None:
        self._setup = setup
        self._head = head
        self._base = _Base(setup.read_tensor)
        self._adapters: weakref.WeakSet[Adapter] = weakref.WeakSet()
        self._lock = threading.Lock()  # The engine's thread takes this lock, so it is never held while files are read.
        self._one_merge = threading.Lock()  # A merge may hold whole tables in float32.

    def __call__(self, name: str, source: Any) -> Adapter:
        with naming_adapter(name):
            files = source if isinstance(source, AdapterInMemory) else self._setup.checkpoint.beside(source)
            stored = StoredAdapter(files)
            while True:  # The merge is repeated until no update has come during it.
                with self._one_merge:
                    base = self._base
                    adapter = self._merge(stored, base)
                adapter.name = name
                with self._lock:
                    if base is self._base or not adapter.base_tensors:
                        self._adapters.add(adapter)
                        return adapter

    def model_updated(self, changed: set[str], files: ReadTensor | None) -> None:
        """Outdates the adapters that were merged with a changed tensor. `files` is None for an update from memory."""
        with self._lock:
            if files is None:
                self._base = _Base(self._base.read, self._base.updated_in_memory | changed)
            else:
                self._base = _Base(files)
            for adapter in self._adapters:
                if not changed.isdisjoint(adapter.base_tensors):
                    adapter.is_outdated = True

    def _merge(self, stored: StoredAdapter, base: _Base) -> Adapter:
        used = set()

        def on_read(tensor: str) -> None:
            if tensor in base.updated_in_memory:
                raise ValueError(
                    f"It must be merged with {tensor}, which was updated from memory. Update from a folder instead."
                )
            used.add(tensor)

        read = watched(base.read, on_read)
        score_head = self._head.of_adapter(stored, read) if self._head else {}
        adapter = read_adapter(stored, self._setup.model, self._setup.limits, read)
        adapter.score_head = score_head
        adapter.base_tensors = frozenset(used)
        return adapter
