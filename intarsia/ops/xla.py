"""The reference back end: plain XLA, for any device.

Queries are cut into tiles that each belong to one sequence. Two loops with live trip counts run over groups
of tiles and blocks of keys, so memory follows the block sizes and work follows the live lengths.
"""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Shaped

from intarsia.ops.backend import Backend, RaggedBatch, raw_bits
from intarsia.ops.linear import CustomMatrix, Matrix, linear, precision_for

_TILE_QUERIES = 16
_GROUP_TILES = 16
_BLOCK_KEYS = 128


@struct.dataclass
class BitsMatrix(CustomMatrix):
    """A matrix held as `raw_bits`, so that a CPU widens one layer at a time and not the whole stack."""

    bits: Shaped[Array, "*layers out in"]
    dtype: np.dtype = struct.field(pytree_node=False)

    def multiply(self, x: Float[Array, "tokens in"], live: Array | None) -> Float[Array, "tokens out"]:
        return linear(x, self.bits.view(self.dtype))

    def take(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        return self.bits[ids].view(self.dtype)

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        return replace(self, bits=self.bits[layer])


@dataclass(frozen=True)
class XlaBackend(Backend):
    on_cpu: bool = False

    name = "xla"

    def packed_spec(self, rows: int, columns: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, columns), raw_bits(dtype) if self.on_cpu else dtype)

    def pack(self, rows: Float[np.ndarray, "out in"]) -> Shaped[np.ndarray, "out in"]:
        return rows.view(raw_bits(rows.dtype)) if self.on_cpu else rows

    def matrix(self, packed: Array, rows: int, dtype: np.dtype) -> Matrix:
        return BitsMatrix(packed, dtype) if self.on_cpu else packed

    def cache_spec(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        shape = (layers, pages, self.page_size, 2 * kv_heads * head_dim)
        return jax.ShapeDtypeStruct(shape, raw_bits(self.cache_dtype))

    def attend(
        self,
        q: Float[Array, "tokens heads head_dim"],
        k: Float[Array, "tokens kv_heads head_dim"],
        v: Float[Array, "tokens kv_heads head_dim"],
        cache: Array,
        layer: Int[Array, ""],
        window: Int[Array, ""],
        *,
        batch: RaggedBatch,
        scale: float,
        soft_cap: float | None,
    ) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
        tokens, seqs = len(q), len(batch.kv_lens)
        starts, ends = batch.query_starts[:-1], batch.query_starts[1:]
        owner = _bin(ends, jnp.arange(tokens))
        positions = (batch.kv_lens - ends)[owner] + jnp.arange(tokens)
        cache = self._write(cache, layer, k, v, batch, owner, positions)

        tile_size = min(_TILE_QUERIES, tokens)
        group_size = min(_GROUP_TILES, seqs + tokens // tile_size, tokens)
        tile_counts = -(-(ends - starts) // tile_size)
        tile_ends = jnp.cumsum(tile_counts)

        def attend_group(group: Array, out: Array) -> Array:
            tiles = group * group_size + jnp.arange(group_size)
            seq = _bin(tile_ends, tiles)
            offset = (tiles - (tile_ends - tile_counts)[seq]) * tile_size
            token = (starts[seq] + offset)[:, None] + jnp.arange(tile_size)
            live = token < ends[seq, None]
            first = jnp.where(live, jnp.maximum(positions[token] - window + 1, 0), jnp.iinfo(jnp.int32).max)
            last = jnp.where(live, batch.last_visible[token], -1)
            queries = q[token].reshape(group_size, tile_size, k.shape[1], -1, k.shape[2])
            result = self._attend_tiles(queries, cache, layer, batch.page_table[seq], first, last, scale, soft_cap)
            result = result.reshape(*token.shape, *q.shape[1:]).astype(q.dtype)
            return out.at[jnp.where(live, token, tokens)].set(result, mode="drop")

        return lax.fori_loop(0, -(-tile_ends[-1] // group_size), attend_group, jnp.zeros_like(q)), cache

    def _write(
        self,
        cache: Array,
        layer: Array,
        k: Array,
        v: Array,
        batch: RaggedBatch,
        owner: Array,
        positions: Array,
    ) -> Array:
        live = jnp.arange(len(k)) < batch.query_starts[-1]
        pages = jnp.where(live, batch.page_table[owner, positions // self.page_size], cache.shape[1])
        entries = jnp.stack([k, v], 1).reshape(len(k), -1).astype(self.cache_dtype).view(cache.dtype)
        return cache.at[layer, pages, positions % self.page_size].set(entries, mode="drop")

    def _attend_tiles(
        self,
        q: Float[Array, "tiles queries kv_heads group head_dim"],
        cache: Array,
        layer: Int[Array, ""],
        page_table: Int[Array, "tiles max_pages"],
        first: Int[Array, "tiles queries"],
        last: Int[Array, "tiles queries"],
        scale: float,
        soft_cap: float | None,
    ) -> Float[Array, "tiles queries kv_heads group head_dim"]:
        """Online softmax over the keys from `first` to `last`."""
        tiles, _, kv_heads, _, head_dim = q.shape
        block_pages = min(max(_BLOCK_KEYS // self.page_size, 1), page_table.shape[1])
        block_keys = block_pages * self.page_size
        first_block = first.min(1) // block_keys

        def product(spec: str, a: Array, b: Array) -> Array:
            return jnp.einsum(spec, a, b, precision=precision_for(q.dtype), preferred_element_type=jnp.float32)

        def add_block(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, sums = carry
            block = jnp.where(last.max(1) < 0, 0, first_block + index)[:, None]
            pages = jnp.take_along_axis(page_table, block * block_pages + jnp.arange(block_pages), 1, mode="clip")
            entries = cache[layer, pages].view(self.cache_dtype).astype(q.dtype)
            entries = entries.reshape(tiles, block_keys, 2, kv_heads, head_dim)
            at = (block * block_keys + jnp.arange(block_keys))[:, None]
            visible: Bool[Array, "tiles queries keys"] = (at >= first[..., None]) & (at <= last[..., None])

            scores = product("tqhgd,tkhd->tqhgk", q, entries[:, :, 0]) * scale
            if soft_cap:
                scores = soft_cap * jnp.tanh(scores / soft_cap)
            scores = jnp.where(visible[:, :, None, None], scores, -jnp.inf)
            values = jnp.where(visible.any(1)[..., None, None], entries[:, :, 1], 0)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, shrink = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            sums = sums * shrink + product("tqhgk,tkhd->tqhgd", weights.astype(q.dtype), values)
            return new_peak, total * shrink + weights.sum(-1, keepdims=True), sums

        zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
        blocks = (last.max(1) // block_keys + 1 - first_block).max()
        _, total, sums = lax.fori_loop(0, blocks, add_block, (zeros - 1e30, zeros, jnp.zeros(q.shape, jnp.float32)))
        return sums / total


def _bin(ends: Int[Array, " bins"], items: Int[Array, " items"]) -> Int[Array, " items"]:
    """The bin of each item, given where each bin ends. Items past the end go to the last bin."""
    return jnp.searchsorted(ends[:-1], items, side="right", method="compare_all")
