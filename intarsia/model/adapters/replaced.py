"""Prepares the weights that an adapter replaces: an embedding, a head, and those of a tower and its projector.

Each is merged on the host, and packed as the base model's is. A program takes its weights as arguments, so it runs on
these as it does on those, and an adapter that has none costs nothing.
"""

from dataclasses import replace

import jax
import numpy as np

from intarsia.model.adapters.stored import StoredAdapter
from intarsia.model.loading.loader import pack_on_host, weight_specs
from intarsia.model.loading.tensor_reader import ReadTensor, read_whole
from intarsia.model.loading.weight_formats import Formats
from intarsia.model.params import CheckpointTensor, Param, Tree, params_in
from intarsia.model.spec import ModelSpec

# These arrays take the place of a tree's leaves. The key is the leaf's index.
Leaves = dict[int, np.ndarray]


def packed_table(table: np.ndarray | None, spec: ModelSpec, formats: Formats, shards: int) -> Leaves:
    """Packs an embedding or a head, with the shards end to end."""
    if table is None:
        return {}
    declared = spec.embedding.params()
    param = replace(declared, tensors=(replace(declared.tensors[0], shape=table.shape),))
    return dict(enumerate(pack_on_host(param, lambda name, shape, index: table[index], formats, shards)))


def packed_tower(adapter: StoredAdapter, params: Tree, read: ReadTensor, formats: Formats) -> Leaves:
    declared = {name: tensor for param in params_in(params) for name, tensor in param.named_tensors()}

    def read_merged(name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> np.ndarray:
        return merged_tensor(adapter, name, declared[name], read)[index]

    leaves: Leaves = {}
    first_leaf = 0
    for param in params_in(params):
        if is_changed(adapter, param):
            leaves |= dict(enumerate(pack_on_host(param, read_merged, formats, shards=1), first_leaf))
        first_leaf += len(jax.tree.leaves(weight_specs(param, formats)))
    return leaves


def is_changed(adapter: StoredAdapter, param: Param) -> bool:
    return any(adapter.changes(name) for name, _ in param.named_tensors())


def merged_tensor(
    adapter: StoredAdapter, name: str, tensor: CheckpointTensor, read: ReadTensor, experts: int = 1
) -> np.ndarray:
    """Returns a tensor of the model as the adapter changes it, in the shape in which it is stored."""
    saved = adapter.take(name, tensor.stored_shape)
    if saved is not None:
        return saved
    values = read_whole(read, name, tensor)
    module = name.removesuffix(".weight")
    matrix = values.reshape(len(values), -1)
    if low_rank := adapter.low_rank_of(name, tensor, experts):
        values = low_rank.merged_into(matrix).reshape(values.shape)
    elif low_rank := adapter.low_rank(module, matrix.shape[::-1], of_embedding=True):
        values = low_rank.merged_into(matrix.T).T
    return values.T if tensor.transposed else values
