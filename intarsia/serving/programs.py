"""The device's side of a step: the pure functions that are compiled, and the shapes that they are compiled for."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax import ShapeDtypeStruct as Spec
from jaxtyping import Bool, Float, Int, UInt32

from intarsia.compile_cache.programs import Program
from intarsia.model import decoder
from intarsia.model.config import DecoderConfig
from intarsia.model.loader import weight_specs
from intarsia.model.sharding import REPLICATED, SHARDED
from intarsia.model.weights import Source, Weights, sources
from intarsia.ops import sampling
from intarsia.ops.attention import Attention, RaggedBatch
from intarsia.ops.backend import Backend
from intarsia.serving.limits import Limits
from intarsia.serving.sampling_params import MAX_LISTED_IDS
from intarsia.serving.step import DRAW, NONE_ALLOWED, NOT_ENCODED, NOT_FINITE, ROW, SAMPLED, SEQUENCE, TOKEN


@dataclass(frozen=True)
class Model:
    """A model as this process runs it."""

    config: DecoderConfig
    backend: Backend
    weight_dtype: np.dtype
    may_round: bool = False  # in the decoder's products, on a CPU; a tower's always may

    @property
    def activation_dtype(self) -> np.dtype:
        return np.dtype(np.float32) if self.backend.on_cpu else self.weight_dtype

    def sources(self, with_tower: bool) -> tuple[Weights[Source], Any]:
        """Of the decoder, and of the vision tower, of which every shard holds all."""

        def marked(tree: Any, may_round: bool) -> Any:
            return jax.tree.map(lambda source: replace(source, may_round=may_round), tree)

        tower = self.config.vision.sources() if self.config.vision and with_tower else None
        return marked(sources(self.config), self.may_round), marked(tower, True)

    def weight_specs(self, limits: Limits) -> tuple[Weights[Any], Any]:
        return weight_specs(self.sources(bool(limits.encoder_buckets)), self.backend, self.weight_dtype)


@struct.dataclass
class BackboneState:
    cache: Array
    page_table: Int[Array, "slots max_pages"]
    # Of one size for every bucket, so that samplers need not be compiled for each.
    hidden: Float[Array, "budget hidden"]
    encoded: Float[Array, "encoder_rows hidden"] | None


@struct.dataclass
class SamplerState:
    """The last token of each slot, and its `SlotOptions`."""

    last_token: Int[Array, " slots"]
    history: Int[Array, "slots vocab"]
    bias: Float[Array, "slots vocab"]
    listed: Int[Array, "slots listed"]


class Buffers(NamedTuple):
    """All that stays on the device besides the weights. The zeros, by bucket, stand in for uploads."""

    backbone: BackboneState
    sampler: SamplerState
    no_embeds: dict[int, Any]
    no_bans: dict[int, Any]


def encoder(
    model: Model, tower: Any, state: BackboneState, destinations: Int[Array, " rows"], inputs: tuple[Array, ...]
) -> tuple[BackboneState, Float[Array, "rows hidden"]]:
    assert model.config.vision and state.encoded is not None
    (factor, offset), pixels, *more = inputs
    patches = (pixels * factor[:, None] + offset[:, None]).reshape(len(pixels), -1).astype(model.activation_dtype)
    rows = model.config.vision.encode(model.backend, tower, patches, *more)
    return replace(state, encoded=state.encoded.at[destinations].set(rows, mode="drop")), rows


def backbone(
    model: Model,
    weights: Weights[Any],
    state: BackboneState,
    last_token: Int[Array, " slots"],
    tokens: Int[Array, "tokens fields"],
    sequences: Int[Array, "seqs fields"],
    embeds: Float[Array, "tokens hidden"],
) -> tuple[BackboneState, Bool[Array, " seqs"]]:
    """The new state, and whether each sequence's hidden states are finite."""
    token, sequence, config = _unpack(tokens, TOKEN), _unpack(sequences, SEQUENCE), model.config
    page_table = state.page_table.at[token["slot"], token["page_index"]].set(token["page"], mode="drop")
    starts = jnp.cumulative_sum(sequence["tokens"], include_initial=True)
    batch = RaggedBatch(page_table[sequence["slot"]], sequence["kv_len"], starts, token["last_visible"])

    def attend(q: Array, k: Array, v: Array, layer: Array, window: Array, cache: Array) -> tuple[Array, Array]:
        call = Attention(batch, config.attention_scale, config.attention_soft_cap, q, k, v, layer, window)
        return model.backend.attend(call, cache)

    ids = jnp.where(token["id"] == SAMPLED, last_token[token["slot"]], token["id"])
    if state.encoded is not None:
        embeds = jnp.where(token["encoded_row"][:, None] == NOT_ENCODED, embeds, state.encoded[token["encoded_row"]])
    x = decoder.embed(config, weights, ids, embeds, token["is_token"] == 1)
    hidden, cache = decoder.decode(config, weights, x, token["position"], attend, state.cache, live=starts[-1])
    spoiled = jnp.cumulative_sum(~jnp.isfinite(hidden).all(1), dtype=jnp.int32, include_initial=True)
    state = BackboneState(cache, page_table, lax.dynamic_update_slice_in_dim(state.hidden, hidden, 0, 0), state.encoded)
    return state, jnp.diff(spoiled[starts]) == 0


