"""Defines the usual transformer layer. A family with another data flow has a layer class in its own file."""

from dataclasses import dataclass
from typing import Any

from jax import Array
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.norm import RMSNorm
from intarsia.model.context import LayerContext
from intarsia.model.params import Tree


@dataclass(frozen=True)
class PreNormLayer(Block):
    attention_norm: Block
    attention: Block
    mlp_norm: Block
    mlp: Block

    @classmethod
    def of(cls, hf: Any, attention: Block, mlp: Block) -> "PreNormLayer":
        """Builds a layer with Llama's norms."""
        return cls(RMSNorm.of(hf, "input_layernorm"), attention, RMSNorm.of(hf, "post_attention_layernorm"), mlp)

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        normed = self.attention_norm(weights["attention_norm"], x, context)
        x += self.attention(weights["attention"], normed, context)
        normed = self.mlp_norm(weights["mlp_norm"], x, context)
        return x + self.mlp(weights["mlp"], normed, context)


@dataclass(frozen=True)
class ParallelLayer(Block):
    """A layer whose attention and MLP both read its input."""

    attention_norm: Block
    attention: Block
    mlp_norm: Block | None  # With None, the MLP shares the attention's norm.
    mlp: Block

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        normed = self.attention_norm(weights["attention_norm"], x, context)
        attended = self.attention(weights["attention"], normed, context)
        if self.mlp_norm:
            normed = self.mlp_norm(weights["mlp_norm"], x, context)
        return x + attended + self.mlp(weights["mlp"], normed, context)
