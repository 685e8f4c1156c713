"""Fills the slots that lie beside the language model's weights, for steps whose tokens use different adapters.

Every dense projection has room for LoRA and DoRA. Experts have room at a rank of their own, which is 0 unless it is
asked for. A norm has room only if an adapter that was named at the start changes it.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Spec
from jaxtyping import Int

from intarsia.model.adapters.stored import StoredAdapter
from intarsia.model.blocks.norm import LayerNorm, RMSNorm
from intarsia.model.context import ExpertProjection, Projection
from intarsia.model.loading.tensor_reader import ReadTensor, read_whole
from intarsia.model.params import Param, Place, Role, Tree, params_in
from intarsia.model.spec import ModelSpec
from intarsia.ops.tokenwise.lora import ExpertLoraBatch, LoraBatch, VectorBatch


class Factors(NamedTuple):
    """The LoRA factors of one projection.

    A fused projection has its modules' As stacked, and their Bs along a diagonal. Modules with the same A share
    one copy of it. The experts of each layer lie end to end on the layer axis.
    """

    a: Any  # Its shape is (layers, rank x modules, inputs).
    b: Any  # Its shape is (layers, rank x modules, outputs).
    gains: Any  # These are DoRA's factors less 1, in the shape (layers, outputs).


class SlotWeights(NamedTuple):
    """The contents of one slot, by the name of each weight's first tensor. Zeros leave the model as it is."""

    factors: dict[str, Factors]
    norms: dict[str, Any]  # Each is added to a scale or a bias, and has the shape (layers, size).


def slot_specs(
    spec: ModelSpec, shards: int, rank: int, expert_rank: int, dtype: np.dtype, norms: Collection[str]
) -> SlotWeights:
    """Returns the shapes of one adapter's slot on one shard. `norms` are as `norms_changed_by` gives them."""

    def factors(weight: Param, rank: int) -> Factors:
        outputs, inputs = weight.shape(shards)
        layers = _layers_of(weight) * weight.shard_experts(shards)
        inner = rank * len(weight.tensors)
        a, b = (Spec((layers, inner, size), dtype) for size in (inputs, outputs))
        return Factors(a, b, Spec((layers, outputs), np.float32))

    by_projection = {_key(weight): factors(weight, rank) for weight in _projections(spec, Projection)}
    if expert_rank:
        by_projection |= {_key(weight): factors(weight, expert_rank) for weight in _projections(spec, ExpertProjection)}
    with_room = (param for param in _norms(spec) if param.tensors[0].name in norms)
    return SlotWeights(
        by_projection,
        {_key(param): Spec((_layers_of(param), *param.shape()), np.float32) for param in with_room},
    )


def norms_changed_by(adapter: StoredAdapter, spec: ModelSpec) -> set[str]:
    """Returns the names, within a layer, of the norms' tensors that the adapter changes."""
    return {tensor.name for param in _norms(spec) for name, tensor in param.named_tensors() if adapter.changes(name)}


def expert_rank_of(adapter: StoredAdapter, spec: ModelSpec) -> int:
    """Returns the least `expert_rank` whose slots hold the adapter. Only shapes are read."""
    ranks = (
        adapter.rank_on_expert(name.removesuffix(".weight"), weight.experts, len(weight.tensors))
        for weight in _projections(spec, ExpertProjection)
        for name, _ in weight.named_tensors()
    )
    return max(ranks, default=0)


def with_adapters(
    spec: ModelSpec, weights: Tree, slots: SlotWeights, slot_of_token: Int[Array, " tokens"], may_loop: bool
) -> Tree:
    """Returns the model's weights with the slots beside them. `slots` has a leading axis of adapter slots."""

    def adapt(declared: Any, node: Any) -> Any:
        if isinstance(declared, Projection):
            weight = _weight_of(declared)
            lora = LoraBatch(*slots.factors[_key(weight)], slot_of_token, may_loop)
            return replace(node, lora=lora if weight.layer_prefixes else lora.at_layer(jnp.int32(0)))
        if isinstance(declared, ExpertProjection):
            factors = slots.factors.get(_key(_weight_of(declared)))
            return replace(node, lora=ExpertLoraBatch(*factors, slot_of_token, may_loop)) if factors else node
        changes = slots.norms.get(_key(declared))
        if changes is None:
            return node
        if declared.layer_prefixes:
            return VectorBatch(node, changes, slot_of_token)
        return VectorBatch(node[None], changes, slot_of_token).at_layer(jnp.int32(0))

    return jax.tree.map(adapt, spec.params(), weights, is_leaf=_is_projection)


