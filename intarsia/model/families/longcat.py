"""Builds LongCat-Flash. Each of its layers attends twice and has two MLPs, so it is two of ours.

Its experts read what the first MLP reads, and their result joins the second MLP's.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.experts import Experts
from intarsia.model.blocks.latent_attention import LatentAttention
from intarsia.model.blocks.layer import PreNormLayer
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.mlp import GatedMLP
from intarsia.model.blocks.norm import RMSNorm
from intarsia.model.blocks.router import ScoringRouter
from intarsia.model.blocks.vocabulary import Embedding, Head
from intarsia.model.blocks.wrappers import Scaled
from intarsia.model.context import LayerContext
from intarsia.model.params import Tree
from intarsia.model.spec import ModelSpec

_SHORTCUT = "experts' result"  # This is a key of `context.carried`.


def longcat_flash(hf: Any) -> ModelSpec:
    if getattr(hf, "router_bias", False):
        raise ValueError("The model's config sets router_bias, which is not supported.")

    def half(number: int, mlp: Block) -> Block:
        attention = LatentAttention.of(hf, f"self_attn.{number}")
        attention = replace(
            attention,
            scale=attention.scale * (hf.hidden_size / hf.q_lora_rank) ** 0.5,
            kv_norm=Scaled((hf.hidden_size / hf.kv_lora_rank) ** 0.5, attention.kv_norm),
        )
        attention_norm = RMSNorm.of(hf, f"input_layernorm.{number}")
        return PreNormLayer(attention_norm, attention, RMSNorm.of(hf, f"post_attention_layernorm.{number}"), mlp)

    identities = hf.zero_expert_num or 0
    router = ScoringRouter(
        hidden_size=hf.hidden_size,
        experts=hf.n_routed_experts + identities,
        top_k=hf.moe_topk,
        gate=Linear.of("mlp.router.classifier"),
        renormalises=False,
        is_softmax=True,
        correction="mlp.gate.e_score_correction_bias",
        scale=hf.routed_scaling_factor,
    )
    experts = WithIdentities(router, hf.hidden_size, hf.expert_ffn_hidden_size, hf.hidden_act, identities=identities)
    first, second = (GatedMLP.named(f"mlps.{n}", hf.hidden_size, hf.ffn_hidden_size, hf.hidden_act) for n in (0, 1))
    layers = [half(0, OpensShortcut(first, experts)), half(1, ClosesShortcut(second))] * hf.num_layers
    spec = ModelSpec.of(hf, Embedding.of(hf), layers, Head.of(hf))
    return replace(spec, layers=replace(spec.layers, parts=2), before_layers=RoomForShortcut())


@dataclass(frozen=True, kw_only=True)
class WithIdentities(Experts):
    """Experts of which the last have no weights, and give back their input."""

    identities: int

    @property
    def count(self) -> int:
        return self.router.experts - self.identities

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        routing = self.router(weights["router"], x, context)
        kept = context.tokenwise.total(jnp.where(routing.experts >= self.count, routing.weights, 0))
        return self.apply(weights, x, routing, context) + (kept * x).astype(x.dtype)


@dataclass(frozen=True)
class RoomForShortcut(Block):
    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        context.carried[_SHORTCUT] = jnp.zeros_like(x)
        return x


@dataclass(frozen=True)
class OpensShortcut(Block):
    mlp: Block
    experts: Block

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        context.carried = context.carried | {_SHORTCUT: self.experts(weights["experts"], x, context)}
        return self.mlp(weights["mlp"], x, context)


@dataclass(frozen=True)
class ClosesShortcut(Block):
    mlp: Block

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        return self.mlp(weights["mlp"], x, context) + context.carried[_SHORTCUT]
