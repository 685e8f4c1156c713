"""Makes a `Tower` of a user's own encoder."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Spec
from jax.sharding import Mesh

from intarsia.model.loading.tensor_reader import ReadTensor
from intarsia.model.params import Tree
from intarsia.model.sharding import replicated
from intarsia.model.towers.bucket import Bucket
from intarsia.model.towers.encoder import Encoder, as_tuple
from intarsia.model.towers.tower import Encoded, batched
from intarsia.model.user_code import cause_of, checked_copy, restore_orbax, temporary_bytes_of


class UserTower:
    def __init__(self, encoder: Encoder, hidden_size: int) -> None:
        """Traces every bucket, so that a fault shows at start-up."""
        self.encoder = encoder
        self.name = encoder.name
        self.buckets: dict[Bucket, tuple[Spec, ...]] = {}
        self._digest = hashlib.sha256()
        self._temporary_bytes = 0
        try:
            self._apply, weights = _function_and_weights(encoder)
            self._weights = jax.tree.map(_own_copy, weights)
            for examples in encoder.buckets:
                self._add_bucket(as_tuple(examples), hidden_size)
            if not self.buckets:
                raise ValueError("it has no buckets")
        except Exception as error:  # The user's code may raise anything.
            raise ValueError(f"The encoder {encoder.name!r} cannot be loaded: {cause_of(error)}") from error

    def __repr__(self) -> str:
        return f"UserTower({self._digest.hexdigest()})"

    def __call__(self, weights: Tree, *inputs: Array) -> Encoded:
        return Encoded(self._apply(weights, *inputs))

    def weight_specs(self) -> Tree:
        return jax.eval_shape(lambda tree: tree, self._weights)

    def load_weights(self, read: ReadTensor, mesh: Mesh, progress: bool) -> Tree:
        return replicated(self._weights, mesh)

    def checked_weights(self, source: Any) -> Tree:
        """Returns a copy of new weights, which come in any form that the encoder takes or as an NNX module.

        Raises ValueError if they do not fit.
        """
        from flax import nnx

        if isinstance(source, nnx.Module):
            encoder = replace(self.encoder, module=source, weights=None)
        else:
            encoder = replace(self.encoder, weights=source)
        try:
            given = jax.tree.leaves_with_path(_function_and_weights(encoder)[1])
        except Exception as error:  # Orbax and Flax raise many classes.
            raise ValueError(f"They cannot be read: {error}") from error
        expected, structure = jax.tree.flatten_with_path(self.weight_specs())
        if [path for path, _ in given] != [path for path, _ in expected]:
            raise ValueError("They must be a whole tree, with the structure of the one that is served.")
        leaves = [_checked_copy(path, leaf, spec) for (path, leaf), (_, spec) in zip(given, expected, strict=True)]
        return jax.tree.unflatten(structure, leaves)

    def temporary_bytes(self) -> int:
        return self._temporary_bytes

    def _add_bucket(self, examples: tuple[Any, ...], hidden_size: int) -> None:
        specs = tuple(Spec(one.shape, jax.dtypes.canonicalize_dtype(one.dtype)) for one in examples)
        for batch_size in self.encoder.batch_sizes:
            traced = jax.jit(self.__call__).trace(self._weights, *batched(specs, batch_size))
            self._temporary_bytes = max(self._temporary_bytes, temporary_bytes_of(traced.jaxpr.jaxpr))
            lowered = traced.lower()
            self._digest.update(lowered.as_text().encode())
            shape = lowered.out_info.rows.shape
            if len(shape) != 3 or shape[0] != batch_size or shape[1] == 0 or shape[2] != hidden_size:
                raise ValueError(f"it gives the shape {shape}; expected ({batch_size}, rows, {hidden_size})")
        bucket = Bucket(self.name, len(self.buckets), shape[1], tuple(sorted(self.encoder.batch_sizes)))
        self.buckets[bucket] = specs


def _own_copy(leaf: Any) -> Any:
    """Copies an array, which its owner may go on to train in place or to donate. On a CPU the device would share it."""
    if jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key):
        return jax.device_put(leaf, may_alias=False)
    return np.array(leaf)


def _checked_copy(path: Any, leaf: Any, spec: Spec) -> Any:
    if jax.dtypes.issubdtype(spec.dtype, jax.dtypes.prng_key) and np.shape(leaf) == spec.shape:
        return _own_copy(leaf)
    return checked_copy(jax.tree_util.keystr(path) or "The array", leaf, spec)


def _function_and_weights(encoder: Encoder) -> tuple[Callable[..., Array], Tree]:
    from flax import linen, nnx

    weights = encoder.weights
    if isinstance(weights, str | os.PathLike):
        weights = restore_orbax(os.fspath(weights))
    if isinstance(encoder.module, nnx.Module):
        return _split_nnx(encoder.module, weights)
    function: Any = encoder.module.apply if isinstance(encoder.module, linen.Module) else encoder.module
    return function, jax.tree.map(np.asarray, weights)


def _split_nnx(module: Any, weights: Tree) -> tuple[Callable[..., Array], Tree]:
    from flax import nnx, traverse_util

    module = nnx.clone(module)
    module.eval()
    graph, state = nnx.split(module)
    if weights is not None:
        given = {tuple(map(str, path)) for path in traverse_util.flatten_dict(weights)}
        for path, variable in nnx.to_flat_state(state):
            if tuple(map(str, path)) not in given and not isinstance(variable, nnx.RngState):
                raise ValueError(f"its weights lack {'.'.join(map(str, path))}")
        nnx.replace_by_pure_dict(state, weights)
    leaves, structure = jax.tree.flatten(state)

    def apply(leaves: list[Array], *inputs: Array) -> Array:
        return nnx.merge(graph, jax.tree.unflatten(structure, leaves), copy=True)(*inputs)

    return apply, leaves
