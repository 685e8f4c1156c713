"""Builds Gemma 4, whose full layers have larger heads than its sliding ones.

By size, it also has layers that share an earlier one's keys and values, an input of its own for each layer, or experts
beside the MLP.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.activations import ACTIVATIONS
from intarsia.model.blocks.attention import FULL, Attention
from intarsia.model.blocks.experts import Experts
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.mlp import GatedMLP
from intarsia.model.blocks.norm import RMSNorm, UnitNorm
from intarsia.model.blocks.router import Router
from intarsia.model.blocks.vocabulary import Embedding, Head
from intarsia.model.context import LayerContext, PagedKV
from intarsia.model.params import Param, Role, Split, Tree
from intarsia.model.spec import ModelSpec
from intarsia.ops.experts.contract import Routing

_LAYER_INPUTS = "layer inputs"  # This is a key of `context.carried`.


def gemma4(hf: Any) -> ModelSpec:
    layers = [_layer(hf, index) for index in range(hf.num_hidden_layers)]
    embedding = Embedding.of(hf, scale=hf.hidden_size**0.5)
    spec = ModelSpec.of(hf, embedding, layers, Head.of(hf, soft_cap=hf.final_logit_softcapping))
    layer_inputs = None
    if getattr(hf, "hidden_size_per_layer_input", 0):
        layer_inputs = LayerInputs.of(hf)
        spec = replace(spec, pad_id=hf.pad_token_id or 0)
    prologue = Prologue(layer_inputs, tuple(block.state() for block in spec.layers.find(SharedAttention)))
    return replace(spec, before_layers=prologue)


def _layer(hf: Any, index: int) -> Block:
    own = hf.per_layer_config[index]
    is_shared = index >= hf.num_hidden_layers - hf.num_kv_shared_layers
    width = own.intermediate_size * (2 if is_shared and own.use_double_wide_mlp else 1)
    mlp = GatedMLP.named("mlp", own.hidden_size, width, own.hidden_activation)
    attention = _attention(own, hf.layer_types[index], is_shared)
    # An image's rows see each other in the sliding layers alone.
    is_causal = hf.use_bidirectional_attention == "vision" and attention.window is None
    return Gemma4Layer(
        attention_norm=RMSNorm.of(own, "input_layernorm"),
        attention=replace(attention, is_causal=is_causal),
        post_attention_norm=RMSNorm.of(own, "post_attention_layernorm"),
        mlp_norm=RMSNorm.of(own, "pre_feedforward_layernorm"),
        mlp=mlp,
        experts=BesideExperts.of(own) if getattr(own, "enable_moe_block", False) else None,
        post_mlp_norm=RMSNorm.of(own, "post_feedforward_layernorm"),
        own_input=OwnInput.of(own) if getattr(own, "hidden_size_per_layer_input", 0) else None,
    )


def _attention(hf: Any, layer_type: str, is_shared: bool) -> Attention:
    bias = hf.attention_bias
    modules = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
    q_norm = RMSNorm.of(hf, "self_attn.q_norm", hf.head_dim)
    if is_shared:
        shared = SharedAttention.of(hf, layer_type, out_bias=bias)
        return replace(shared, qkv=Linear.of(modules[0], bias=bias), q_norm=q_norm, scale=1.0)
    if hf.attention_k_eq_v and layer_type == FULL:
        modules.pop()
    return replace(
        Gemma4Attention.of(hf, layer_type, out_bias=bias),
        qkv=Linear.of(*modules, bias=bias),
        q_norm=q_norm,
        k_norm=RMSNorm.of(hf, "self_attn.k_norm", hf.head_dim),
        v_norm=UnitNorm(hf.rms_norm_eps),
        scale=1.0,
    )


@dataclass(frozen=True)
class Gemma4Layer(Block):
    attention_norm: Block
    attention: Block
    post_attention_norm: Block
    mlp_norm: Block
    mlp: Block
    experts: "BesideExperts | None"
    post_mlp_norm: Block
    own_input: Block | None

    def params(self) -> Tree:
        return super().params() | {"scalar": Param.of("layer_scalar", (1,), Role.NORM)}

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        y = self.attention_norm(weights["attention_norm"], x, context)
        y = self.attention(weights["attention"], y, context)
        x += self.post_attention_norm(weights["post_attention_norm"], y, context)
        y = self.mlp_norm(weights["mlp_norm"], x, context)
        if self.experts:
            local = context.without_all_reduce()
            parts = self.mlp(weights["mlp"], y, local), self.experts(weights["experts"], x, local)
            y = self.experts.join(weights["experts"], *parts, context)
        else:
            y = self.mlp(weights["mlp"], y, context)
        x += self.post_mlp_norm(weights["post_mlp_norm"], y, context)
        if self.own_input:
            x += self.own_input(weights["own_input"], x, context)
        return (x * weights["scalar"]).astype(x.dtype)


@dataclass(frozen=True)
class Gemma4Attention(Attention):
    """Attention that norms its values. Without a `v_proj`, the values are the keys before their norm and rope."""

    def qkv_outputs(self) -> tuple[Split, ...]:
        return super().qkv_outputs()[: len(self.qkv.modules)]

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        assert self.v_norm
        q, *keys_and_values = self.project(weights, x, context)
        k = self.keys(weights, keys_and_values[0], context)
        v = self.v_norm(weights["v_norm"], keys_and_values[-1], context)
        if carried_name(self.window) in context.carried:
            context.carried = context.carried | {carried_name(self.window): (k, v)}
        return self.output(weights, context.attend(self.queries(weights, q, context), k, v), context)


@dataclass(frozen=True)
class SharedAttention(Attention):
    """Attends over the keys and values of the last layer of its kind that has its own."""

    def qkv_outputs(self) -> tuple[Split, ...]:
        return super().qkv_outputs()[:1]

    def state(self) -> PagedKV:
        return replace(super().state(), is_shared=True)

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        [q] = self.project(weights, x, context)
        k, v = context.carried[carried_name(self.window)]
        return self.output(weights, context.attend(self.queries(weights, q, context), k, v), context)


def carried_name(window: int | None) -> str:
    return f"keys and values, window {window}"


@dataclass(frozen=True)
class BesideExperts(Block):
    """Experts that run beside the MLP. Their router reads the residual before their norm."""

    mlp_norm: Block  # This norms the MLP's result.
    norm: Block
    experts: Experts
    post_norm: Block

    @classmethod
    def of(cls, hf: Any) -> "BesideExperts":
        gate = Linear.of("router.proj")
        router = ScaledRouter(hf.hidden_size, hf.num_experts, hf.top_k_experts, gate, norm=UnitNorm(hf.rms_norm_eps))
        gate_up = Linear.of("experts.{}.gate_proj", "experts.{}.up_proj")
        down = Linear.of("experts.{}.down_proj")
        return cls(
            mlp_norm=RMSNorm.of(hf, "post_feedforward_layernorm_1"),
            norm=RMSNorm.of(hf, "pre_feedforward_layernorm_2"),
            experts=Experts(router, hf.hidden_size, hf.moe_intermediate_size, hf.hidden_activation, gate_up, down),
            post_norm=RMSNorm.of(hf, "post_feedforward_layernorm_2"),
        )

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        routing = self.experts.router(weights["experts"]["router"], x, context)
        return self.experts.apply(weights["experts"], self.norm(weights["norm"], x, context), routing, context)

    def join(
        self,
        weights: Tree,
        dense: Float[Array, "tokens hidden"],
        routed: Float[Array, "tokens hidden"],
        context: LayerContext,
    ) -> Float[Array, "tokens hidden"]:
        """Adds the MLP's result to the experts', given one shard's part of each.

        Each has a norm of its own, so they pass the all-reduce side by side.
        """
        if context.shards > 1:
            dense, routed = context.all_reduce(jnp.stack([dense, routed]))
        dense = self.mlp_norm(weights["mlp_norm"], dense, context)
        return dense + self.post_norm(weights["post_norm"], routed, context)


@dataclass(frozen=True, kw_only=True)
class ScaledRouter(Router):
    norm: UnitNorm

    def params(self) -> Tree:
        return super().params() | {
            "scale": Param.of("router.scale", (self.hidden_size,), Role.NORM),
            "expert_scale": Param.of("router.per_expert_scale", (self.experts,), Role.NORM),
        }

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Routing:
        x = self.norm(weights["norm"], x, context) * weights["scale"] * self.hidden_size**-0.5
        experts, chosen = super().__call__(weights, x, context)
        return Routing(experts, chosen * weights["expert_scale"][experts])


@dataclass(frozen=True)
class LayerInputs(Block):
    """Makes every layer's own input, from a position's id and from its row."""

    table: Embedding
    layers: int
    hidden_size: int
    norm: RMSNorm

    @classmethod
    def of(cls, hf: Any) -> "LayerInputs":
        if hf.vocab_size_per_layer_input < hf.vocab_size:
            raise ValueError("A vocab_size_per_layer_input below vocab_size is not supported.")
        size = hf.hidden_size_per_layer_input
        name = "model.embed_tokens_per_layer.weight"
        table = Embedding(hf.vocab_size_per_layer_input, hf.num_hidden_layers * size, name, scale=size**0.5)
        return cls(table, hf.num_hidden_layers, hf.hidden_size, RMSNorm.of(hf, "model.per_layer_projection_norm", size))

    def params(self) -> Tree:
        projection = Linear.of("model.per_layer_model_projection").replicated(self.table.hidden_size, self.hidden_size)
        return super().params() | {"table": self.table.params(), "projection": projection}

    def __call__(
        self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext
    ) -> Float[Array, "tokens layers size"]:
        assert context.ids is not None
        of_id = self.table(weights["table"], context.ids, context.shards).reshape(len(x), self.layers, -1)
        of_row = context.linear(weights["projection"], x).reshape(of_id.shape) * self.hidden_size**-0.5
        return ((self.norm(weights["norm"], of_row, context) + of_id) * 2**-0.5).astype(x.dtype)


@dataclass(frozen=True)
class OwnInput(Block):
    """Takes in what `LayerInputs` made for this layer, through a gate."""

    hidden_size: int
    size: int
    activation: str
    norm: RMSNorm

    @classmethod
    def of(cls, hf: Any) -> "OwnInput":
        norm = RMSNorm.of(hf, "post_per_layer_input_norm")
        return cls(hf.hidden_size, hf.hidden_size_per_layer_input, hf.hidden_activation, norm)

    def params(self) -> Tree:
        return super().params() | {
            "gate": Linear.of("per_layer_input_gate").replicated(self.size, self.hidden_size),
            "out": Linear.of("per_layer_projection").replicated(self.hidden_size, self.size),
        }

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        assert context.layer
        own = lax.dynamic_index_in_dim(context.carried[_LAYER_INPUTS], context.layer.index, axis=1, keepdims=False)
        gate = ACTIVATIONS[self.activation](context.linear(weights["gate"], x))
        return self.norm(weights["norm"], context.linear(weights["out"], gate * own), context)


@dataclass(frozen=True)
class Prologue(Block):
    """Sets up what the layers carry along: their own inputs, and room for the keys and values that they share."""

    layer_inputs: LayerInputs | None
    shared: tuple[PagedKV, ...]

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        if self.layer_inputs:
            context.carried[_LAYER_INPUTS] = self.layer_inputs(weights["layer_inputs"], x, context)
        for kv in self.shared:
            zeros = jnp.zeros((len(x), kv.shard_kv_heads(context.shards), kv.head_dim), x.dtype)
            context.carried[carried_name(kv.window)] = (zeros, zeros)
        return x
