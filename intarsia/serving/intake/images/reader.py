"""Turns an image, be it pixels or embeddings, into what takes its placeholder's place in a prompt."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from intarsia.model.towers.bucket import Bucket
from intarsia.model.towers.vision import Layout, Vision
from intarsia.serving.config import EngineConfig
from intarsia.serving.engine.encoding import EncoderInput, Encoding
from intarsia.serving.engine.limits import Limits
from intarsia.serving.engine.prompt import Placement
from intarsia.serving.errors import InputError, context_length_is
from intarsia.serving.intake.draft import Piece, own_copy
from intarsia.serving.intake.images import forms, pictures
from intarsia.serving.intake.images.forms import Embeddings, Url
from intarsia.serving.intake.images.recall import Recall
from intarsia.serving.intake.images.urls import UrlReader

_PIXEL_OPTIONS = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_MOST_PIXELS = 2**31  # of a prompt: a few bytes can take seconds to decode
_OURS = ("return_tensors", "data_format", "input_data_format", "device")


class Prepared(NamedTuple):
    rows: Float[np.ndarray, "rows hidden"] | Encoding
    layout: Layout


class ImageReader:
    def __init__(self, vision: Vision, folder: Path, options: EngineConfig, limits: Limits) -> None:
        self.vision, self._limits, self._engine = vision, limits, options
        self._urls = UrlReader(tuple(options.allowed_media_domains or ()), options.allowed_local_media_path)
        self._recall: Recall[Prepared] = Recall()
        self._processor = None
        if options.image_limit and (options.load_format != "dummy" or any(folder.glob("*processor_config.json"))):
            self._processor = _load_processor(folder)
            self.prepare(Image.new("RGB", (64, 48)), "A trial image for mm_processor_kwargs", {})

    def check_count(self, count: int, field: str) -> None:
        if 0 < self._engine.image_limit < count:
            raise InputError(
                f"The prompt has {count} images; limit_mm_per_prompt is {self._engine.image_limit}.", field
            )

    def read(self, given: Any, field: str, form: dict[str, Any], uuid: str | None) -> list[str | Piece]:
        """`form` holds the prompt's `cache_salt` and `mm_processor_kwargs`, and keeps count of its pixels."""
        image, *others = forms.split(given, self.vision, field) or [None]
        salt = form.get("cache_salt")
        if others:
            raise InputError(f"{field} holds {1 + len(others)} images; send each as a part of its own.", field)
        if image is None:
            prepared = self._recall.find(salt, uuid, field)
        elif isinstance(image, Embeddings):
            prepared = self._from_embeddings(image, field)
            prepared = prepared if uuid is None else self._keep_rows(prepared, field, salt, uuid)
        else:
            image = self._opened(image, field)
            form["pixels"] = form.get("pixels", 0) + min(math.prod(image.size), pictures.MAX_PIXELS)
            if form["pixels"] > _MOST_PIXELS:
                raise InputError(f"The prompt's pictures have over {_MOST_PIXELS} pixels in all.", field)
            prepared = self.prepare(image, field, form.get("mm_processor_kwargs") or {}, salt, uuid)
        try:
            segments = self.vision.expand(prepared.layout)
        except ValueError as error:
            raise InputError(f"{field} {error}.", field) from None
        return [
            self._piece(prepared, segment, field)
            if isinstance(segment, np.ndarray)
            else (Piece(field, np.array([segment])) if isinstance(segment, int) else segment)
            for segment in segments
            if not isinstance(segment, np.ndarray) or len(segment)
        ]

    def prepare(
        self,
        image: Image.Image,
        field: str,
        options: Mapping[str, Any],
        salt: str | None = None,
        uuid: str | None = None,
    ) -> Prepared:
        image = self._opened(image, field)
        with pictures.turn_to_decode(image):
            image = pictures.to_rgb(image, field)
            digest = hashlib.sha256(ascii((image.size, options)).encode() + image.tobytes()).digest()
            prepared = self._recall.get(salt, digest) or self._from_picture(self._processor, image, field, options)
        self._recall.keep(salt, digest, prepared, prepared.rows.nbytes, uuid)
        return prepared

    def _opened(self, image: Image.Image | Url, field: str) -> Image.Image:
        if self._processor is None:
            cause = "the model has no processor" if self._engine.image_limit else "limit_mm_per_prompt is 0"
            raise InputError(f"{field} is a picture, but {cause}: only embeddings are accepted.", field)
        return pictures.from_file(self._urls.read(image.url, field), field) if isinstance(image, Url) else image

    def _from_embeddings(self, image: Embeddings, field: str) -> Prepared:
        if not self._engine.enable_mm_embeds:
            raise InputError(f"{field} holds embeddings, which enable_mm_embeds=False has switched off.", field)
        if len(image.rows) >= (most := self._limits.max_model_len):
            raise InputError(f"{field} has {len(image.rows)} rows. {context_length_is(most)}", field)
        if image.grid and image.positions is not None:
            return Prepared(image.rows, Layout(image.grid, image.positions))
        try:
            return Prepared(image.rows, self.vision.whole_layout(image.grid, len(image.rows)))
        except ValueError as error:
            raise InputError(f"{field} {error}.", field) from None

    def _from_picture(self, processor: Any, picture: Image.Image, field: str, given: Mapping[str, Any]) -> Prepared:
        if not isinstance(given, Mapping):
            raise InputError("mm_processor_kwargs must be a dict.", "mm_processor_kwargs")
        given, buckets = {**(self._engine.mm_processor_kwargs or {}), **given}, self._limits.vision_buckets
        known = sorted(set(processor.valid_kwargs.__annotations__) - set(_OURS))
        if unknown := given.keys() - set(known):
            message = f"The mm_processor_kwargs {sorted(unknown)} are unknown; these are known: {', '.join(known)}."
            raise InputError(message, "mm_processor_kwargs")
        try:
            options = self.vision.processor_options(processor, given, buckets)
            # Pixels stay bytes until they are on the device: a quarter of the memory, and of the hashing.
            shift = _normalisation(*(options.get(name, getattr(processor, name)) for name in _PIXEL_OPTIONS))
            processed = processor(picture, **options | {"do_rescale": False, "do_normalize": False})
        except Exception as error:  # its validators raise classes of their own
            raise InputError(f"{field} was refused by the model's processor: {error}", field) from error
        try:
            image = self.vision.to_calls(processed, buckets)
        except ValueError as error:
            raise InputError(f"{field} {error}.", field) from None
        bucket = Bucket.of_vision(image.bucket)
        inputs = (
            EncoderInput.of(bucket, (shift, *call), image.rows_per_call, image.patches_per_call) for call in image.calls
        )
        return Prepared(Encoding(tuple(inputs), image.order), image.layout)

    def _piece(self, prepared: Prepared, which: np.ndarray, field: str) -> Piece:
        is_all = len(which) == len(prepared.rows)
        rows, limits = prepared.rows if is_all else prepared.rows[which], self._limits
        if self.vision.is_bidirectional and len(rows) > limits.token_budget:
            raise InputError(
                f"{field} has {len(rows)} rows that attend in both directions, and so must fit one step; "
                f"max_num_batched_tokens is {limits.token_budget}.",
                field,
            )
        if isinstance(rows, Encoding) and rows.stored_rows > limits.encoder_rows:
            raise InputError(
                f"{field} needs {rows.stored_rows} rows of the encoder cache, and encoder_cache_bytes gives it "
                f"{limits.encoder_rows}.",
                field,
            )
        placement = Placement(self.vision.token_id, self.vision.is_bidirectional)
        if rotary := self.vision.rotary(prepared.layout):
            placement = replace(placement, positions=rotary[0][which], extent=rotary[1])
        return Piece(field, rows=rows, placement=placement)

    def _keep_rows(self, prepared: Prepared, field: str, salt: str | None, uuid: str) -> Prepared:
        rows, layout = own_copy(np.asarray(prepared.rows), self._limits.activation_dtype, field), prepared.layout
        digest = hashlib.sha256(repr((len(rows), layout.grid)).encode() + layout.positions.tobytes())
        digest.update(rows.view(np.uint8).data)
        self._recall.keep(salt, digest.digest(), Prepared(rows, layout), rows.nbytes, uuid)
        return Prepared(rows, layout)


def _normalisation(rescales: bool, factor: float, normalises: bool, mean: Any, deviation: Any) -> np.ndarray:
    """By channel: what a byte is multiplied by, and what is then added."""
    mean, deviation = (np.broadcast_to(x, 3) for x in ((mean, deviation) if normalises else (0, 1)))
    return np.stack([(factor if rescales else 1) / deviation, -mean / deviation]).astype(np.float32)


def _load_processor(folder: Path) -> Any:
    import transformers

    try:
        return transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    except Exception as error:
        raise ValueError(
            f"The image processor in {folder} cannot be loaded; with an image limit of 0 in limit_mm_per_prompt, none "
            f"is needed. {error}"
        ) from error
