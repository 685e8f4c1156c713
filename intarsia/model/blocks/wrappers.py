"""Defines the small blocks that adjust another block's result, so that the usual layer can hold it."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from intarsia.model.block import Block
from intarsia.model.context import LayerContext
from intarsia.model.params import Tree


@dataclass(frozen=True)
class Identity(Block):
    """Stands where a family has no norm."""

    def __call__(self, weights: Tree, x: Array, context: LayerContext) -> Array:
        return x


@dataclass(frozen=True)
class Chain(Block):
    """Applies one block, and then another, such as a norm after a sub-layer."""

    first: Block
    second: Block

    def __call__(self, weights: Tree, x: Array, context: LayerContext) -> Array:
        return self.second(weights["second"], self.first(weights["first"], x, context), context)


@dataclass(frozen=True)
class Scaled(Block):
    factor: float
    block: Block | None = None  # Without a block, the input itself is scaled.

    def __call__(self, weights: Tree, x: Array, context: LayerContext) -> Array:
        y = self.block(weights["block"], x, context) if self.block else x
        # In 16 bits jax would round the factor first, which torch does not.
        return (y.astype(jnp.float32) * self.factor).astype(y.dtype)


@dataclass(frozen=True)
class Clipped(Block):
    limit: float

    def __call__(self, weights: Tree, x: Array, context: LayerContext) -> Array:
        return jnp.clip(x, -self.limit, self.limit)
