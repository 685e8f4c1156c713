"""Runs the model's image processor on a picture, which gives the inputs of the vision tower."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from intarsia.model.modalities.vision import Layout, Vision
from intarsia.model.towers.bucket import VISION_TOWER, Bucket
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.request.spans.encoding import EncoderInput, Encoding
from intarsia.serving.inputs.multimodal.images.pictures import MAX_PIXELS
from intarsia.serving.types.errors import InputError

_FIELD = "mm_processor_kwargs"
# Users cannot set these, since the tower depends on them.
_RESERVED_OPTIONS = {"return_tensors", "data_format", "input_data_format", "device"}
# A request may only repeat these, which say what the tower's patches and tiles are.
_TOWER_OPTIONS = {
    "patch_size",
    "temporal_patch_size",
    "merge_size",
    "pooling_kernel_size",
    "max_image_size",
    "image_grid_pinpoints",
}
# Code that is written for pictures and videos alike passes these, and they mean nothing for a picture.
_VIDEO_OPTIONS = {
    "fps",
    "num_frames",
    "min_frames",
    "max_frames",
    "cap_pixels_per_frame",
    "max_video_tokens",
    "do_sample_frames",
    "video_metadata",
    "return_metadata",
    "videos_kwargs",
}


class ProcessorOptions(NamedTuple):
    """Holds the options that a picture is processed with: a request's mm_processor_kwargs, over the engine's."""

    values: dict[str, Any]
    key: bytes  # Equal values have the same key.


class ImageProcessor:
    def __init__(self, vision: Vision, folder: Path, limits: Limits, defaults: Mapping[str, Any]) -> None:
        self._vision = vision
        self._buckets = limits.vision_buckets
        self._processor = _load_processor(folder, vision.processor_class)
        self.known_options = set(self._processor.valid_kwargs.__annotations__) - _RESERVED_OPTIONS
        self._defaults = self._read_kwargs(defaults)

    def options(self, kwargs: Any, field: str) -> ProcessorOptions:
        """Checks a request's mm_processor_kwargs, and joins them with the engine's."""
        given = self._read_kwargs(kwargs)
        for name in given.keys() & _TOWER_OPTIONS:
            own = self._with_own(self._defaults)[name]
            if _as_text(given[name]) != _as_text(own):
                raise InputError(f"A request's {_FIELD} cannot change {name}, which is {own} for this tower.", _FIELD)
        with _refused_by_processor(field):
            merged = self._vision.with_defaults(self._defaults, given)
            values = self._vision.processor_options(self._processor, merged, self._buckets)
            return ProcessorOptions(values, hashlib.sha256(_as_text(values).encode()).digest())

    def count_pixels(self, picture: Image.Image, field: str, options: ProcessorOptions) -> int:
        """Estimates from above how many pixels `process` will make, and refuses a picture that would be enormous."""
        with _refused_by_processor(field):
            pixels = self._vision.processed_pixels(self._with_own(options.values), picture.size, self._buckets)
        if pixels > MAX_PIXELS:
            raise InputError(f"{field} would be resized to over {MAX_PIXELS} pixels; check {_FIELD}.", field)
        return pixels

    def process(
        self, picture: Image.Image, field: str, options: ProcessorOptions, wants_scores: bool
    ) -> tuple[Encoding, Layout]:
        with _refused_by_processor(field):
            # Pixels stay bytes until they are on the device, which takes a quarter of the memory and of the hashing.
            normalisation = normalisation_of(self._with_own(options.values))
            processed = self._processor(picture, **options.values | {"do_rescale": False, "do_normalize": False})
        with as_input_error(field):
            image = self._vision.to_calls(processed, self._buckets)

        bucket = Bucket.built_in(VISION_TOWER, image.bucket)
        inputs = tuple(
            EncoderInput.of(
                bucket, (np.array(wants_scores), normalisation, *call), image.rows_per_call, image.patches_per_call
            )
            for call in image.calls
        )
        return Encoding(inputs, image.order), image.layout

    def _read_kwargs(self, kwargs: Any) -> dict[str, Any]:
        """Returns the options that concern pictures. As in transformers, they may stand under images_kwargs."""
        if not isinstance(kwargs, Mapping) or not isinstance(kwargs.get("images_kwargs", {}), Mapping):
            raise InputError(f"{_FIELD}, and any images_kwargs in it, must be a dict.", _FIELD)
        flat = {**kwargs, **kwargs.get("images_kwargs", {})}
        options = {name: flat[name] for name in flat.keys() - _VIDEO_OPTIONS - {"images_kwargs"}}
        if unknown := options.keys() - self.known_options:
            known = ", ".join(sorted(self.known_options))
            raise InputError(f"The {_FIELD} {sorted(unknown)} are unknown; these are known: {known}.", _FIELD)
        return options

    def _with_own(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Adds the processor's own value of each option that is left out."""
        return {name: getattr(self._processor, name, None) for name in self.known_options} | dict(options)


def normalisation_of(options: Mapping[str, Any]) -> Float[np.ndarray, "2 channels"]:
    """Returns, for each channel, what a byte is multiplied by and what is then added."""
    factor = options["rescale_factor"] if options["do_rescale"] else 1
    normalises = options["do_normalize"]
    mean = np.broadcast_to(options["image_mean"] if normalises else 0, 3)
    deviation = np.broadcast_to(options["image_std"] if normalises else 1, 3)
    return np.stack([factor / deviation, -mean / deviation]).astype(np.float32)


def _as_text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=repr)


@contextmanager
def _refused_by_processor(field: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The processor's validators raise classes of their own.
        raise InputError(f"{field} was refused by the model's processor: {error}", field) from error


@contextmanager
def as_input_error(field: str) -> Iterator[None]:
    """Turns the ValueError of a `Vision`, whose message continues a sentence about the field, into an InputError."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{field} {error}.", field) from None


def _load_processor(folder: Path, class_name: str) -> Any:
    import transformers

    options = {"backend": "pil", "trust_remote_code": False} if class_name.startswith("Auto") else {}
    try:
        return getattr(transformers, class_name).from_pretrained(folder, **options)
    except Exception as error:
        raise ValueError(
            f"The image processor in {folder} cannot be loaded; with an image limit of 0 in limit_mm_per_prompt, none "
            f"is needed. {error}"
        ) from error
