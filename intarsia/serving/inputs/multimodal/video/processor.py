"""Makes the vision tower's inputs of a video's frames, as transformers' video processor does.

That processor needs torchvision and holds all frames at their full size. Here each is resized as soon as it is decoded.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from intarsia.model.modalities.video import Size, Video, VideoLayout
from intarsia.model.towers.bucket import VISION_TOWER, Bucket
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.request.spans.encoding import EncoderInput, Encoding
from intarsia.serving.inputs.multimodal.holding import Hold, unlimited
from intarsia.serving.inputs.multimodal.images.pictures import check_size
from intarsia.serving.inputs.multimodal.images.processor import as_input_error, normalisation_of
from intarsia.serving.inputs.multimodal.video import options as kwargs
from intarsia.serving.inputs.multimodal.video.frames import Picked
from intarsia.serving.inputs.multimodal.video.resizing import resize
from intarsia.serving.inputs.multimodal.video.sampling import VideoOptions
from intarsia.serving.types.errors import InputError

_COMMON_DEFAULTS = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}


class Job(NamedTuple):
    """Says how one video is to be processed, and what that may take."""

    field: str
    options: VideoOptions
    max_rows: int
    why_limited: str
    hold: Hold = unlimited
    salt: str | None = None
    wants_scores: bool = False


class VideoProcessor:
    def __init__(
        self, video: Video, folder: Path, options: EngineConfig, limits: Limits, options_of_pictures: set[str]
    ) -> None:
        self.video = video
        self._buckets = limits.vision_buckets
        self._options_of_pictures = options_of_pictures
        self._config = _COMMON_DEFAULTS | video.with_config(kwargs.read_processor_config(folder))
        self._engine_io = kwargs.read_io_kwargs(options.media_io_kwargs)
        self._engine_kwargs = options.mm_processor_kwargs or {}

    def options(self, io: Mapping[str, Any], processor_kwargs: Any) -> VideoOptions:
        """Checks a request's mm_processor_kwargs, and joins both its sets of options with the engine's."""
        of_engine = kwargs.read_processor_kwargs(self._engine_kwargs, self._options_of_pictures)
        of_request = kwargs.read_processor_kwargs(processor_kwargs or {}, self._options_of_pictures)
        values = self.video.with_options(self.video.with_options(self._config, of_engine), of_request)
        known = {name: values[name] for name in values.keys() & kwargs.PROCESSOR_RULES.keys()}
        values = kwargs.checked(known, kwargs.PROCESSOR_RULES, "the config of the video processor", "model")
        return VideoOptions(kwargs.io_over_defaults(io, self._engine_io), of_engine | of_request, values)

    def process(
        self,
        pictures: Iterator[Image.Image],
        picked: Picked,
        job: Job,
    ) -> tuple[Encoding, VideoLayout]:
        """Resizes the picked frames. The first one shows whether they will fit, before any other is decoded."""
        video = self.video
        options, field = job.options, job.field
        first = next(pictures)
        check_size(first.size, field)
        sizes = self._sizes((first.height, first.width), len(picked.indices), options, field)
        layout = self._layout(picked, sizes[-1], job)

        resized = (_resized(picture, sizes, options.processor["resample"]) for picture in chain([first], pictures))
        shared = np.array(job.wants_scores), normalisation_of(options.processor)
        inputs: list[EncoderInput] = []
        order = []
        while frames := list(islice(resized, video.frames_at_once)):
            frames += frames[-1:] * (video.frames_at_once - len(frames))
            with as_input_error(field):
                image = video.to_call(np.stack(frames), self._buckets)
            [call] = image.calls
            job.hold(sum(array.nbytes for array in call))
            bucket = Bucket.built_in(VISION_TOWER, image.bucket)
            order.append(image.order + len(inputs) * image.rows_per_call)
            inputs.append(EncoderInput.of(bucket, (*shared, *call), image.rows_per_call, image.patches_per_call))
        return Encoding(tuple(inputs), np.concatenate(order)), layout

    def _sizes(self, size: Size, frames: int, options: VideoOptions, field: str) -> list[Size]:
        edge = self.video.row_edge
        if options.processor["do_resize"]:
            return self.video.resizes(size, frames, options.processor, self._buckets[-1])
        if size[0] % edge or size[1] % edge:
            raise InputError(f"Without do_resize, the edges of {field}'s frames must be multiples of {edge}.", field)
        return [size]

    def _layout(self, picked: Picked, size: Size, job: Job) -> VideoLayout:
        """Lays the rows out, unless they are too many. Frames that the tower takes together get their mean time."""
        video = self.video
        at_once = video.frames_at_once
        seconds = np.pad(picked.seconds, (0, -len(picked.seconds) % at_once), "edge").reshape(-1, at_once)
        grid = len(seconds), size[0] // video.patch, size[1] // video.patch
        _check_rows(math.prod(video.rows_shape(grid)), len(picked.seconds), job)
        second_per_grid = at_once / picked.fps if picked.fps else None
        timestamps = (seconds[:, 0] + seconds[:, -1]) / 2
        return VideoLayout(grid, video.whole_positions(grid), timestamps, float(picked.duration), second_per_grid)


def _check_rows(rows: int, frames: int, job: Job) -> None:
    if rows > job.max_rows:
        raise InputError(
            f"{job.field} makes {rows} rows of {frames} frames, and there is room for {job.max_rows}. "
            f"{job.why_limited} Ask for fewer frames in media_io_kwargs, or for smaller ones in mm_processor_kwargs.",
            job.field,
        )


def _resized(picture: Image.Image, sizes: list[Size], resample: int) -> UInt8[np.ndarray, "height width 3"]:
    frame = np.asarray(picture)
    for size in sizes:
        frame = resize(frame, size, resample)
    return frame
