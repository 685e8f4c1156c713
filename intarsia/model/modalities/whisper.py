"""Defines Whisper's encoder, and its layers, which other audio towers use behind convolutions of their own."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from intarsia.model.block import Block
from intarsia.model.blocks.activations import ACTIVATIONS
from intarsia.model.blocks.attention import Attention
from intarsia.model.blocks.layer import PreNormLayer
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.mlp import MLP
from intarsia.model.blocks.norm import LayerNorm
from intarsia.model.blocks.positions import LearnedPositions
from intarsia.model.context import LayerContext
from intarsia.model.modalities.audio import AudioContext
from intarsia.model.params import Param, Role, Tree
from intarsia.model.stack import Stack

NORM_EPS = 1e-5
TAPS = 3  # A convolution has this many along each axis.


def whisper_layers(hf: Any, prefix: str, depth: int, has_key_bias: bool = False) -> Stack:
    width = hf.d_model
    heads = hf.encoder_attention_heads
    qkv = Linear.of("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", bias=has_key_bias)
    kind = Attention if has_key_bias else AttentionWithoutKeyBias
    attention = kind(width, heads, heads, width // heads, qkv, Linear.of("self_attn.out_proj", bias=True))
    up = Linear.of("fc1", bias=True)
    mlp = MLP(width, hf.encoder_ffn_dim, hf.activation_function, up, Linear.of("fc2", bias=True))
    attention_norm = LayerNorm("self_attn_layer_norm", width, NORM_EPS)
    layer = PreNormLayer(attention_norm, attention, LayerNorm("final_layer_norm", width, NORM_EPS), mlp)
    return Stack((layer,) * depth, prefix + ".layers.{}.")


def halved(length: Any) -> Any:
    """Returns what a convolution of stride 2 leaves of a length."""
    return (length + 1) // 2


def zero_from(length: Int[Array, ""], x: Float[Array, "tokens width"]) -> Float[Array, "tokens width"]:
    return jnp.where(jnp.arange(len(x))[:, None] < length, x, 0)


def neighbourhoods(x: Float[Array, "*places channels"], stride: int) -> Float[Array, "*strided_places inputs"]:
    """Returns what a convolution reads at each of its places, in the order of its kernel. The edges get zeros."""
    axes = x.ndim - 1
    for axis, length in enumerate(x.shape[:axes]):
        x = jnp.pad(jnp.moveaxis(x, axis, 0), [(1, 1)] + [(0, 0)] * (x.ndim - 1))
        x = jnp.stack([x[tap : tap + length : stride] for tap in range(TAPS)], -1)
        x = jnp.moveaxis(x, 0, axis)
    return x.reshape(*x.shape[:axes], -1)


@dataclass(frozen=True)
class AttentionWithoutKeyBias(Attention):
    def params(self) -> Tree:
        shape = (self.heads * self.head_dim,)
        return super().params() | {
            "q_bias": Param.of("self_attn.q_proj.bias", shape, Role.VECTOR),
            "v_bias": Param.of("self_attn.v_proj.bias", shape, Role.VECTOR),
        }

    def project(self, weights: Tree, x: Array, context: LayerContext) -> list[Array]:
        q, k, v = super().project(weights, x, context)
        q += weights["q_bias"].reshape(q.shape[1:])
        v += weights["v_bias"].reshape(v.shape[1:])
        return [q.astype(x.dtype), k, v.astype(x.dtype)]


@dataclass(frozen=True)
class Convolution(Block):
    """Convolves over all axes but the last, which has the channels, and then applies GELU.

    It runs as a matmul, on the back end's kernel.
    """

    module: str
    inputs: int
    outputs: int
    stride: int
    axes: int = 1

    def params(self) -> Tree:
        return Linear.of(self.module, bias=True).replicated(self.outputs, self.inputs, *[TAPS] * self.axes)

    def __call__(self, weights: Tree, x: Float[Array, "*places inputs"], context: LayerContext) -> Array:
        x = neighbourhoods(x, self.stride)
        y = context.linear(weights, x.reshape(-1, self.inputs * TAPS**self.axes))
        return context.tokenwise.activate(ACTIVATIONS["gelu"], y).reshape(*x.shape[: self.axes], self.outputs)


@dataclass(frozen=True)
class WhisperEncoder(Block):
    """Encodes each two frames as a token. The final norm is left to the family, since some pool before it."""

    first: Convolution
    second: Convolution
    positions: LearnedPositions
    layers: Stack
    final_norm: LayerNorm

    @classmethod
    def of(cls, hf: Any) -> "WhisperEncoder":
        width = hf.d_model
        return cls(
            first=Convolution("audio_tower.conv1", hf.num_mel_bins, width, stride=1),
            second=Convolution("audio_tower.conv2", width, width, stride=2),
            positions=LearnedPositions("audio_tower.embed_positions", hf.max_source_positions, width),
            layers=whisper_layers(hf, "audio_tower", hf.encoder_layers),
            final_norm=LayerNorm("audio_tower.layer_norm", width, NORM_EPS),
        )

    @property
    def max_frames(self) -> int:
        return 2 * self.positions.positions

    def __call__(
        self, weights: Tree, x: Float[Array, "frames mel_bins"], context: LayerContext
    ) -> Float[Array, "tokens width"]:
        assert isinstance(context, AudioContext)
        x = self.first(weights["first"], x, replace(context, live=context.given))
        context = context.over(halved(context.heard), halved(len(x)))
        x = self.second(weights["second"], zero_from(context.given, x), context)
        x = self.positions(weights["positions"], x, context)
        return self.layers(weights["layers"], x, context)
