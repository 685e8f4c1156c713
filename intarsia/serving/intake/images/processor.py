"""Runs the model's image processor on a picture, which gives the inputs of the vision tower."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image

from intarsia.model.towers.bucket import VISION_TOWER, Bucket
from intarsia.model.towers.vision import Layout, Vision
from intarsia.serving.engine.encoding import EncoderInput, Encoding
from intarsia.serving.errors import InputError

# Users cannot set these, since the tower depends on them.
_RESERVED_OPTIONS = {"return_tensors", "data_format", "input_data_format", "device"}


class ImageProcessor:
    def __init__(self, vision: Vision, folder: Path, buckets: tuple[int, ...], defaults: Mapping[str, Any]) -> None:
        self._vision = vision
        self._buckets = buckets
        self._defaults = defaults
        self._processor = _load_processor(folder, vision.processor_class)

    def process(
        self, picture: Image.Image, field: str, kwargs: Mapping[str, Any], wants_scores: bool
    ) -> tuple[Encoding, Layout]:
        kwargs = self._with_defaults(kwargs)
        try:
            options = self._vision.processor_options(self._processor, kwargs, self._buckets)
            # Pixels stay bytes until they are on the device, which takes a quarter of the memory and of the hashing.
            normalisation = self._normalisation(options)
            byte_options = options | {"do_rescale": False, "do_normalize": False}
            processed = self._processor(picture, **byte_options)
        except Exception as error:  # its validators raise classes of their own
            raise InputError(f"{field} was refused by the model's processor: {error}", field) from error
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

    def _with_defaults(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(kwargs, Mapping):
            raise InputError("mm_processor_kwargs must be a dict.", "mm_processor_kwargs")
        merged = {**self._defaults, **kwargs}
        known = set(self._processor.valid_kwargs.__annotations__) - _RESERVED_OPTIONS
        if unknown := merged.keys() - known:
            raise InputError(
                f"The mm_processor_kwargs {sorted(unknown)} are unknown; these are known: {', '.join(sorted(known))}.",
                "mm_processor_kwargs",
            )
        return merged

    def _normalisation(self, options: Mapping[str, Any]) -> Float[np.ndarray, "2 channels"]:
        """For each channel: what a byte is multiplied by, and what is then added."""

        def option(name: str) -> Any:
            return options.get(name, getattr(self._processor, name))

        factor = option("rescale_factor") if option("do_rescale") else 1
        normalises = option("do_normalize")
        mean = np.broadcast_to(option("image_mean") if normalises else 0, 3)
        deviation = np.broadcast_to(option("image_std") if normalises else 1, 3)
        return np.stack([factor / deviation, -mean / deviation]).astype(np.float32)


@contextmanager
def as_input_error(field: str) -> Iterator[None]:
    """A `Vision` refuses an image with a ValueError whose message continues a sentence about the field."""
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
