"""Gives the `pallas-mosaic` back end its cache layout, block sizes, and the arrays that its kernels read and write.

Mosaic has no masked loads or stores. So a tile reads on into its neighbours' queries, whose results nobody uses, and
writes to a place of its own, from which XLA gathers.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from intarsia.ops.attention import mosaic_kernels
from intarsia.ops.attention.contract import AttentionCall, HeadShape
from intarsia.ops.attention.gpu import Attended, GpuAttention, heads_per_group
from intarsia.ops.attention.gpu_plan import BlockSizes, GpuPlan, Work
from intarsia.ops.attention.mosaic_kernels import HEAD_MULTIPLE, Inputs, Tiled
from intarsia.ops.attention.padding import PaddedColumns, pad_heads
from intarsia.ops.attention.xla import write_tokens
from intarsia.ops.integers import round_up
from intarsia.ops.mosaic import TILE_ROWS, WARP_ROWS, WARPGROUP_ROWS, Mosaic, check_available, padded_rows

# Up to this size, a head has tiles of 64 queries and blocks of 64 keys, as wgmma needs. Beyond it, the tile's sums
# would outgrow the registers, and two blocks the shared memory.
_MAX_NARROW_HEAD_BYTES = 512
_NARROW_BLOCK_KEYS = 64
_WIDE_BLOCK_KEYS = 32


@dataclass(frozen=True)
class MosaicAttention(GpuAttention):
    name = "pallas-mosaic"

    def __post_init__(self) -> None:
        check_available(self.chip)
        if self.page_size % TILE_ROWS:
            raise ValueError(f"{self.name} needs block_size to be a multiple of {TILE_ROWS}.")
        if self.block_keys and self.block_keys not in (32, 64, 128, 256):
            raise ValueError(f"{self.name} needs attention_block_keys to be 32, 64, 128 or 256.")

    def cache_spec(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        """Returns a spec in which a token's keys and values are one axis, since cp.async tiles the last two."""
        width = 2 * kv_heads * _held_dim(kv_heads, head_dim)
        return jax.ShapeDtypeStruct((layers, pages, self.page_size, width), self.held_dtype)

    def block_sizes(self, shape: HeadShape) -> BlockSizes:
        group_size = _group_size(shape)
        keys = _NARROW_BLOCK_KEYS if _is_narrow(shape) else _WIDE_BLOCK_KEYS
        tile_tokens = self.block_queries or max(_tile_queries(shape) // group_size, 1)
        narrow_tile_tokens = min(padded_rows(group_size) // group_size, tile_tokens)
        return BlockSizes(tile_tokens, narrow_tile_tokens, self.block_keys or keys)

    def write(self, call: AttentionCall, cache: Array, plan: GpuPlan) -> Array:
        held_dim = _held_dim(*call.k.shape[1:])
        padded = replace(call, k=pad_heads(call.k, held_dim), v=pad_heads(call.v, held_dim))
        return write_tokens(padded, plan.tokens, plan.positions, cache, self.cache_dtype)

    def decode(self, call: AttentionCall, cache: Array, plan: GpuPlan) -> Attended:
        tile_tokens = self.block_sizes(call.head_shape).narrow_tile_tokens
        splits = self._attend(call, cache, plan, plan.splits, tile_tokens, is_decode=True)
        merged = mosaic_kernels.merge(self.mosaic, splits, plan.split_starts, call.q.dtype)
        return _by_token(call, plan, merged, tile_tokens)

    def prefill(self, call: AttentionCall, cache: Array, plan: GpuPlan) -> Attended:
        assert plan.tiles is not None
        tile_tokens = self.block_sizes(call.head_shape).tile_tokens
        tiles = self._attend(call, cache, plan, plan.tiles, tile_tokens, is_decode=False)
        return _by_token(call, plan, tiles, tile_tokens)

    @property
    def mosaic(self) -> Mosaic:
        return Mosaic(self.chip, interpret=self.on_cpu)

    def _attend(
        self, call: AttentionCall, cache: Array, plan: GpuPlan, work: Work, tile_tokens: int, is_decode: bool
    ) -> Tiled:
        shape = call.head_shape
        sizes = self.block_sizes(shape)
        group_size = _group_size(shape)
        groups = shape.heads // group_size
        tokens = len(call.q)
        # The last tile reads past the last token. Both kernels get the same padding, so that they share the arrays.
        padding = padded_rows(sizes.tile_tokens * group_size)
        q = _columns(shape).pad_queries(call.q)
        q = q.reshape(tokens, groups, group_size, -1).swapaxes(0, 1)
        inputs = Inputs(
            layer=call.layer[None],
            page_table=call.batch.page_table,
            first_visible=jnp.pad(plan.first_visible.repeat(group_size), (0, padding)),
            last_visible=jnp.pad(call.batch.last_visible.repeat(group_size), (0, padding)),
            q=jnp.pad(q.reshape(groups, tokens * group_size, -1), [(0, 0), (0, padding), (0, 0)]),
            cache=cache,
        )
        tile_queries = padded_rows(tile_tokens * group_size)
        return mosaic_kernels.attend(self.mosaic, call, inputs, work, group_size, tile_queries, sizes.keys, is_decode)


def _held_dim(kv_heads: int, head_dim: int) -> int:
    """Returns the width of a key or a value in the cache. The key and the value of a lone KV head may share a tile."""
    return round_up(head_dim, HEAD_MULTIPLE // 2 if kv_heads == 1 else HEAD_MULTIPLE)


def _columns(shape: HeadShape) -> PaddedColumns:
    return PaddedColumns(shape, _held_dim(shape.kv_heads, shape.head_dim), HEAD_MULTIPLE)


def _is_narrow(shape: HeadShape) -> bool:
    return _columns(shape).width * shape.dtype.itemsize <= _MAX_NARROW_HEAD_BYTES


def _tile_queries(shape: HeadShape) -> int:
    return WARPGROUP_ROWS if _is_narrow(shape) else WARP_ROWS


def _group_size(shape: HeadShape) -> int:
    return heads_per_group(shape, _tile_queries(shape))


def _by_token(call: AttentionCall, plan: GpuPlan, tiles: Tiled, tile_tokens: int) -> Attended:
    """Gathers each token's results from its tile."""
    shape = call.head_shape
    group_size = _group_size(shape)
    tile = plan.tile_of_token[:, None, None]
    group = jnp.arange(shape.heads // group_size)[:, None]
    query = (plan.tokens.offset % tile_tokens * group_size)[:, None, None] + jnp.arange(group_size)
    out, log_total = (field[tile, group, query] for field in tiles)
    return Attended(_columns(shape).unpad_output(out).reshape(call.q.shape), log_total.reshape(-1, shape.heads))
