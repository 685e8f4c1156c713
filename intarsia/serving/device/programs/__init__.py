"""The device's side of a step: the pure functions that are compiled, and the shapes that they are compiled for."""

from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import ShapeDtypeStruct as Spec

from intarsia.compile_cache.programs import Program
from intarsia.model.lora import factor_specs
from intarsia.model.sharding import REPLICATED, SHARDED
from intarsia.ops.backend import Backend
from intarsia.serving.device.programs.backbone import (
    BackboneState,
    Tower,
    backbone,
    encoder,
    look_up,
    set_adapter,
    set_pages,
)
from intarsia.serving.device.programs.model import Model
from intarsia.serving.device.programs.records import zeros
from intarsia.serving.device.programs.sampler import SamplerState, sampler, set_options
from intarsia.serving.engine.encoding import Bucket
from intarsia.serving.engine.limits import Limits
from intarsia.serving.engine.step import LOOK_UP_IDS, ROW, SEQUENCE, TOKEN, program_of
from intarsia.serving.intake.own_encoder import batched
from intarsia.serving.sampling_params import MAX_LISTED_IDS

__all__ = ["Model", "buffer_specs", "describe"]


class Buffers(NamedTuple):
    """All that stays on the device besides the weights. The zeros, by bucket, stand in for uploads."""

    backbone: BackboneState
    sampler: SamplerState
    no_embeds: dict[int, Any]
    no_bans: dict[int, Any]


def allocate(backend: Backend, specs: Buffers) -> Buffers:
    large = id(specs.backbone.cache), id(specs.backbone.encoded)
    return jax.tree.map(lambda spec: backend.new_cache(spec) if id(spec) in large else zeros(spec), specs)


def buffer_specs(model: Model, limits: Limits) -> Buffers:
    """On one shard. Only the cache and the adapters are split; all shards keep the rest, and sample alike."""
    config, slots, vocab = model.config, limits.slots, limits.vocab_size

    def rows(count: int) -> Any:
        return Spec((count, limits.hidden_size), limits.activation_dtype)

    cache: Any = model.backend.cache_spec(config.layers, limits.pages, config.shard_kv_heads, config.head_dim)
    encoded = rows(limits.encoder_rows) if limits.encoder_rows else None
    table, adapters = _ints(slots, limits.pages_per_request), None
    if limits.adapter_slots:
        one = factor_specs(config, limits.adapter_rank, limits.activation_dtype)
        adapters = jax.tree.map(lambda spec: Spec((limits.adapter_slots, *spec.shape), spec.dtype), one)
    bias: Any = Spec((slots, vocab), np.float32)
    return Buffers(
        BackboneState(cache, table, rows(limits.token_budget), rows(slots), encoded, adapters),
        SamplerState(_ints(slots), _ints(slots, vocab), bias, _ints(slots, MAX_LISTED_IDS)),
        {size: rows(size) for size in limits.token_buckets.sizes},
        {size: Spec((size, limits.ban_words), np.uint32) for size in limits.row_buckets.sizes},
    )


def describe(model: Model, limits: Limits) -> list[Program]:
    """Every program that serving calls."""
    (weights, tower), specs = model.weight_specs(limits), buffer_specs(model, limits)
    options = _ints(limits.vocab_size), Spec((limits.vocab_size,), np.float32), _ints(MAX_LISTED_IDS)
    same, split = cast(Any, REPLICATED), cast(Any, SHARDED)
    state = BackboneState(
        split, same, same, same, same if limits.encoder_rows else None, split if limits.adapter_slots else None
    )
    pages = specs.backbone, _ints(), _ints(limits.pages_per_request)
    programs = [
        Program("allocate", allocate, (model.backend, specs), (), outputs=Buffers(state, same, same, same)),
        Program("set_pages", set_pages, (), pages, (0,), (state, same, same), state),
        Program("set_options", set_options, (), (specs.sampler, _ints(), *options), (0,)),
        Program("look_up", look_up, (model,), (weights, _ints(LOOK_UP_IDS)), (), (split, same)),
    ]
    if limits.adapter_slots:
        new = specs.backbone, _ints(), factor_specs(model.config, limits.adapter_rank, limits.activation_dtype)
        programs.append(Program("set_adapter", set_adapter, (), new, (0,), (state, same, split), state))
    for size, embeds in specs.no_embeds.items():
        step = _records(size, TOKEN), _records(limits.sequences_in(size), SEQUENCE), embeds
        arguments, how = (weights, specs.backbone, specs.sampler.last_token, *step), (split, state, *[same] * 4)
        programs.append(Program(f"backbone_{size}", backbone, (model,), arguments, (1,), how, (state, same)))
    for size, bans in specs.no_bans.items():
        inputs = weights, specs.sampler, specs.backbone.hidden, _records(size, ROW), bans
        static = model, limits.max_logprobs
        programs.append(Program(f"sampler_{size}", sampler, static, inputs, (1,), (SHARDED, *[same] * 4)))

    def add_encoder(bucket: Bucket, apply: Any, own: Any, how: Any, inputs: tuple[Spec, ...]) -> None:
        for batch in bucket.batch_sizes:
            call = own, specs.backbone, _ints(batch, bucket.rows), batched(inputs, batch)
            name = program_of(bucket, batch)
            programs.append(Program(name, encoder, (apply,), call, (1,), (how, state, same, same), (state, same)))

    for size in limits.encoder_buckets:
        assert model.config.vision
        pixels = Spec((2, 3), np.float32), *model.config.vision.input_specs(size)
        add_encoder(Bucket.of_tower(size), Tower(model), tower, split, pixels)
    for own in model.encoders:
        for example, bucket in own.buckets.items():
            add_encoder(bucket, own, jax.eval_shape(lambda tree: tree, own.weights), same, example)
    return programs


def _ints(*shape: int) -> Any:
    return Spec(shape, np.int32)


def _records(count: int, record: np.dtype) -> Any:
    return _ints(count, record.itemsize // 4)
