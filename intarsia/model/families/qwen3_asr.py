"""Builds Qwen3-ASR, which convolves each second of a spectrogram as a picture. Whisper's layers attend within a few."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.mlp import MLP
from intarsia.model.blocks.norm import LayerNorm
from intarsia.model.context import LayerContext
from intarsia.model.modalities.audio import Audio, AudioContext, Window
from intarsia.model.modalities.context import Groups
from intarsia.model.modalities.extractor import FeatureExtractor
from intarsia.model.modalities.whisper import NORM_EPS, Convolution, halved, whisper_layers
from intarsia.model.params import Tree
from intarsia.model.spec import ModelSpec
from intarsia.model.stack import Stack
from intarsia.ops.integers import ceil_div

_GROUPS_PER_CALL = 4
_FEWEST_CHUNKS = 4  # The smallest bucket holds this many.
_FEWEST_SAMPLES = 8000
_LONGEST_PERIOD = 10000  # This is the longest period of the sine positions.


def qwen3_asr(hf: Any, language_model: ModelSpec) -> ModelSpec:
    tower = hf.audio_config
    width = tower.d_model
    channels = tower.downsample_hidden_size
    chunk_frames = 2 * tower.n_window
    stem = ChunkStem(
        first=Convolution("audio_tower.conv2d1", 1, channels, stride=2, axes=2),
        second=Convolution("audio_tower.conv2d2", channels, channels, stride=2, axes=2),
        third=Convolution("audio_tower.conv2d3", channels, channels, stride=2, axes=2),
        inputs=channels * _convolved(tower.num_mel_bins),
        width=width,
    )
    up = Linear.of("multi_modal_projector.linear_1", bias=True)
    down = Linear.of("multi_modal_projector.linear_2", bias=True)
    audio = Qwen3Asr(
        hidden_size=language_model.hidden_size,
        token_id=hf.audio_token_id,
        feature_size=tower.num_mel_bins,
        chunk_frames=chunk_frames,
        group_chunks=tower.n_window_infer // chunk_frames,
        stem=stem,
        layers=whisper_layers(tower, "audio_tower", tower.encoder_layers, has_key_bias=True),
        norm=LayerNorm("audio_tower.ln_post", width, NORM_EPS),
        projector=MLP(width, width, tower.activation_function, up, down, output_size=language_model.hidden_size),
    )
    return replace(language_model.with_tied_head(hf.tie_word_embeddings), audio=audio)


def _convolved(length: Any) -> Any:
    return halved(halved(halved(length)))


@dataclass(frozen=True)
class ChunkStem(Block):
    """Takes one chunk's frames to its tokens, with positions that start again in each chunk."""

    first: Convolution
    second: Convolution
    third: Convolution
    inputs: int
    width: int

    def params(self) -> Tree:
        return super().params() | {"out": Linear.of("audio_tower.conv_out").replicated(self.width, self.inputs)}

    def __call__(
        self, weights: Tree, x: Float[Array, "frames mel_bins"], context: LayerContext
    ) -> Float[Array, "tokens width"]:
        x = self.first(weights["first"], x.T[:, :, None], context)
        x = self.second(weights["second"], x, context)
        x = self.third(weights["third"], x, context)
        x = context.linear(weights["out"], x.transpose(1, 2, 0).reshape(-1, self.inputs))
        angles = np.arange(len(x))[:, None] * np.geomspace(1, 1 / _LONGEST_PERIOD, self.width // 2)
        return x + np.hstack([np.sin(angles), np.cos(angles)]).astype(x.dtype)


@dataclass(frozen=True)
class Qwen3Asr(Audio):
    chunk_frames: int
    group_chunks: int  # This many chunks see each other.
    stem: ChunkStem
    layers: Stack
    norm: LayerNorm
    projector: MLP

    placeholder = "<|audio_pad|>"
    placeholder_text = "<|audio_start|><|audio_pad|><|audio_end|>"
    transcript_tag = "<asr_text>"

    @property
    def window_frames(self) -> int:
        return _GROUPS_PER_CALL * self.group_chunks * self.chunk_frames

    @property
    def fewest_frames(self) -> int:
        return _FEWEST_CHUNKS * self.chunk_frames

    def rows_in(self, frames: Any) -> Any:
        return frames // self.chunk_frames * _convolved(self.chunk_frames) + _convolved(frames % self.chunk_frames)

    def tokens_in(self, frames: int) -> int:
        return self.rows_in(frames)

    def transcription_prompt(self, context: str, language: str | None) -> tuple[str, str]:
        system = f"<|im_start|>system\n{context}<|im_end|>\n"  # The template writes it even if it is empty.
        forced = f"language {language}{self.transcript_tag}" if language else ""
        return f"{system}<|im_start|>user\n<|audio_start|>", f"<|audio_end|><|im_end|>\n<|im_start|>assistant\n{forced}"

    def cut(self, samples: Float[np.ndarray, " samples"], log_mel: FeatureExtractor) -> list[Window]:
        return self.in_windows(log_mel(np.pad(samples, (0, max(_FEWEST_SAMPLES - len(samples), 0)))))

    def __call__(self, weights: Tree, x: Float[Array, "frames mel_bins"], context: LayerContext) -> Array:
        assert isinstance(context, AudioContext)
        x = self._tokens(weights["stem"], x, context)
        live = self.rows_in(context.heard)
        longest = self.rows_in(self.group_chunks * self.chunk_frames)
        lengths = jnp.clip(live - longest * jnp.arange(ceil_div(len(x), longest)), 0, longest)
        context = replace(context, live=live, groups={None: Groups(lengths, longest)})
        x = self.layers(weights["layers"], x, context)
        return self.projector(weights["projector"], self.norm(weights["norm"], x, context), context)

    def _tokens(
        self, weights: Tree, x: Float[Array, "frames mel_bins"], context: AudioContext
    ) -> Float[Array, "tokens width"]:
        """Runs the stem a chunk at a time, since its convolutions' inputs take a thousand times its frames' memory."""
        chunks = x.reshape(-1, self.chunk_frames, self.feature_size)

        def add_chunk(index: Array, tokens: Array) -> Array:
            return tokens.at[index].set(self.stem(weights, chunks[index], context))

        zeros = jnp.zeros((len(chunks), _convolved(self.chunk_frames), self.stem.width), x.dtype)
        tokens = lax.fori_loop(0, ceil_div(context.heard, self.chunk_frames), add_chunk, zeros)
        return tokens.reshape(-1, self.stem.width)
