"""Makes the rows of texts, pictures and clips, for a caller who wants those and not an answer."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image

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
            encoding, (grid, positions) = reader.prepare(image, field, options, wants_scores=wants_scores)
            rows, scores = _run_tower(service, encoding, adapter)
            finished[index] = ImageRows(rows, positions.copy(), grid, scores if wants_scores else None)
        return in_order(finished)


def encode_audio(service: Service, keeper: Keeper, audio: Any, lora: LoRARequest | None) -> list[Rows]:
    reader = service.multimodal.audio
    if reader is None:
        raise InputError("This model takes no audio.", "audio")
    service.multimodal.expect_training()
    adapter = service.adapters.find(lora)

    def made(rows: Encoding | HostRows) -> Rows:
        if isinstance(rows, HostRows):
            return rows[:]
        return _run_tower(service, rows, adapter)[0]

    with keeper.keeping() as finished:
        for index, clip in enumerate(reader.split(audio, "audio")):
            field = f"audio[{index}]"
            if not isinstance(clip, bytes | Waveform):
                raise InputError(f"{field} must be samples, (samples, rate) or a file's bytes.", "audio")
            finished[index] = np.concatenate([made(rows) for rows in reader.rows_of(clip, field)], dtype=np.float32)
        return in_order(finished)


def _run_tower(
    service: Service, encoding: Encoding, adapter: Adapter | None
) -> tuple[Rows, Float[np.ndarray, " rows"] | None]:
    """Returns the encoded rows, and their scores if the tower has any."""
    rows = []
    scores = []
    # Each input is a call of its own, so that running requests get their steps in between.
    for one in encoding.inputs:
        result = run_when_possible(service.engine, Encode(one, adapter))
        rows.append(np.asarray(result.rows, np.float32)[0, : one.rows])
        if result.scores is not None:
            scores.append(np.asarray(result.scores)[0, : one.rows])
    ordered_rows = np.concatenate(rows)[encoding.order]
    if not scores:
        return ordered_rows, None
    return ordered_rows, np.concatenate(scores)[encoding.order]
