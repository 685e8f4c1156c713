"""Builds SmolVLM2, which is Idefics3 with videos. Each frame is one tile, after a line that gives its time."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, ClassVar

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from intarsia.model.families.idefics3 import Idefics3Vision, as_whole_picture, idefics3
from intarsia.model.modalities.video import Indices, Options, Size, Timeline, Video, VideoLayout, as_clock
from intarsia.model.modalities.vision import UNSPLIT, ImageItem, ProcessedImage
from intarsia.model.spec import ModelSpec

_LONGEST_EDGE = 4096
_SKIPPED_SECONDS = 1  # A long video loses this much at each end.


def smolvlm(hf: Any) -> ModelSpec:
    spec = idefics3(hf)
    vision = spec.vision
    assert isinstance(vision, Idefics3Vision)
    return replace(spec, video=SmolVideo(vision.hidden_size, vision.token_id, vision, vision.vit.patch, vision.merge))


@dataclass(frozen=True)
class SmolVideo(Video):
    vision: Idefics3Vision

    defaults: ClassVar[Options] = {
        "do_sample_frames": True,
        "fps": 1,
        "num_frames": 64,
        "size": {"longest_edge": 1456},
        "resample": Image.Resampling.LANCZOS,
        "image_mean": 0.5,
        "image_std": 0.5,
    }
    placeholder_text = "<video>"

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        """Returns no ids, since the placeholder is ordinary text."""
        return ()

    def with_config(self, config: Options) -> dict[str, Any]:
        """Reads the config as transformers' chats do, which sample frames whatever `do_sample_frames` it has."""
        options = super().with_config(config) | {"do_sample_frames": True}
        if sampling := config.get("video_sampling"):
            size = config.get("size") or sampling["video_size"]
            options |= {"fps": sampling["fps"], "num_frames": sampling["max_frames"], "size": size}
        return options

    def with_options(self, options: Options, given: Options) -> dict[str, Any]:
        """Keeps an earlier count of frames beside a new rate, since here the count is a limit."""
        return {**options, **given}

    def sample(self, timeline: Timeline, options: Options) -> Indices:
        fps = options["fps"]
        most = options["num_frames"]
        count = max(min(round(fps * timeline.duration), most, timeline.frames), 1)
        first, last = 0, timeline.frames - 1
        if timeline.duration - 2 * _SKIPPED_SECONDS > most * fps:
            skipped = _SKIPPED_SECONDS * timeline.fps
            first, last = int(skipped), min(int(timeline.frames - skipped), last)
        return np.unique(np.linspace(first, last, count, dtype=int))

    def resizes(self, size: Size, frames: int, options: Options, max_rows: int) -> list[Size]:
        """Scales a frame to the longest edge, and then stretches it to the tile's square."""
        height, width = size
        aspect = width / height
        long = min(options["size"].get("longest_edge", max(size)), _LONGEST_EDGE)
        short = int(long / aspect if width >= height else long * aspect)
        short = max(short + short % 2, 1)
        tile = self.vision.vit.side * self.patch
        return [(short, long) if width >= height else (long, short), (tile, tile)]

    def to_call(self, frames: UInt8[np.ndarray, "1 height width 3"], buckets: tuple[int, ...]) -> ProcessedImage:
        return self.vision.tiles_to_calls(frames.transpose(0, 3, 1, 2), UNSPLIT)

    def expand(self, layout: VideoLayout) -> list[ImageItem]:
        from num2words import num2words  # It is imported here, since it loads all of its languages.

        rows_by_frame = layout.rows_by_frame()
        duration = layout.seconds_at(-1) if layout.duration is None else layout.duration
        items: list[ImageItem] = [
            f"You are provided the following series of {num2words(len(rows_by_frame))} frames "
            f"from a {timedelta(seconds=int(duration))} [H:MM:SS] video.\n"
        ]
        for frame, rows in rows_by_frame.items():
            items += [f"\nFrame from {as_clock(layout.seconds_at(frame))}:", *as_whole_picture(rows)]
        return [*items, "\n\n"]
