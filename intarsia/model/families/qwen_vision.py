"""Qwen2.5-VL: pictures keep their shape, most layers attend within windows, and rows have positions on three axes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from intarsia.model.activations import ACTIVATIONS
from intarsia.model.config import DecoderConfig
from intarsia.model.families.qwen import qwen2
from intarsia.model.rope import Rope, rotate
from intarsia.model.vision import vit
from intarsia.model.vision.base import Cut, Grid, Layout, Segment, Vision
from intarsia.ops.backend import Backend

_SMALLEST_BUCKET, _MOST_ROWS = 64, 16384  # the latter is what the published processors allow
_MOST_ELONGATED = 400  # the processor's 200, and room for its rounding


def qwen2_5_vl(hf: Any) -> DecoderConfig:
    of = hf.vision_config
    vision = QwenVision(
        vit.Vit(of.hidden_size, of.intermediate_size, of.num_heads, of.depth, of.patch_size, of.hidden_act, 1e-6),
        hf.text_config.hidden_size,
        hf.image_token_id,
        tile_rows=0,
        marks=(hf.vision_start_token_id, hf.vision_end_token_id),
        frames=of.temporal_patch_size,
        merge=of.spatial_merge_size,
        window=of.window_size // of.spatial_merge_size // of.patch_size,
        full_layers=tuple(of.fullatt_block_indexes),
        rope=Rope((getattr(of, "rope_parameters", None) or {}).get("rope_theta", 1e4)),
    )
    decoder = qwen2(hf.text_config)
    ropes = tuple(replace(rope, mrope_section=rope.mrope_section or (16, 24, 24)) for rope in decoder.ropes)
    return replace(decoder, ropes=ropes, vision=vision, tied_head=hf.tie_word_embeddings)


@dataclass(frozen=True)
class QwenVision(Vision):
    """The grid counts patches, and a row is `merge` x `merge` of them."""

    marks: tuple[int, int]
    frames: int
    merge: int
    window: int  # rows along its edge
    full_layers: tuple[int, ...]
    rope: Rope

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        return self.marks[0], self.token_id, self.marks[1]

    def sources(self) -> vit.Tree:
        def stacked(names: list[str], *shape: int, bias: bool = True) -> vit.Tree:
            return vit.module(
                [f"vision.blocks.{{layer}}.{n}" for n in names], *shape, bias=bias, layers=self.vit.layers
            )

        width, patch, merged = self.vit.width, self.vit.patch, self.vit.width * self.merge**2
        return {
            "patches": vit.module("vision.patch_embed.proj", width, 3, self.frames, patch, patch, bias=False),
            "layers": {
                "attention_norm": stacked(["norm1"], width, bias=False),
                "qkv": stacked(["attn.qkv"], 3 * width, width),
                "out": stacked(["attn.proj"], width, width),
                "mlp_norm": stacked(["norm2"], width, bias=False),
                "up": stacked(["mlp.gate_proj", "mlp.up_proj"], self.vit.inner, width),
                "down": stacked(["mlp.down_proj"], width, self.vit.inner),
            },
            "final_norm": vit.module("vision.merger.ln_q", width, bias=False),
            "merge_in": vit.module("vision.merger.mlp.0", merged, merged),
            "merge_out": vit.module("vision.merger.mlp.2", self.hidden_size, merged),
        }

    def encode(self, backend: Backend, weights: vit.Tree, patches: Array, *more: Array) -> Array:
        places, windows = more
        live, is_full = windows.sum(), jnp.asarray(np.isin(np.arange(self.vit.layers), self.full_layers))
        table = jnp.concatenate([self.rope.table(places[:, axis, None], self.vit.head_dim // 2) for axis in (0, 1)], 2)
        everywhere = partial(vit.attend_within, backend, live[None], len(patches))
        in_windows = partial(vit.attend_within, backend, windows, (self.window * self.merge) ** 2)

        def attend(q: Array, k: Array, v: Array, layer: Array) -> Array:
            return lax.cond(is_full[layer], everywhere, in_windows, rotate(q, table), rotate(k, table), v)

        x = vit.run_layers(self.vit, weights["layers"], vit.project(patches, weights["patches"], live), attend, live)
        x, rows = (
            vit.norm(self.vit, x, weights["final_norm"]).reshape(len(x) // self.merge**2, -1),
            live // self.merge**2,
        )
        return vit.project(ACTIVATIONS["gelu"](vit.project(x, weights["merge_in"], rows)), weights["merge_out"], rows)

    def buckets(self, most_rows: int) -> tuple[int, ...]:
        top = min(most_rows, _MOST_ROWS)
        return (*(size for power in range(9) if (size := _SMALLEST_BUCKET << power) < top), top)

    def input_specs(self, bucket: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The patches, window by window; the y and x of each; and how many are in each window."""
        patches, pixels = bucket * self.merge**2, self.frames * self.vit.patch**2
        shapes = ((h, bucket // h) for h in range(1, bucket + 1) if bucket // (h + 1) <= _MOST_ELONGATED * h)
        windows = max(-(-h // self.window) * -(-w // self.window) for h, w in shapes if h <= w)
        specs = ((patches, 3, pixels), np.uint8), ((patches, 2), np.int32), ((windows,), np.int32)
        return tuple(jax.ShapeDtypeStruct(*spec) for spec in specs)

    def processor_options(self, processor: Any, given: Mapping[str, Any], buckets: tuple[int, ...]) -> dict[str, Any]:
        options = dict(given)
        size = dict(processor.size) | options.get("size", {})
        least, most = options.pop("min_pixels", size["shortest_edge"]), options.pop("max_pixels", size["longest_edge"])
        most = min(most, buckets[-1] * (self.merge * self.vit.patch) ** 2)
        return options | {"size": {"shortest_edge": min(least, most), "longest_edge": most}}

    def cut(self, processed: Mapping[str, Any], buckets: tuple[int, ...]) -> Cut:
        _, height, width = map(int, processed["image_grid_thw"][0])
        rows = height * width // self.merge**2
        if rows > buckets[-1]:
            raise ValueError(f"makes {rows} rows; the largest that the tower was compiled for is {buckets[-1]}")
        bucket, layout = min(size for size in buckets if size >= rows), self.whole_layout((1, height, width), rows)
        window = layout.positions[:, 1] // self.window * width + layout.positions[:, 2] // self.window
        by_window = np.argsort(window, kind="stable")
        inputs: tuple[np.ndarray, ...] = (
            np.asarray(processed["pixel_values"], np.uint8).reshape(rows, -1)[by_window],
            layout.positions[by_window, None, 1:] * self.merge + np.array(list(np.ndindex(self.merge, self.merge))),
            np.unique(window, return_counts=True)[1] * self.merge**2,
        )
        call = tuple(np.zeros(spec.shape, spec.dtype) for spec in self.input_specs(bucket))
        for padded, content in zip(call, inputs, strict=True):
            padded.reshape(-1)[: content.size] = content.ravel()
        return Cut(bucket, [call], rows, height * width, np.argsort(by_window), layout)

    def rows_in(self, grid: Grid) -> int:
        return (grid[1] // self.merge) * (grid[2] // self.merge)

    def whole_layout(self, grid: Grid | None, rows: int) -> Layout:
        if grid is None:
            raise ValueError("is embeddings without their grid; send a dict of image_embeds and image_grid_thw")
        self.check_whole(grid, rows)
        y, x = np.divmod(np.arange(rows, dtype=np.int32), grid[2] // self.merge)
        return Layout(grid, np.stack([0 * y, y, x], 1))

    def surround(self, layout: Layout) -> list[Segment]:
        bounds = 1, layout.grid[1] // self.merge, layout.grid[2] // self.merge
        if (layout.positions < 0).any() or (layout.positions >= bounds).any():
            raise ValueError(f"has image_positions outside its grid; expected values from 0 to below {bounds}")
        return super().surround(layout)

    def rotary(self, layout: Layout) -> tuple[Int[np.ndarray, "rows 3"], int]:
        return layout.positions, max(layout.grid[1:]) // self.merge
