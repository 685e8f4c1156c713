"""The `cpu` back end: the native kernels of kernels.cc, called through `jax.ffi`."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int, Shaped

from intarsia.ops.attention import Attention, round_up
from intarsia.ops.backend import Backend, raw_bits
from intarsia.ops.cpu.build import Library
from intarsia.ops.linear import CustomMatrix


def _type_code(dtype: np.dtype) -> np.int32:
    return np.int32(("float32", "float16", "bfloat16", "int8").index(dtype.name))


@struct.dataclass
class PackedMatrix(CustomMatrix):
    """A matrix cut into panels of a few outputs, each of which the kernel reads from start to end."""

    panels: Shaped[Array, "*layers panels groups panel_width group"]
    layer: Int[Array, ""] | None
    shape: tuple[int, ...] = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)
    target: str = struct.field(pytree_node=False)
    may_round: bool = struct.field(pytree_node=False)

    def multiply(self, x: Float[Array, "tokens in"], live: Array | None) -> Float[Array, "tokens out"]:
        call = jax.ffi.ffi_call(self.target, jax.ShapeDtypeStruct((len(x), self.shape[0]), jnp.float32))
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % self.panels.shape[-1])])
        scalars = np.int32(0) if self.layer is None else self.layer, np.int32(len(x)) if live is None else live
        return call(x, self.panels, *scalars, type=_type_code(self.dtype), may_round=self.may_round)

    def take(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        panel, column = jnp.divmod(ids, self.panels.shape[-2])
        return self.panels[panel, :, column].reshape(len(ids), -1)[:, : self.shape[1]].view(self.dtype)

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        return replace(self, layer=layer)


@dataclass(frozen=True, kw_only=True)
class CpuBackend(Backend):
    library: Library

    name = "cpu"

    def __post_init__(self) -> None:
        if self.block_queries or self.block_keys:
            raise ValueError("The cpu back end takes no attention_block_queries or attention_block_keys.")

    def cache_spec(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        slots, padded_dim = (round_up(size, self.library.lanes) for size in (self.page_size, head_dim))
        return jax.ShapeDtypeStruct((layers, pages, kv_heads, 2, slots, padded_dim), raw_bits(self.cache_dtype))

    def new_cache(self, spec: jax.ShapeDtypeStruct) -> Array:
        return jax.ffi.ffi_call(self.library.target("reserve"), spec)()

    def attend(self, call: Attention, cache: Array) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (call.q, cache)]
        kernel = jax.ffi.ffi_call(self.library.target("attention"), results, input_output_aliases={3: 1})
        batch = call.batch.page_table, call.batch.kv_lens, call.batch.query_starts, call.batch.last_visible
        out, cache = kernel(
            *(call.q, call.k, call.v, cache, *batch, call.layer, call.window),
            type=_type_code(self.cache_dtype),
            page_size=np.int32(self.page_size),
            scale=np.float32(call.scale),
            soft_cap=np.float32(call.soft_cap or 0),
        )
        return out, cache

    def packed_spec(self, rows: int, columns: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        width, group = self.library.panel_width, 2 if dtype.name == "bfloat16" else 1
        return jax.ShapeDtypeStruct((-(-rows // width), -(-columns // group), width, group), raw_bits(dtype))

    def pack(self, rows: Float[np.ndarray, "out in"]) -> Shaped[np.ndarray, "panels groups panel_width group"]:
        panels, groups, width, group = self.packed_spec(len(rows), rows.shape[1], rows.dtype).shape
        bits = rows.view(raw_bits(rows.dtype))
        if bits.shape != (panels * width, groups * group):
            bits = np.pad(bits, [(0, panels * width - len(bits)), (0, groups * group - bits.shape[1])])
        # A group moves as one word, which NumPy copies several times faster.
        words = np.ascontiguousarray(bits).view(f"u{bits.itemsize * group}").reshape(panels, width, groups)
        return words.transpose(0, 2, 1).copy()[..., None].view(bits.dtype)

    def matrix(self, packed: Array, shape: tuple[int, ...], dtype: np.dtype, may_round: bool = False) -> PackedMatrix:
        return PackedMatrix(packed, None, shape, dtype, self.library.target("matmul"), may_round)
