"""Builds Qwen3.5 and Qwen3-Next: three Gated DeltaNet layers to each of gated attention, with an MLP or experts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.attention_kinds import GatedAttention
from intarsia.model.blocks.delta_net import GatedDeltaNet, Projected
from intarsia.model.blocks.experts import WithSharedExpert
from intarsia.model.blocks.layer import PreNormLayer
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.mlp import GatedMLP
from intarsia.model.blocks.norm import RMSNorm
from intarsia.model.blocks.rope import InterleavedRope
from intarsia.model.blocks.vocabulary import Embedding, Head
from intarsia.model.context import LayerContext, Projection
from intarsia.model.families.qwen import has_experts, qwen_experts
from intarsia.model.params import Split, Tree
from intarsia.model.spec import ModelSpec

_DEFAULT_MROPE_SECTION = (11, 11, 10)


def qwen3_5(hf: Any) -> ModelSpec:
    return _hybrid(hf, GatedDeltaNet.of(hf), lambda index: GatedMLP.of(hf))


def qwen3_5_moe(hf: Any) -> ModelSpec:
    return _hybrid(hf, GatedDeltaNet.of(hf), lambda index: _experts(hf, renormalises=True))


def qwen3_next(hf: Any) -> ModelSpec:
    def mlp(index: int) -> Block:
        return _experts(hf, hf.norm_topk_prob) if has_experts(hf, index) else GatedMLP.of(hf)

    return _hybrid(hf, GroupedDeltaNet.of(hf), mlp)


def _hybrid(hf: Any, delta_net: Block, mlp: Callable[[int], Block]) -> ModelSpec:
    def norm(module: str, size: int | None = None) -> RMSNorm:
        return RMSNorm.of(hf, module, size, offset=1.0)

    def mixer(layer_type: str) -> Block:
        if layer_type == "linear_attention":
            return delta_net
        bias = hf.attention_bias
        attention = GatedAttention.of(hf, layer_type, qkv_bias=bias, out_bias=bias, partial_rope=True)
        return replace(
            attention,
            q_norm=norm("self_attn.q_norm", hf.head_dim),
            k_norm=norm("self_attn.k_norm", hf.head_dim),
            rope=InterleavedRope.like(attention.rope, _DEFAULT_MROPE_SECTION),
        )

    layers = [
        PreNormLayer(norm("input_layernorm"), mixer(layer_type), norm("post_attention_layernorm"), mlp(index))
        for index, layer_type in enumerate(hf.layer_types)
    ]
    return ModelSpec.of(hf, Embedding.of(hf), layers, Head.of(hf, norm("model.norm")))


def _experts(hf: Any, renormalises: bool) -> Block:
    mlp = GatedMLP.named("mlp.shared_expert", hf.hidden_size, hf.shared_expert_intermediate_size, hf.hidden_act)
    return WithSharedExpert(qwen_experts(hf, renormalises), GatedSharedExpert(hf.hidden_size, mlp))


@dataclass(frozen=True)
class GatedSharedExpert(Block):
    hidden_size: int
    mlp: Block

    def params(self) -> Tree:
        return super().params() | {"gate": Linear.of("mlp.shared_expert_gate").exact(1, self.hidden_size)}

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        gate = jax.nn.sigmoid(context.linear(weights["gate"], x.astype(jnp.float32)))
        return (gate * self.mlp(weights["mlp"], x, context)).astype(x.dtype)


@dataclass(frozen=True)
class GroupedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's DeltaNet, which stores the input projections in two matrices, ordered by key head."""

    def input_params(self) -> Projection:
        group = self.heads // self.key_heads
        qkvz = Split(self.key_heads, 2 * self.key_dim + 2 * group * self.value_dim)
        inputs = Linear.of("linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba")
        return inputs.column_parallel(self.hidden_size, qkvz, Split(self.key_heads, 2 * group))

    def split_inputs(self, projected: Float[Array, "tokens outputs"], shards: int) -> Projected:
        tokens = len(projected)
        group = self.heads // self.key_heads

        def ungroup(x: Array, *sizes: int) -> list[Array]:
            parts = lax.split(x.reshape(tokens, -1, sum(sizes)), sizes, axis=2)
            return [part.reshape(tokens, -1) for part in parts]

        qkvz, ba = jnp.split(projected, [projected.shape[1] - 2 * self.heads // shards], axis=1)
        q, k, v, gate = ungroup(qkvz, self.key_dim, self.key_dim, group * self.value_dim, group * self.value_dim)
        beta, time_step = ungroup(ba, group, group)
        return Projected(jnp.concatenate([q, k, v], axis=1), gate, beta, time_step)
