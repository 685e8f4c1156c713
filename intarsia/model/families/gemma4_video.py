"""Describes Gemma 4's videos. Each frame stands as a small picture does, after its time."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from intarsia.model.modalities.grid import GridVision
from intarsia.model.modalities.video import (
    Indices,
    Options,
    Size,
    Timeline,
    Video,
    VideoLayout,
    as_clock,
    at_even_steps,
)
from intarsia.model.modalities.vision import ImageItem, ProcessedImage


@dataclass(frozen=True)
class Gemma4Video(Video):
    vision: GridVision

    defaults: ClassVar[Options] = {
        "do_sample_frames": True,
        "num_frames": 32,
        "max_soft_tokens": 70,
        "resample": Image.Resampling.BICUBIC,
        "image_mean": 0,
        "image_std": 1,
    }

    def sample(self, timeline: Timeline, options: Options) -> Indices:
        """Takes all the frames of a video that has fewer than `num_frames`, which transformers would refuse."""
        count = options.get("num_frames") or max(int(timeline.frames / timeline.fps * options["fps"]), 1)
        return at_even_steps(timeline.frames, min(count, timeline.frames))

    def resizes(self, size: Size, frames: int, options: Options, max_rows: int) -> list[Size]:
        """Scales a frame up or down to the most whole rows that `max_soft_tokens` allows."""
        most = min(options["max_soft_tokens"], max_rows)
        scale = math.sqrt(most * self.row_edge**2 / math.prod(size))
        down, across = (min(max(math.floor(scale * length / self.row_edge), 1), most) for length in size)
        return [(down * self.row_edge, across * self.row_edge)]

    def to_call(self, frames: UInt8[np.ndarray, "1 height width 3"], buckets: tuple[int, ...]) -> ProcessedImage:
        pixels = self.pixels_by_row(frames)
        grid = 1, frames.shape[1] // self.patch, frames.shape[2] // self.patch
        return self.vision.in_one_call(pixels, self.vision.whole_layout(grid, len(pixels)), buckets)

    def expand(self, layout: VideoLayout) -> list[ImageItem]:
        items: list[ImageItem] = []
        for frame, rows in layout.rows_by_frame().items():
            items += [" ", f"{as_clock(layout.seconds_at(frame))} ", self.vision.start_id, rows, self.vision.end_id]
        return items[1:]
