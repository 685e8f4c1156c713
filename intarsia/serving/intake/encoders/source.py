"""The source of spans for `encoder` parts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from intarsia.model.towers.encoder import Encoder
from intarsia.serving.errors import InputError
from intarsia.serving.intake.audio.inputs import read_clip
from intarsia.serving.intake.audio.samples import to_samples
from intarsia.serving.intake.encoders.own_encoder import OwnEncoder
from intarsia.serving.intake.parts import DataPart
from intarsia.serving.intake.plan import Segment
from intarsia.serving.intake.sources import PromptContext, find_by_name
from intarsia.serving.intake.tensors import Base64, decode_base64, to_array

_MAX_DATA_BYTES = 2**28


@dataclass(frozen=True)
class EncoderSource:
    encoders: Mapping[str, OwnEncoder]
    max_audio_seconds: int

    def plan(self, part: DataPart, context: PromptContext) -> list[Segment]:
        own = find_by_name(self.encoders, part)
        rows = own.rows_of(self._decode(own.encoder, part.content, part.field), context.cache_salt, part.field)
        context.add_encoder_bytes(rows.nbytes, part.field)
        return [Segment(part.field, rows=rows)]

    def _decode(self, encoder: Encoder, given: Any, field: str) -> bytes | np.ndarray:
        data = given
        if encoder.takes == "array":
            data = to_array(given, field)
        elif isinstance(given, str | Base64):
            data = decode_base64(given, field, "the encoder's input")
        if encoder.takes == "audio":
            return to_samples(read_clip(data, field), encoder.sampling_rate, self.max_audio_seconds, field)
        if isinstance(data, bytes) and len(data) <= _MAX_DATA_BYTES:
            return data
        if isinstance(data, np.ndarray) and data.nbytes <= _MAX_DATA_BYTES:
            return data
        raise InputError(f"{field} must be {encoder.takes} data of at most {_MAX_DATA_BYTES} bytes.", field)
