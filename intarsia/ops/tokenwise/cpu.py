"""Calls the native CPU kernels of ops/cpu/tokenwise.h. XLA would sum in another order for each bucket of tokens."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from intarsia.ops.cpu.library import Library
from intarsia.ops.experts.contract import Pairs
from intarsia.ops.integers import ceil_div
from intarsia.ops.tokenwise.lora import ExpertLoraBatch, LoraBatch
from intarsia.ops.tokenwise.xla import Activation, Tokenwise, exact_gelu

_TILE_TOKENS = 8
_NATIVE_ACTIVATIONS = (jax.nn.silu, jax.nn.gelu, exact_gelu)  # These are in the order of the C++ enum.


def _number_of(function: Activation) -> np.int32:
    return np.int32(_NATIVE_ACTIVATIONS.index(function))


@dataclass(frozen=True)
class CpuTokenwise(Tokenwise):
    library: Library

    def total(self, x: Array) -> Array:
        return self._call("total", 1, x)

    def argmax(self, scores: Array) -> Array:
        result = jax.ShapeDtypeStruct(scores.shape[:1], np.int32)
        return jax.ffi.ffi_call(self.library.target("argmax"), result)(scores)

    def rms_norm(self, x: Array, eps: float, scale: Array | None = None) -> Array:
        scales = np.zeros(0, np.float32) if scale is None else scale
        return self._call("rms_norm", x.shape[-1], x, scales, eps=np.float32(eps))

    def rotate(self, x: Array, table: Array) -> Array:
        return self._call("rotate", x.shape[-1], x, table)

    def activate(self, function: Activation, x: Array) -> Array:
        if function not in _NATIVE_ACTIVATIONS:
            return super().activate(function, x)
        return self._call("activate", x.shape[-1], x, function=_number_of(function), is_gated=False)

    def activate_and_mul(self, function: Activation, gate_up: Array) -> Array:
        if function not in _NATIVE_ACTIVATIONS:
            return super().activate_and_mul(function, gate_up)
        return self._call("activate", gate_up.shape[-1] // 2, gate_up, function=_number_of(function), is_gated=True)

    def multiply_by_head(self, spec: str, x: Array, matrices: Array, live: Array | None) -> Array:
        """Takes the tokens in tiles of one size, so that XLA sums in the same order in every bucket."""
        padded = jnp.pad(x, [(0, -len(x) % _TILE_TOKENS), (0, 0), (0, 0)])
        multiply = partial(super().multiply_by_head, spec, live=None)

        def add_tile(tile: Array, out: Array) -> Array:
            own = lax.dynamic_slice_in_dim(padded, tile * _TILE_TOKENS, _TILE_TOKENS)
            return lax.dynamic_update_slice_in_dim(out, multiply(own, matrices), tile * _TILE_TOKENS, 0)

        out = jnp.zeros_like(jax.eval_shape(multiply, padded, matrices))
        tiles = ceil_div(jnp.int32(len(x)) if live is None else live, _TILE_TOKENS)
        return lax.fori_loop(0, tiles, add_tile, out)[: len(x)]

    def combine(self, pairs: Pairs, y: Array, weights: Array) -> Array:
        result = jax.ShapeDtypeStruct((len(weights), y.shape[1]), np.float32)
        kernel = jax.ffi.ffi_call(self.library.target("combine"), result)
        places = jnp.where(pairs.is_live, pairs.place, -1)
        return kernel(y.astype(np.float32), places.astype(np.int32), weights.astype(np.float32))

    def add_lora(self, lora: LoraBatch, x: Array, y: Array) -> Array:
        result = jax.ShapeDtypeStruct(y.shape, y.dtype)
        kernel = jax.ffi.ffi_call(self.library.target("add_lora"), result, input_output_aliases={1: 0})
        return kernel(x, y, lora.a, lora.b, lora.gains, lora.slot_of_token, lora.layer)

    def add_expert_lora(self, lora: ExpertLoraBatch, x: Array, y: Array, first: Array, pairs: Pairs) -> Array:
        return self.add_lora(lora.by_pair(first, pairs), x, y)

    def _call(self, kernel: str, width: int, x: Array, *others: Any, **attributes: Any) -> Array:
        """Calls a kernel whose result has the shape of `x`, but with a last axis of `width`."""
        result = jax.ShapeDtypeStruct((*x.shape[:-1], width), np.float32)
        return jax.ffi.ffi_call(self.library.target(kernel), result)(x.astype(np.float32), *others, **attributes)
