"""Runs a drafter over the paged cache: behind the backbone to follow it, and by itself to make drafts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from intarsia.model.block import Block
from intarsia.model.cache_layout import KVShape
from intarsia.model.context import LayerContext, PagedKV
from intarsia.model.drafters.drafter import Drafter
from intarsia.model.params import Tree
from intarsia.model.stack import Stack
from intarsia.ops.attention.contract import RaggedBatch
from intarsia.ops.recurrent.contract import StateRoutes
from intarsia.serving.worker.programs.paged_context import PagedContext, PagedState, attention_plans
from intarsia.serving.worker.programs.step_features import StepFeatures
from intarsia.serving.worker.served_model import ServedModel

Caches = dict[KVShape, Array]
Window = Callable[[int | None], int | None]  # This takes a layer's own window to the one that it is to attend with.


class Positions(NamedTuple):
    """Where the tokens of one run of a drafter lie."""

    batch: RaggedBatch  # Its page table has a leading axis of KV groups.
    ids: Int[Array, " tokens"]
    rotary: Int[Array, "tokens 3"]


@dataclass(kw_only=True)
class DraftContext(PagedContext):
    window: Window
    activation_dtype: jnp.dtype

    @property
    def kv(self) -> PagedKV:
        own = super().kv
        return replace(own, window=self.window(own.window))

    def cached_keys_and_values(self, layer: int) -> tuple[Array, Array]:
        shape = self.layout.shape_of[layer]
        page_index, offset = jnp.divmod(self.batch.positions, self.kernel.page_size)
        pages = self.batch.page_table[self.layout.group_of[layer], self.batch.tokens.seq, page_index]
        held = self.kernel.unpack(self.state.caches[shape][self.layout.place_of[layer], pages], *shape)
        keys, values = (half[jnp.arange(len(pages)), offset].view(self.kernel.cache_dtype) for half in held)
        return keys.astype(self.activation_dtype), values.astype(self.activation_dtype)


def draft_context(model: ServedModel, caches: Caches, positions: Positions, window: Window) -> DraftContext:
    drafter = _drafter_of(model)
    batch = positions.batch
    attending = [replace(kv, window=window(kv.window)) for kv in drafter.states() if isinstance(kv, PagedKV)]
    return DraftContext(
        ids=positions.ids,
        positions=positions.rotary,
        rotary_tables=drafter.rotary_tables(positions.rotary),
        live=batch.query_starts[-1],
        shards=model.shards,
        state=PagedState(caches, recurrent={}, carries={}),
        kernel=model.attention,
        expert_kernel=model.experts,
        tokenwise=model.tokenwise,
        recurrent_kernel=model.recurrent,
        layout=model.cache_layout.from_layer(len(model.spec.layers.layers)),
        batch=batch,
        plans=attention_plans(model, attending, batch),
        routes=StateRoutes(batch.query_starts, batch.kv_lens, batch.last_visible),  # No drafter is recurrent.
        features=StepFeatures([], may_branch=False),
        window=window,
        activation_dtype=model.activation_dtype,
    )


def own_window(window: int | None) -> int | None:
    return window


def only_itself(window: int | None) -> int:
    """Returns the window for a run that only caches keys and values, and so need not look at any other."""
    return 1


def as_from_the_next_position(window: int | None) -> int | None:
    return window and max(window - 1, 1)


def summaries_key(drafter: Drafter) -> KVShape:
    """Returns the key of the cache array that has, for each page, the summary of its latest position."""
    return 0, drafter.summary_width


def summaries_before(
    model: ServedModel, caches: Caches, page_table: Int[Array, "seqs max_pages"], positions: Int[Array, " seqs"]
) -> Float[Array, "seqs summary_width"]:
    """Returns the summary of the position before each of these. It must be the latest that its page has."""
    pages = page_table[jnp.arange(len(positions)), jnp.maximum(positions - 1, 0) // model.attention.page_size]
    return jnp.where(positions[:, None] > 0, caches[summaries_key(_drafter_of(model))][0, pages], 0)


def with_summaries(
    drafter: Drafter, caches: Caches, pages: Int[Array, " some"], summaries: Array, is_kept: Bool[Array, " some"]
) -> Caches:
    key = summaries_key(drafter)
    kept_pages = jnp.where(is_kept, pages, caches[key].shape[1])
    return caches | {key: caches[key].at[0, kept_pages].set(summaries, mode="drop")}


def follow(
    model: ServedModel,
    weights: Tree,
    caches: Caches,
    positions: Positions,
    rows: Float[Array, "tokens hidden"],
    is_token: Bool[Array, " tokens"],
    hidden: Float[Array, "tokens hidden"],
    taps: Sequence[Array],
) -> tuple[Caches, Array]:
    """Has the drafter cache what it needs of a step of the backbone. Returns the caches, and the step's summaries."""
    drafter = _drafter_of(model)
    batch = positions.batch
    context = draft_context(model, caches, positions, own_window if drafter.is_whole_model else only_itself)
    rows = drafter.vocabulary.adopt(weights["vocabulary"], rows, is_token, context)
    summaries = given = drafter.summarise(weights, hidden, taps, context)
    if drafter.summary_width:
        before = summaries_before(model, caches, batch.page_table[0], batch.kv_lens - batch.counts)
        tokens = batch.tokens
        given = jnp.where(tokens.offset[:, None] == 0, before[tokens.seq], jnp.roll(summaries, 1, axis=0))
    drafter.follow(weights, rows, given, context)
    caches = context.state.caches

    if drafter.summary_width:
        ends_page = (batch.positions + 1) % model.attention.page_size == 0
        is_latest = ends_page | (batch.positions + 1 == batch.kv_lens[tokens.seq])
        caches = with_summaries(drafter, caches, first_group_pages(model, batch), summaries, is_latest & tokens.is_live)
    return caches, summaries


