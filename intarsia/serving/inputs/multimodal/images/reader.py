"""Makes segments of images, whether they come as pixels, as embeddings or by uuid."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from intarsia.model.loading.checkpoint import has_processor
from intarsia.model.modalities.vision import Layout, Vision
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.request.prompt import Placement
from intarsia.serving.engine.request.spans.encoding import Encoding
from intarsia.serving.inputs.multimodal.holding import Hold, temporarily, unlimited
from intarsia.serving.inputs.multimodal.images import pictures
from intarsia.serving.inputs.multimodal.images.inputs import Embeddings, SingleImage, split_images
from intarsia.serving.inputs.multimodal.images.processor import ImageProcessor, ProcessorOptions, as_input_error
from intarsia.serving.inputs.multimodal.images.segments import to_segments
from intarsia.serving.inputs.multimodal.placeholders import Placeholder
from intarsia.serving.inputs.multimodal.reader import MediaReader
from intarsia.serving.inputs.multimodal.urls import Url
from intarsia.serving.inputs.prompt.context import PromptContext
from intarsia.serving.inputs.prompt.parts import DataPart
from intarsia.serving.inputs.prompt.plan import Segment
from intarsia.serving.inputs.tensors.raw_rows import own_copy, stored_bytes
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.errors import InputError

_MAX_PROMPT_PIXELS = 2**31  # The request's size is no bound, since a few bytes can take seconds to decode.


class PreparedImage(NamedTuple):
    rows: Float[np.ndarray, "rows hidden"] | Encoding
    layout: Layout
    # Only a picture has these.
    options_key: bytes | None = None  # This is the key of its `ProcessorOptions`.
    pixels: int = 0  # It had this many before it was processed.


class ImageReader(MediaReader[PreparedImage]):
    kind = "image"

    def __init__(
        self, vision: Vision, folder: Path, tokenizer: Tokenizer | None, options: EngineConfig, limits: Limits
    ) -> None:
        super().__init__(_placeholder(vision, tokenizer), options, limits)
        self.vision = vision
        self._processor = None
        if limits.vision_buckets and has_processor(folder):
            self._processor = ImageProcessor(vision, folder, limits, options.mm_processor_kwargs or {})
            # Bad options should fail the start, and not every request.
            self.prepare(Image.new("RGB", (64, 48)), "A trial image for mm_processor_kwargs", {})

    @property
    def known_options(self) -> set[str]:
        """Returns the names in mm_processor_kwargs that concern pictures."""
        return self._processor.known_options if self._processor else set()

    def split(self, given: Any, field: str) -> list[SingleImage]:
        return split_images(given, self.vision, field)

    def plan(self, part: DataPart, context: PromptContext) -> list[Segment | str]:
        """Returns the image's rows, with the text and tokens that the model puts around and between them."""
        prepared = self._prepare_part(part, context)
        with as_input_error(part.field):
            items = self.vision.expand(prepared.layout)
        return to_segments(items, prepared.rows, partial(self._placement, prepared.layout), self._limits, part.field)

    def prepare(
        self, picture: Image.Image, field: str, kwargs: Mapping[str, Any], wants_scores: bool = False
    ) -> tuple[Encoding, Layout]:
        """Decodes a picture and runs the processor on it, for a caller who wants its rows and not an answer."""
        options = self._require_processor(field).options(kwargs, field)
        digest, prepared = self._process(picture, field, options, wants_scores=wants_scores)
        self._cache.put(None, digest, prepared, prepared.rows.nbytes)
        assert isinstance(prepared.rows, Encoding)
        grid, positions = prepared.layout
        return prepared.rows, Layout(grid, positions.copy())  # The caller may change its copy.

    def _prepare_part(self, part: DataPart, context: PromptContext) -> PreparedImage:
        field = part.field
        image = self._single(part)
        if image is None:
            return self._recall(part, context)
        if isinstance(image, Embeddings):
            prepared = self._prepare_embeddings(image, field)
            if part.uuid is None:
                return prepared
            return self._cache_embeddings(prepared, part, context)

        options = self._options_of(context, field)  # This may refuse the picture before anything is fetched.
        with temporarily(context.hold) as hold:
            digest, prepared = self._prepare_picture(image, field, options, context, hold)
        context.hold(prepared.rows.nbytes)
        self._cache.put(context.cache_salt, digest, prepared, prepared.rows.nbytes, part.uuid)
        return prepared

    def _recall(self, part: DataPart, context: PromptContext) -> PreparedImage:
        """Returns the image that a uuid names. Only its processed form is kept, so the options must be the same."""
        field = part.field
        prepared = context.recall(self._cache, part)
        if prepared.options_key and prepared.options_key != self._options_of(context, field).key:
            raise InputError(
                f"{field} has only a uuid, whose picture was processed with other mm_processor_kwargs; "
                "send its content too.",
                field,
            )
        return prepared

    def _prepare_picture(
        self, given: Image.Image | Url, field: str, options: ProcessorOptions, context: PromptContext, hold: Hold
    ) -> tuple[bytes, PreparedImage]:
        """Returns a picture's key in the cache, and its processed form. A repeated file is not even decoded."""
        digest = None
        if isinstance(given, Url):
            file = self._urls.read(given.url, field, hold)
            digest = b"file" + options.key + hashlib.sha256(file).digest()
            if prepared := self._cache.get(context.cache_salt, digest):
                _count_pixels(prepared.pixels, context, field)
                return digest, prepared
            given = pictures.from_file(file, field)
        _count_pixels(math.prod(given.size), context, field)
        return self._process(given, field, options, context.cache_salt, digest, hold)

    def _process(
        self,
        picture: Image.Image,
        field: str,
        options: ProcessorOptions,
        salt: str | None = None,
        digest: bytes | None = None,
        hold: Hold = unlimited,
        wants_scores: bool = False,
    ) -> tuple[bytes, PreparedImage]:
        """Decodes a picture, and processes it unless that is cached. Without a `digest`, it is known by its pixels."""
        processor = self._require_processor(field)
        pictures.check_size(picture.size, field)
        pixels = math.prod(picture.size)
        processed_pixels = processor.count_pixels(picture, field, options)
        with pictures.turn_to_decode(picture):
            hold((pixels + processed_pixels) * pictures.WORKING_BYTES)
            picture = pictures.to_rgb(picture, field)
            if digest is None:
                content = hashlib.sha256(ascii((picture.size, wants_scores)).encode())
                content.update(picture.tobytes())
                digest = b"pixels" + options.key + content.digest()
            prepared = self._cache.get(salt, digest)
            if prepared is None:
                encoding, layout = processor.process(picture, field, options, wants_scores)
                prepared = PreparedImage(encoding, layout, options.key, pixels)
        return digest, prepared

    def _options_of(self, context: PromptContext, field: str) -> ProcessorOptions:
        return self._require_processor(field).options(context.mm_processor_kwargs or {}, field)

    def _require_processor(self, field: str) -> ImageProcessor:
        if self._processor is None or not self._options.media_limit(self.kind):
            is_allowed = self._options.media_limit(self.kind)
            cause = "the model has no processor or no tower" if is_allowed else "limit_mm_per_prompt is 0"
            raise InputError(f"{field} is a picture, but {cause}: only embeddings are accepted.", field)
        return self._processor

    def _prepare_embeddings(self, image: Embeddings, field: str) -> PreparedImage:
        self._check_embeddings(len(image.rows), field)
        if image.grid and image.positions is not None:
            return PreparedImage(image.rows, Layout(image.grid, image.positions))
        with as_input_error(field):
            return PreparedImage(image.rows, self.vision.whole_layout(image.grid, len(image.rows)))

    def _cache_embeddings(self, prepared: PreparedImage, part: DataPart, context: PromptContext) -> PreparedImage:
        rows = np.asarray(prepared.rows)
        context.hold(stored_bytes(rows, self._limits.activation_dtype))
        rows = own_copy(rows, self._limits.activation_dtype, part.field)
        layout = prepared.layout
        digest = hashlib.sha256(repr((len(rows), layout.grid)).encode())
        digest.update(layout.positions.tobytes())
        digest.update(rows.view(np.uint8).data)
        owned = PreparedImage(rows, layout)
        self._cache.put(context.cache_salt, digest.digest(), owned, rows.nbytes + layout.positions.nbytes, part.uuid)
        return owned

    def _placement(self, layout: Layout, indices: Int[np.ndarray, " rows"]) -> Placement:
        placement = Placement(self.vision.token_id, self.vision.is_bidirectional, modality=self.kind)
        if rotary := self.vision.rotary(layout):
            positions, extent = rotary
            return replace(placement, positions=positions[indices], extent=extent)
        return placement


def _count_pixels(pixels: int, context: PromptContext, field: str) -> None:
    context.pixels += min(pixels, pictures.MAX_PIXELS)
    if context.pixels > _MAX_PROMPT_PIXELS:
        raise InputError(f"The prompt's pictures have over {_MAX_PROMPT_PIXELS} pixels in all.", field)


def _placeholder(vision: Vision, tokenizer: Tokenizer | None) -> Placeholder:
    ids = (vision.placeholder_id,)
    row_id = None if vision.token_id == vision.placeholder_id else vision.token_id
    if tokenizer is None:
        return Placeholder(ids, row_id=row_id)
    backend = tokenizer.backend
    text = backend.decode(vision.placeholder_ids, False).replace(" ", "")
    row_token = None if row_id is None else backend.id_to_token(row_id)
    return Placeholder(ids, backend.id_to_token(vision.placeholder_id), text, row_id, row_token)
