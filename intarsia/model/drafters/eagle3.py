"""Drafts with an EAGLE-3 head: one layer that reads a token beside three of the target's layers."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.attention import FULL, Attention
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.mlp import GatedMLP
from intarsia.model.blocks.norm import RMSNorm
from intarsia.model.context import LayerContext
from intarsia.model.drafters.drafter import Drafter, Rows, Summaries
from intarsia.model.drafters.published import PublishedHead, checked_taps
from intarsia.model.families.qwen import normed_attention
from intarsia.model.params import Tree
from intarsia.model.spec import ModelSpec
from intarsia.model.stack import Stack

MIDLAYER = "model.midlayer.hidden_norm.weight"  # The authors' own checkpoints have this tensor.


@dataclass(frozen=True, kw_only=True)
class Eagle3(Drafter):
    target_width: int
    tap_norms: tuple[Block, ...]  # There is one for each tap, or none.
    joined_norm: Block | None
    norm: Block
    passes_on_normed: bool

    @classmethod
    def of(cls, config: Mapping[str, Any], tensors: Container[str], target: ModelSpec) -> "Eagle3":
        head = PublishedHead.of(config, "eagle_config", tensors)
        options = head.options
        hf = head.layer_config()
        if hf.num_hidden_layers != 1:
            raise ValueError(f"it has {hf.num_hidden_layers} layers, and only heads of one are supported")
        if not options.get("use_aux_hidden_state", True):
            raise ValueError("it sets use_aux_hidden_state to false, which is not supported")
        count = len(target.layers.layers)
        taps = checked_taps(options.get("eagle_aux_hidden_state_layer_ids", (2, count // 2, count - 3)), target)
        width = target.hidden_size
        tap_norms = [RMSNorm.of(hf, f"model.fc_norm.{index}", width) for index in range(len(taps))]
        layer = EagleLayer.of(hf, norms_residual=options.get("norm_before_residual", head.is_of_speculators))
        return cls(
            layers=Stack((layer,), "model.midlayer." if MIDLAYER in tensors else "model.layers.{}."),
            vocabulary=head.vocabulary(hf.hidden_size, target),
            tapped_layers=taps,
            summary_width=hf.hidden_size,
            usual_drafts=head.usual_drafts,
            target_width=width,
            tap_norms=tuple(tap_norms) if options.get("fc_norm") else (),
            joined_norm=RMSNorm.of(hf, "model.input_norm", len(taps) * width)
            if options.get("norm_before_fc")
            else None,
            norm=RMSNorm.of(hf, "model.norm"),
            passes_on_normed=options.get("norm_output", False),
        )

    def params(self) -> Tree:
        return super().params() | {
            "tap_norms": [norm.params() for norm in self.tap_norms],
            "joined_norm": self.joined_norm.params() if self.joined_norm else None,
            "fc": Linear.of("model.fc").replicated(self.summary_width, len(self.tapped_layers) * self.target_width),
            "norm": self.norm.params(),
        }

    def summarise(self, weights: Tree, hidden: Rows, taps: Sequence[Rows], context: LayerContext) -> Summaries:
        x = jnp.concatenate(taps, axis=1)
        if self.joined_norm:
            x = self.joined_norm(weights["joined_norm"], x, context)
        if self.tap_norms:
            triples = zip(self.tap_norms, weights["tap_norms"], jnp.split(x, len(taps), axis=1), strict=True)
            x = jnp.concatenate([norm(own, tap, context) for norm, own, tap in triples], axis=1)
        return context.linear(weights["fc"], x)

    def advance(self, weights: Tree, rows: Rows, summaries: Summaries, context: LayerContext) -> tuple[Rows, Summaries]:
        x = self.layers(weights["layers"], jnp.concatenate([rows, summaries], axis=1), context)
        hidden = self.norm(weights["norm"], x, context)
        return hidden, hidden if self.passes_on_normed else x


@dataclass(frozen=True)
class EagleLayer(Block):
    """A Llama layer whose attention reads a row and a summary side by side. Only the summary is its residual."""

    row_norm: Block
    summary_norm: Block
    attention: Block
    mlp_norm: Block
    mlp: Block
    norms_residual: bool

    @classmethod
    def of(cls, hf: Any, norms_residual: bool) -> "EagleLayer":
        if hf.model_type == "qwen3":
            plain = normed_attention(hf, FULL)
        else:
            plain = Attention.of(hf, qkv_bias=hf.attention_bias, out_bias=hf.attention_bias)
        return cls(
            row_norm=RMSNorm.of(hf, "input_layernorm"),
            summary_norm=RMSNorm.of(hf, "hidden_norm"),
            attention=WideAttention(*(getattr(plain, field.name) for field in fields(plain))),
            mlp_norm=RMSNorm.of(hf, "post_attention_layernorm"),
            mlp=GatedMLP.of(hf, bias=getattr(hf, "mlp_bias", False)),
            norms_residual=norms_residual,
        )

    def __call__(self, weights: Tree, x: Float[Array, "tokens 2*hidden"], context: LayerContext) -> Array:
        rows, summaries = jnp.split(x, 2, axis=1)
        normed = self.summary_norm(weights["summary_norm"], summaries, context)
        both = jnp.concatenate([self.row_norm(weights["row_norm"], rows, context), normed], axis=1)
        x = (normed if self.norms_residual else summaries) + self.attention(weights["attention"], both, context)
        return x + self.mlp(weights["mlp"], self.mlp_norm(weights["mlp_norm"], x, context), context)


@dataclass(frozen=True)
class WideAttention(Attention):
    """Attention whose input is twice as wide as its output."""

    def params(self) -> Tree:
        return super().params() | {"qkv": self.qkv.column_parallel(2 * self.hidden_size, *self.qkv_outputs())}
