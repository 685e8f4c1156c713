"""Reads new weights for the language model and its towers. All of them are checked before any is written."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from intarsia.model.adapters.own_adapter import open_weights
from intarsia.model.adapters.stored import without_wrappers
from intarsia.model.blocks.score_head import ScoreHead
from intarsia.model.differentiable_tree import is_differentiable_tree, tensors_of_tree
from intarsia.model.loading.tensor_names import find_name, our_name
from intarsia.model.loading.tensor_reader import TensorReader
from intarsia.model.loading.weight_files import Index, OpenTensor, StoredTensor
from intarsia.serving.inputs.tensors.in_memory import index_arrays, named_arrays
from intarsia.serving.inputs.tensors.on_device import is_deleted
from intarsia.serving.inputs.tensors.torch_types import is_torch_module
from intarsia.serving.inputs.tensors.weight_watch import WeightWatch
from intarsia.serving.pooling.sentence_model import SentenceModel, has_modules
from intarsia.serving.pooling.served_head import ServedHead
from intarsia.serving.updates.rounding import RoundingCheck
from intarsia.serving.worker.startup.bootstrap import Setup
from intarsia.serving.worker.startup.model_facts import read_facts
from intarsia.serving.worker.weight_writes import Finish, Write, check_writes, holds_plain_matrices, read_writes

_OF_ADAPTER = re.compile(r"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.")


class ModelUpdate:
    def __init__(self, source: Any, setup: Setup, sentence_model: SentenceModel, head: ServedHead | None) -> None:
        """Reads and checks the whole source. Raises ValueError if anything is wrong with it."""
        self._model = setup.model
        self._folder: Path | None = None
        self._unread: set[str] = set()
        self._arrays: Any = None
        # Other hosts get their blocks from this one's memory.
        stay_on_device = holds_plain_matrices(setup.model) and setup.hosts.is_alone
        if isinstance(source, str | os.PathLike):
            self._reader = self._open_folder(source, setup, sentence_model)
        elif is_differentiable_tree(source):
            self._arrays = source
            self._reader = TensorReader("the tree", tensors_of_tree(source, setup.model.spec))
        else:
            self._arrays = _arrays_of_model(source)
            self._reader = TensorReader("the update", self._tracked(index_arrays(self._arrays, stay_on_device)))
        self._watch = WeightWatch(self._arrays)
        self._stamps = self._file_stamps()

        with jax.set_mesh(None):  # A trainer's mesh need not be that of each array.
            self._check_tied_head()
            self.changed = check_writes(self._model, read_writes(self._model, self._reader, self._is_given))
            self.head_weights = jax.device_get(head.read(self._reader, self._is_given)) if head else {}
        self._check_all_read(setup)

    @property
    def files(self) -> TensorReader | None:
        return self._reader if self._folder else None

    def check_rounding(self, check: RoundingCheck) -> None:
        with jax.set_mesh(None):
            check.warn_if_mostly_lost(self._reader, self.changed)

    def check_unchanged(self) -> None:
        """Raises ValueError if the source has changed since it was checked.

        Running requests may take long to finish, and a write that fails halfway cannot be undone.
        """
        if self._file_stamps() != self._stamps:
            raise ValueError(f"The files of {self._folder} have changed since they were checked.")
        if self._watch.has_changed() or any(map(is_deleted, jax.tree.leaves(self._arrays))):
            raise ValueError("The arrays have changed since they were checked, before the call had returned.")

    def writes(self) -> Iterator[Write]:
        yield from read_writes(self._model, self._reader, self._is_given)
        yield Finish()

    def _is_given(self, name: str) -> bool:
        """Returns True if the update is to replace this tensor.

        A folder must have everything, since one that lacks a tensor is more likely damaged than meant so.
        """
        return self._folder is not None or self._reader.has(name)

    def _open_folder(self, name: str | os.PathLike[str], setup: Setup, sentence_model: SentenceModel) -> TensorReader:
        overrides = setup.checkpoint.hf_overrides
        checkpoint = replace(setup.checkpoint.beside(name), hf_overrides=overrides)
        self._folder = checkpoint.small_files()
        if not (self._folder / "config.json").exists():
            return checkpoint.bare_tensor_reader(setup.facts.spec.quantization)
        facts, _ = read_facts(self._folder, overrides or {}, checkpoint.links)
        if facts.spec != setup.facts.spec:
            raise ValueError(f"The config of {name} describes another model than the one that is served.")
        if has_modules(self._folder):
            newer = SentenceModel.read(
                self._folder, facts.spec.hidden_size, facts.spec.max_positions, checkpoint.is_offline
            )
            sentence_model.check_same_weights(newer)
        return open_weights(checkpoint, facts.spec.with_score_head(setup.model.spec.score_head))

    def _file_stamps(self) -> dict[Path, tuple[int, int]]:
        if self._folder is None:
            return {}
        files = (path for path in self._folder.glob("*") if path.is_file())
        weights = (path for path in files if path.suffix in (".safetensors", ".bin"))
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in weights}

    def _tracked(self, tensors: Mapping[str, OpenTensor]) -> dict[str, OpenTensor]:
        """Wraps the tensors, so that each leaves `_unread` when it is read."""
        unread = self._unread
        unread.update(tensors)

        def open_tracked(name: str) -> StoredTensor:
            stored = tensors[name]()

            def read(index: Index) -> np.ndarray:
                unread.discard(name)
                return stored.read(index)

            return stored._replace(read=read)

        return {name: partial(open_tracked, name) for name in tensors}

    def _check_tied_head(self) -> None:
        spec = self._model.spec
        has_tied_head = spec.head.is_tied and not isinstance(spec.score_head, ScoreHead)
        if has_tied_head and not self._reader.tie(spec.embedding.tensor, spec.head.tensor):
            raise ValueError(f"The model ties {spec.head.tensor} to {spec.embedding.tensor}, but the two differ.")

    def _check_all_read(self, setup: Setup) -> None:
        """Refuses an unread tensor, unless the model's checkpoint has it and this engine does not run it."""
        original = setup.read_tensor
        for name in sorted(self._unread):
            is_idle = isinstance(original, TensorReader) and find_name(our_name(name), original.names)
            if not is_idle or not (self.changed or self.head_weights):
                raise ValueError(f"The model that is served has no tensor {name}.")


def _arrays_of_model(source: Any) -> dict[str, Any]:
    """Returns the tensors of a torch model or of its state, under the names that they have in a checkpoint."""
    arrays = named_arrays(source.state_dict() if is_torch_module(source) else source)
    if name := next(filter(_OF_ADAPTER.search, arrays), None):
        raise ValueError(
            f"{name} belongs to a PEFT adapter. Give the PeftModel to load_lora_adapter, or update from what its "
            "merge_and_unload() returns."
        )
    return {without_wrappers(name): array for name, array in arrays.items()}
