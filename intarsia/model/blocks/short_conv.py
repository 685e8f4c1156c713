"""Defines LFM2's gated short convolution, which mixes tokens in place of attention."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.convolution import Convolution
from intarsia.model.blocks.linear import Linear
from intarsia.model.context import LayerContext, SlotState
from intarsia.model.params import Split, Tree


@dataclass(frozen=True)
class ShortConv(Block):
    hidden_size: int
    convolution: Convolution

    def params(self) -> Tree:
        inner = Split(self.hidden_size)
        bias = self.convolution.bias
        return super().params() | {
            "inputs": Linear.of("conv.in_proj", bias=bias).column_parallel(self.hidden_size, inner, inner, inner),
            "out": Linear.of("conv.out_proj", bias=bias).row_parallel(inner, self.hidden_size),
        }

    def state(self) -> SlotState:
        return SlotState(self.convolution.channels, self.convolution.width)

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        in_gate, out_gate, values = jnp.split(context.linear(weights["inputs"], x), 3, axis=1)
        y = out_gate * self.convolution(weights["convolution"], in_gate * values, context)
        return context.linear(weights["out"], y.astype(x.dtype))
