"""Holds what Qwen's vision models share: the processor, a rope of two axes in the tower, and one of three after it."""

import math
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
from intarsia.model.modalities.grid import GridVision
from intarsia.model.modalities.vision import ImageItem, Layout

NORM_EPS = 1e-6
_MIN_ROWS = 64
_MAX_ROWS = 16384  # The published processors allow this many.
# The bounds on a picture's area have two names each.
_AREA_BOUNDS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


def tower_attention(hf: Any, window: int | None = None) -> Attention:
    head_dim = hf.hidden_size // hf.num_heads
    theta = (getattr(hf, "rope_parameters", None) or {}).get("rope_theta", 1e4)
    qkv = Linear.of("attn.qkv", bias=True)
    out = Linear.of("attn.proj", bias=True)
    rope = AxialRope(head_dim, theta)
    return Attention(hf.hidden_size, hf.num_heads, hf.num_heads, head_dim, qkv, out, rope=rope, window=window)


def area_bounds(options: Mapping[str, Any]) -> dict[str, int]:
    """Reads the bounds on a picture's area, under the names that `size` has for them. Those beside `size` win."""
    size = dict(options.get("size") or {})
    if size.keys() - {*_AREA_BOUNDS, *_AREA_BOUNDS.values()}:
        raise ValueError("size may have only shortest_edge and longest_edge, which count all of a picture's pixels")
    named = [*size.items(), *((name, options.get(name)) for name in _AREA_BOUNDS)]
    return {_AREA_BOUNDS.get(name, name): pixels for name, pixels in named if pixels is not None}


@dataclass(frozen=True)
class AxialRope(Rope):
    """A rope in which half of the frequencies follow y, and the same ones again follow x."""

    def table(self, positions: Int[Array, "patches 2"]) -> Float[Array, "2 patches head_dim/2"]:
        of_one_axis = Rope(self.head_dim // 2, self.rope_theta)
        return jnp.concatenate([of_one_axis.table(positions[:, axis, None]) for axis in (0, 1)], 2)


@dataclass(frozen=True)
class QwenVision(GridVision):
    width: int
    frames: int  # The processor repeats a picture this often.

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
        """Returns the shapes of the patches, and of the y and x of each."""
        patches = bucket * self.merge**2
        return (
            jax.ShapeDtypeStruct((patches, 3, self.frames * self.patch**2), np.uint8),
            jax.ShapeDtypeStruct((patches, 2), np.int32),
        )

    def rows_allowed_by(self, options: Mapping[str, Any]) -> int:
        pixels = max(area_bounds(options).values(), default=0)
        return min(math.ceil(pixels / (self.merge * self.patch) ** 2), _MAX_ROWS)

    def with_defaults(self, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """Lets each of a request's two bounds on the area win over the engine's, however either spells it."""
        merged = {name: value for name, value in {**defaults, **given}.items() if name not in _AREA_BOUNDS}
        return merged | {"size": area_bounds(defaults) | area_bounds(given)}

    def processor_options(self, processor: Any, given: Mapping[str, Any], buckets: tuple[int, ...]) -> dict[str, Any]:
        size = dict(processor.size) | given["size"]
        most = buckets[-1] * (self.merge * self.patch) ** 2
        return {**given, "size": {bound: min(size[bound], most) for bound in _AREA_BOUNDS.values()}}

    def processed_pixels(self, options: Mapping[str, Any], size: tuple[int, int], buckets: tuple[int, ...]) -> int:
        bounds = options["size"]
        pixels = math.prod(size)
        if options["do_resize"]:
            pixels = max(min(pixels, bounds["longest_edge"]), bounds["shortest_edge"])
        return int(pixels) * self.frames

    def read_processed(self, processed: Mapping[str, Any]) -> tuple[np.ndarray, Layout]:
        """Returns each row's pixels, and the layout."""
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
