"""Qwen2.5-VL: pictures keep their shape, most layers attend within windows, and rows have positions on three axes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from intarsia.model.blocks.attention import Attention
from intarsia.model.blocks.layer import PreNormLayer
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.mlp import MLP, GatedMLP
from intarsia.model.blocks.norm import RMSNorm
from intarsia.model.blocks.rope import Rope
from intarsia.model.context import LayerContext
from intarsia.model.families.qwen import qwen2
from intarsia.model.params import Tree
from intarsia.model.spec import ModelSpec
from intarsia.model.stack import Stack
from intarsia.model.towers.context import Groups, TowerContext
from intarsia.model.towers.vision import Grid, ImageItem, Layout, ProcessedImage, Vision
from intarsia.ops.attention.kernel import AttentionKernel

_MIN_ROWS = 64
_MAX_ROWS = 16384  # what the published processors allow
_MAX_ASPECT = 400  # the processor's 200, and room for its rounding
_NORM_EPS = 1e-6
_DEFAULT_MROPE_SECTION = (16, 24, 24)


def qwen2_5_vl(hf: Any) -> ModelSpec:
    tower = hf.vision_config
    hidden_size = hf.text_config.hidden_size
    merged_width = tower.hidden_size * tower.spatial_merge_size**2
    window = tower.window_size // tower.spatial_merge_size // tower.patch_size
    windows = [None if index in tower.fullatt_block_indexes else window for index in range(tower.depth)]
    merge_in = Linear.of("vision.merger.mlp.0", bias=True)
    merge_out = Linear.of("vision.merger.mlp.2", bias=True)
    vision = QwenVision(
        hidden_size=hidden_size,
        token_id=hf.image_token_id,
        start_id=hf.vision_start_token_id,
        end_id=hf.vision_end_token_id,
        width=tower.hidden_size,
        patch=tower.patch_size,
        frames=tower.temporal_patch_size,
        merge=tower.spatial_merge_size,
        window=window,
        blocks=Stack(tuple(_tower_layer(tower, own) for own in windows), "vision.blocks.{}."),
        merger_norm=RMSNorm("vision.merger.ln_q", tower.hidden_size, _NORM_EPS),
        merger=MLP(merged_width, merged_width, "gelu", merge_in, merge_out, output_size=hidden_size),
    )
    hf.text_config.rope_parameters.setdefault("mrope_section", _DEFAULT_MROPE_SECTION)
    return qwen2(hf.text_config).with_vision(vision, hf.tie_word_embeddings)


def _tower_layer(hf: Any, window: int | None) -> PreNormLayer:
    width = hf.hidden_size
    head_dim = width // hf.num_heads
    theta = (getattr(hf, "rope_parameters", None) or {}).get("rope_theta", 1e4)
    qkv = Linear.of("attn.qkv", bias=True)
    out = Linear.of("attn.proj", bias=True)
    rope = AxialRope(head_dim, theta)
    attention = Attention(width, hf.num_heads, hf.num_heads, head_dim, qkv, out, rope=rope, window=window)
    mlp = GatedMLP.of(hf, bias=True)
    return PreNormLayer(RMSNorm("norm1", width, _NORM_EPS), attention, RMSNorm("norm2", width, _NORM_EPS), mlp)


@dataclass(frozen=True)
class AxialRope(Rope):
    """Half of the frequencies follow y, and the same ones again follow x."""

    def table(self, positions: Int[Array, "patches 2"]) -> Float[Array, "2 patches head_dim/2"]:
        of_one_axis = Rope(self.head_dim // 2, self.rope_theta)
        return jnp.concatenate([of_one_axis.table(positions[:, axis, None]) for axis in (0, 1)], 2)


@dataclass(frozen=True)
class QwenVision(Vision):
    """The grid counts patches, and a row is `merge` x `merge` of them."""

    start_id: int
    end_id: int
    width: int
    patch: int
    frames: int
    merge: int
    window: int  # rows along its edge
    blocks: Stack
    merger_norm: RMSNorm
    merger: MLP

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        return self.start_id, self.token_id, self.end_id

    def params(self) -> Tree:
        patches = Linear.of("vision.patch_embed.proj").replicated(self.width, 3, self.frames, self.patch, self.patch)
        return super().params() | {"patches": patches}

    def __call__(self, weights: Tree, x: Array, context: LayerContext) -> Array:
        assert context.live is not None
        x = self.blocks(weights["blocks"], context.linear(weights["patches"], x), context)
        x = self.merger_norm(weights["merger_norm"], x, context).reshape(len(x) // self.merge**2, -1)
        return self.merger(weights["merger"], x, replace(context, live=context.live // self.merge**2))

    def encode(self, weights: Tree, kernel: AttentionKernel, patches: Array, *more: Array) -> Array:
        positions, window_lengths = more
        live = window_lengths.sum()
        groups = {
            None: Groups(live[None], len(patches)),
            self.window: Groups(window_lengths, (self.window * self.merge) ** 2),
        }
        tables = {rope: rope.table(positions) for rope in self.find(Rope)}
        return self(weights, patches, TowerContext(kernel=kernel, groups=groups, live=live, rotary_tables=tables))

    def buckets(self, max_rows: int) -> tuple[int, ...]:
        top = min(max_rows, _MAX_ROWS)
        doublings = (_MIN_ROWS << power for power in range(_MAX_ROWS.bit_length()))
        return (*(rows for rows in doublings if rows < top), top)

    def input_specs(self, bucket: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The patches, window by window; the y and x of each; and how many are in each window."""
        patches = bucket * self.merge**2
        return (
            jax.ShapeDtypeStruct((patches, 3, self.frames * self.patch**2), np.uint8),
            jax.ShapeDtypeStruct((patches, 2), np.int32),
            jax.ShapeDtypeStruct((self._max_windows(bucket),), np.int32),
        )

    def processor_options(self, processor: Any, given: Mapping[str, Any], buckets: tuple[int, ...]) -> dict[str, Any]:
        options = dict(given)
        size = dict(processor.size) | options.get("size", {})
        min_pixels = options.pop("min_pixels", size["shortest_edge"])
        max_pixels = options.pop("max_pixels", size["longest_edge"])
        max_pixels = min(max_pixels, buckets[-1] * (self.merge * self.patch) ** 2)
        return options | {"size": {"shortest_edge": min(min_pixels, max_pixels), "longest_edge": max_pixels}}

    def to_calls(self, processed: Mapping[str, Any], buckets: tuple[int, ...]) -> ProcessedImage:
        _, height, width = map(int, processed["image_grid_thw"][0])
        rows = height * width // self.merge**2
        if rows > buckets[-1]:
            raise ValueError(f"makes {rows} rows; the largest that the tower was compiled for is {buckets[-1]}")
        bucket = min(size for size in buckets if size >= rows)
        layout = self.whole_layout((1, height, width), rows)

        window_of_row = layout.positions[:, 1] // self.window * width + layout.positions[:, 2] // self.window
        by_window = np.argsort(window_of_row, kind="stable")
        within_row = np.array(list(np.ndindex(self.merge, self.merge)))
        inputs: tuple[np.ndarray, ...] = (
            np.asarray(processed["pixel_values"], np.uint8).reshape(rows, -1)[by_window],
            layout.positions[by_window, None, 1:] * self.merge + within_row,
            np.unique(window_of_row, return_counts=True)[1] * self.merge**2,
        )
        call = tuple(np.zeros(spec.shape, spec.dtype) for spec in self.input_specs(bucket))
        for padded, content in zip(call, inputs, strict=True):
            padded.reshape(-1)[: content.size] = content.ravel()
        return ProcessedImage(bucket, [call], rows, height * width, np.argsort(by_window), layout)

    def rows_in(self, grid: Grid) -> int:
        return (grid[1] // self.merge) * (grid[2] // self.merge)

    def whole_layout(self, grid: Grid | None, rows: int) -> Layout:
        if grid is None:
            raise ValueError("is embeddings without their grid; send a dict of image_embeds and image_grid_thw")
        self.check_whole(grid, rows)
        y, x = np.divmod(np.arange(rows, dtype=np.int32), grid[2] // self.merge)
        return Layout(grid, np.stack([np.zeros_like(y), y, x], 1))

    def expand(self, layout: Layout) -> list[ImageItem]:
        bounds = 1, layout.grid[1] // self.merge, layout.grid[2] // self.merge
        if (layout.positions < 0).any() or (layout.positions >= bounds).any():
            raise ValueError(f"has image_positions outside its grid; expected values from 0 to below {bounds}")
        return super().expand(layout)

    def rotary(self, layout: Layout) -> tuple[Int[np.ndarray, "rows 3"], int]:
        return layout.positions, max(layout.grid[1:]) // self.merge

    def _max_windows(self, bucket: int) -> int:
        """Over all the shapes that a picture of at most this many rows may have."""
        counts = []
        for height in range(1, int(bucket**0.5) + 1):
            if bucket // (height + 1) <= _MAX_ASPECT * height:
                width = bucket // height
                counts.append(-(-height // self.window) * -(-width // self.window))
        return max(counts)
