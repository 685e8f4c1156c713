"""Makes the rows of texts, pictures, videos and clips, for a caller who wants those and not an answer."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from intarsia.model.modalities.vision import Vision
from intarsia.serving.engine.features.lora import Adapter
from intarsia.serving.engine.request.spans.encoding import Encoding
from intarsia.serving.engine.request.spans.host_rows import HostRows, Rows
from intarsia.serving.entrypoints.collecting import Keeper, in_order
from intarsia.serving.inputs.multimodal.audio.inputs import Waveform
from intarsia.serving.inputs.multimodal.images.rows import ImageRows
from intarsia.serving.inputs.multimodal.video.options import read_io_kwargs
from intarsia.serving.inputs.multimodal.video.rows import VideoRows
from intarsia.serving.service import Service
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
    _check_scores(reader.vision, wants_scores)
    adapter = service.adapters.find(lora)
    with keeper.keeping() as finished:
        for index, image in enumerate(reader.split(images, "images")):
            field = f"images[{index}]"
            if not isinstance(image, Image.Image):
                raise InputError(f"{field} must be a PIL image, an array of pixels or a file's bytes.", "images")
            encoding, layout = reader.prepare(image, field, options, wants_scores=wants_scores)
            spans = [item for item in reader.vision.expand(layout) if isinstance(item, np.ndarray) and len(item)]
            rows, scores = _span_by_span(service, reader.vision, encoding, spans, adapter, wants_scores)
            finished[index] = ImageRows(rows, layout.positions, layout.grid, scores)
        return in_order(finished)


def encode_videos(
    service: Service,
    keeper: Keeper,
    videos: Any,
    io_kwargs: Mapping[str, Any] | None,
    processor_kwargs: Mapping[str, Any] | None,
    lora: LoRARequest | None,
    wants_scores: bool,
) -> list[VideoRows]:
    reader = service.multimodal.videos
    if reader is None:
        raise InputError("This model takes no videos.", "videos")
    vision = reader.video.vision
    _check_scores(vision, wants_scores)
    io_options = read_io_kwargs(io_kwargs)
    adapter = service.adapters.find(lora)
    with keeper.keeping() as finished:
        for index, video in enumerate(reader.split(videos, "videos")):
            encoding, layout = reader.prepare(video, f"videos[{index}]", io_options, processor_kwargs, wants_scores)
            spans = layout.rows_by_frame().values()
            rows, scores = _span_by_span(service, vision, encoding, spans, adapter, wants_scores)
            grid, positions, timestamps, duration, second_per_grid = deepcopy(layout)  # The cache has the original.
            finished[index] = VideoRows(rows, positions, grid, scores, timestamps, duration, second_per_grid)
        return in_order(finished)


def _check_scores(vision: Vision, wants_scores: bool) -> None:
    if wants_scores and not vision.has_scores:
        raise InputError("This model has no attention before its projector, and so no scores.", "return_scores")


def _span_by_span(
    service: Service,
    vision: Vision,
    encoding: Encoding,
    spans: Iterable[Int[np.ndarray, " some"]],
    adapter: Adapter | None,
    wants_scores: bool,
) -> tuple[Rows, Float[np.ndarray, " rows"] | None]:
    """Encodes one span at a time, as a prompt would, since the encoder cache has an entry for each span."""
    towers = service.multimodal.towers
    rows = np.empty((len(encoding), vision.row_width), np.float32)
    scores = np.empty(len(encoding), np.float32) if wants_scores else None
    for span in spans:
        of_span = encoding if len(span) == len(encoding) else encoding[span]
        rows[span], span_scores = towers.run(of_span, vision.row_width, adapter, wants_scores=wants_scores)
        if scores is not None:
            scores[span] = span_scores
    return rows, scores


def encode_audio(service: Service, keeper: Keeper, audio: Any, lora: LoRARequest | None) -> list[Rows]:
    reader = service.multimodal.audio
    if reader is None:
        raise InputError("This model takes no audio.", "audio")
    service.multimodal.expect_training()
    adapter = service.adapters.find(lora)

    def made(rows: Encoding | HostRows) -> Rows:
        if isinstance(rows, HostRows):
            return rows[:]
        return service.multimodal.towers.run(rows, service.limits.hidden_size, adapter)[0]

    with keeper.keeping() as finished:
        for index, clip in enumerate(reader.split(audio, "audio")):
            field = f"audio[{index}]"
            if not isinstance(clip, bytes | Waveform):
                raise InputError(f"{field} must be samples, (samples, rate) or a file's bytes.", "audio")
            finished[index] = np.concatenate([made(rows) for rows in reader.rows_of(clip, field)], dtype=np.float32)
        return in_order(finished)
