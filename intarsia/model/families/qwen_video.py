"""Describes the videos of Qwen's vision models, whose towers take frames in pairs.

Qwen2-VL and Qwen2.5-VL tell the time by a row's rotary position. Qwen3-VL and Qwen3.5 write it before each pair.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image

from intarsia.model.families.qwen_vision import QwenVision, area_bounds
from intarsia.model.modalities.video import Indices, Options, Size, Timeline, Video, VideoLayout, at_even_steps
from intarsia.model.modalities.vision import Grid, ImageItem, ProcessedImage

_SHARED_DEFAULTS = {"min_frames": 4, "max_frames": 768, "resample": Image.Resampling.BICUBIC}
# With `cap_pixels_per_frame`, a frame may still have this multiple of the least pixels.
_LEAST_CAP = 1.05
_SHARE_OF_VIDEO_TOKENS = 0.9


@dataclass(frozen=True)
class QwenVideo(Video):
    vision: QwenVision

    @classmethod
    def of(cls, hf: Any, vision: QwenVision, **more: Any) -> Self:
        return cls(vision.hidden_size, hf.video_token_id, vision, vision.patch, vision.merge, vision.frames, **more)

    def with_options(self, options: Options, given: Options) -> dict[str, Any]:
        """Lets each given bound on the area win over the earlier one, however it is spelled."""
        return super().with_options(options, given) | {"size": options["size"] | area_bounds(given)}

    def grid_of_embeddings(self, frames: int, rows_per_frame: int) -> Grid:
        raise ValueError("is embeddings without their grid; send a dict with video_embeds and video_grid_thw")

    def to_call(self, frames: UInt8[np.ndarray, "at_once height width 3"], buckets: tuple[int, ...]) -> ProcessedImage:
        grid = 1, frames.shape[1] // self.patch, frames.shape[2] // self.patch
        return self.vision.to_calls({"pixel_values": self.pixels_by_row(frames), "image_grid_thw": [grid]}, buckets)

    def fitted(self, size: Size, frames: int, least: float, most: float) -> Size:
        """Rounds a frame's edges to whole rows, and scales it to keep the pixels of `frames` such frames in bounds."""
        edge = self.row_edge
        rows = [round(length / edge) for length in size]
        rounded_pixels = frames * math.prod(rows) * edge**2
        pixels = frames * math.prod(size)
        if rounded_pixels > most:
            rows = [max(math.floor(length / math.sqrt(pixels / most) / edge), 1) for length in size]
        elif rounded_pixels < least:
            rows = [math.ceil(length * math.sqrt(least / pixels) / edge) for length in size]
        return max(rows[0], 1) * edge, max(rows[1], 1) * edge


