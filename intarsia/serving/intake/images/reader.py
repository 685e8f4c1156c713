"""The source of spans for images, whether they come as pixels, as embeddings or by uuid."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from intarsia.model.loading.checkpoint import has_processor
from intarsia.model.towers.vision import Layout, Vision
from intarsia.serving.config import EngineConfig
from intarsia.serving.engine.encoding import Encoding
from intarsia.serving.engine.limits import Limits
from intarsia.serving.engine.prompt import Placement
from intarsia.serving.errors import InputError
from intarsia.serving.intake.images import pictures
from intarsia.serving.intake.images.inputs import Embeddings, SingleImage, split_images
from intarsia.serving.intake.images.processor import ImageProcessor, as_input_error
from intarsia.serving.intake.media.placeholders import Placeholder
from intarsia.serving.intake.media.reader import MediaReader
from intarsia.serving.intake.media.urls import Url
from intarsia.serving.intake.parts import DataPart
from intarsia.serving.intake.plan import Segment
from intarsia.serving.intake.raw_rows import own_copy
from intarsia.serving.intake.sources import PromptContext
from intarsia.serving.tokenizer import Tokenizer

_MAX_PROMPT_PIXELS = 2**31  # the request's size is no bound, since a few bytes can take seconds to decode


class PreparedImage(NamedTuple):
    rows: Float[np.ndarray, "rows hidden"] | Encoding
    layout: Layout


class ImageReader(MediaReader[PreparedImage]):
    kind = "image"

    def __init__(
        self, vision: Vision, folder: Path, tokenizer: Tokenizer | None, options: EngineConfig, limits: Limits
    ) -> None:
        super().__init__(_placeholder(vision, tokenizer), options, limits)
        self.vision = vision
        self._processor = None
        if limits.vision_buckets and has_processor(folder):
            self._processor = ImageProcessor(vision, folder, limits.vision_buckets, options.mm_processor_kwargs or {})
            # Bad options should fail the start, and not every request.
            self.prepare(Image.new("RGB", (64, 48)), "A trial image for mm_processor_kwargs", {})

    def split(self, given: Any, field: str) -> list[SingleImage]:
        return split_images(given, self.vision, field)

    def plan(self, part: DataPart, context: PromptContext) -> list[Segment | str]:
        """Returns the image's rows, with the text and tokens that the model puts around and between them."""
        prepared = self._prepare_part(part, context)
        with as_input_error(part.field):
            items = self.vision.expand(prepared.layout)
        planned: list[Segment | str] = []
        for item in items:
            if isinstance(item, str):
                planned.append(item)
            elif isinstance(item, int):
                planned.append(Segment(part.field, ids=np.array([item])))
            elif len(item):
                planned.append(self._segment_of_rows(prepared, item, part.field))
        return planned

    def prepare(
        self,
        image: Image.Image,
        field: str,
        options: Mapping[str, Any],
        salt: str | None = None,
        uuid: str | None = None,
        wants_scores: bool = False,
    ) -> PreparedImage:
        """Decodes a picture and runs the processor on it, unless the result is cached."""
        processor = self._require_processor(field)
        with pictures.turn_to_decode(image):
            image = pictures.to_rgb(image, field)
            settings = ascii((image.size, options, wants_scores)).encode()
            digest = hashlib.sha256(settings + image.tobytes()).digest()
            prepared = self._cache.get(salt, digest)
            if prepared is None:
                prepared = PreparedImage(*processor.process(image, field, options, wants_scores))
        self._cache.put(salt, digest, prepared, prepared.rows.nbytes, uuid)
        return prepared

    def _prepare_part(self, part: DataPart, context: PromptContext) -> PreparedImage:
        field = part.field
        image = self._single(part)
        if image is None:
            return self._cache.get_by_uuid(context.cache_salt, part.uuid, field)
        if isinstance(image, Embeddings):
            prepared = self._prepare_embeddings(image, field)
            if part.uuid is None:
                return prepared
            return self._cache_embeddings(prepared, field, context.cache_salt, part.uuid)

        self._require_processor(field)  # before anything is fetched
        if isinstance(image, Url):
            image = pictures.from_file(self._urls.read(image.url, field), field)
        context.pixels += min(math.prod(image.size), pictures.MAX_PIXELS)
        if context.pixels > _MAX_PROMPT_PIXELS:
            raise InputError(f"The prompt's pictures have over {_MAX_PROMPT_PIXELS} pixels in all.", field)
        return self.prepare(image, field, context.mm_processor_kwargs or {}, context.cache_salt, part.uuid)

    def _require_processor(self, field: str) -> ImageProcessor:
        if self._processor is None:
            is_allowed = self._options.media_limit(self.kind)
            cause = "the model has no processor" if is_allowed else "limit_mm_per_prompt is 0"
            raise InputError(f"{field} is a picture, but {cause}: only embeddings are accepted.", field)
        return self._processor

    def _prepare_embeddings(self, image: Embeddings, field: str) -> PreparedImage:
        self._check_embeddings(len(image.rows), field)
        if image.grid and image.positions is not None:
            return PreparedImage(image.rows, Layout(image.grid, image.positions))
        with as_input_error(field):
            return PreparedImage(image.rows, self.vision.whole_layout(image.grid, len(image.rows)))

    def _cache_embeddings(self, prepared: PreparedImage, field: str, salt: str | None, uuid: str) -> PreparedImage:
        rows = own_copy(np.asarray(prepared.rows), self._limits.activation_dtype, field)
        layout = prepared.layout
        digest = hashlib.sha256(repr((len(rows), layout.grid)).encode())
        digest.update(layout.positions.tobytes())
        digest.update(rows.view(np.uint8).data)
        owned = PreparedImage(rows, layout)
        self._cache.put(salt, digest.digest(), owned, rows.nbytes, uuid)
        return owned

    def _segment_of_rows(self, prepared: PreparedImage, indices: Int[np.ndarray, " rows"], field: str) -> Segment:
        rows = prepared.rows
        if len(indices) != len(rows):
            rows = rows[indices]
        self._check_fits_engine(rows, field)
        placement = Placement(self.vision.token_id, self.vision.is_bidirectional, modality=self.kind)
        if rotary := self.vision.rotary(prepared.layout):
            positions, extent = rotary
            placement = replace(placement, positions=positions[indices], extent=extent)
        return Segment(field, rows=rows, placement=placement)

    def _check_fits_engine(self, rows: Float[np.ndarray, "rows hidden"] | Encoding, field: str) -> None:
        limits = self._limits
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


def _placeholder(vision: Vision, tokenizer: Tokenizer | None) -> Placeholder:
    ids = (vision.placeholder_id,)
    row_id = None if vision.token_id == vision.placeholder_id else vision.token_id
    if tokenizer is None:
        return Placeholder(ids, row_id=row_id)
    backend = tokenizer.backend
    text = backend.decode(vision.placeholder_ids, False).replace(" ", "")
    row_token = None if row_id is None else backend.id_to_token(row_id)
    return Placeholder(ids, backend.id_to_token(vision.placeholder_id), text, row_id, row_token)
