"""Defines the feed-forward blocks."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.activations import ACTIVATIONS, check_activation
from intarsia.model.blocks.linear import Linear
from intarsia.model.context import LayerContext
from intarsia.model.params import Param, Role, Split, Tree


@dataclass(frozen=True)
class MLP(Block):
    hidden_size: int
    intermediate_size: int
    activation: str
    up: Linear
    down: Linear
    output_size: int | None = None  # A projector sets this, since it ends in another width.

    def __post_init__(self) -> None:
        check_activation(self.activation)

    def params(self) -> Tree:
        inner = Split(self.intermediate_size)
        return {
            "up": self.up.column_parallel(self.hidden_size, inner),
            "down": self.down.row_parallel(inner, self.output_size or self.hidden_size),
        }

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        up = context.linear(weights["up"], x)
        return context.linear(weights["down"], context.tokenwise.activate(ACTIVATIONS[self.activation], up))


@dataclass(frozen=True)
class XieluMLP(MLP):
    """An MLP whose activation, xIELU, has learned constants. It is a parabola above zero, and an exponential below."""

    def __post_init__(self) -> None:
        """Checks nothing, since this activation is in no table."""

    def params(self) -> Tree:
        names = "alpha_p", "alpha_n", "beta", "eps"
        return super().params() | {name: Param.of(f"mlp.act_fn.{name}", (1,), Role.VECTOR) for name in names}

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        up = context.linear(weights["up"], x).astype(jnp.float32)
        above = jax.nn.softplus(weights["alpha_p"]) * up * up
        steepness = weights["beta"] + jax.nn.softplus(weights["alpha_n"])
        below = steepness * (jnp.expm1(jnp.minimum(up, weights["eps"])) - up)
        activated = jnp.where(up > 0, above, below) + weights["beta"] * up
        return context.linear(weights["down"], activated.astype(x.dtype))


@dataclass(frozen=True)
class GatedMLP(Block):
    hidden_size: int
    intermediate_size: int
    activation: str
    gate_up: Linear
    down: Linear

    def __post_init__(self) -> None:
        check_activation(self.activation)

    @classmethod
    def of(cls, hf: Any, bias: bool = False, activation: str | None = None) -> "GatedMLP":
        """Builds the MLP with Llama's names."""
        return cls.named("mlp", hf.hidden_size, hf.intermediate_size, activation or hf.hidden_act, bias)

    @classmethod
    def named(cls, module: str, hidden_size: int, size: int, activation: str, bias: bool = False) -> "GatedMLP":
        gate_up = Linear.of(f"{module}.gate_proj", f"{module}.up_proj", bias=bias)
        return cls(hidden_size, size, activation, gate_up, Linear.of(f"{module}.down_proj", bias=bias))

    def params(self) -> Tree:
        inner = Split(self.intermediate_size)
        return {
            "gate_up": self.gate_up.column_parallel(self.hidden_size, inner, inner),
            "down": self.down.row_parallel(inner, self.hidden_size),
        }

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        gate_up = context.linear(weights["gate_up"], x)
        gated = context.tokenwise.activate_and_mul(ACTIVATIONS[self.activation], gate_up)
        return context.linear(weights["down"], gated)
