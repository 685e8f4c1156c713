"""Defines what takes a clip's samples to the features that an audio tower reads. It runs on the host."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float


@dataclass(frozen=True)
class FeatureExtractor(ABC):
    """Takes samples to frames of features. The fields are named as in transformers' feature extractors."""

    feature_size: int
    sampling_rate: int = 16000
    hop_length: int = 160  # Each frame begins this many samples after the one before.

    @abstractmethod
    def __call__(self, samples: Float[np.ndarray, " samples"]) -> Float[np.ndarray, "frames feature_size"]: ...
