"""A mixture of experts. Under tensor parallelism each shard has a slice of every expert, as it has of an MLP."""

from dataclasses import dataclass

from jax import Array
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.activations import ACTIVATIONS, check_activation
from intarsia.model.blocks.linear import Linear, per_expert
from intarsia.model.blocks.router import Router
from intarsia.model.context import LayerContext
from intarsia.model.params import Split, Tree
from intarsia.model.sharding import sum_shards
from intarsia.ops.experts.contract import Pairs, Routing


@dataclass(frozen=True)
class Experts(Block):
    """Each expert is a gated MLP. In the names of its tensors, {} stands for its number."""

    router: Router
    hidden_size: int
    intermediate_size: int
    activation: str
    up: Linear = Linear.of("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj")
    down: Linear = Linear.of("mlp.experts.{}.down_proj")

    def __post_init__(self) -> None:
        check_activation(self.activation)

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
            "up": per_expert(up, self.router.experts, self.router.top_k),
            "down": per_expert(down, self.router.experts, self.router.top_k),
        }

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        return self.apply(weights, x, self.router(weights["router"], x, context), context)

    def apply(self, weights: Tree, x: Float[Array, "tokens hidden"], routing: Routing, context: LayerContext) -> Array:
        """For a layer whose router reads something other than the experts' input."""
        pairs = Pairs.of(routing, self.router.experts, context.live)
        y = context.expert_linear(weights["up"], x[pairs.token], pairs)
        y = context.expert_linear(weights["down"], self.activate(y, context).astype(x.dtype), pairs)
        return sum_shards(pairs.combine(y, routing.weights).astype(x.dtype), context.shards)


@dataclass(frozen=True)
class WithSharedExpert(Block):
    """The routed experts, plus an MLP that every token passes."""

    routed: Block
    shared: Block

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        return self.routed(weights["routed"], x, context) + self.shared(weights["shared"], x, context)
