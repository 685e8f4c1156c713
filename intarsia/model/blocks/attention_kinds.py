"""Defines the kinds of attention that differ from the usual one in a single step."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from intarsia.model.blocks.attention import Attention
from intarsia.model.blocks.linear import Linear
from intarsia.model.context import LayerContext, PagedKV
from intarsia.model.params import Param, Role, Split, Tree


@dataclass(frozen=True)
class SinkAttention(Attention):
    """Attention in which each head has a learned score that joins the softmax, and has no value."""

    def params(self) -> Tree:
        sinks = Param.of("self_attn.sinks", (self.heads,), Role.VECTOR, split=Split(self.heads))
        return super().params() | {"sinks": sinks}

    def state(self) -> PagedKV:
        return replace(super().state(), has_sinks=True)

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        q, k, v = self.project(weights, x, context)
        y = context.attend(self.queries(weights, q, context), self.keys(weights, k, context), v, weights["sinks"])
        return self.output(weights, y, context)


@dataclass(frozen=True)
class GatedAttention(Attention):
    """Attention with a gate on its result. Within each head, `q_proj` gives the query and then the gate."""

    def qkv_outputs(self) -> tuple[Split, ...]:
        _, keys, values = super().qkv_outputs()
        return Split(self.heads, 2 * self.head_dim), keys, values

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        gated_q, k, v = self.project(weights, x, context)
        q, gate = jnp.split(gated_q, 2, axis=2)
        return self.output(weights, self.attend(weights, q, k, v, context) * jax.nn.sigmoid(gate), context)


@dataclass(frozen=True, kw_only=True)
class AttentionWithGate(Attention):
    """Attention whose result passes a gate that has a matrix of its own."""

    gate: Linear
    gate_width: int  # Each head has one gate, or one for each of its elements.
    is_softplus: bool = False  # The gate's function is otherwise a sigmoid.

    def params(self) -> Tree:
        return super().params() | {
            "gate": self.gate.column_parallel(self.hidden_size, Split(self.heads, self.gate_width))
        }

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        q, k, v = self.project(weights, x, context)
        gate = context.linear(weights["gate"], x).reshape(len(x), -1, self.gate_width).astype(jnp.float32)
        gate = jax.nn.softplus(gate) if self.is_softplus else jax.nn.sigmoid(gate)
        return self.output(weights, (self.attend(weights, q, k, v, context) * gate).astype(x.dtype), context)


@dataclass(frozen=True)
class LateNormAttention(Attention):
    """Attention that norms its queries and keys after the rope."""

    def queries(self, weights: Tree, q: Float[Array, "tokens heads head_dim"], context: LayerContext) -> Array:
        assert self.rope and self.q_norm
        return self.q_norm(weights["q_norm"], self.rope(weights["rope"], q, context), context)

    def keys(self, weights: Tree, k: Float[Array, "tokens kv_heads head_dim"], context: LayerContext) -> Array:
        assert self.rope and self.k_norm
        return self.k_norm(weights["k_norm"], self.rope(weights["rope"], k, context), context)


@dataclass(frozen=True, kw_only=True)
class InterleavedAttention(Attention):
    """Attention whose one matrix gives groups of heads in turn. A group has its queries, its keys and its values."""

    groups: int
    has_values_first: bool = False  # If True, a group's values come before its keys.

    def qkv_outputs(self) -> tuple[Split, ...]:
        return (Split(self.groups, (self.heads + 2 * self.kv_heads) // self.groups * self.head_dim),)

    def project(self, weights: Tree, x: Array, context: LayerContext) -> list[Float[Array, "tokens heads width"]]:
        [by_group] = super().project(weights, x, context)
        sizes = [count // self.groups * self.head_dim for count in (self.heads, self.kv_heads, self.kv_heads)]
        q, k, v = (part.reshape(len(x), -1, self.head_dim) for part in lax.split(by_group, sizes, axis=2))
        return [q, v, k] if self.has_values_first else [q, k, v]
