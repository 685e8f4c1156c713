"""Makes the rows of texts, pictures and clips, for a caller who wants those and not an answer."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image

from intarsia.model.modalities.vision import Layout, Vision
from intarsia.serving.engine.commands import Encode
from intarsia.serving.engine.features.lora import Adapter
from intarsia.serving.engine.request.spans.encoding import Encoding
from intarsia.serving.engine.request.spans.host_rows import HostRows, Rows
from intarsia.serving.entrypoints.collecting import Keeper, in_order
from intarsia.serving.inputs.multimodal.audio.inputs import Waveform
from intarsia.serving.inputs.multimodal.images.rows import ImageRows
from intarsia.serving.service import Service, run_when_possible
from intarsia.serving.types.display import Outputs
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.lora_request import LoRARequest


def embed_tokens(service: Service, given: Any, add_special_tokens: bool, lora: LoRARequest | None) -> Any:
    """Returns the rows of a text or of ids, or a list of rows for a list of texts."""
    if isinstance(given, list | tuple) and given and all(isinstance(text, str) for text in given):
        return Outputs(service.embed_tokens(text, add_special_tokens, lora) for text in given)
    return service.embed_tokens(given, add_special_tokens, lora)


def encode_images(
    service: Service,
    keeper: Keeper,
    images: Any,
    options: Mapping[str, Any],
    lora: LoRARequest | None,
    wants_scores: bool,
) -> list[ImageRows]:
    reader = service.multimodal.images
    if reader is None:
        raise InputError("This model takes no images.", "images")
    if wants_scores and not reader.vision.has_scores:
        raise InputError("This model has no attention before its projector, and so no scores.", "return_scores")
    adapter = service.adapters.find(lora)
    with keeper.keeping() as finished:
        for index, image in enumerate(reader.split(images, "images")):
            field = f"images[{index}]"
            if not isinstance(image, Image.Image):
                raise InputError(f"{field} must be a PIL image, an array of pixels or a file's bytes.", "images")
            encoding, layout = reader.prepare(image, field, options, wants_scores=wants_scores)
            finished[index] = _image_rows(service, reader.vision, encoding, layout, adapter, wants_scores)
        return in_order(finished)


def _image_rows(
    service: Service, vision: Vision, encoding: Encoding, layout: Layout, adapter: Adapter | None, wants_scores: bool
) -> ImageRows:
    """Encodes a picture span by span, as a prompt would, since the encoder cache has an entry for each span."""
    rows = np.empty((len(encoding), vision.row_width), np.float32)
    scores = np.empty(len(encoding), np.float32) if wants_scores else None
    for span in vision.expand(layout):
        if isinstance(span, str | int) or not len(span):
            continue
        of_span = encoding if len(span) == len(encoding) else encoding[span]
        rows[span], span_scores = _encoded(service, of_span, adapter, vision.row_width, wants_scores)
        if scores is not None:
            scores[span] = span_scores
    return ImageRows(rows, layout.positions, layout.grid, scores)


def encode_audio(service: Service, keeper: Keeper, audio: Any, lora: LoRARequest | None) -> list[Rows]:
    reader = service.multimodal.audio
    if reader is None:
        raise InputError("This model takes no audio.", "audio")
    service.multimodal.expect_training()
    adapter = service.adapters.find(lora)

    def made(rows: Encoding | HostRows) -> Rows:
        if isinstance(rows, HostRows):
            return rows[:]
        return _encoded(service, rows, adapter, service.limits.hidden_size, wants_scores=False)[0]

    with keeper.keeping() as finished:
        for index, clip in enumerate(reader.split(audio, "audio")):
            field = f"audio[{index}]"
            if not isinstance(clip, bytes | Waveform):
                raise InputError(f"{field} must be samples, (samples, rate) or a file's bytes.", "audio")
            finished[index] = np.concatenate([made(rows) for rows in reader.rows_of(clip, field)], dtype=np.float32)
        return in_order(finished)


def _encoded(
    service: Service, encoding: Encoding, adapter: Adapter | None, width: int, wants_scores: bool
) -> tuple[Rows, Float[np.ndarray, " rows"] | None]:
    """Returns the encoded rows, and their scores if those are wanted."""
    rows = []
    scores = []
    # Each input is a call of its own, so that running requests get their steps in between.
    for index, one in enumerate(encoding.inputs):
        pieces = run_when_possible(service.engine, Encode(encoding, index, adapter, wants_scores))
        padded = np.concatenate([np.asarray(piece.rows, np.float32)[0] for piece in pieces])
        rows.append(padded[: one.rows, :width])
        if wants_scores:
            scores.append(np.asarray(pieces[0].scores)[0, : one.rows])
    ordered_rows = np.concatenate(rows)[encoding.order]
    if not scores:
        return ordered_rows, None
    return ordered_rows, np.concatenate(scores)[encoding.order]
