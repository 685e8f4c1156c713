"""Implements the tokenwise operations in plain JAX, which is the reference, and what accelerators run."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from intarsia.ops import sampling
from intarsia.ops.dtypes import precision_for
from intarsia.ops.experts.contract import Pairs
from intarsia.ops.tokenwise.lora import ExpertLoraBatch, LoraBatch

Activation = Callable[[Array], Array]


def exact_gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=False)


@dataclass(frozen=True)
class Tokenwise:
    def total(self, x: Float[Array, "*tokens size"]) -> Float[Array, "*tokens 1"]:
        return x.sum(-1, keepdims=True)

    def argmax(self, scores: Float[Array, "tokens size"]) -> Int[Array, " tokens"]:
        return sampling.argmax(scores)

    def rms_norm(
        self, x: Float[Array, "*tokens size"], eps: float, scale: Float[Array, " size"] | None = None
    ) -> Float[Array, "*tokens size"]:
        """Divides each vector by its root mean square, and applies any scale. The result is in float32."""
        x = x.astype(jnp.float32)
        normalized = x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps)
        return normalized if scale is None else normalized * scale

    def rotate(self, x: Float[Array, "tokens heads head_dim"], table: Float[Array, "2 tokens pairs"]) -> Array:
        """Turns element i of each head with element i + pairs. The table has cosines, then sines."""
        cos, sin = table[:, :, None]
        pairs = table.shape[2]
        first, second, rest = jnp.split(x, [pairs, 2 * pairs], -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1).astype(x.dtype)

    def activate(self, function: Activation, x: Array) -> Array:
        return function(x)

    def activate_and_mul(self, function: Activation, gate_up: Float[Array, "tokens 2*size"]) -> Array:
        """Returns the function of the first half, times the second."""
        gate, up = jnp.split(gate_up, 2, axis=1)
        return function(gate) * up

    def multiply_by_head(
        self, spec: str, x: Float[Array, "tokens heads in"], matrices: Array, live: Int[Array, ""] | None
    ) -> Float[Array, "tokens heads out"]:
        """Multiplies each head by its own matrix, as an einsum's `spec` says. Tokens from `live` on are padding."""
        wide = x.astype(jnp.promote_types(x.dtype, matrices.dtype))
        products = jnp.einsum(spec, wide, matrices, precision=precision_for(x.dtype), preferred_element_type="float32")
        return products.astype(x.dtype)

    def combine(self, pairs: Pairs, y: Float[Array, "pairs out"], weights: Float[Array, "tokens top_k"]) -> Array:
        """Returns the weighted sum of the results of each token's experts."""
        return pairs.combine(y, weights)

    def add_lora(self, lora: LoraBatch, x: Float[Array, "tokens in"], y: Float[Array, "tokens out"]) -> Array:
        return lora.add(x, y)

    def add_expert_lora(
        self,
        lora: ExpertLoraBatch,
        x: Float[Array, "pairs in"],
        y: Float[Array, "pairs out"],
        first: Int[Array, ""],
        pairs: Pairs,
    ) -> Float[Array, "pairs out"]:
        return lora.add(x, y, first, pairs)
