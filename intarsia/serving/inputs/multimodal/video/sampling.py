"""Picks a video's frames.

As in vLLM, `media_io_kwargs` thin a file out first, and the processor samples only a video that they have left whole.
"""

import hashlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from intarsia.model.modalities.video import Indices, Timeline, Video
from intarsia.serving.inputs.multimodal.video.frames import Frames, Picked
from intarsia.serving.types.errors import InputError

_VLLM_FRAMES = 32  # vLLM takes this many. Here that applies only if the processor would take every frame.
_MOST_FRAMES = 2**21


class VideoOptions(NamedTuple):
    io: Mapping[str, Any]  # These are the media_io_kwargs.
    given: Mapping[str, Any]  # These are the mm_processor_kwargs.
    processor: Mapping[str, Any]  # These are the processor's own options, with the given ones over them.

    @property
    def key(self) -> bytes:
        return hashlib.sha256(ascii([sorted(some.items()) for some in self]).encode()).digest()


def pick_from_file(video: Video, timeline: Timeline, options: VideoOptions) -> Picked:
    limits = {name: value for name, value in options.io.items() if name in ("num_frames", "fps")}
    is_asked = options.given.keys() & {"num_frames", "fps"}
    samples = options.given.get("do_sample_frames", is_asked or options.processor["do_sample_frames"])
    if not (samples or limits or "do_sample_frames" in options.given):
        limits = {"num_frames": _VLLM_FRAMES}

    count = timeline.frames
    if limits.get("num_frames", -1) > 0:
        count = min(count, limits["num_frames"])
    if limits.get("fps", -1) > 0:
        count = min(count, max(math.floor(timeline.duration * limits["fps"]), 1))
    if count == timeline.frames and samples:
        return Picked.on(timeline, _sampled(video, timeline, options))
    return Picked.on(timeline, from_first_to_last(timeline.frames, count))


def pick_from_frames(video: Video, frames: Frames, options: VideoOptions, field: str) -> Picked:
    """Takes all the frames, unless `do_sample_frames` is asked for."""
    fps = frames.metadata.get("fps") or options.given.get("fps") or video.assumed_fps
    picked = frames.all_of_them(fps, field)
    if not options.given.get("do_sample_frames", frames.metadata.get("do_sample_frames")):
        return picked
    timeline = frames.timeline(frames.metadata["fps"]) if "fps" in frames.metadata else None
    if timeline is None or timeline.frames != len(picked.indices) or picked.fps is None:
        raise InputError(f"do_sample_frames needs all the frames of a video and their fps, which {field} lacks.", field)
    return Picked.on(timeline, _sampled(video, timeline, options))


def at_most(picked: Picked, count: int) -> Picked:
    """Thins frames out evenly. A count of -1 keeps them all."""
    if not 0 < count < len(picked.indices):
        return picked
    kept = from_first_to_last(len(picked.indices), count)
    fps = picked.fps and picked.fps * count / len(picked.indices)
    return Picked(picked.indices[kept], picked.seconds[kept], picked.duration, fps)


def from_first_to_last(total: int, count: int) -> Indices:
    return np.linspace(0, total - 1, count, dtype=int)


def _sampled(video: Video, timeline: Timeline, options: VideoOptions) -> Indices:
    if options.processor.get("num_frames", 0) > _MOST_FRAMES:
        raise InputError(f"num_frames must be at most {_MOST_FRAMES}.", "mm_processor_kwargs")
    return video.sample(timeline, options.processor)