def sampler(
    model: Model,
    top: int,
    weights: Weights[Any],
    state: SamplerState,
    hidden: Float[Array, "budget hidden"],
    rows: Int[Array, "rows fields"],
    bans: UInt32[Array, "rows words"],
) -> tuple[SamplerState, tuple[Array, ...]]:
    row = _unpack(rows, ROW)
    live = row["is_live"].sum()
    inputs = decoder.logits(model.config, weights, hidden[row["token"]], live), rows, bans
    choose = partial(_choose, state, top)
    # On a CPU one row's logits fit the cache, and no row pays for another's options.
    results = _row_by_row(choose, inputs, live) if model.backend.on_cpu and len(rows) > 1 else choose(*inputs)

    token = jnp.maximum(results[0], 0)
    slot = jnp.where(row["target"] == DRAW, row["slot"], len(state.last_token))
    last_token = state.last_token.at[slot].set(token, mode="drop")
    history = state.history.at[slot, token].add(2, mode="drop")
    return SamplerState(last_token, history, state.bias, state.listed), results


def _choose(
    state: SamplerState, top: int, logits: Float[Array, "rows vocab"], rows: Array, bans: Array
) -> tuple[Array, ...]:
    """Each row's token, then what `sampling.logprobs` gives."""
    row = _unpack(rows, ROW)
    adjusted = row["is_adjusted"] == 1
    seed = jnp.stack([row["seed_high"], row["seed_low"]], 1)
    how = sampling.Randomness(row["temperature"], row["top_k"], row["top_p"], row["min_p"], seed, row["index"])

    def with_options() -> Array:
        history = state.history[row["slot"]]
        penalties = row["repetition_penalty"], row["frequency_penalty"], row["presence_penalty"]
        changed = sampling.penalise(logits + state.bias[row["slot"]], history & 1 == 1, history >> 1, *penalties)
        return sampling.forbid(jnp.where(adjusted[:, None], changed, logits), bans)

    scores = sampling.when(adjusted | (row["has_bans"] == 1), with_options, logits)
    token = jnp.where(row["target"] == DRAW, sampling.sample(scores, how), row["target"])
    score = partial(sampling.logprobs, logits, token, state.listed[row["slot"]], top)
    logprobs = sampling.when(row["wants_logprobs"] == 1, score, _zeros(jax.eval_shape(score)))

    picked = jnp.take_along_axis(scores, token[:, None], 1)[:, 0]
    token = jnp.where(jnp.isfinite(picked), token, NONE_ALLOWED)
    # A sum carries any NaN or infinity; a vectorised maximum need not.
    return jnp.where(jnp.isfinite(logits.sum(1)), token, NOT_FINITE), *logprobs


def _row_by_row(function: Any, inputs: tuple[Array, ...], live: Int[Array, ""]) -> tuple[Array, ...]:
    def run_row(index: Array, results: tuple[Array, ...]) -> tuple[Array, ...]:
        new = function(*(lax.dynamic_slice_in_dim(x, index, 1) for x in inputs))
        return tuple(lax.dynamic_update_slice_in_dim(x, y, index, 0) for x, y in zip(results, new, strict=True))

    return lax.fori_loop(0, live, run_row, _zeros(jax.eval_shape(function, *inputs)))


