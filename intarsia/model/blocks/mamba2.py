"""Defines Mamba-2, the gated recurrence without the delta rule. C is the query, B the key, and dt times x the value."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.activations import ACTIVATIONS, check_activation
from intarsia.model.blocks.convolution import Convolution
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.norm import UnitNorm
from intarsia.model.context import LayerContext, SlotState
from intarsia.model.params import Param, Role, Split, Tree
from intarsia.model.sharding import join_shards, shard_index
from intarsia.ops.recurrent.contract import RecurrentInputs


@dataclass(frozen=True)
class Mamba2(Block):
    module: str
    hidden_size: int
    heads: int
    head_dim: int
    groups: int  # The heads of one group share B and C, and are normed together.
    state_size: int
    activation: str
    time_step_limits: tuple[float, float]
    bias: bool
    # It runs over x, B and C. If the splits of B and C say "copy", there may be more shards than groups.
    convolution: Convolution
    norm: UnitNorm

    def __post_init__(self) -> None:
        check_activation(self.activation)
        if self.heads % self.groups:
            raise ValueError(f"The number of Mamba heads ({self.heads}) is no multiple of n_groups ({self.groups}).")

    def params(self) -> Tree:
        inner = Split(self.heads, self.head_dim)
        by_head = Split(self.heads)
        inputs = Linear.of(f"{self.module}.in_proj", bias=self.bias)
        out = Linear.of(f"{self.module}.out_proj", bias=self.bias)

        def of_each_head(name: str) -> Param:
            return Param.of(f"{self.module}.{name}", (self.heads,), Role.VECTOR, split=by_head)

        return super().params() | {
            "inputs": inputs.column_parallel(self.hidden_size, inner, *self.convolution.inputs, by_head),
            "log_rate": of_each_head("A_log"),
            "time_bias": of_each_head("dt_bias"),
            "skip": of_each_head("D"),
            "scale": Param.of(f"{self.module}.norm.weight", (inner.length,), Role.NORM, split=inner),
            "out": out.row_parallel(inner, self.hidden_size),
        }

    def state(self) -> SlotState:
        conv = self.convolution
        return SlotState(conv.channels, conv.width, self.heads, self.state_size, self.head_dim, groups=self.groups)

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        tokens = len(x)
        heads = self.heads // context.shards
        groups = max(self.groups // context.shards, 1)
        inner = heads * self.head_dim
        keys = groups * self.state_size

        projected = context.linear(weights["inputs"], x).astype(jnp.float32)
        gate, mixed, time_step = lax.split(projected, (inner, inner + 2 * keys, heads), axis=1)
        mixed = self.convolution(weights["convolution"], mixed, context)
        mixed = context.tokenwise.activate(ACTIVATIONS[self.activation], mixed)
        values, b, c = lax.split(mixed, (inner, keys, keys), axis=1)
        values = values.reshape(tokens, heads, self.head_dim)
        time_step = jnp.clip(jax.nn.softplus(time_step + weights["time_bias"]), *self.time_step_limits)
        inputs = RecurrentInputs(
            q=c.reshape(tokens, groups, self.state_size),
            k=b.reshape(tokens, groups, self.state_size),
            v=values * time_step[:, :, None],
            log_decay=-jnp.exp(weights["log_rate"]) * time_step,
            beta=None,
        )
        y = context.recur(inputs) + weights["skip"][:, None] * values
        y = y.reshape(tokens, inner) * context.tokenwise.activate(jax.nn.silu, gate)
        y = self._normed(weights["norm"], y, context)
        return context.linear(weights["out"], (y * weights["scale"]).astype(x.dtype))

    def _normed(self, weights: Tree, y: Float[Array, "tokens inner"], context: LayerContext) -> Array:
        """Norms each group, which may lie on several shards."""
        if self.groups >= context.shards:
            by_group = y.reshape(len(y), self.groups // context.shards, -1)
            return self.norm(weights, by_group, context).reshape(y.shape)
        shards_per_norm = context.shards // self.groups
        squares = join_shards(context.tokenwise.total(y * y), context.shards)
        first_shard = shard_index(context.shards) // shards_per_norm * shards_per_norm
        own_squares = lax.dynamic_slice_in_dim(squares, first_shard, shards_per_norm, axis=1)
        mean_square = context.tokenwise.total(own_squares) / (shards_per_norm * y.shape[1])
        return y * lax.rsqrt(mean_square + self.norm.eps)
