"""Makes rows of a clip's samples, with the model's own tower or with a user's encoder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from intarsia.formats.json_file import read_json
from intarsia.model.modalities.audio import Audio, Window
from intarsia.model.towers.bucket import AUDIO_TOWER, Bucket
from intarsia.serving.engine.request.spans.encoding import EncoderInput, Encoding
from intarsia.serving.engine.request.spans.host_rows import HostRows
from intarsia.serving.inputs.multimodal.audio.samples import Samples, turn_to_decode
from intarsia.serving.inputs.multimodal.encoders.own_encoder import OwnEncoder
from intarsia.serving.inputs.multimodal.holding import Hold, unlimited
from intarsia.serving.types.errors import InputError


class AudioEncoder(Protocol):
    sampling_rate: int

    def prepare(self, samples: Samples, field: str, hold: Hold) -> Any:
        """Returns what is cached of the clip, which has `nbytes`. `hold` is told of any memory beyond the samples."""

    def rows_of(self, prepared: Any, salt: str | None, field: str, hold: Hold) -> Sequence[Encoding | HostRows]:
        """Returns what stands for the clip's rows, in stretches."""


class TowerAudioEncoder:
    def __init__(self, audio: Audio, folder: Path) -> None:
        self._audio = audio
        self._extractor = audio.extractor(_read_extractor_config(folder))
        self.sampling_rate = self._extractor.sampling_rate
        # A trial clip is prepared now, so that no request waits for imports.
        self.prepare(np.zeros(self.sampling_rate, np.float32), "A trial clip", unlimited)

    def prepare(self, samples: Samples, field: str, hold: Hold) -> Encoding:
        feature_bytes = samples.nbytes // self._extractor.hop_length * self._extractor.feature_size
        with turn_to_decode:
            hold(2 * (samples.nbytes + feature_bytes))  # Both are copied on the way, to pad them.
            inputs = tuple(map(self._input, self._audio.cut(samples, self._extractor)))
        rows = sum(one.rows for one in inputs)
        if not rows:
            raise InputError(f"{field} has {len(samples)} samples, too few to make one row.", field)
        return Encoding(inputs, np.arange(rows))

    def rows_of(self, prepared: Encoding, salt: str | None, field: str, hold: Hold) -> list[Encoding]:
        """Makes a span of each window, so that the encoder cache need not hold a long clip all at once."""
        return [Encoding((one,), np.arange(one.rows)) for one in prepared.inputs]

    def _input(self, window: Window) -> EncoderInput:
        bucket, arrays = self._audio.to_call(window)
        rows = self._audio.rows_in(window.heard)
        return EncoderInput.of(Bucket.built_in(AUDIO_TOWER, bucket), arrays, rows, self._audio.tokens_in(window.heard))


class UserAudioEncoder:
    def __init__(self, own: OwnEncoder) -> None:
        self._own = own
        self.sampling_rate = own.encoder.sampling_rate

    def prepare(self, samples: Samples, field: str, hold: Hold) -> Samples:
        return samples

    def rows_of(self, prepared: Samples, salt: str | None, field: str, hold: Hold) -> list[Encoding | HostRows]:
        return [self._own.rows_of(prepared.copy(), salt, field, hold)]  # The user's code may change what it gets.


def _read_extractor_config(folder: Path) -> dict[str, Any]:
    """Reads the config of the model's feature extractor, which has a file of its own or lies in the processor's."""
    written: dict[str, Any] = {}
    for path in sorted(folder.glob("*processor_config.json")):
        config = read_json(path)
        written |= config.get("feature_extractor") or config
    return written
