"""Holds the frames that a sender has decoded already, and works out their times."""

import hashlib
import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from intarsia.model.modalities.video import Indices, Timeline
from intarsia.serving.inputs.multimodal.images import pictures
from intarsia.serving.inputs.multimodal.video.files import MAX_FRAME_PIXELS
from intarsia.serving.inputs.tensors.conversion import decode_base64, to_array
from intarsia.serving.thread_pools.sized import with_pauses
from intarsia.serving.types.errors import InputError

_JPEG_URL = "data:video/jpeg;base64,"
_MOST_FRAMES = 2**16
_LATEST_SECOND = 10**7


class Picked(NamedTuple):
    """Says which frames of a source the model is to see, and when each of them is."""

    indices: Indices
    seconds: Float[np.ndarray, " frames"]
    duration: float
    fps: float | None  # The picked frames have this rate, if they count as evenly spaced.

    @classmethod
    def on(cls, timeline: Timeline, steps: Indices, indices: Indices | None = None) -> "Picked":
        """Describes the frames at these steps of a timeline. `indices` are theirs in a source that has only some."""
        fps = len(steps) / timeline.frames * timeline.fps
        return cls(steps if indices is None else indices, steps / timeline.fps, timeline.duration, fps)


@dataclass(frozen=True)
class Frames:
    """Each frame is a PIL image, an array of pixels, or the base64 of a picture's file."""

    frames: Sequence[Any]
    metadata: Mapping[str, Any]

    def digest(self, field: str) -> bytes:
        digest = hashlib.sha256(ascii(sorted(self.metadata.items())).encode())
        for index, frame in enumerate(with_pauses(self.frames)):
            if isinstance(frame, str):
                digest.update(f"{frame},".encode(errors="replace"))
            else:
                picture = self._picture(index, field)
                digest.update(ascii(picture.size).encode() + picture.tobytes())
        return digest.digest()

    def pixels(self, field: str) -> int:
        """Counts the pixels of a frame, and refuses frames that differ in size or are too large."""
        sizes = {self._opened(index, field).size for index in with_pauses(range(len(self.frames)))}
        if len(sizes) > 1:
            first, second, *_ = sorted(sizes)
            raise InputError(f"{field} has frames of different sizes, such as {first} and {second}.", field)
        pixels = math.prod(sizes.pop())
        if pixels > MAX_FRAME_PIXELS:
            raise InputError(f"{field} has frames of over {MAX_FRAME_PIXELS} pixels.", field)
        return pixels

    def pictures(self, indices: Indices, field: str) -> Generator[Image.Image, None, None]:
        return (self._picture(index, field) for index in with_pauses(indices.tolist()))

    def timeline(self, fps: float) -> Timeline:
        last = max([*self.metadata.get("frames_indices", ()), len(self.frames) - 1])
        total = self.metadata.get("total_num_frames", last + 1)
        return Timeline(total, fps, self.metadata.get("duration", total / fps))

    def all_of_them(self, fps: float | None, field: str) -> Picked:
        """Gives every frame its time. `fps` is the rate that `frames_indices` count by."""
        count = len(self.frames)
        indices = np.arange(count)
        if "timestamps" in self.metadata:
            seconds = check_times(np.array(self.metadata["timestamps"], float), count, f"{field}'s timestamps", field)
            return Picked(indices, seconds, self.metadata.get("duration", seconds[-1]), fps=None)
        if fps is None:
            raise InputError(
                f"{field} is frames without their times, which this model reads; give (frames, seconds), or "
                "(frames, {'fps': rate}).",
                field,
            )
        timeline = self.timeline(fps)
        if "frames_indices" not in self.metadata and timeline.frames != count:
            raise InputError(f"{field} has {count} of {timeline.frames} frames, and so needs frames_indices.", field)
        steps = np.array(self.metadata.get("frames_indices", indices))
        check_times(steps / fps, count, f"{field}'s frames_indices", field)
        for duration in (timeline.duration, timeline.frames / fps):
            check_times(np.array([duration]), 1, f"{field}'s duration", field)
        return Picked.on(timeline, steps, indices)

    def _opened(self, index: int, field: str) -> Image.Image:
        frame = self.frames[index]
        field = f"Frame {index} of {field}"
        if isinstance(frame, Image.Image):
            return frame
        if isinstance(frame, str):
            return pictures.from_file(decode_base64(frame, field, "a picture"), field)
        return pictures.from_array(to_array(frame, field), field)

    def _picture(self, index: int, field: str) -> Image.Image:
        return pictures.to_rgb(self._opened(index, field), f"Frame {index} of {field}")


def frames_in_url(url: str) -> list[str] | None:
    """Returns the base64 of each frame in vLLM's URL for a sequence of pictures, or None for any other URL."""
    if url[: len(_JPEG_URL)].lower() != _JPEG_URL:
        return None
    return url[len(_JPEG_URL) :].rstrip().removesuffix(",").split(",", _MOST_FRAMES)


def check_count(frames: Sequence[Any], field: str) -> None:
    if not 0 < len(frames) <= _MOST_FRAMES:
        raise InputError(f"{field} must have from 1 to {_MOST_FRAMES} frames.", field)


def check_times(seconds: np.ndarray, count: int, subject: str, field: str) -> Float[np.ndarray, " count"]:
    if seconds.shape != (count,):
        raise InputError(f"{subject} must have one entry for each of {count} frames, got {seconds.size}.", field)
    if not ((seconds >= 0) & (seconds <= _LATEST_SECOND)).all() or (np.diff(seconds) < 0).any():
        raise InputError(f"{subject} must be in order, and from 0 to {_LATEST_SECOND} seconds.", field)
    return seconds
