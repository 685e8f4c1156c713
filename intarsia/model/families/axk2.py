"""Builds A.X K2: DeepSeek V3.2 with a gate on most norms, and another on the attention's result."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.latent_attention import LatentAttention
from intarsia.model.blocks.layer import PreNormLayer
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.mlp import GatedMLP
from intarsia.model.blocks.norm import RMSNorm
from intarsia.model.blocks.vocabulary import Embedding, Head
from intarsia.model.context import LayerContext
from intarsia.model.families.rows.mlp import DEEPSEEK_EXPERTS, listed_as_sparse
from intarsia.model.params import Split, Tree
from intarsia.model.spec import ModelSpec


def axk2(hf: Any) -> ModelSpec:
    def gated_norm(module: str) -> Block:
        return GatedNorm(module, hf.gated_norm_rank, RMSNorm.of(hf, f"{module}.norm"))

    def layer(index: int) -> Block:
        attending = gated_norm("input_layernorm"), GatedLatentAttention.of(hf)
        if listed_as_sparse(hf, index):
            return PreNormLayer(*attending, gated_norm("post_attention_layernorm"), DEEPSEEK_EXPERTS(hf, index))
        return PreNormLayer(*attending, RMSNorm.of(hf, "post_attention_layernorm"), GatedMLP.of(hf))

    return ModelSpec.of(hf, Embedding.of(hf), [layer(index) for index in range(hf.num_hidden_layers)], Head.of(hf))


@dataclass(frozen=True)
class GatedNorm(Block):
    module: str
    rank: int
    norm: RMSNorm

    def params(self) -> Tree:
        return super().params() | {
            "down": Linear.of(f"{self.module}.mlp.fc1").replicated(self.rank, self.norm.size),
            "up": Linear.of(f"{self.module}.mlp.fc2").replicated(self.norm.size, self.rank),
        }

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        normed = self.norm(weights["norm"], x, context)
        narrow = context.tokenwise.activate(jax.nn.silu, context.linear(weights["down"], normed))
        return (normed * jax.nn.sigmoid(context.linear(weights["up"], narrow).astype(jnp.float32))).astype(x.dtype)


@dataclass(frozen=True)
class GatedLatentAttention(LatentAttention):
    """Makes each head's query and gate from the compressed query, both with its norm and without."""

    def query_params(self) -> dict[str, Tree]:
        assert self.q_rank
        with_gates = Split(self.heads, self.query_dim + self.value_dim)
        return super().query_params() | {
            "q_up": self.linear("q_gate_proj").column_parallel(2 * self.q_rank, with_gates)
        }

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        assert self.q_norm
        compressed = context.linear(weights["q_down"], x)
        both = jnp.concatenate([self.q_norm(weights["q_norm"], compressed, context), compressed], axis=1)
        by_head = context.linear(weights["q_up"], both).reshape(len(x), -1, self.query_dim + self.value_dim)
        q, gate = jnp.split(by_head, [self.query_dim], axis=2)
        gated = self.attend(weights, q, x, context) * jax.nn.sigmoid(gate)
        return context.linear(weights["out"], gated.reshape(len(x), -1))