def read_slot(
    adapter: StoredAdapter, spec: ModelSpec, read: ReadTensor, specs: SlotWeights, shards: int
) -> SlotWeights:
    """Reads an adapter into the shapes of `specs`, with the shards end to end on the first axis.

    `read` gives the base model's tensors. The caller has checked `expert_rank_of`.
    """
    by_shard = jax.tree.map(lambda one: np.zeros((shards, *one.shape), one.dtype), specs)
    for weight in _projections(spec, Projection, ExpertProjection):
        if factors := by_shard.factors.get(_key(weight)):
            for place in weight.places(shards):
                _fill_place(Factors(*(one[:, place.row] for one in factors)), weight, place, adapter, read)
    for param in _norms(spec):
        for layer, (name, tensor) in enumerate(param.named_tensors()):
            saved = adapter.take(name, tensor.shape)
            if saved is None:
                continue
            change = saved - read_whole(read, name, tensor)
            if _key(param) in specs.norms:
                by_shard.norms[_key(param)][:, layer] = change
            elif change.any():
                raise ValueError(
                    f"It replaces {name}, for which room is made only at the start: name it in lora_modules."
                )
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(by_shard)):
        raise ValueError("Its weights are not finite.")
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), by_shard)


def _fill_place(by_shard: Factors, weight: Param, place: Place, adapter: StoredAdapter, read: ReadTensor) -> None:
    shards, inner_size, _ = by_shard.a.shape
    max_rank = inner_size // len(place.names)
    outputs = inner = slice(0, 0)
    last_a = np.empty(0)
    for name, tensor in zip(place.names, weight.tensors, strict=True):
        outputs = slice(outputs.stop, outputs.stop + tensor.shard_shape(shards)[0])
        low_rank = adapter.low_rank_of(name, tensor, weight.experts)
        if low_rank is None:
            continue
        rank = len(low_rank.a)
        if weight.experts == 1 and rank > max_rank:
            raise ValueError(f"{name.removesuffix('.weight')} has the rank {rank}; max_lora_rank is {max_rank}.")
        gains = np.zeros(tensor.shape[0], np.float32)
        if low_rank.magnitude is not None:
            gains = low_rank.factors_for(read_whole(read, name, tensor)) - 1

        if not np.array_equal(low_rank.a, last_a):
            inner = slice(inner.stop, inner.stop + rank)
        last_a = low_rank.a
        for shard in place.shards:
            # A has the projection's inputs and B its outputs, so one of them is split as the weight is.
            share = tensor.share(shard, shards)
            own_outputs, own_inputs = (share, slice(None)) if tensor.axis == 0 else (slice(None), share)
            by_shard.a[shard, inner] = low_rank.a[:, own_inputs]
            by_shard.b[shard, inner, outputs] = low_rank.b[own_outputs].T
            by_shard.gains[shard, outputs] = gains[own_outputs]


def _projections(spec: ModelSpec, *kinds: type[Projection | ExpertProjection]) -> list[Param]:
    nodes: list[Any] = jax.tree.leaves(spec.params(), _is_projection)
    return [_weight_of(node) for node in nodes if isinstance(node, kinds)]


def _weight_of(projection: Projection | ExpertProjection) -> Param:
    """Returns a projection's weight as one matrix, though a quantized checkpoint may hold it in parts."""
    parts = [param for param in params_in(projection.weight) if param.role is not Role.ORDER]
    return replace(parts[0], tensors=tuple(tensor for part in parts for tensor in part.tensors))


def _norms(spec: ModelSpec) -> list[Param]:
    blocks = [block for block in (spec.before_layers, spec.layers, spec.head.norm) if block]
    norms = [norm.params() for block in blocks for kind in (RMSNorm, LayerNorm) for norm in block.find(kind)]
    names = {param.tensors[0].name for param in params_in(norms)}
    return [param for param in params_in(spec.params()) if param.tensors[0].name in names]


def _key(param: Param) -> str:
    return next(param.names())[0]


def _layers_of(param: Param) -> int:
    return max(len(param.layer_prefixes), 1)


def _is_projection(node: Any) -> bool:
    return isinstance(node, Projection | ExpertProjection)
