"""Builds Gemma 4's audio. The small sizes have a conformer for a tower; the unified one only projects samples."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.norm import UnitNorm
from intarsia.model.context import LayerContext
from intarsia.model.families.gemma4_conformer import Conformer
from intarsia.model.families.gemma4_features import BareSamples, MagnitudeLogMel
from intarsia.model.modalities.audio import Audio, AudioContext, Window
from intarsia.model.modalities.extractor import FeatureExtractor
from intarsia.model.modalities.whisper import halved
from intarsia.model.params import Tree
from intarsia.model.spec import ModelSpec

_WINDOW_ROWS = 750  # These are 30 seconds, the longest clip that the model was trained on.
_FRAMES_PER_ROW = 4  # This holds for the conformer.


def gemma4_audio(hf: Any, language_model: ModelSpec) -> ModelSpec:
    if not hf.audio_config:
        return language_model
    conformer = Conformer.of(hf.audio_config)
    audio = ConformerAudio(**_shared_fields(hf), feature_size=conformer.mel_bins, conformer=conformer)
    return replace(language_model, audio=audio)


def gemma4_unified_audio(hf: Any, language_model: ModelSpec) -> ModelSpec:
    if not hf.audio_config:
        return language_model
    audio = UnifiedAudio(**_shared_fields(hf), feature_size=hf.audio_config.audio_embed_dim)
    return replace(language_model, audio=audio)


def _shared_fields(hf: Any) -> dict[str, Any]:
    return {
        "hidden_size": hf.text_config.hidden_size,
        "token_id": hf.audio_token_id,
        "ids_before": (hf.boa_token_id,),
        "ids_after": (hf.eoa_token_index,),
        "width": hf.audio_config.output_proj_dims,
        "final_norm": UnitNorm(hf.audio_config.rms_norm_eps),
    }


@dataclass(frozen=True)
class Gemma4Audio(Audio):
    width: int  # What is projected to a row has this many elements.
    final_norm: UnitNorm

    placeholder = "<|audio|>"
    placeholder_text = placeholder

    def tokens_in(self, frames: int) -> int:
        return self.rows_in(frames)

    def cut(self, samples: Float[np.ndarray, " samples"], extractor: FeatureExtractor) -> list[Window]:
        """Keeps every window. The conformer's own processor drops all but the first."""
        return self.in_windows(extractor(samples))

    def params(self) -> Tree:
        projection = Linear.of("embed_audio.embedding_projection")
        return super().params() | {"projection": projection.replicated(self.hidden_size, self.width)}

    def project(
        self, weights: Tree, x: Float[Array, "rows width"], context: LayerContext
    ) -> Float[Array, "rows hidden"]:
        x = self.final_norm(weights["final_norm"], x, context)
        return context.linear(weights["projection"], x)


@dataclass(frozen=True)
class ConformerAudio(Gemma4Audio):
    conformer: Conformer

    @property
    def window_frames(self) -> int:
        return _WINDOW_ROWS * _FRAMES_PER_ROW

    @property
    def fewest_frames(self) -> int:
        return self.window_frames // 4

    def rows_in(self, frames: Any) -> Any:
        return halved(halved(frames))

    def extractor(self, written: Mapping[str, Any]) -> FeatureExtractor:
        return MagnitudeLogMel.of(written, self.feature_size)

    def __call__(
        self, weights: Tree, x: Float[Array, "frames mel_bins"], context: LayerContext
    ) -> Float[Array, "rows hidden"]:
        assert isinstance(context, AudioContext)
        x = self.conformer(weights["conformer"], x, context)
        return self.project(weights, x, replace(context, live=self.rows_in(context.heard)))


@dataclass(frozen=True)
class UnifiedAudio(Gemma4Audio):
    """Makes each row of its own samples alone, so it does not matter where a window ends."""

    @property
    def window_frames(self) -> int:
        return _WINDOW_ROWS

    def rows_in(self, frames: Any) -> Any:
        return frames

    def extractor(self, written: Mapping[str, Any]) -> FeatureExtractor:
        rate = written.get("sampling_rate", BareSamples.sampling_rate)
        return BareSamples(self.feature_size, rate, hop_length=self.feature_size)

    def __call__(
        self, weights: Tree, x: Float[Array, "frames samples"], context: LayerContext
    ) -> Float[Array, "rows hidden"]:
        assert isinstance(context, AudioContext)
        return self.project(weights, x, replace(context, live=context.heard))
