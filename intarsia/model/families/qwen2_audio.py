"""Builds Qwen2-Audio, which runs Whisper's encoder on each 30 seconds of a clip and pools two tokens into a row."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from intarsia.model.blocks.linear import Linear
from intarsia.model.context import LayerContext
from intarsia.model.modalities.audio import Audio, AudioContext, Window
from intarsia.model.modalities.extractor import FeatureExtractor
from intarsia.model.modalities.log_mel import LogMel
from intarsia.model.modalities.whisper import WhisperEncoder, halved
from intarsia.model.params import Tree
from intarsia.model.spec import ModelSpec
from intarsia.ops.integers import ceil_div

# The processor pads a clip with silence. The two convolutions read this far into it, so the rest is left out.
_FRAMES_OF_SILENCE = 2
_FEWEST_FRAMES = 3  # It takes this many frames to make a row.


def qwen2_audio(hf: Any, language_model: ModelSpec) -> ModelSpec:
    tower = hf.audio_config
    audio = Qwen2Audio(language_model.hidden_size, hf.audio_token_id, tower.num_mel_bins, WhisperEncoder.of(tower))
    return replace(language_model, audio=audio)


@dataclass(frozen=True)
class Qwen2Audio(Audio):
    whisper: WhisperEncoder

    placeholder = "<|AUDIO|>"
    placeholder_text = "<|audio_bos|><|AUDIO|><|audio_eos|>"
    numbered_text = "Audio {number}: " + placeholder_text + "\n"

    @property
    def window_frames(self) -> int:
        return self.whisper.max_frames

    def rows_in(self, frames: Any) -> Any:
        return halved(frames) // 2

    def tokens_in(self, frames: int) -> int:
        return halved(frames)

    def cut(self, samples: Float[np.ndarray, " samples"], log_mel: FeatureExtractor) -> list[Window]:
        """Treats each window as the processor treats a clip. The processor itself drops all but the first."""
        assert isinstance(log_mel, LogMel)
        most = self.window_frames * log_mel.hop_length
        first, *later = np.split(samples, range(most, len(samples), most))
        fewest = _FEWEST_FRAMES * log_mel.hop_length
        later = [np.pad(stretch, (0, max(fewest - len(stretch), 0))) for stretch in later]
        return [self._window(stretch, log_mel) for stretch in (first, *later)]

    def _window(self, samples: Float[np.ndarray, " samples"], log_mel: LogMel) -> Window:
        hop = log_mel.hop_length
        heard = ceil_div(len(samples), hop)
        given = heard + _FRAMES_OF_SILENCE
        length = min(given * hop + log_mel.n_fft, self.window_frames * hop)
        return Window(log_mel(np.pad(samples, (0, length - len(samples))))[:given], heard)

    def params(self) -> Tree:
        projector = Linear.of("multi_modal_projector.linear", bias=True)
        return super().params() | {"projector": projector.replicated(self.hidden_size, self.whisper.final_norm.size)}

    def __call__(self, weights: Tree, x: Float[Array, "frames mel_bins"], context: LayerContext) -> Array:
        assert isinstance(context, AudioContext)
        rows = self.rows_in(len(x))
        x = self.whisper(weights["whisper"], x, context)
        x = x[: 2 * rows].reshape(rows, 2, -1).mean(1)
        x = self.whisper.final_norm(weights["whisper"]["final_norm"], x, context)
        return replace(context, live=self.rows_in(context.heard)).linear(weights["projector"], x)
