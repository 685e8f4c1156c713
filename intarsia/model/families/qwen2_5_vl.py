"""Builds Qwen2.5-VL, in whose tower most layers attend within windows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array

from intarsia.model.blocks.layer import PreNormLayer
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.mlp import MLP, GatedMLP
from intarsia.model.blocks.norm import RMSNorm
from intarsia.model.blocks.rope import Rope
from intarsia.model.context import LayerContext
from intarsia.model.families.qwen import qwen2
from intarsia.model.families.qwen_video import Qwen2Video
from intarsia.model.families.qwen_vision import NORM_EPS, QwenVision, tower_attention
from intarsia.model.modalities.context import Groups, TowerContext
from intarsia.model.modalities.vision import ProcessedImage
from intarsia.model.params import Tree
from intarsia.model.spec import ModelSpec
from intarsia.model.stack import Stack
from intarsia.ops.attention.kernel import AttentionKernel

_MAX_ASPECT = 400  # The processor allows 200, and the rest is room for its rounding.
_DEFAULT_MROPE_SECTION = (16, 24, 24)


def qwen2_5_vl(hf: Any) -> ModelSpec:
    tower = hf.vision_config
    merged_width = tower.hidden_size * tower.spatial_merge_size**2
    window = tower.window_size // tower.spatial_merge_size // tower.patch_size
    windows = [None if index in tower.fullatt_block_indexes else window for index in range(tower.depth)]
    merge_in = Linear.of("vision.merger.mlp.0", bias=True)
    merge_out = Linear.of("vision.merger.mlp.2", bias=True)
    vision = WindowedVision(
        **QwenVision.fields_of(hf),
        window=window,
        blocks=Stack(tuple(_tower_layer(tower, own) for own in windows), "vision.blocks.{}."),
        merger_norm=RMSNorm("vision.merger.ln_q", tower.hidden_size, NORM_EPS),
        merger=MLP(merged_width, merged_width, "gelu", merge_in, merge_out, output_size=hf.text_config.hidden_size),
    )
    hf.text_config.rope_parameters.setdefault("mrope_section", _DEFAULT_MROPE_SECTION)
    video = Qwen2Video.of(hf, vision, tokens_per_second=tower.tokens_per_second)
    return qwen2(hf.text_config).with_vision(vision, hf.tie_word_embeddings, video)


def _tower_layer(hf: Any, window: int | None) -> PreNormLayer:
    attention_norm = RMSNorm("norm1", hf.hidden_size, NORM_EPS)
    mlp_norm = RMSNorm("norm2", hf.hidden_size, NORM_EPS)
    return PreNormLayer(attention_norm, tower_attention(hf, window), mlp_norm, GatedMLP.of(hf, bias=True))


@dataclass(frozen=True)
class WindowedVision(QwenVision):
    """Qwen2.5-VL's vision, in whose calls the patches lie window by window."""

    window: int  # A window has this many rows along its edge.
    blocks: Stack
    merger_norm: RMSNorm
    merger: MLP

    def params(self) -> Tree:
        return super().params() | {"patches": self.patch_embedding(bias=False)}

    def __call__(self, weights: Tree, x: Array, context: LayerContext) -> Array:
        assert isinstance(context, TowerContext) and context.live is not None
        x = context.run(self.blocks, weights["blocks"], context.linear(weights["patches"], x))
        x = self.merger_norm(weights["merger_norm"], x, context).reshape(len(x) // self.merge**2, -1)
        return self.merger(weights["merger"], x, replace(context, live=context.live // self.merge**2))

    def context(self, kernel: AttentionKernel, patches: Array, *more: Array) -> TowerContext:
        positions, window_lengths = more
        live = window_lengths.sum()
        groups = {
            None: Groups(live[None], len(patches)),
            self.window: Groups(window_lengths, (self.window * self.merge) ** 2),
        }
        tables = {rope: rope.table(positions) for rope in self.find(Rope)}
        return TowerContext(kernel=kernel, groups=groups, live=live, rotary_tables=tables)

    def input_specs(self, bucket: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Returns the shapes of Qwen's inputs, and last that of the count of patches in each window."""
        return *super().input_specs(bucket), jax.ShapeDtypeStruct((self._max_windows(bucket),), np.int32)

    def to_calls(self, processed: Mapping[str, Any], buckets: tuple[int, ...]) -> ProcessedImage:
        pixels, layout = self.read_processed(processed)
        rows = len(pixels)
        window_y, window_x = layout.positions[:, 1:].T // self.window
        window_of_row = window_y * layout.grid[2] + window_x
        by_window = np.argsort(window_of_row, kind="stable")
        window_lengths = np.unique(window_of_row, return_counts=True)[1] * self.merge**2
        contents = pixels[by_window], self.patch_positions(layout)[by_window], window_lengths
        bucket, call = self.padded_call(contents, rows, buckets)
        return ProcessedImage(bucket, [call], rows, rows * self.merge**2, np.argsort(by_window), layout)

    def _max_windows(self, bucket: int) -> int:
        """Returns the most windows over all the shapes that a picture of at most this many rows may have."""
        counts = []
        for height in range(1, int(bucket**0.5) + 1):
            if bucket // (height + 1) <= _MAX_ASPECT * height:
                width = bucket // height
                counts.append(-(-height // self.window) * -(-width // self.window))
        return max(counts)
