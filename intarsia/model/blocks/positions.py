"""Defines learned position embeddings."""

from dataclasses import dataclass

from jax import Array
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.context import LayerContext
from intarsia.model.params import Param, Role, Tree
from intarsia.ops.matmul.linear import take_rows


@dataclass(frozen=True)
class LearnedPositions(Block):
    module: str
    positions: int
    hidden_size: int
    offset: int = 0  # The table has this many unused rows before that of the first position.

    def params(self) -> Tree:
        return Param.of(f"{self.module}.weight", (self.offset + self.positions, self.hidden_size), Role.TABLE)

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        assert context.positions is not None
        return x + take_rows(weights, self.offset + context.positions[:, 0]).astype(x.dtype)