def set_pages(state: BackboneState, slot: Int[Array, ""], pages: Int[Array, " max_pages"]) -> BackboneState:
    return replace(state, page_table=state.page_table.at[slot].set(pages))


def set_options(state: SamplerState, slot: Int[Array, ""], history: Array, bias: Array, listed: Array) -> SamplerState:
    tables = zip((state.history, state.bias, state.listed), (history, bias, listed), strict=True)
    return SamplerState(state.last_token, *(table.at[slot].set(row) for table, row in tables))


def allocate(backend: Backend, specs: Buffers) -> Buffers:
    large = id(specs.backbone.cache), id(specs.backbone.encoded)
    return jax.tree.map(lambda spec: backend.new_cache(spec) if id(spec) in large else _zeros(spec), specs)


def buffer_specs(model: Model, limits: Limits) -> Buffers:
    """On one shard. Only the cache is split; all shards keep the rest, and sample alike."""
    config, slots, vocab = model.config, limits.slots, limits.vocab_size

    def rows(count: int) -> Any:
        return Spec((count, limits.hidden_size), limits.activation_dtype)

    cache: Any = model.backend.cache_spec(config.layers, limits.pages, config.shard_kv_heads, config.head_dim)
    encoded = rows(limits.encoder_rows) if limits.encoder_rows else None
    bias: Any = Spec((slots, vocab), np.float32)
    return Buffers(
        BackboneState(cache, _ints(slots, limits.pages_per_request), rows(limits.token_budget), encoded),
        SamplerState(_ints(slots), _ints(slots, vocab), bias, _ints(slots, MAX_LISTED_IDS)),
        {size: rows(size) for size in limits.token_buckets.sizes},
        {size: Spec((size, limits.ban_words), np.uint32) for size in limits.row_buckets.sizes},
    )


def describe(model: Model, limits: Limits) -> list[Program]:
    """Every program that serving calls."""
    (weights, tower), specs = model.weight_specs(limits), buffer_specs(model, limits)
    options = _ints(limits.vocab_size), Spec((limits.vocab_size,), np.float32), _ints(MAX_LISTED_IDS)
    same: Any = REPLICATED
    state = BackboneState(cast(Any, SHARDED), same, same, same if limits.encoder_rows else None)
    pages = specs.backbone, _ints(), _ints(limits.pages_per_request)
    programs = [
        Program("allocate", allocate, (model.backend, specs), (), outputs=Buffers(state, same, same, same)),
        Program("set_pages", set_pages, (), pages, (0,), (state, same, same), state),
        Program("set_options", set_options, (), (specs.sampler, _ints(), *options), (0,)),
    ]
    for size, embeds in specs.no_embeds.items():
        step = _records(size, TOKEN), _records(limits.sequences_in(size), SEQUENCE), embeds
        arguments, split = (weights, specs.backbone, specs.sampler.last_token, *step), (SHARDED, state, *[same] * 4)
        programs.append(Program(f"backbone_{size}", backbone, (model,), arguments, (1,), split, (state, same)))
    for size, bans in specs.no_bans.items():
        inputs = weights, specs.sampler, specs.backbone.hidden, _records(size, ROW), bans
        static = model, limits.max_logprobs
        programs.append(Program(f"sampler_{size}", sampler, static, inputs, (1,), (SHARDED, *[same] * 4)))
    for size in limits.encoder_buckets:
        assert model.config.vision
        call = tower, specs.backbone, _ints(size), (Spec((2, 3), np.float32), *model.config.vision.input_specs(size))
        programs.append(
            Program(f"encoder_{size}", encoder, (model,), call, (1,), (SHARDED, state, same, same), (state, same))
        )
    return programs


def _ints(*shape: int) -> Any:
    return Spec(shape, np.int32)


def _records(count: int, record: np.dtype) -> Any:
    return _ints(count, record.itemsize // 4)


def _zeros(specs: Any) -> Any:
    return jax.tree.map(lambda spec: jnp.zeros(spec.shape, spec.dtype), specs)


def _unpack(words: Int[Array, "records fields"], record: np.dtype) -> dict[str, Array]:
    fields = {}
    for name, (kind, offset, *_) in (record.fields or {}).items():
        fields[name] = words[:, offset // 4 : (offset + kind.itemsize) // 4].view(kind.base).reshape(-1, *kind.shape)
    return fields
