"""Whisper's log-mel spectrogram. transformers' own needs torch, or else a Python loop over the frames."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

_HIGHEST_FREQUENCY = 8000.0
_DECADES_KEPT = 8.0  # below the clip's loudest value


@dataclass(frozen=True)
class LogMel:
    """The fields are named as in transformers' feature extractors."""

    feature_size: int
    sampling_rate: int = 16000
    hop_length: int = 160
    n_fft: int = 400

    def __call__(self, samples: Float[np.ndarray, " samples"]) -> Float[np.ndarray, "frames feature_size"]:
        """One frame for each whole hop."""
        from scipy import fft

        padded = np.pad(samples, self.n_fft // 2, mode="reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.n_fft)[:: self.hop_length][:-1]
        hann_window = np.hanning(self.n_fft + 1)[:-1].astype(np.float32)
        spectrum = fft.rfft(frames * hann_window)
        power = spectrum.real**2 + spectrum.imag**2
        decades = np.log10(np.maximum(power @ self._filters, 1e-10))
        return (np.maximum(decades, decades.max() - _DECADES_KEPT) + 4) / 4

    @cached_property
    def _filters(self) -> Any:
        """Sparse, which keeps BLAS out: its threads would go on spinning on the cores that the engine needs."""
        from scipy import sparse
        from transformers.audio_utils import mel_filter_bank

        frequencies = self.n_fft // 2 + 1
        filters = mel_filter_bank(
            frequencies, self.feature_size, 0.0, _HIGHEST_FREQUENCY, self.sampling_rate, "slaney", "slaney"
        )
        return sparse.csc_array(filters.astype(np.float32))
