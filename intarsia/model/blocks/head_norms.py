"""Defines the norms of queries and keys whose scales differ from head to head."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.norm import UnitLayerNorm
from intarsia.model.context import LayerContext
from intarsia.model.params import CheckpointTensor, Param, Role, Split, Tree
from intarsia.model.sharding import shard_index, sum_shards


@dataclass(frozen=True)
class NormAcrossHeads(Block):
    """An RMS norm over all of a token's heads together, whichever shards hold them."""

    module: str
    heads: Split
    eps: float

    def params(self) -> Tree:
        return Param.of(f"{self.module}.weight", (self.heads.length,), Role.NORM, split=self.heads)

    def __call__(self, weights: Tree, x: Float[Array, "tokens heads head_dim"], context: LayerContext) -> Array:
        flat = x.reshape(len(x), -1).astype(jnp.float32)
        # Where shards hold copies of a head, all heads have as many, so the mean of the means is still right.
        squares = sum_shards(context.tokenwise.total(flat * flat), context.shards)
        mean_square = squares / (flat.shape[1] * context.shards)
        return (flat / jnp.sqrt(mean_square + self.eps) * weights).reshape(x.shape).astype(x.dtype)


@dataclass(frozen=True)
class LayerNormByHead(Block):
    """A layer norm on each head, with a scale for each. In the name, {} stands for the head if each has a tensor."""

    module: str
    heads: int
    head_dim: int
    eps: float

    def params(self) -> Tree:
        if "{}" not in self.module:
            return Param.of(f"{self.module}.weight", (self.heads, self.head_dim), Role.NORM)
        names = (f"{self.module.format(head)}.weight" for head in range(self.heads))
        return Param(tuple(CheckpointTensor(name, (self.head_dim,)) for name in names), Role.NORM)

    def __call__(self, weights: Tree, x: Float[Array, "tokens heads head_dim"], context: LayerContext) -> Array:
        first_head = shard_index(context.shards) * self.heads // context.shards
        scales = lax.dynamic_slice_in_dim(weights.reshape(self.heads, self.head_dim), first_head, x.shape[1])
        return (UnitLayerNorm(self.eps)(None, x.astype(jnp.float32), context) * scales).astype(x.dtype)
