"""Defines the contract of the grouped matmul, and the sorting around it.

A pair is one token with one of its chosen experts. Pairs are sorted by expert, so that each expert's form a group.
"""

from abc import ABC, abstractmethod
from functools import reduce
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from intarsia.ops.attention.contract import ragged_index
from intarsia.ops.experts.ranking import SORTING, Sorting
from intarsia.ops.integers import ceil_div
from intarsia.ops.matmul.formats import Int8Matrix
from intarsia.ops.matmul.linear import CustomMatrix, Matrix
from intarsia.ops.matmul.output_scales import OutputScaledMatrix, without_output_scales


class Routing(NamedTuple):
    experts: Int[Array, "tokens top_k"]
    weights: Float[Array, "tokens top_k"]


class Pairs(NamedTuple):
    """The pairs in sorted order. Padding comes last, and is in no group. Any group may be empty, and so may all."""

    token: Int[Array, " pairs"]
    expert: Int[Array, " pairs"]
    group_sizes: Int[Array, " experts"]
    place: Int[Array, "tokens top_k"]  # This says where each token's pairs went.
    is_live: Bool[Array, "tokens top_k"]

    @classmethod
    def of(cls, routing: Routing, experts: int, live: Int[Array, ""] | None, ranking: Sorting = SORTING) -> "Pairs":
        """Sorts the pairs. Those of padding tokens are padding, and so are those of another shard's experts.

        This shard's experts have the numbers from 0 up to `experts`.
        """
        tokens, top_k = routing.experts.shape
        is_live_token = jnp.arange(tokens) < (tokens if live is None else live)
        is_live = is_live_token[:, None] & (routing.experts >= 0) & (routing.experts < experts)
        chosen = jnp.where(is_live, routing.experts, experts).ravel()
        order, place = ranking.stable_order(chosen)
        group_sizes = (chosen == jnp.arange(experts)[:, None]).sum(1, dtype=jnp.int32)
        expert = jnp.minimum(chosen[order], experts - 1)
        return cls(order // top_k, expert, group_sizes, place.reshape(tokens, top_k), is_live)

    def combine(self, y: Float[Array, "pairs out"], weights: Float[Array, "tokens top_k"]) -> Array:
        """Returns each token's weighted sum. What is in no group may be NaN, so padding is removed by selection."""

        def weighted(choice: int) -> Float[Array, "tokens out"]:
            return jnp.where(self.is_live[:, choice, None], y[self.place[:, choice]] * weights[:, choice, None], 0)

        return reduce(jnp.add, map(weighted, range(weights.shape[1])))


class Tiles(NamedTuple):
    """A list of tiles, each of which is pairs `start:end` of one expert.

    The live tiles come first, and the others are empty.
    """

    expert: Int[Array, " tiles"]
    start: Int[Array, " tiles"]
    end: Int[Array, " tiles"]

    @classmethod
    def of(cls, group_sizes: Int[Array, " experts"], pairs: int, tile_size: int) -> "Tiles":
        max_tiles = min(len(group_sizes) + pairs // tile_size, pairs)  # A group has at most one tile that is not full.
        expert, offset, is_live = ragged_index(ceil_div(group_sizes, tile_size), max_tiles)
        group_ends = jnp.cumsum(group_sizes)
        start = jnp.where(is_live, (group_ends - group_sizes)[expert] + offset * tile_size, 0)
        end = jnp.where(is_live, jnp.minimum(start + tile_size, group_ends[expert]), 0)
        return cls(expert, start, end)


class ExpertKernel(ABC):
    name: ClassVar[str]
    ranking: ClassVar[Sorting] = SORTING

    def takes(self, stack: Matrix, dtype: np.dtype) -> bool:
        """Returns False if XLA's loop has to multiply by this stack in the kernel's place.

        Only the stack's format and shapes are read, so its leaves may be specs. `dtype` is that of the inputs.
        """
        return True

    @abstractmethod
    def multiply(
        self, x: Float[Array, "pairs in"], stack: Matrix, first: Int[Array, ""], group_sizes: Int[Array, " experts"]
    ) -> Float[Array, "pairs out"]:
        """Multiplies group g by matrix `first + g` of the stack, and gives float32.

        The stack has the experts of all layers, since slicing one layer's out would copy them. What is in no group
        may be NaN, in `x` and in the result.
        """


class CompositeMatrix(CustomMatrix):
    """A matrix that is made of others, each of which has a format of its own."""

    @abstractmethod
    def multiply_pairs(
        self, kernel: ExpertKernel, x: Float[Array, "pairs in"], first: Int[Array, ""], pairs: Pairs
    ) -> Float[Array, "pairs out"]:
        """Multiplies each pair by its expert's matrix, as `grouped_linear` does."""


def grouped_linear(
    kernel: ExpertKernel, x: Float[Array, "pairs in"], stack: Matrix, first: Int[Array, ""], pairs: Pairs
) -> Float[Array, "pairs out"]:
    """Multiplies each pair by its expert's matrix, for weights of any format."""
    if isinstance(stack, CompositeMatrix):
        return stack.multiply_pairs(kernel, x, first, pairs)
    product = kernel.multiply(x, without_output_scales(stack), first, pairs.group_sizes)
    if isinstance(stack, Int8Matrix | OutputScaledMatrix):
        return product * stack.scales[first + pairs.expert]
    return product