def first_group_pages(model: ServedModel, batch: RaggedBatch) -> Int[Array, " tokens"]:
    return batch.page_table[0, batch.tokens.seq, batch.positions // model.attention.page_size]


def follow_blindly(model: ServedModel, caches: Caches, positions: Positions) -> Caches:
    """Caches zeros in the drafter's layers, so that it later finds nothing there that another request has left."""
    layers = Stack(tuple(_Blank(kv) for kv in _drafter_of(model).states() if isinstance(kv, PagedKV)))
    context = draft_context(model, caches, positions, only_itself)
    layers(layers.params(), jnp.zeros((len(positions.ids), 0), model.activation_dtype), context)
    return context.state.caches


@dataclass(frozen=True)
class _Blank(Block):
    kv: PagedKV

    def state(self) -> PagedKV:
        return self.kv

    def __call__(self, weights: Tree, x: Array, context: LayerContext) -> Array:
        q = jnp.zeros((len(x), self.kv.shard_heads(context.shards), self.kv.query_dim), x.dtype)
        k = jnp.zeros((len(x), self.kv.shard_kv_heads(context.shards), self.kv.head_dim), x.dtype)
        context.attend(q, k, k)
        return x


def advance(
    model: ServedModel,
    weights: Tree,
    caches: Caches,
    page_table: Int[Array, "kv_groups seqs max_pages"],
    entries: dict[str, Array],
    ids: Int[Array, " seqs"],
    summaries: Float[Array, "seqs summary_width"],
) -> tuple[Caches, Float[Array, "drafts vocab"], Array]:
    """Runs the drafter once on each sequence's latest token. Returns the caches, the logits and its summaries."""
    drafter = _drafter_of(model)
    size = drafter.block_size
    is_live = entries["is_live"] == 1
    start = rotary_start = entries["position"] + entries["depth"]
    window: Window = own_window
    if drafter.reads_target_cache:
        rotary_start = entries["position"]
        start = jnp.maximum(rotary_start - 1, 0)
        window = as_from_the_next_position
    batch = RaggedBatch(
        page_table,
        kv_lens=jnp.where(is_live, start + size, 0),
        query_starts=jnp.cumulative_sum(jnp.where(is_live, size, 0), include_initial=True),
        last_visible=jnp.repeat(start + size - 1, size),
        # The first position has no summary before it, and so no entry.
        first_key=int(drafter.summary_width > 0 and not drafter.reads_target_cache),
    )
    rotary = (rotary_start + entries["rotary_offset"])[:, None] + jnp.arange(size)
    block = drafter.block_after(ids)
    context = draft_context(model, caches, Positions(batch, block, jnp.tile(rotary.reshape(-1, 1), 3)), window)
    rows = drafter.vocabulary.embed(weights["vocabulary"], block, model.shards).astype(model.activation_dtype)
    hidden, summaries = drafter.advance(weights, rows, summaries, context)
    context.live = is_live.sum() * (len(hidden) // len(ids))
    return context.state.caches, drafter.logits(weights, hidden, context), summaries


def _drafter_of(model: ServedModel) -> Drafter:
    assert model.drafter
    return model.drafter
