"""Opens a model's weights. A PEFT adapter that lies beside them is merged in, since transformers applies it too."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from intarsia.model.adapters.replaced import merged_tensor
from intarsia.model.adapters.stored import StoredAdapter
from intarsia.model.adapters.vocabulary import read_vocabulary
from intarsia.model.config.hf_config import read_config, with_stored_head
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.model.loading.tensor_reader import TensorReader, read_whole
from intarsia.model.loading.weight_files import OpenTensor, StoredTensor
from intarsia.model.params import params_in
from intarsia.model.spec import ModelSpec

logger = logging.getLogger(__name__)


def unless_served_apart(checkpoint: Checkpoint, adapters: Iterable[object], takes_adapters: bool) -> Checkpoint:
    """Leaves the checkpoint's adapter unmerged if it is among the named `adapters`, so that it never applies twice."""
    paths = {_resolved(one) for one in adapters if isinstance(one, str | os.PathLike)}
    if _resolved(checkpoint.name) in paths:
        return replace(checkpoint, merges_adapter=False)
    if takes_adapters and checkpoint.has_adapter:
        raise ValueError(
            f"{checkpoint.name} holds a PEFT adapter beside its weights. With enable_lora, name it in lora_modules, or "
            "move the adapter's files to a folder of their own."
        )
    return checkpoint


def _resolved(name: str | os.PathLike[str]) -> Path:
    return Path(name).expanduser().resolve()


def open_weights(checkpoint: Checkpoint, spec: ModelSpec) -> TensorReader:
    """Fetches the weights of the model that `spec` describes."""
    if not checkpoint.has_adapter:
        return checkpoint.tensor_reader(checkpoint.small_files(), spec.quantization)
    logger.info("%s holds a PEFT adapter, which is merged into the model.", checkpoint.name)
    try:
        adapter = StoredAdapter(checkpoint)
        base = base_of(checkpoint)
        read = base.tensor_reader(base.small_files(), spec.quantization)
        return read.with_replaced(_merged_tensors(adapter, spec, read))
    except ValueError as error:
        raise ValueError(
            f"{checkpoint.name} holds a PEFT adapter, which cannot be applied. {error} To serve the model's own "
            "weights alone, use a folder without the adapter_* files."
        ) from error


def base_of(checkpoint: Checkpoint) -> Checkpoint:
    """Returns the weights to adapt. As in transformers, a repository's own are passed over: they may be merged."""
    name = checkpoint.adapter_config().get("base_model_name_or_path")
    if not checkpoint.is_on_hub or name in (None, "", checkpoint.name):
        return checkpoint
    base = checkpoint.beside(name)
    ours, theirs = (read_config(one.small_files(), {}, one.links)[1] for one in (checkpoint, base))
    if ours.layers != theirs.layers:
        raise ValueError(f"Its base model {name} has another config.")
    return base


def _merged_tensors(adapter: StoredAdapter, spec: ModelSpec, read: TensorReader) -> dict[str, OpenTensor]:
    """Returns the tensors that the adapter changes. All but the embedding and the head are merged as they are read."""
    params = params_in([spec.params(), *(modality.params() for modality in spec.modalities)])
    params += spec.score_head.params() if spec.score_head else []
    declared = {name: tensor for param in params for name, tensor in param.named_tensors()}
    experts = {name: param.experts for param in params for name, _ in param.named_tensors()}

    @lru_cache(maxsize=1)
    def merged(name: str) -> np.ndarray:
        return merged_tensor(adapter, name, declared[name], read, experts[name])

    def open_merged(name: str) -> StoredTensor:
        return StoredTensor(declared[name].stored_shape, np.dtype(np.float32), lambda index: merged(name)[index])

    tensors = _merged_tables(adapter, spec, read)
    for name in declared:
        if name not in (spec.embedding.tensor, spec.head.tensor) and adapter.changes(name):
            merged(name)  # This tells the adapter which of its tensors have a use.
            tensors[name] = partial(open_merged, name)
    adapter.check_all_used(read, {*declared, spec.head.tensor})
    return tensors


def _merged_tables(adapter: StoredAdapter, spec: ModelSpec, read: TensorReader) -> dict[str, OpenTensor]:
    embedding, head = read_vocabulary(adapter, with_stored_head(spec, read), read)
    tables = {spec.embedding.tensor: embedding.values, spec.head.tensor: head.values}
    # A tied head stays the original embedding when the adapter changes only the embedding.
    if spec.head.is_tied and embedding.values is not None and head.values is None and not read.has(spec.head.tensor):
        [original] = spec.embedding.params().tensors
        tables[spec.head.tensor] = read_whole(read, original.name, original)
    return {
        name: partial(StoredTensor, table.shape, table.dtype, table.__getitem__)
        for name, table in tables.items()
        if table is not None
    }
