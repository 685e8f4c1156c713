"""Implements the reference back end in plain XLA, for any device.

Queries are cut into tiles that each belong to one sequence. An outer loop takes a bundle of tiles at a time, and an
inner loop a block of keys. Both have dynamic trip counts, so memory depends on the block sizes, and time on the live
lengths.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from intarsia.ops.attention.contract import (
    LOWEST_SCORE,
    NO_WINDOW,
    AttentionCall,
    RaggedIndex,
    ragged_index,
    scale_scores,
)
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.dtypes import narrowed, precision_for, raw_bits
from intarsia.ops.integers import ceil_div, clamp, round_up

_BUNDLE_TILES = 16
_DEFAULT_BLOCK_QUERIES = 16
_DEFAULT_BLOCK_KEYS = 128
# A turn of a loop costs an accelerator far more than a CPU, so it takes this many keys over all tiles of a bundle.
_ACCELERATOR_BUNDLE_KEYS = 4096
_ACCELERATOR_MAX_BLOCK_KEYS = 1024
_ACCELERATOR_MAX_BLOCK_QUERIES = 128


def write_tokens(
    call: AttentionCall, tokens: RaggedIndex, positions: Int[Array, " tokens"], cache: Array, dtype: jnp.dtype
) -> Array:
    """Scatters into a cache of (layers, pages, page_size, ...) whose last axes hold a token's keys, then values."""
    _, pages, page_size, *kv_shape = cache.shape
    page = call.batch.page_table[tokens.seq, positions // page_size]
    page = jnp.where(tokens.is_live, page, pages)  # Padding gets a page out of bounds, and so is dropped.
    slot = positions % page_size
    kv = jnp.stack([call.k, call.v], axis=1).reshape(-1, *kv_shape)
    kv = narrowed(kv, dtype).view(cache.dtype)
    return cache.at[call.layer, page, slot].set(kv, mode="drop")


def dense_attention(
    q: Float[Array, "tokens heads head_dim"],
    k: Array,
    v: Array,
    window: int,
    scale: float,
    soft_cap: float | None,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "tokens heads head_dim"]:
    """Attends causally from the last positions of one sequence. Unlike the back ends' loops, it has a gradient."""
    tokens, _, head_dim = q.shape
    kv_heads = k.shape[1]
    distance = jnp.arange(len(k) - tokens, len(k))[:, None] - jnp.arange(len(k))
    is_visible = (distance >= 0) & (distance < window)
    queries = q.reshape(tokens, kv_heads, -1, head_dim)
    scores = scale_scores(_einsum("qhgd,khd->hgqk", queries, k), scale, soft_cap)
    weights = jax.nn.softmax(scores, where=is_visible)
    if sinks is not None:
        log_total = jax.nn.logsumexp(scores, -1, keepdims=True, where=is_visible)
        weights *= jax.nn.sigmoid(log_total - sinks.reshape(kv_heads, -1, 1, 1))
    return _einsum("hgqk,khd->qhgd", weights.astype(q.dtype), v).reshape(q.shape).astype(q.dtype)


def _einsum(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a, b, precision=precision_for(a.dtype), preferred_element_type=jnp.float32)


@dataclass(frozen=True)
class XlaAttention(AttentionKernel):
    name = "xla"

    def cache_spec(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        shape = (layers, pages, self.page_size, 2 * kv_heads * head_dim)
        dtype = raw_bits(self.cache_dtype) if self.on_cpu else self.cache_dtype
        return jax.ShapeDtypeStruct(shape, dtype)

    def tokens_per_tile(self, tokens: int, seqs: int) -> int:
        """Returns the size of a tile. Long sequences on an accelerator, such as a picture, get larger ones."""
        if self.block_queries or self.on_cpu:
            return min(self.block_queries or _DEFAULT_BLOCK_QUERIES, tokens)
        average = max(tokens // seqs, 1)
        power_of_two = 1 << (average.bit_length() - 1)
        return min(clamp(power_of_two, _DEFAULT_BLOCK_QUERIES, _ACCELERATOR_MAX_BLOCK_QUERIES), tokens)

    def keys_per_round(self, tiles: int) -> int:
        """Returns how many keys each tile of a bundle takes in one turn of the inner loop."""
        if self.block_keys:
            return self.block_keys
        if self.on_cpu:
            return _DEFAULT_BLOCK_KEYS
        return min(_ACCELERATOR_BUNDLE_KEYS // tiles, _ACCELERATOR_MAX_BLOCK_KEYS)

    def rounds_for(self, tokens: int) -> int:
        """Returns the turns of the inner loop for this many tokens that all see each other."""
        bundles = ceil_div(tokens, _BUNDLE_TILES * self.tokens_per_tile(tokens, seqs=1))
        return bundles * ceil_div(tokens, self.keys_per_round(_BUNDLE_TILES))

    def attend(self, call: AttentionCall, cache: Array) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
        batch = call.batch
        cache = write_tokens(call, batch.tokens, batch.positions, cache, self.cache_dtype)
        tokens, heads, head_dim = call.q.shape
        kv_heads = call.k.shape[1]
        seqs = len(batch.kv_lens)

        tile_size = self.tokens_per_tile(tokens, seqs)
        max_tiles = min(seqs + tokens // tile_size, tokens)  # A sequence has at most one tile that is not full.
        bundle_size = min(_BUNDLE_TILES, max_tiles)
        tiles = ragged_index(ceil_div(batch.counts, tile_size), round_up(max_tiles, bundle_size))
        first_visible = call.first_visible

        def attend_bundle(bundle: Array, out: Array) -> Array:
            seq = lax.dynamic_slice_in_dim(tiles.seq, bundle * bundle_size, bundle_size)
            offset = lax.dynamic_slice_in_dim(tiles.offset, bundle * bundle_size, bundle_size)
            first_token = batch.query_starts[seq] + offset * tile_size
            token = first_token[:, None] + jnp.arange(tile_size)
            is_live = token < batch.query_starts[seq + 1, None]
            # Padding gets an empty range of keys.
            first_key = jnp.where(is_live, first_visible[token], NO_WINDOW)
            last_key = jnp.where(is_live, batch.last_visible[token], -1)

            queries = call.q[token].reshape(bundle_size, tile_size, kv_heads, -1, head_dim)
            result = self._attend_tiles(call, queries, cache, batch.page_table[seq], first_key, last_key)
            result = result.reshape(bundle_size, tile_size, heads, head_dim).astype(call.q.dtype)
            destination = jnp.where(is_live, token, tokens)  # Padding goes out of bounds, and so is dropped.
            return out.at[destination].set(result, mode="drop")

        bundles = ceil_div(tiles.is_live.sum(), bundle_size)
        out = lax.fori_loop(0, bundles, attend_bundle, jnp.zeros_like(call.q))
        return out, cache

    def _attend_tiles(
        self,
        call: AttentionCall,
        q: Float[Array, "tiles tile_size kv_heads group head_dim"],
        cache: Array,
        page_table: Int[Array, "tiles max_pages"],
        first_key: Int[Array, "tiles tile_size"],
        last_key: Int[Array, "tiles tile_size"],
    ) -> Float[Array, "tiles tile_size kv_heads group head_dim"]:
        """Runs an online softmax for each token, over the positions from its `first_key` to its `last_key`."""
        tiles, _, kv_heads, _, head_dim = q.shape
        if q.dtype == jnp.bfloat16 and self.cache_dtype == jnp.float16:  # This GPU multiplies no bfloat16.
            q = q.astype(jnp.float16)
        block_pages = clamp(self.keys_per_round(tiles) // self.page_size, 1, page_table.shape[1])
        block_keys = block_pages * self.page_size
        first_block = first_key.min(1) // block_keys

        def load_block(block: Int[Array, "tiles 1"]) -> Float[Array, "tiles keys halves kv_heads head_dim"]:
            """Returns the keys and then the values, or only the latents, which are both."""
            page_indices = block * block_pages + jnp.arange(block_pages)
            pages = jnp.take_along_axis(page_table, page_indices, axis=1, mode="clip")
            kv = cache[call.layer, pages].view(self.cache_dtype).astype(q.dtype)
            return kv.reshape(tiles, block_keys, -1, kv_heads, head_dim)

        def add_block(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, sums = carry
            is_padding_tile = last_key.max(1) < 0
            block = jnp.where(is_padding_tile, 0, first_block + index)[:, None]
            kv = load_block(block)
            positions = (block * block_keys + jnp.arange(block_keys))[:, None]
            is_visible: Bool[Array, "tiles tile_size keys"]
            is_visible = (positions >= first_key[..., None]) & (positions <= last_key[..., None])

            scores = scale_scores(_einsum("tqhgd,tkhd->tqhgk", q, kv[:, :, 0]), call.scale, call.soft_cap)
            scores = jnp.where(is_visible[:, :, None, None], scores, -jnp.inf)
            # A value that no token of the tile sees may be NaN, which a weight of zero would not cancel.
            values = jnp.where(is_visible.any(1)[..., None, None], kv[:, :, -1], 0)

            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_peak)
            rescale = jnp.exp(peak - new_peak)
            sums = sums * rescale + _einsum("tqhgk,tkhd->tqhgd", weights.astype(q.dtype), values)
            total = total * rescale + weights.sum(-1, keepdims=True)
            return new_peak, total, sums

        blocks_per_tile = last_key.max(1) // block_keys + 1 - first_block
        total = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
        peak = total + LOWEST_SCORE
        sums = jnp.zeros(q.shape, jnp.float32)
        peak, total, sums = lax.fori_loop(0, blocks_per_tile.max(), add_block, (peak, total, sums))
        if call.sinks is not None:
            total += jnp.exp(call.sinks.reshape(kv_heads, -1, 1) - peak)
        return sums / total