@dataclass(frozen=True)
class Qwen2Video(QwenVideo):
    """The rows are one run, and the bounds on the pixels are for each frame."""

    tokens_per_second: float | None = None  # Qwen2-VL has no such rate, and counts each pair of frames as one.

    defaults: ClassVar[Options] = _SHARED_DEFAULTS | {
        "do_sample_frames": False,
        "size": {"shortest_edge": 128 * 28**2, "longest_edge": 768 * 28**2},
        "max_video_tokens": 128_000,
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
    }
    assumed_fps = 24

    @property
    def ids_around_placeholder(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (self.vision.start_id,), (self.vision.end_id,)

    def sample(self, timeline: Timeline, options: Options) -> Indices:
        pair = self.frames_at_once
        count = timeline.frames
        if options.get("num_frames"):
            count = max(round(options["num_frames"] / pair), 1) * pair
        elif options.get("fps"):
            wanted = max(timeline.frames / timeline.fps * options["fps"], options["min_frames"])
            count = max(int(min(wanted, options["max_frames"], timeline.frames) // pair), 1) * pair
        return at_even_steps(timeline.frames, min(count, timeline.frames))

    def resizes(self, size: Size, frames: int, options: Options, max_rows: int) -> list[Size]:
        least = options["size"]["shortest_edge"]
        most = options["size"]["longest_edge"]
        if options.get("cap_pixels_per_frame"):
            of_video = int(options["max_video_tokens"] * self.row_edge**2 * _SHARE_OF_VIDEO_TOKENS)
            most = max(min(most, of_video * self.frames_at_once // frames), int(least * _LEAST_CAP))
        of_tower = max_rows * self.row_edge**2
        return [self.fitted(size, 1, min(least, of_tower), min(most, of_tower))]

    def expand(self, layout: VideoLayout) -> list[ImageItem]:
        return list(layout.rows_by_frame().values())

    def rotary(self, layout: VideoLayout, rows: Indices) -> tuple[Int[np.ndarray, "rows 3"], int]:
        """Counts every frame's positions from the video's start, so only the last frame takes any room."""
        positions = layout.positions[rows]
        frame = int(positions[0, 0])
        positions[:, 0] = self._time_position(layout, frame)
        if frame < layout.positions[:, 0].max():
            return positions, 0
        frames, down, across = self.rows_shape(layout.grid)
        return positions, max(self._time_position(layout, frames - 1) + 1, down, across)

    def _time_position(self, layout: VideoLayout, frame: int) -> int:
        if self.tokens_per_second is None:
            return frame
        if layout.second_per_grid is None and layout.timestamps is not None:
            return int(self.tokens_per_second * (layout.seconds_at(frame) - layout.seconds_at(0)))
        # transformers multiplies in float32, which decides on which side of a whole number the product falls.
        step = np.float32(self.tokens_per_second) * np.float32(layout.second_per_grid or 1)
        return int(np.float32(frame) * step)


@dataclass(frozen=True)
class Qwen3Video(QwenVideo):
    """Each pair of frames stands as a picture does, and the bounds on the pixels are for the whole video."""

    defaults: ClassVar[Options] = _SHARED_DEFAULTS | {
        "do_sample_frames": True,
        "fps": 2,
        "size": {"shortest_edge": 128 * 32**2, "longest_edge": 768 * 32**2},
        "max_video_tokens": 768,
        "image_mean": 0.5,
        "image_std": 0.5,
    }

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        """Returns the start and the end too, since each pair of frames gets its own in their place."""
        return self.vision.start_id, self.token_id, self.vision.end_id

    def sample(self, timeline: Timeline, options: Options) -> Indices:
        count = options.get("num_frames")
        if not count:
            wanted = max(int(timeline.frames / timeline.fps * options["fps"]), options["min_frames"])
            count = min(wanted, options["max_frames"], timeline.frames)
        return np.linspace(0, timeline.frames - 1, count).round().astype(int)

    def resizes(self, size: Size, frames: int, options: Options, max_rows: int) -> list[Size]:
        least = options["size"]["shortest_edge"]
        most = options["size"]["longest_edge"]
        if options.get("cap_pixels_per_frame"):
            of_frame = min(options["max_video_tokens"] * self.row_edge**2, most // frames)
            most = max(of_frame, int(least * _LEAST_CAP)) * frames
        if min(size) < self.row_edge:
            scale = self.row_edge / min(size)
            size = int(size[0] * scale), int(size[1] * scale)
        frames += -frames % self.frames_at_once
        of_tower = frames * max_rows * self.row_edge**2
        return [self.fitted(size, frames, min(least, of_tower), min(most, of_tower))]

    def expand(self, layout: VideoLayout) -> list[ImageItem]:
        items: list[ImageItem] = []
        for frame, rows in layout.rows_by_frame().items():
            items += [f"<{layout.seconds_at(frame):.1f} seconds>", self.vision.start_id, rows, self.vision.end_id]
        return items

    def rotary(self, layout: VideoLayout, rows: Indices) -> tuple[Int[np.ndarray, "rows 3"], int]:
        positions = layout.positions[rows]
        positions[:, 0] = 0
        return positions, max(self.rows_shape(layout.grid)[1:])
