"""Drafts with a DFlash head, which fills in a whole block of masks in one pass."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.attention import FULL, SLIDING, Attention
from intarsia.model.blocks.layer import PreNormLayer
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

# Later variants of DFlash have these keys, and blocks that we lack.
_UNSUPPORTED = ("selector_rank", "conv_kernel_size", "projector_type", "attention_sink_bias", "sample_from_anchor")


@dataclass(frozen=True, kw_only=True)
class DFlash(Drafter):
    hidden_size: int
    target_width: int
    mask_id: int
    summary_norm: Block
    norm: Block

    @classmethod
    def of(cls, config: Mapping[str, Any], tensors: Container[str], target: ModelSpec) -> "DFlash":
        head = PublishedHead.of(config, "dflash_config", tensors)
        options = head.options
        if unsupported := [key for key in _UNSUPPORTED if options.get(key)]:
            raise ValueError(f"its config sets {unsupported[0]}, which is not supported")
        hf = head.layer_config(model_type="qwen3")
        # The authors count a layer's output, and speculators the next layer's input.
        taps = options.get("aux_hidden_state_layer_ids") or [layer + 1 for layer in options["target_layer_ids"]]

        def layer(kind: str) -> Block:
            window = head.of_layers["sliding_window"] if kind == SLIDING else None
            is_causal = options.get("causal", kind == SLIDING)
            attention = replace(normed_attention(hf, FULL), window=window, is_causal=is_causal)
            return PreNormLayer.of(hf, attention, GatedMLP.of(hf))

        return cls(
            layers=Stack(tuple(map(layer, hf.layer_types))),
            vocabulary=head.vocabulary(hf.hidden_size, target),
            tapped_layers=checked_taps(taps, target),
            block_size=options["block_size"],
            usual_drafts=head.usual_drafts or options["block_size"] - 1,
            hidden_size=hf.hidden_size,
            target_width=target.hidden_size,
            mask_id=options["mask_token_id"],
            summary_norm=RMSNorm.of(hf, "model.hidden_norm"),
            norm=RMSNorm.of(hf, "model.norm"),
        )

    def params(self) -> Tree:
        return super().params() | {
            "fc": Linear.of("model.fc").replicated(self.hidden_size, len(self.tapped_layers) * self.target_width),
            "summary_norm": self.summary_norm.params(),
            "norm": self.norm.params(),
        }

    def summarise(self, weights: Tree, hidden: Rows, taps: Sequence[Rows], context: LayerContext) -> Summaries:
        joined = context.linear(weights["fc"], jnp.concatenate(taps, axis=1))
        return self.summary_norm(weights["summary_norm"], joined, context)

    def follow(self, weights: Tree, rows: Rows, summaries: Summaries, context: LayerContext) -> None:
        only_caching = replace(self.layers, layers=tuple(map(OnlyCaching, self.layers.layers)))
        only_caching(weights["layers"], summaries, context)

    def block_after(self, ids: Array) -> Array:
        return jnp.pad(ids[:, None], [(0, 0), (0, self.block_size - 1)], constant_values=self.mask_id).ravel()

    def advance(self, weights: Tree, rows: Rows, summaries: Summaries, context: LayerContext) -> tuple[Rows, Summaries]:
        """Leaves out each block's first position, since a mask predicts the token in its own place."""
        x = self.norm(weights["norm"], self.layers(weights["layers"], rows, context), context)
        return x.reshape(-1, self.block_size, x.shape[1])[:, 1:].reshape(-1, x.shape[1]), summaries


@dataclass(frozen=True)
class OnlyCaching(Block):
    """Has a layer cache the keys and values of its input as it is, with no norm, and passes that input on."""

    layer: Block

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        [attention] = self.layer.find(Attention)
        attention(weights["attention"], x, context)
        return x
