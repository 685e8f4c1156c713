"""Builds Qwen2-VL, in whose tower every layer sees the whole picture."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from intarsia.model.blocks.layer import PreNormLayer
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.mlp import MLP
from intarsia.model.blocks.norm import LayerNorm
from intarsia.model.context import LayerContext
from intarsia.model.families.qwen import qwen2
from intarsia.model.families.qwen_video import Qwen2Video
from intarsia.model.families.qwen_vision import NORM_EPS, QwenVision, tower_attention
from intarsia.model.modalities.context import TowerContext
from intarsia.model.modalities.vision import ProcessedImage
from intarsia.model.params import Tree
from intarsia.model.spec import ModelSpec
from intarsia.model.stack import Stack

_DEFAULT_MROPE_SECTION = (16, 24, 24)


def qwen2_vl(hf: Any) -> ModelSpec:
    tower = copy(hf.vision_config)
    tower.hidden_size = tower.embed_dim  # The later Qwens, whose code we share, call the tower's width so.
    merged_width = tower.hidden_size * tower.spatial_merge_size**2
    merge_in = Linear.of("vision.merger.mlp.0", bias=True)
    merge_out = Linear.of("vision.merger.mlp.2", bias=True)
    vision = Qwen2Vision(
        **QwenVision.fields_of(hf) | {"width": tower.hidden_size},
        blocks=Stack((_tower_layer(tower),) * tower.depth, "vision.blocks.{}."),
        merger_norm=LayerNorm("vision.merger.ln_q", tower.hidden_size, NORM_EPS),
        merger=MLP(merged_width, merged_width, "gelu", merge_in, merge_out, output_size=hf.text_config.hidden_size),
    )
    hf.text_config.rope_parameters.setdefault("mrope_section", _DEFAULT_MROPE_SECTION)
    return qwen2(hf.text_config).with_vision(vision, hf.tie_word_embeddings, Qwen2Video.of(hf, vision))


def _tower_layer(hf: Any) -> PreNormLayer:
    width = hf.hidden_size
    up = Linear.of("mlp.fc1", bias=True)
    down = Linear.of("mlp.fc2", bias=True)
    mlp = MLP(width, int(width * hf.mlp_ratio), hf.hidden_act, up, down)
    attention_norm = LayerNorm("norm1", width, NORM_EPS)
    mlp_norm = LayerNorm("norm2", width, NORM_EPS)
    return PreNormLayer(attention_norm, tower_attention(hf), mlp_norm, mlp)


@dataclass(frozen=True)
class Qwen2Vision(QwenVision):
    blocks: Stack
    merger_norm: LayerNorm
    merger: MLP

    def params(self) -> Tree:
        return super().params() | {"patches": self.patch_embedding(bias=False)}

    def __call__(
        self, weights: Tree, x: Float[Array, "patches pixels"], context: LayerContext
    ) -> Float[Array, "rows hidden"]:
        assert isinstance(context, TowerContext) and context.live is not None
        x = context.linear(weights["patches"], x)
        x = context.run(self.blocks, weights["blocks"], x)
        x = self.merger_norm(weights["merger_norm"], x, context)
        of_rows = replace(context, live=context.live // self.merge**2)
        return self.merger(weights["merger"], x.reshape(-1, self.merger.hidden_size), of_rows)

    def input_specs(self, bucket: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Returns the shapes of Qwen's inputs, and last that of the count of patches that are the picture's."""
        return *super().input_specs(bucket), jax.ShapeDtypeStruct((), np.int32)

    def to_calls(self, processed: Mapping[str, Any], buckets: tuple[int, ...]) -> ProcessedImage:
        return self.in_one_call(*self.read_processed(processed), buckets)
