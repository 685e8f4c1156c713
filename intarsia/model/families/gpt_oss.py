"""Builds gpt-oss, whose attention has a learned sink in each head, and whose experts have biases and are clamped."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from intarsia.model.blocks.attention_kinds import SinkAttention
from intarsia.model.blocks.experts import Experts
from intarsia.model.blocks.layer import PreNormLayer
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.router import Router
from intarsia.model.blocks.vocabulary import Embedding, Head
from intarsia.model.context import LayerContext
from intarsia.model.params import Split
from intarsia.model.spec import ModelSpec


def gpt_oss(hf: Any) -> ModelSpec:
    experts = ClampedExperts(
        router=Router(hf.hidden_size, hf.num_local_experts, hf.num_experts_per_tok, Linear.of("mlp.router", bias=True)),
        hidden_size=hf.hidden_size,
        intermediate_size=hf.intermediate_size,
        activation="silu",
        up=Linear.of("mlp.experts.{}.gate_up_proj", bias=True, transposed=True),
        down=Linear.of("mlp.experts.{}.down_proj", bias=True, transposed=True),
        steepness=getattr(hf, "swiglu_alpha", 1.702),
        limit=getattr(hf, "swiglu_limit", 7.0),
    )
    bias = hf.attention_bias
    layers = [PreNormLayer.of(hf, SinkAttention.of(hf, kind, bias, bias), experts) for kind in hf.layer_types]
    return ModelSpec.of(hf, Embedding.of(hf), layers, Head.of(hf))


@dataclass(frozen=True, kw_only=True)
class ClampedExperts(Experts):
    """Experts with a clamped activation. One matrix holds the gate and the up projection, whose outputs take turns."""

    steepness: float
    limit: float

    def up_outputs(self) -> tuple[Split, ...]:
        return (Split(self.intermediate_size, 2),)

    def activate(self, gate_up: Array, context: LayerContext) -> Array:
        gate = jnp.minimum(gate_up[:, 0::2], self.limit)
        up = jnp.clip(gate_up[:, 1::2], -self.limit, self.limit)
        return (up + 1) * gate * jax.nn.sigmoid(self.steepness * gate)
