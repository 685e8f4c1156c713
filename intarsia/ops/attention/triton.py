"""Gives the `pallas-triton` back end its cache layout and block sizes. One source serves A100 to B200.

jax 0.12.2 has no Triton back end, so this file cannot be imported there.
"""

from dataclasses import dataclass

import jax
from jax import Array
from jax.experimental import pallas as pl

from intarsia.ops.attention import triton_kernels
from intarsia.ops.attention.contract import AttentionCall, HeadShape
from intarsia.ops.attention.gpu import Attended, GpuAttention, heads_per_group
from intarsia.ops.attention.gpu_plan import BlockSizes, GpuPlan
from intarsia.ops.attention.triton_kernels import Launch, latent_strips, padded_side
from intarsia.ops.attention.xla import write_tokens
from intarsia.ops.integers import clamp

_KEY_BLOCK_BYTES = 2**15  # This is for one block of keys and values, or of latents.
_MIN_BLOCK_KEYS = 16
_MAX_BLOCK_KEYS = 128
_TILE_BYTES = 2**15  # This is for a prefill tile's queries.
_MAX_TILE_QUERIES = 128
_MAX_NARROW_TILE_TOKENS = 8  # Every split has room for the results of this many.
_WARP_QUERIES = 16  # A warp multiplies this many at once.
_MIN_WARPS = 4
_MAX_WARPS = 8
# Triton divides its stages between the page table and the pages. With 5, a block loads while another is multiplied.
_OVERLAPPED_STAGES = 5
_SERIAL_STAGES = 2


@dataclass(frozen=True)
class TritonAttention(GpuAttention):
    name = "pallas-triton"

    def __post_init__(self) -> None:
        if self.block_keys and (self.block_keys < _MIN_BLOCK_KEYS or self.block_keys.bit_count() > 1):
            raise ValueError(f"{self.name} needs attention_block_keys to be a power of two from 16 up.")

    def cache_spec(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((layers, pages, self.page_size, 2, kv_heads, head_dim), self.held_dtype)

    def block_sizes(self, shape: HeadShape) -> BlockSizes:
        group_size = _group_size(shape)
        tile_tokens = self.block_queries or max(_tile_queries(shape) // group_size, 1)
        keys_that_fit = pl.next_power_of_2(_KEY_BLOCK_BYTES // _position_bytes(shape))
        keys = self.block_keys or clamp(keys_that_fit, _MIN_BLOCK_KEYS, _MAX_BLOCK_KEYS)
        narrow_tile_tokens = min(padded_side(group_size) // group_size, _MAX_NARROW_TILE_TOKENS)
        return BlockSizes(tile_tokens, narrow_tile_tokens, keys)

    def write(self, call: AttentionCall, cache: Array, plan: GpuPlan) -> Array:
        return write_tokens(call, plan.tokens, plan.positions, cache, self.cache_dtype)

    def decode(self, call: AttentionCall, cache: Array, plan: GpuPlan) -> Attended:
        tile_tokens = self.block_sizes(call.head_shape).narrow_tile_tokens
        launch = self._launch(call.head_shape, tile_tokens)
        splits = triton_kernels.attend(call, cache, plan.first_visible, plan.splits, launch, by_item=True)
        merged = triton_kernels.merge(splits, plan, tile_tokens, call.q.dtype, self.on_cpu)
        place = plan.tile_of_token * tile_tokens + plan.tokens.offset % tile_tokens
        return Attended(*(field[place] for field in merged))

    def prefill(self, call: AttentionCall, cache: Array, plan: GpuPlan) -> Attended:
        assert plan.tiles is not None
        launch = self._launch(call.head_shape, self.block_sizes(call.head_shape).tile_tokens)
        return triton_kernels.attend(call, cache, plan.first_visible, plan.tiles, launch, by_item=False)

    def _launch(self, shape: HeadShape, tile_tokens: int) -> Launch:
        group_size = _group_size(shape)
        queries = padded_side(tile_tokens * group_size)
        keys = self.block_sizes(shape).keys
        warps = clamp(queries // _WARP_QUERIES, _MIN_WARPS, _MAX_WARPS)
        if shape.is_latent and queries * _head_bytes(shape) > _TILE_BYTES:
            warps = _MAX_WARPS  # The tile's sums would outgrow the registers of fewer.
        # Shared memory then holds the queries, up to three blocks of keys and values, and the softmax's weights.
        weight_bytes = queries * keys * shape.dtype.itemsize
        overlapped_bytes = queries * _head_bytes(shape) + 3 * keys * _position_bytes(shape) + weight_bytes
        stages = _OVERLAPPED_STAGES if overlapped_bytes <= self.chip.shared_bytes else _SERIAL_STAGES
        return Launch(tile_tokens, group_size, queries, keys, warps, stages, self.chip, self.on_cpu)


def _group_size(shape: HeadShape) -> int:
    return heads_per_group(shape, _tile_queries(shape))


def _tile_queries(shape: HeadShape) -> int:
    return min(pl.next_power_of_2(_TILE_BYTES // _head_bytes(shape)), _MAX_TILE_QUERIES)


def _position_bytes(shape: HeadShape) -> int:
    """Returns the size of what a program loads for one position: a latent, or a key and a value."""
    return _head_bytes(shape) * (1 if shape.is_latent else 2)


def _head_bytes(shape: HeadShape) -> int:
    """Returns the size of one query, with its padding."""
    if shape.is_latent:
        return latent_strips(2 * shape.head_dim)[-1].stop * shape.dtype.itemsize
    return pl.next_power_of_2(shape.head_dim) * shape.dtype.itemsize
