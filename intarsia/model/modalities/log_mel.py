"""Computes Whisper's log-mel spectrogram. transformers' own needs torch, or else a Python loop over the frames."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from intarsia.model.modalities.extractor import FeatureExtractor

_HIGHEST_FREQUENCY = 8000.0
_DECADES_KEPT = 8.0  # This many are kept below the clip's loudest value.
_FRAMES_AT_ONCE = 2048  # A frame's spectrum takes many times the memory of its features.


@dataclass(frozen=True)
class LogMel(FeatureExtractor):
    n_fft: int = 400

    @classmethod
    def of(cls, written: Mapping[str, Any], feature_size: int) -> "LogMel":
        """Reads the sizes in the config of the model's feature extractor. Those that it leaves out are Whisper's."""
        sizes = {size.name: written[size.name] for size in fields(cls) if size.name in written}
        return cls(**sizes | {"feature_size": feature_size})

    def __call__(self, samples: Float[np.ndarray, " samples"]) -> Float[np.ndarray, "frames feature_size"]:
        """Returns one frame for each whole hop."""
        padded = np.pad(samples, self.n_fft // 2, mode="reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.n_fft)[:: self.hop_length][:-1]
        features = np.empty((len(frames), self.feature_size), np.float32)
        for start in range(0, len(frames), _FRAMES_AT_ONCE):
            features[start : start + _FRAMES_AT_ONCE] = self._decades(frames[start : start + _FRAMES_AT_ONCE])
        np.maximum(features, features.max() - _DECADES_KEPT, out=features)
        features += 4
        features /= 4
        return features

    def _decades(self, frames: Float[np.ndarray, "frames n_fft"]) -> Float[np.ndarray, "frames feature_size"]:
        from scipy import fft

        hann_window = np.hanning(self.n_fft + 1)[:-1].astype(np.float32)
        spectrum = fft.rfft(frames * hann_window)
        power = spectrum.real**2 + spectrum.imag**2
        return np.log10(np.maximum(power @ self._filters, 1e-10))

    @cached_property
    def _filters(self) -> Any:
        """Returns the mel filters as a sparse matrix.

        That keeps BLAS out, whose threads would go on spinning on the cores that the engine needs.
        """
        from scipy import sparse
        from transformers.audio_utils import mel_filter_bank

        frequencies = self.n_fft // 2 + 1
        filters = mel_filter_bank(
            frequencies, self.feature_size, 0.0, _HIGHEST_FREQUENCY, self.sampling_rate, "slaney", "slaney"
        )
        return sparse.csc_array(filters.astype(np.float32))
