"""Defines what a family says about its audio: how a clip is cut, and how each window of it becomes rows."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from intarsia.model.modalities.context import TowerContext
from intarsia.model.modalities.extractor import FeatureExtractor
from intarsia.model.modalities.log_mel import LogMel
from intarsia.model.modalities.modality import Modality

_FEWEST_FRAMES = 256  # The smallest bucket holds this many.


class Window(NamedTuple):
    """A stretch of a clip that the tower encodes without the rest."""

    features: Float[np.ndarray, "frames feature_size"]
    heard: int  # This many of the frames are the clip's. Any more are only there for a convolution to read.


@dataclass(kw_only=True)
class AudioContext(TowerContext):
    # These are the two lengths of this call's `Window`, in frames. Its features are padded with zeros.
    given: Int[Array, ""]
    heard: Int[Array, ""]


@dataclass(frozen=True)
class Audio(Modality):
    """A family's audio. As a block, it takes a window's features to its rows, in an `AudioContext`."""

    feature_size: int  # A frame has this many features, such as mel bins.
    # The model's processor writes these tokens around a clip's rows, so a user types neither.
    ids_before: tuple[int, ...] = field(default=(), kw_only=True)
    ids_after: tuple[int, ...] = field(default=(), kw_only=True)

    placeholder: ClassVar[str]  # This text grows into a clip's rows.
    placeholder_text: ClassVar[str]  # This is all that a user types for one clip.
    # If the processor numbers the clips, this stands for one in a chat whose template has no place for it.
    numbered_text: ClassVar[str] = ""
    adds_special_tokens: ClassVar[bool] = True  # If True, a text prompt gets them, as from the model's processor.
    transcript_tag: ClassVar[str] = ""  # If the model first names the language, it writes this after that.

    @property
    @abstractmethod
    def window_frames(self) -> int:
        """Returns the most frames that one call takes."""

    @abstractmethod
    def rows_in(self, frames: int) -> int: ...

    @abstractmethod
    def tokens_in(self, frames: int) -> int:
        """Counts the tokens that pass through the tower's layers, which is what a call costs."""

    @abstractmethod
    def cut(self, samples: Float[np.ndarray, " samples"], extractor: FeatureExtractor, /) -> list[Window]:
        """Cuts a clip into windows, as the model's processor does."""

    def extractor(self, written: Mapping[str, Any]) -> FeatureExtractor:
        """Returns what makes the tower's features. `written` is the config of the model's feature extractor."""
        return LogMel.of(written, self.feature_size)

    @property
    def fewest_frames(self) -> int:
        return _FEWEST_FRAMES

    def transcription_prompt(self, context: str, language: str | None) -> tuple[str, str] | None:
        """Returns the texts before and after a clip, or None for a model that is asked in a chat."""
        return None

    def frames_by_bucket(self) -> dict[int, int]:
        """Maps the rows that a call gives to the frames that it takes, smallest first."""
        doublings = (self.fewest_frames << power for power in range(self.window_frames.bit_length()))
        sizes = [*(frames for frames in doublings if frames < self.window_frames), self.window_frames]
        return {self.rows_in(frames): frames for frames in sizes}

    def input_specs(self, bucket: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Returns the shapes of the features, and of the two lengths of an `AudioContext`."""
        features = jax.ShapeDtypeStruct((self.frames_by_bucket()[bucket], self.feature_size), np.float32)
        return features, jax.ShapeDtypeStruct((2,), np.int32)

    def to_call(self, window: Window) -> tuple[int, tuple[np.ndarray, ...]]:
        """Returns the smallest bucket that holds the window, and the inputs of its program."""
        given = len(window.features)
        bucket, frames = next((rows, frames) for rows, frames in self.frames_by_bucket().items() if frames >= given)
        features = np.pad(window.features, [(0, frames - given), (0, 0)])
        return bucket, (features, np.array([given, window.heard], np.int32))

    def in_windows(self, features: Float[np.ndarray, "frames feature_size"]) -> list[Window]:
        stretches = np.split(features, range(self.window_frames, len(features), self.window_frames))
        return [Window(stretch, len(stretch)) for stretch in stretches]
