"""Defines a mixture of experts.

Each shard has a slice of every expert, as it has of an MLP, or under expert parallelism some of the experts whole.
Either way every shard routes all the tokens, and one all-reduce sums the shards' results.
"""

from dataclasses import dataclass, field

from jax import Array
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.activations import ACTIVATIONS, check_activation
from intarsia.model.blocks.linear import Linear, per_expert
from intarsia.model.blocks.router import Router
from intarsia.model.context import LayerContext
from intarsia.model.params import Split, Tree
from intarsia.model.sharding import shard_index
from intarsia.ops.experts.contract import Pairs, Routing


@dataclass(frozen=True)
class Experts(Block):
    """A router and its experts, each of which is a gated MLP. In a tensor's name, {} stands for the expert's number."""

    router: Router
    hidden_size: int
    intermediate_size: int
    activation: str
    up: Linear = Linear.of("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj")
    down: Linear = Linear.of("mlp.experts.{}.down_proj")
    are_whole: bool = field(default=False, kw_only=True)  # This is True under expert parallelism.

    def __post_init__(self) -> None:
        check_activation(self.activation)

    @property
    def count(self) -> int:
        """Counts the experts that have weights."""
        return self.router.experts

    def up_outputs(self) -> tuple[Split, ...]:
        return Split(self.intermediate_size), Split(self.intermediate_size)

    def activate(
        self, gate_up: Float[Array, "pairs outputs"], context: LayerContext
    ) -> Float[Array, "pairs intermediate"]:
        return context.tokenwise.activate_and_mul(ACTIVATIONS[self.activation], gate_up)

    def params(self) -> Tree:
        up = self.up.column_parallel(self.hidden_size, *self.up_outputs())
        down = self.down.row_parallel(Split(self.intermediate_size), self.hidden_size)
        return super().params() | {
            "up": per_expert(up, self.count, self.router.top_k, self.are_whole),
            "down": per_expert(down, self.count, self.router.top_k, self.are_whole),
        }

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        return self.apply(weights, x, self.router(weights["router"], x, context), context)

    def apply(self, weights: Tree, x: Float[Array, "tokens hidden"], routing: Routing, context: LayerContext) -> Array:
        """Runs the experts with a given routing, for a layer whose router reads something other than their input."""
        pairs = self._own_pairs(routing, context)
        y = context.expert_linear(weights["up"], x[pairs.token], pairs)
        y = context.expert_linear(weights["down"], self.activate(y, context).astype(x.dtype), pairs)
        return context.all_reduce(context.tokenwise.combine(pairs, y, routing.weights).astype(x.dtype))

    def _own_pairs(self, routing: Routing, context: LayerContext) -> Pairs:
        """Groups the pairs by this shard's experts, which it numbers from 0."""
        if not self.are_whole:
            return Pairs.of(routing, self.count, context.live, context.expert_kernel.ranking)
        count = self.count // context.shards
        own_numbers = routing.experts - shard_index(context.shards) * count
        return Pairs.of(routing._replace(experts=own_numbers), count, context.live, context.expert_kernel.ranking)


@dataclass(frozen=True)
class WithSharedExpert(Block):
    """The routed experts, plus an MLP that every token passes. Each shard adds the two before one all-reduce."""

    routed: Block
    shared: Block

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        local = context.without_all_reduce()
        return context.all_reduce(self.routed(weights["routed"], x, local) + self.shared(weights["shared"], x, local))
