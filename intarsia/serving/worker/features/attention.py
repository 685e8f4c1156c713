"""Keeps the queries of one token for each slot, and works out its attention from them and the keys in the cache."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax import ShapeDtypeStruct as Spec
from jaxtyping import Float, Int

from intarsia.compile_cache.programs import Program
from intarsia.model.context import PagedKV
from intarsia.model.sharding import REPLICATED, SHARDED, join_shards
from intarsia.ops.attention.contract import HeadShape
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.features.attention import NAME
from intarsia.serving.worker.feature import BackboneStep, DeviceFeature, Handler
from intarsia.serving.worker.programs.backbone import slots_of_sequences
from intarsia.serving.worker.programs.records import ints
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.state import BackboneState, Resident

# For each head, this has one token's query. After those it has each head's sink, if the layer has sinks.
Queries = Float[Array, "seqs query_width"]
_KEYS_PER_CALL = 1024


@dataclass(frozen=True)
class KeptQueries(DeviceFeature):
    name = NAME
    partition = SHARDED
    model: ServedModel = field(repr=False)

    def state(self, limits: Limits) -> Spec:
        return Spec((limits.slots, max(map(_query_width, self._head_shapes()))), np.float32)

    def inputs(self, limits: Limits, tokens: int) -> Spec:
        return ints(limits.sequences_in(tokens), 2)

    def programs(self, limits: Limits, state: BackboneState) -> Iterator[Program]:
        kernel = self.model.attention
        for shape in self._head_shapes():
            cache = state.caches[shape.kv_heads, shape.head_dim]
            yield Program(
                _program_name(shape),
                key_products,
                static=(kernel, shape, self.model.shards),
                arguments=(cache, self.state(limits), ints(), ints(), ints(_pages_per_call(kernel))),
                inputs=(SHARDED, SHARDED, REPLICATED, REPLICATED, REPLICATED),
            )

    def handlers(self) -> dict[str, Handler]:
        return {"read_attention": self._start_reading}

    def begin_step(self, step: BackboneStep) -> Queries:
        return jnp.zeros((len(step.inputs), step.state.shape[1]), step.state.dtype)

    def see_queries(
        self, step: BackboneStep, carry: Queries, q: Array, sinks: Float[Array, " heads"] | None, layer: Int[Array, ""]
    ) -> Queries:
        wanted_layers, tokens = step.inputs.T
        own = q[tokens].reshape(len(carry), -1).astype(carry.dtype)
        if sinks is not None:
            own = jnp.concatenate([own, jnp.broadcast_to(sinks, (len(carry), len(sinks)))], axis=1)
        own = jnp.pad(own, [(0, 0), (0, carry.shape[1] - own.shape[1])])
        return jnp.where((wanted_layers == layer + 1)[:, None], own, carry)

    def end_step(self, step: BackboneStep, carry: Queries) -> Float[Array, "slots query_width"]:
        return step.state.at[slots_of_sequences(step.sequences, len(step.state))].set(carry, mode="drop")

    def _head_shapes(self) -> list[HeadShape]:
        shapes = (self.model.head_shape(kv) for kv in self.model.spec.states() if isinstance(kv, PagedKV))
        return list(dict.fromkeys(shapes))

    def _start_reading(
        self, resident: Resident, slot: int, layer: int, length: int, page_table: Int[np.ndarray, "kv_groups max_pages"]
    ) -> Callable[[], np.ndarray]:
        """Launches the products of a slot's kept queries with the keys of its first `length` positions."""
        model = self.model
        kv = model.spec.layers.layers[layer].state()
        assert isinstance(kv, PagedKV)
        page_size = model.attention.page_size
        first_visible = max(length - (kv.window or length), 0)
        layout = model.cache_layout
        pages = page_table[layout.group_of[layer], first_visible // page_size : -(-length // page_size)]

        program = resident.programs[_program_name(model.head_shape(kv))]
        kept = resident.backbone.caches[layout.shape_of[layer]], resident.backbone.features[NAME]
        where = np.int32(slot), np.int32(layout.place_of[layer])
        at_once = _pages_per_call(model.attention)
        starts = range(0, len(pages), at_once)
        results = [program(*kept, *where, np.resize(pages[start : start + at_once], at_once)) for start in starts]
        return partial(_attention_weights, kv, results, range(first_visible, length), page_size)


def key_products(
    kernel: AttentionKernel,
    shape: HeadShape,
    shards: int,
    cache: Array,
    queries: Float[Array, "slots query_width"],
    slot: Int[Array, ""],
    layer: Int[Array, ""],
    pages: Int[Array, " pages"],
) -> tuple[Float[Array, "keys heads"], Float[Array, " heads"]]:
    """Returns the products of a slot's queries with some pages' keys, and the sinks, for all shards' heads."""
    heads = shape.heads
    query, sinks = jnp.split(queries[slot, : _query_width(shape)], [heads * shape.query_dim])
    halves = kernel.unpack(cache[layer, pages], shape.kv_heads, shape.head_dim)
    held_keys = jnp.concatenate(halves, axis=3) if shape.is_latent else halves[0]
    keys = held_keys.view(kernel.cache_dtype).astype(jnp.float32)
    query = query.reshape(shape.kv_heads, -1, shape.query_dim)
    products = jnp.einsum("pkhd,hgd->pkhg", keys, query, precision=lax.Precision.HIGHEST)
    return join_shards(products.reshape(-1, heads), shards), join_shards(sinks, shards)


def _attention_weights(
    kv: PagedKV, results: list[tuple[Array, Array]], visible: range, page_size: int
) -> Float[np.ndarray, "heads positions"]:
    """Waits for the results of `key_products`, and takes their softmax."""
    products = np.concatenate([products for products, _ in results])
    scores = products[visible.start % page_size :][: len(visible)] * kv.scale
    if kv.soft_cap:
        scores = kv.soft_cap * np.tanh(scores / kv.soft_cap)
    log_total = np.logaddexp.reduce(scores.astype(np.float64))
    if kv.has_sinks:
        _, sinks = results[0]
        log_total = np.logaddexp(log_total, np.asarray(sinks))
    weights = np.zeros((kv.heads, visible.stop), np.float32)
    weights[:, visible.start :] = np.exp(scores - log_total).T
    return weights


def _query_width(shape: HeadShape) -> int:
    return shape.heads * (shape.query_dim + 1)


def _program_name(shape: HeadShape) -> str:
    return f"key_products_{shape.heads}_{shape.kv_heads}_{shape.head_dim}"


def _pages_per_call(kernel: AttentionKernel) -> int:
    return max(_KEYS_PER_CALL // kernel.page_size, 1)
