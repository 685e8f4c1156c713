"""Calls the native CPU kernel of ops/cpu/attention.h through `jax.ffi`."""

from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from intarsia.ops.attention.contract import AttentionCall
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.cpu.library import Library
from intarsia.ops.dtypes import raw_bits
from intarsia.ops.integers import round_up


@dataclass(frozen=True, kw_only=True)
class CpuAttention(AttentionKernel):
    library: Library

    name = "cpu"

    def __post_init__(self) -> None:
        if self.block_queries or self.block_keys:
            raise ValueError("The cpu back end takes no attention_block_queries or attention_block_keys.")

    @property
    def rounds_float32(self) -> bool:
        return self.library.has_bfloat16_dots and self.cache_dtype.name == "bfloat16"

    def cache_spec(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        padded_page = round_up(self.page_size, self.library.lanes)
        padded_dim = round_up(head_dim, self.library.lanes)
        shape = (layers, pages, kv_heads, 2, padded_page, padded_dim)
        return jax.ShapeDtypeStruct(shape, raw_bits(self.cache_dtype))

    def unpack(self, pages: Array, kv_heads: int, head_dim: int) -> tuple[Array, Array]:
        count, _, _, padded_page, padded_dim = pages.shape
        side_by_side = 2 if self.rounds_float32 else 1  # Dot products take their numbers in pairs.
        keys = pages[:, :, 0].reshape(count, kv_heads, -1, padded_page, side_by_side).transpose(0, 3, 1, 2, 4)
        values = pages[:, :, 1].reshape(count, kv_heads, -1, padded_dim, side_by_side).transpose(0, 2, 4, 1, 3)

        def unpadded(held: Array) -> Array:
            return held.reshape(count, padded_page, kv_heads, padded_dim)[:, : self.page_size, :, :head_dim]

        return unpadded(keys), unpadded(values)

    def new_cache(self, spec: jax.ShapeDtypeStruct) -> Array:
        """Leaves the cache unwritten, so that a page takes physical memory only once it is used."""
        return jax.ffi.ffi_call(self.library.target("reserve"), spec)()

    def attend(self, call: AttentionCall, cache: Array) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (call.q, cache)]
        cache_in_place = {3: 1}  # The fourth argument is also the second result.
        kernel = jax.ffi.ffi_call(
            self.library.target("attention", self.cache_dtype), results, input_output_aliases=cache_in_place
        )
        out, cache = kernel(
            call.q,
            call.k,
            call.v,
            cache,
            call.batch.page_table,
            call.batch.kv_lens,
            call.batch.query_starts,
            call.batch.last_visible,
            call.layer,
            call.window,
            np.zeros(0, np.float32) if call.sinks is None else call.sinks,
            page_size=np.int32(self.page_size),
            first_key=np.int32(call.batch.first_key),
            scale=np.float32(call.scale),
            soft_cap=np.float32(call.soft_cap or 0),
        )
        return out, cache
