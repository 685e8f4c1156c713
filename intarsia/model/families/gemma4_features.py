"""Computes Gemma 4's audio features: a log-mel spectrogram for the tower, and bare samples for the unified model."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from intarsia.model.modalities.extractor import FeatureExtractor

_FRAMES_AT_ONCE = 2048  # A frame's spectrum takes many times the memory of its features.
# transformers' extractor has these options too. They are refused unless they have the values that do nothing.
_LACKING = {
    "dither": 0,
    "fft_overdrive": False,
    "input_scale_factor": 1,
    "per_bin_mean": None,
    "per_bin_stddev": None,
    "preemphasis": 0,
}


@dataclass(frozen=True, kw_only=True)
class MagnitudeLogMel(FeatureExtractor):
    """A log-mel spectrogram of magnitudes on HTK's scale. Unlike Whisper's, a frame depends on no others."""

    frame_length: int
    min_frequency: float
    max_frequency: float
    mel_floor: float

    @classmethod
    def of(cls, written: Mapping[str, Any], feature_size: int) -> "MagnitudeLogMel":
        """Reads the config of the model's feature extractor. As in transformers, lengths come from milliseconds."""
        for key, neutral in _LACKING.items():
            if written.get(key, neutral) != neutral:
                raise ValueError(
                    f"The config of the model's feature extractor sets {key}, which is not supported. With an audio "
                    "limit of 0 in limit_mm_per_prompt, it is not read."
                )
        rate = written.get("sampling_rate", cls.sampling_rate)
        return cls(
            feature_size=feature_size,
            sampling_rate=rate,
            hop_length=round(rate * written.get("hop_length_ms", 10) / 1000),
            frame_length=round(rate * written.get("frame_length_ms", 20) / 1000),
            min_frequency=written.get("min_frequency", 0.0),
            max_frequency=written.get("max_frequency", 8000.0),
            mel_floor=written.get("mel_floor", 1e-3),
        )

    def __call__(self, samples: Float[np.ndarray, " samples"]) -> Float[np.ndarray, "frames feature_size"]:
        """Returns the frames that end before the clip's last sample. The first is centred on the clip's start."""
        padded = np.pad(samples[:-1], (self.frame_length // 2, 0))
        if len(padded) < self.frame_length:
            return np.zeros((0, self.feature_size), np.float32)
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.frame_length)[:: self.hop_length]
        features = np.empty((len(frames), self.feature_size), np.float32)
        for start in range(0, len(frames), _FRAMES_AT_ONCE):
            features[start : start + _FRAMES_AT_ONCE] = self._log_mel(frames[start : start + _FRAMES_AT_ONCE])
        return features

    def _log_mel(self, frames: Float[np.ndarray, "frames frame_length"]) -> Float[np.ndarray, "frames feature_size"]:
        from scipy import fft

        hann_window = np.hanning(self.frame_length + 1)[:-1].astype(np.float32)
        magnitudes = np.abs(fft.rfft(frames * hann_window, self._fft_length))
        return np.log(magnitudes @ self._filters + self.mel_floor)

    @property
    def _fft_length(self) -> int:
        """Returns the first power of two that holds a frame."""
        return 1 << (self.frame_length - 1).bit_length()

    @cached_property
    def _filters(self) -> Any:
        """Returns the mel filters as a sparse matrix, which keeps BLAS and its spinning threads out."""
        from scipy import sparse
        from transformers.audio_utils import mel_filter_bank

        frequencies = self._fft_length // 2 + 1
        # At the published sizes one filter is empty, of which transformers warns.
        with warnings.catch_warnings(action="ignore"):
            filters = mel_filter_bank(
                frequencies, self.feature_size, self.min_frequency, self.max_frequency, self.sampling_rate, None, "htk"
            )
        return sparse.csc_array(filters.astype(np.float32))


@dataclass(frozen=True)
class BareSamples(FeatureExtractor):
    """Takes each hop's own samples as its features."""

    def __call__(self, samples: Float[np.ndarray, " samples"]) -> Float[np.ndarray, "frames feature_size"]:
        """Fills the last frame up with silence."""
        return np.pad(samples, (0, -len(samples) % self.hop_length)).reshape(-1, self.feature_size)
