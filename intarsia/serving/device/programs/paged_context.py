"""The context in which layers run while serving: a ragged batch over the paged KV cache."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from intarsia.model.cache_layout import CacheLayout, KVShape
from intarsia.model.context import LayerContext
from intarsia.ops.attention.contract import NO_WINDOW, AttentionCall, RaggedBatch
from intarsia.ops.attention.kernel import AttentionKernel


class PagedState(NamedTuple):
    caches: dict[KVShape, Array]
    tapped: Float[Array, "tokens hidden"]  # what entered the layer that each token taps


@dataclass(kw_only=True)
class PagedContext(LayerContext):
    state: PagedState
    kernel: AttentionKernel
    layout: CacheLayout
    batch: RaggedBatch  # its page table has a leading axis of KV groups
    taps: Int[Array, " tokens"]

    def enter_layer(self, x: Array) -> Array:
        assert self.layer
        is_tapped = self.taps[:, None] == self.layer.index
        self.state = self.state._replace(tapped=jnp.where(is_tapped, x, self.state.tapped))
        return x

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        assert self.layer
        kv = self.kv
        batch = replace(self.batch, page_table=self.batch.page_table[self.layer.pick(self.layout.group_of)])
        place = jnp.asarray(self.layer.pick(self.layout.place_of), jnp.int32)
        call = AttentionCall(batch, kv.scale, kv.soft_cap, q, k, v, place, jnp.int32(kv.window or NO_WINDOW))
        shape = self.layout.shape_of[self.layer.indices[0]]
        out, cache = self.kernel.attend(call, self.state.caches[shape])
        self.state = self.state._replace(caches=self.state.caches | {shape: cache})
        return out
