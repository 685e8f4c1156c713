"""Builds Ultravox: Whisper's encoder, and a projector that joins neighbouring tokens, before any language model.

transformers does not have it. The definition is vLLM's, and the processor is that of the model's repository.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.activations import ACTIVATIONS, check_activation
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.norm import RMSNorm
from intarsia.model.blocks.positions import LearnedPositions
from intarsia.model.context import LayerContext
from intarsia.model.modalities.audio import Audio, AudioContext, Window
from intarsia.model.modalities.extractor import FeatureExtractor
from intarsia.model.modalities.whisper import WhisperEncoder, halved, whisper_layers, zero_from
from intarsia.model.params import Tree
from intarsia.model.spec import ModelSpec
from intarsia.model.stack import Stack
from intarsia.ops.integers import ceil_div, round_up

# A config.json may leave these out.
CONFIG_DEFAULTS = {
    "audio_token_index": 32000,
    "hidden_size": 4096,
    "stack_factor": 8,
    "projector_act": "swiglu",
    "projector_ln_mid": False,
    "num_projector_layers": 0,
    "audio_latency_block_size": None,
}
_PROJECTOR = "multi_modal_projector"
_NORM_EPS = 1e-6
_FEWEST_HOPS = 2


def ultravox(hf: Any, language_model: ModelSpec) -> ModelSpec:
    tower = hf.audio_config
    if tower.model_type != "whisper":
        raise ValueError(f"The audio tower {tower.model_type} is not supported; Whisper is.")
    if hf.audio_latency_block_size:
        raise ValueError("The model's config sets audio_latency_block_size, which is not supported.")
    joined_width = tower.d_model * hf.stack_factor
    projector = TransformerProjector if hf.num_projector_layers else FeedForwardProjector
    audio = UltravoxAudio(
        hidden_size=language_model.hidden_size,
        token_id=hf.audio_token_index if hf.audio_token_index < language_model.vocab_size else 0,
        feature_size=tower.num_mel_bins,
        whisper=WhisperEncoder.of(tower),
        stack_factor=hf.stack_factor,
        norm=_norm("ln_pre", joined_width),
        projector=projector.of(hf, joined_width, language_model.hidden_size),
    )
    return replace(language_model, audio=audio)


def _norm(name: str, size: int) -> RMSNorm:
    return RMSNorm(f"{_PROJECTOR}.{name}", size, _NORM_EPS)


@dataclass(frozen=True)
class UltravoxAudio(Audio):
    whisper: WhisperEncoder
    stack_factor: int
    norm: RMSNorm
    projector: Block

    placeholder = "<|audio|>"
    placeholder_text = placeholder
    adds_special_tokens = False

    @property
    def window_frames(self) -> int:
        return self.whisper.max_frames

    def rows_in(self, frames: Any) -> Any:
        return ceil_div(halved(frames), self.stack_factor)

    def tokens_in(self, frames: int) -> int:
        return halved(frames)

    def cut(self, samples: Float[np.ndarray, " samples"], log_mel: FeatureExtractor) -> list[Window]:
        hops = max(ceil_div(len(samples), log_mel.hop_length), _FEWEST_HOPS)
        return self.in_windows(log_mel(np.pad(samples, (0, hops * log_mel.hop_length - len(samples)))))

    def __call__(self, weights: Tree, x: Float[Array, "frames mel_bins"], context: LayerContext) -> Array:
        assert isinstance(context, AudioContext)
        x = self.whisper(weights["whisper"], x, context)
        x = zero_from(halved(context.heard), self.whisper.final_norm(weights["whisper"]["final_norm"], x, context))
        x = jnp.pad(x, [(0, round_up(len(x), self.stack_factor) - len(x)), (0, 0)]).reshape(-1, self.norm.size)
        context = context.over(self.rows_in(context.heard), len(x))
        return self.projector(weights["projector"], self.norm(weights["norm"], x, context), context)


@dataclass(frozen=True)
class FeedForwardProjector(Block):
    inputs: int
    inner: int
    outputs: int
    activation: str
    # Exactly one of these two norms is set.
    middle_norm: RMSNorm | None
    final_norm: RMSNorm | None

    @classmethod
    def of(cls, hf: Any, inputs: int, outputs: int) -> "FeedForwardProjector":
        if hf.projector_act != "swiglu":
            check_activation(hf.projector_act)
        plain = cls(inputs, hf.hidden_size, outputs, hf.projector_act, None, None)
        if hf.projector_ln_mid:
            return replace(plain, middle_norm=_norm("ln_mid", plain.activated))
        return replace(plain, final_norm=_norm("ln_post", outputs))

    @property
    def activated(self) -> int:
        return self.inner // 2 if self.activation == "swiglu" else self.inner

    def params(self) -> Tree:
        return super().params() | {
            "up": Linear.of(f"{_PROJECTOR}.linear_1").replicated(self.inner, self.inputs),
            "down": Linear.of(f"{_PROJECTOR}.linear_2").replicated(self.outputs, self.activated),
        }

    def __call__(self, weights: Tree, x: Float[Array, "rows inputs"], context: LayerContext) -> Array:
        x = context.linear(weights["up"], x)
        if self.activation == "swiglu":
            up, gate = jnp.split(x, 2, axis=1)  # The halves are the other way round from Llama's.
            x = up * ACTIVATIONS["silu"](gate)
        else:
            x = ACTIVATIONS[self.activation](x)
        if self.middle_norm:
            x = self.middle_norm(weights["middle_norm"], x, context)
        x = context.linear(weights["down"], x)
        return self.final_norm(weights["final_norm"], x, context) if self.final_norm else x


@dataclass(frozen=True)
class TransformerProjector(Block):
    inputs: int
    outputs: int
    positions: LearnedPositions
    layers: Stack
    final_norm: RMSNorm

    @classmethod
    def of(cls, hf: Any, inputs: int, outputs: int) -> "TransformerProjector":
        tower = hf.audio_config
        positions = LearnedPositions(f"{_PROJECTOR}.embed_positions", tower.max_source_positions, tower.d_model)
        layers = whisper_layers(tower, _PROJECTOR, hf.num_projector_layers)
        return cls(inputs, outputs, positions, layers, _norm("ln_post", tower.d_model))

    def params(self) -> Tree:
        width = self.final_norm.size
        return super().params() | {
            "in": Linear.of(f"{_PROJECTOR}.linear_in", bias=True).replicated(width, self.inputs),
            "out": Linear.of(f"{_PROJECTOR}.linear_out", bias=True).replicated(self.outputs, width),
        }

    def __call__(self, weights: Tree, x: Float[Array, "rows inputs"], context: LayerContext) -> Array:
        x = self.positions(weights["positions"], context.linear(weights["in"], x), context)
        x = self.layers(weights["layers"], x, context)
        return context.linear(weights["out"], self.final_norm(weights["final_norm"], x, context))
