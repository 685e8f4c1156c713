"""The reference back end: plain XLA, for any device.

Queries are cut into tiles that each belong to one sequence. Two loops with live trip counts run over groups
of tiles and blocks of keys, so memory follows the block sizes and work follows the live lengths.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from intarsia.ops.attention.contract import LOWEST_SCORE, NO_WINDOW, AttentionCall, pieces_of, round_up, scaled
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.dtypes import precision_for, raw_bits

_GROUP_TILES = 16


def write_tokens(call: AttentionCall, cache: Array, dtype: jnp.dtype) -> Array:
    """Scatters into a cache of (layers, pages, page_size, ...) whose last axes hold a token's keys, then values."""
    batch, (_, pages, page_size, *entry) = call.batch, cache.shape
    page = jnp.where(batch.tokens.is_live, batch.page_table[batch.tokens.seq, batch.positions // page_size], pages)
    entries = jnp.stack([call.k, call.v], 1).reshape(-1, *entry).astype(dtype).view(cache.dtype)
    return cache.at[call.layer, page, batch.positions % page_size].set(entries, mode="drop")


def dense_attention(
    q: Float[Array, "tokens heads head_dim"], k: Array, v: Array, window: int, scale: float, soft_cap: float | None
) -> Float[Array, "tokens heads head_dim"]:
    """Causal, over one sequence and no cache. Unlike the back ends' loops, it has a gradient."""
    product = partial(jnp.einsum, precision=precision_for(q.dtype), preferred_element_type=jnp.float32)
    behind = jnp.arange(len(q))[:, None] - jnp.arange(len(q))
    scores = scaled(product("qhgd,khd->hgqk", q.reshape(len(q), k.shape[1], -1, q.shape[2]), k), scale, soft_cap)
    weights = jax.nn.softmax(scores, where=(behind >= 0) & (behind < window)).astype(q.dtype)
    return product("hgqk,khd->qhgd", weights, v).reshape(q.shape).astype(q.dtype)


@dataclass(frozen=True)
class XlaAttention(AttentionKernel):
    name = "xla"

    def cache_spec(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        shape = (layers, pages, self.page_size, 2 * kv_heads * head_dim)
        return jax.ShapeDtypeStruct(shape, raw_bits(self.cache_dtype) if self.on_cpu else self.cache_dtype)

    def attend(self, call: AttentionCall, cache: Array) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
        cache = write_tokens(call, cache, self.cache_dtype)
        batch, q, (tokens, kv_heads, head_dim) = call.batch, call.q, call.k.shape
        tile_size = min(self.block_queries or 16, tokens)
        most_tiles = min(len(batch.kv_lens) + tokens // tile_size, tokens)
        group_size = min(_GROUP_TILES, most_tiles)
        tiles = pieces_of(-(-batch.counts // tile_size), round_up(most_tiles, group_size))
        first_visible = call.first_visible

        def attend_group(group: Array, out: Array) -> Array:
            seq, number = (lax.dynamic_slice_in_dim(x, group * group_size, group_size) for x in tiles[:2])
            token = (batch.query_starts[seq] + number * tile_size)[:, None] + jnp.arange(tile_size)
            live = token < batch.query_starts[seq + 1, None]
            first = jnp.where(live, first_visible[token], NO_WINDOW)
            last = jnp.where(live, batch.last_visible[token], -1)
            queries = q[token].reshape(group_size, tile_size, kv_heads, -1, head_dim)
            result = self._attend_tiles(call, queries, cache, batch.page_table[seq], first, last)
            result = result.reshape(*token.shape, *q.shape[1:]).astype(q.dtype)
            return out.at[jnp.where(live, token, tokens)].set(result, mode="drop")

        return lax.fori_loop(0, -(-tiles.is_live.sum() // group_size), attend_group, jnp.zeros_like(q)), cache

    def _attend_tiles(
        self,
        call: AttentionCall,
        q: Float[Array, "tiles queries kv_heads group head_dim"],
        cache: Array,
        page_table: Int[Array, "tiles max_pages"],
        first: Int[Array, "tiles queries"],
        last: Int[Array, "tiles queries"],
    ) -> Float[Array, "tiles queries kv_heads group head_dim"]:
        """Online softmax over the keys from `first` to `last`."""
        tiles, _, kv_heads, _, head_dim = q.shape
        block_pages = min(max((self.block_keys or 128) // self.page_size, 1), page_table.shape[1])
        block_keys = block_pages * self.page_size
        first_block = first.min(1) // block_keys

        def product(spec: str, a: Array, b: Array) -> Array:
            return jnp.einsum(spec, a, b, precision=precision_for(q.dtype), preferred_element_type=jnp.float32)

        def add_block(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, sums = carry
            block = jnp.where(last.max(1) < 0, 0, first_block + index)[:, None]
            pages = jnp.take_along_axis(page_table, block * block_pages + jnp.arange(block_pages), 1, mode="clip")
            entries = cache[call.layer, pages].view(self.cache_dtype).astype(q.dtype)
            entries = entries.reshape(tiles, block_keys, 2, kv_heads, head_dim)
            at = (block * block_keys + jnp.arange(block_keys))[:, None]
            visible: Bool[Array, "tiles queries keys"] = (at >= first[..., None]) & (at <= last[..., None])

            scores = scaled(product("tqhgd,tkhd->tqhgk", q, entries[:, :, 0]), call.scale, call.soft_cap)
            scores = jnp.where(visible[:, :, None, None], scores, -jnp.inf)
            values = jnp.where(visible.any(1)[..., None, None], entries[:, :, 1], 0)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, shrink = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            sums = sums * shrink + product("tqhgk,tkhd->tqhgd", weights.astype(q.dtype), values)
            return new_peak, total * shrink + weights.sum(-1, keepdims=True), sums

        zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
        blocks = (last.max(1) // block_keys + 1 - first_block).max()
        start = zeros + LOWEST_SCORE, zeros, jnp.zeros(q.shape, jnp.float32)
        _, total, sums = lax.fori_loop(0, blocks, add_block, start)
        return sums / total
