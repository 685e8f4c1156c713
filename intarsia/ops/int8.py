"""Weights as 8-bit integers with one scale per output, in any back end's layout. Activations are not quantized."""

from dataclasses import replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int, Int8

from intarsia.ops.linear import CustomMatrix, Matrix, at_layer, linear, take_rows


@struct.dataclass
class Int8Matrix(CustomMatrix):
    steps: Matrix
    scales: Float[Array, "*layers out"]

    def multiply(self, x: Float[Array, "tokens in"], live: Array | None) -> Float[Array, "tokens out"]:
        return linear(x, self.steps, live=live, dtype=jnp.float32) * self.scales

    def take(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        return take_rows(self.steps, ids) * self.scales[ids, None]

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        return replace(self, steps=at_layer(self.steps, layer), scales=self.scales[layer])


def quantized(rows: Float[np.ndarray, "out in"]) -> tuple[Int8[np.ndarray, "out in"], Float[np.ndarray, " out"]]:
    rows = rows.astype(np.float32)
    scales = np.maximum(np.abs(rows).max(1) / 127, np.finfo(np.float32).tiny)
    return np.rint(rows / scales[:, None]).astype(np.int8), scales
