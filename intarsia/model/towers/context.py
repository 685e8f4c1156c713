"""Attention inside a tower. It runs the decoder's kernel on scratch pages, so no score matrix is built."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from intarsia.model.context import LayerContext
from intarsia.ops.attention.contract import NO_WINDOW, AttentionCall, RaggedBatch, ragged_index
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.registry import choose_tokenwise

_PAGE_SIZE = 64


class Groups(NamedTuple):
    """Runs of neighbouring tokens. Each token sees all of its own run, and no other."""

    lengths: Int[Array, " groups"]
    longest: int


@dataclass(kw_only=True)
class TowerContext(LayerContext):
    kernel: AttentionKernel
    groups: Mapping[int | None, Groups]  # by a layer's window; None is for the layers that have none

    def __post_init__(self) -> None:
        self.tokenwise = choose_tokenwise(self.kernel)

    def attend(self, q: Array, k: Array, v: Array, sinks: Array | None = None) -> Array:
        lengths, longest = self.groups[self.kv.window]
        pages = -(-longest // self.kernel.page_size)
        page_table = jnp.arange(len(lengths) * pages).reshape(len(lengths), pages)
        last_visible = lengths[ragged_index(lengths, len(q)).seq] - 1
        batch = RaggedBatch(page_table, lengths, jnp.cumulative_sum(lengths, include_initial=True), last_visible)
        call = AttentionCall(batch, self.kv.scale, self.kv.soft_cap, q, k, v, jnp.int32(0), jnp.int32(NO_WINDOW))
        scratch = self.kernel.new_cache(self.kernel.cache_spec(1, page_table.size, *k.shape[1:]))
        return self.kernel.attend(call, scratch)[0]


def for_towers(kernel: AttentionKernel) -> AttentionKernel:
    """The decoder's kernel without the sizes that were chosen for the decoder."""
    return replace(kernel, page_size=_PAGE_SIZE, block_queries=None, block_keys=None)
