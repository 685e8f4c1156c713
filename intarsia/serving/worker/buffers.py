"""The shapes of all that stays on the device besides the weights, and the program that allocates it."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import ShapeDtypeStruct as Spec

from intarsia.model.context import SlotState
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.types.sampling_params import MAX_LISTED_IDS
from intarsia.serving.worker.features import device_features
from intarsia.serving.worker.programs.records import ints, zeros
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.state import BackboneState, RecurrentPools, SamplerState


class Zeros(NamedTuple):
    """These stand in for an upload when a step has nothing of that kind. They are by bucket, and then by feature."""

    embeds: dict[int, Any]
    inputs: dict[int, dict[str, Any]]
    sampler_inputs: dict[int, dict[str, Any]]


class Buffers(NamedTuple):
    backbone: BackboneState
    sampler: SamplerState
    zeros: Zeros


def buffer_specs(model: ServedModel, limits: Limits) -> Buffers:
    """Returns the shapes on one shard. Every shard holds the sampler's state whole, and they all sample alike."""
    features = device_features(model, limits)

    def rows(count: int) -> Any:
        return Spec((count, limits.hidden_size), limits.activation_dtype)

    caches: Any = {
        shape: model.attention.cache_spec(depth, limits.pages, *shape)
        for shape, depth in model.cache_layout.depths.items()
    }
    for feature in features:
        caches |= feature.state_by_page(limits)
    backbone = BackboneState(
        caches=caches,
        recurrent=recurrent_specs(model, limits.state_entries),
        page_table=ints(limits.kv_groups, limits.slots, limits.page_table_width),
        hidden=rows(limits.token_budget),
        ids=ints(limits.token_budget),
        last_hidden=rows(limits.slots),
        features={feature.name: feature.state(limits) for feature in features},
    )
    bias: Any = Spec((limits.slots, limits.vocab_size), np.float32)
    sampler = SamplerState(
        last_token=ints(limits.slots),
        last_depth=ints(limits.slots),
        history=ints(limits.slots, limits.vocab_size),
        bias=bias,
        listed_ids=ints(limits.slots, MAX_LISTED_IDS),
    )
    stand_ins = Zeros({}, {}, {})
    for size in limits.token_buckets.sizes:
        stand_ins.embeds[size] = rows(size)
        stand_ins.inputs[size] = _given({feature.name: feature.inputs(limits, size) for feature in features})
    for size in limits.sampler_buckets.sizes:
        stand_ins.sampler_inputs[size] = _given({one.name: one.sampler_inputs(limits, size) for one in features})
    return Buffers(backbone, sampler, stand_ins)


def recurrent_specs(model: ServedModel, entries: int) -> dict[SlotState, RecurrentPools]:
    """Returns the pools' shapes. They are in float32, since a state that is rounded at each step drifts."""

    def pool(layers: int, *shape: int) -> Any:
        return Spec((layers, entries, *shape), np.float32)

    pools = {}
    for state, layers in model.cache_layout.recurrent_depths.items():
        conv_inputs = pool(layers, state.conv_width - 1, state.shard_conv_channels(model.shards))
        matrices = None
        if state.heads:
            states = pool(layers, state.heads // model.shards, state.key_dim, state.value_dim)
            matrices = pool(layers, *jax.eval_shape(model.recurrent.arranged, states).shape[2:])
        pools[state] = RecurrentPools(conv_inputs, matrices)
    return pools


def allocate(kernel: AttentionKernel, specs: Buffers, unwritten_features: tuple[str, ...]) -> Buffers:
    """Makes the buffers. The large ones come from the kernel, which on a CPU leaves them unwritten and so unbacked."""
    buffers = zeros(specs)
    of_features = {name: specs.backbone.features[name] for name in unwritten_features}
    large = specs.backbone.caches, specs.backbone.recurrent, of_features
    caches, recurrent, of_features = jax.tree.map(kernel.new_cache, large)
    features = buffers.backbone.features | of_features
    return buffers._replace(backbone=replace(buffers.backbone, caches=caches, recurrent=recurrent, features=features))


def _given(specs: dict[str, Any]) -> dict[str, Any]:
    return {name: spec for name, spec in specs.items() if spec is not None}
