"""What Qwen's vision models share: the processor, a rope of two axes in the tower, and one of three after it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from intarsia.model.blocks.attention import Attention
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.rope import Rope
from intarsia.model.context import Projection
from intarsia.model.towers.grid import GridVision
from intarsia.model.towers.vision import ImageItem, Layout

NORM_EPS = 1e-6
_MIN_ROWS = 64
_MAX_ROWS = 16384  # what the published processors allow


def tower_attention(hf: Any, window: int | None = None) -> Attention:
    head_dim = hf.hidden_size // hf.num_heads
    theta = (getattr(hf, "rope_parameters", None) or {}).get("rope_theta", 1e4)
    qkv = Linear.of("attn.qkv", bias=True)
    out = Linear.of("attn.proj", bias=True)
    rope = AxialRope(head_dim, theta)
    return Attention(hf.hidden_size, hf.num_heads, hf.num_heads, head_dim, qkv, out, rope=rope, window=window)


@dataclass(frozen=True)
class AxialRope(Rope):
    """Half of the frequencies follow y, and the same ones again follow x."""

    def table(self, positions: Int[Array, "patches 2"]) -> Float[Array, "2 patches head_dim/2"]:
        of_one_axis = Rope(self.head_dim // 2, self.rope_theta)
        return jnp.concatenate([of_one_axis.table(positions[:, axis, None]) for axis in (0, 1)], 2)


@dataclass(frozen=True)
class QwenVision(GridVision):
    width: int
    frames: int  # the processor repeats a picture this often

    @staticmethod
    def fields_of(hf: Any) -> dict[str, Any]:
        tower = hf.vision_config
        return {
            "hidden_size": hf.text_config.hidden_size,
            "token_id": hf.image_token_id,
            "start_id": hf.vision_start_token_id,
            "end_id": hf.vision_end_token_id,
            "patch": tower.patch_size,
            "merge": tower.spatial_merge_size,
            "width": tower.hidden_size,
            "frames": tower.temporal_patch_size,
        }

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        return self.start_id, self.token_id, self.end_id

    def patch_embedding(self, bias: bool) -> Projection:
        linear = Linear.of("vision.patch_embed.proj", bias=bias)
        return linear.replicated(self.width, 3, self.frames, self.patch, self.patch)

    def buckets(self, max_rows: int) -> tuple[int, ...]:
        top = min(max_rows, _MAX_ROWS)
        doublings = (_MIN_ROWS << power for power in range(_MAX_ROWS.bit_length()))
        return (*(rows for rows in doublings if rows < top), top)

    def input_specs(self, bucket: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The patches, and the y and x of each."""
        patches = bucket * self.merge**2
        return (
            jax.ShapeDtypeStruct((patches, 3, self.frames * self.patch**2), np.uint8),
            jax.ShapeDtypeStruct((patches, 2), np.int32),
        )

    def processor_options(self, processor: Any, given: Mapping[str, Any], buckets: tuple[int, ...]) -> dict[str, Any]:
        options = dict(given)
        size = dict(processor.size) | options.get("size", {})
        min_pixels = options.pop("min_pixels", size["shortest_edge"])
        max_pixels = options.pop("max_pixels", size["longest_edge"])
        max_pixels = min(max_pixels, buckets[-1] * (self.merge * self.patch) ** 2)
        return options | {"size": {"shortest_edge": min(min_pixels, max_pixels), "longest_edge": max_pixels}}

    def read_processed(self, processed: Mapping[str, Any]) -> tuple[np.ndarray, Layout]:
        """Each row's pixels, and the layout."""
        _, height, width = map(int, processed["image_grid_thw"][0])
        rows = height * width // self.merge**2
        pixels = np.asarray(processed["pixel_values"], np.uint8).reshape(rows, -1)
        return pixels, self.whole_layout((1, height, width), rows)

    def expand(self, layout: Layout) -> list[ImageItem]:
        bounds = 1, layout.grid[1] // self.merge, layout.grid[2] // self.merge
        if (layout.positions < 0).any() or (layout.positions >= bounds).any():
            raise ValueError(f"has image_positions outside its grid; expected values from 0 to below {bounds}")
        return super().expand(layout)

    def rotary(self, layout: Layout) -> tuple[Int[np.ndarray, "rows 3"], int]:
        return layout.positions, max(layout.grid[1:]) // self.merge
