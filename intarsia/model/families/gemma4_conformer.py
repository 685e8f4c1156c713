"""Defines Gemma 4's audio tower, a conformer. Its layers look only backwards, so padding never reaches a clip."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.activations import ACTIVATIONS, check_activation
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.norm import LayerNorm, RMSNorm
from intarsia.model.context import LayerContext
from intarsia.model.families.gemma4_vision import ClippedLinear
from intarsia.model.modalities.audio import AudioContext
from intarsia.model.modalities.whisper import TAPS, halved, neighbourhoods, zero_from
from intarsia.model.params import Param, Role, Tree
from intarsia.model.stack import Stack
from intarsia.ops.attention.contract import LOWEST_SCORE
from intarsia.ops.dtypes import precision_for

_NORM_EPS = 1e-6  # Only the norms beside a convolution have the config's.
_LONGEST_TIMESCALE = 1e4
_SUBSAMPLING = "audio_tower.subsample_conv_projection"


@dataclass(frozen=True)
class ClampedNorm(RMSNorm):
    """An RMS norm that clamps its input first."""

    bound: float = math.inf

    def __call__(self, weights: Tree, x: Float[Array, "tokens width"], context: LayerContext) -> Array:
        bound = min(self.bound, float(jnp.finfo(x.dtype).max))
        return super().__call__(weights, jnp.clip(x, -bound, bound), context)


@dataclass(frozen=True)
class Subsampling(Block):
    """A convolution that halves both the frames and the bins, with a norm and a ReLU after it."""

    module: str
    inputs: int
    norm: LayerNorm

    @classmethod
    def of(cls, hf: Any, module: str, inputs: int, outputs: int) -> "Subsampling":
        return cls(f"{module}.conv", inputs, LayerNorm(f"{module}.norm", outputs, hf.rms_norm_eps, has_bias=False))

    def params(self) -> Tree:
        return super().params() | {"kernel": Linear.of(self.module).replicated(self.norm.size, self.inputs, TAPS, TAPS)}

    def __call__(
        self, weights: Tree, x: Float[Array, "frames bins inputs"], context: LayerContext
    ) -> Float[Array, "frames/2 bins/2 outputs"]:
        """Convolves the frames that are live, and gives zeros for the rest."""
        x = neighbourhoods(x, stride=2)
        frames, bins, _ = x.shape
        live = halved(context.live) * bins
        x = replace(context, live=live).linear(weights["kernel"], x.reshape(frames * bins, -1))
        x = jax.nn.relu(self.norm(weights["norm"], x, context))
        return zero_from(live, x).reshape(frames, bins, -1)


@dataclass(frozen=True)
class FeedForward(Block):
    activation: str
    share: float  # This much of the output is added to the residual.
    norm: ClampedNorm
    up: ClippedLinear
    down: ClippedLinear
    post_norm: ClampedNorm

    @classmethod
    def of(cls, hf: Any, module: str) -> "FeedForward":
        width = hf.hidden_size
        return cls(
            activation=hf.hidden_act,
            share=hf.residual_weight,
            norm=_clamped_norm(hf, f"{module}.pre_layer_norm"),
            up=ClippedLinear(f"{module}.ffw_layer_1", width, 4 * width, hf.use_clipped_linears),
            down=ClippedLinear(f"{module}.ffw_layer_2", 4 * width, width, hf.use_clipped_linears),
            post_norm=_clamped_norm(hf, f"{module}.post_layer_norm"),
        )

    def __call__(self, weights: Tree, x: Float[Array, "tokens width"], context: LayerContext) -> Array:
        x = self.norm(weights["norm"], x, context)
        x = context.tokenwise.activate(ACTIVATIONS[self.activation], self.up(weights["up"], x, context))
        x = self.post_norm(weights["post_norm"], self.down(weights["down"], x, context), context)
        return (x.astype(jnp.float32) * self.share).astype(x.dtype)


@dataclass(frozen=True)
class LocalAttention(Block):
    """Attention to the last few tokens, whose keys get a term for their distance. No kernel of ours adds one."""

    heads: int
    head_dim: int
    window: int  # A token sees this many, including itself.
    soft_cap: float
    norm: ClampedNorm
    q: ClippedLinear
    k: ClippedLinear
    v: ClippedLinear
    out: ClippedLinear
    post_norm: ClampedNorm

    @classmethod
    def of(cls, hf: Any) -> "LocalAttention":
        def linear(name: str) -> ClippedLinear:
            return ClippedLinear(f"self_attn.{name}", hf.hidden_size, hf.hidden_size, hf.use_clipped_linears)

        return cls(
            heads=hf.num_attention_heads,
            head_dim=hf.hidden_size // hf.num_attention_heads,
            window=hf.attention_context_left - 1,
            soft_cap=hf.attention_logit_cap,
            norm=_clamped_norm(hf, "norm_pre_attn"),
            q=linear("q_proj"),
            k=linear("k_proj"),
            v=linear("v_proj"),
            out=linear("post"),
            post_norm=_clamped_norm(hf, "norm_post_attn"),
        )

    def params(self) -> Tree:
        width = self.heads * self.head_dim
        return super().params() | {
            "distances": Linear.of("self_attn.relative_k_proj").replicated(width, width),
            "q_scale": Param.of("self_attn.per_dim_scale", (self.head_dim,), Role.VECTOR),
        }

    def __call__(self, weights: Tree, x: Float[Array, "tokens width"], context: LayerContext) -> Array:
        x = self.norm(weights["norm"], x, context)
        q = self._by_head(self.q(weights["q"], x, context))
        k = self._by_head(self.k(weights["k"], x, context))
        v = self._by_head(self.v(weights["v"], x, context))
        q *= jax.nn.softplus(weights["q_scale"]) * self.head_dim**-0.5 / math.log(2)
        k *= math.log1p(math.e) / math.log(2)
        sinusoids = jnp.asarray(self._sinusoids(), x.dtype)
        by_distance = self._by_head(replace(context, live=None).linear(weights["distances"], sinusoids))

        keys = jnp.stack(_delayed(k, self.window), axis=1) + by_distance
        values = jnp.stack(_delayed(v, self.window), axis=1)
        # Written as a product and a sum, the scores of a long clip come out wrong on the CPU in jax 0.10.2.
        scores = jnp.einsum("thd,twhd->thw", q, keys, precision=precision_for(q.dtype))
        scores = self.soft_cap * jnp.tanh(scores / self.soft_cap)
        is_in_clip = np.arange(self.window) <= np.arange(len(x))[:, None, None]
        shares = jax.nn.softmax(jnp.where(is_in_clip, scores, LOWEST_SCORE))
        y = jnp.einsum("thw,twhd->thd", shares, values, precision=precision_for(v.dtype))

        y = self.out(weights["out"], y.reshape(x.shape).astype(x.dtype), context)
        return self.post_norm(weights["post_norm"], y, context)

    def _by_head(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens heads head_dim"]:
        return x.reshape(-1, self.heads, self.head_dim).astype(jnp.float32)

    def _sinusoids(self) -> Float[np.ndarray, "window width"]:
        """Returns the sines and then the cosines that stand for each distance."""
        timescales = np.geomspace(1, _LONGEST_TIMESCALE, self.heads * self.head_dim // 2)
        angles = np.arange(self.window)[:, None] / timescales
        return np.hstack([np.sin(angles), np.cos(angles)])


@dataclass(frozen=True)
class LightConvolution(Block):
    """A gated linear unit, and then a causal convolution of each channel by itself."""

    activation: str
    taps: int
    norm: RMSNorm
    start: ClippedLinear
    inner_norm: ClampedNorm
    end: ClippedLinear

    @classmethod
    def of(cls, hf: Any) -> "LightConvolution":
        width = hf.hidden_size
        return cls(
            activation=hf.hidden_act,
            taps=hf.conv_kernel_size,
            norm=RMSNorm.of(hf, "lconv1d.pre_layer_norm"),
            start=ClippedLinear("lconv1d.linear_start", width, 2 * width, hf.use_clipped_linears),
            inner_norm=replace(_clamped_norm(hf, "lconv1d.conv_norm"), eps=hf.rms_norm_eps),
            end=ClippedLinear("lconv1d.linear_end", width, width, hf.use_clipped_linears),
        )

    def params(self) -> Tree:
        filters = Param.of("lconv1d.depthwise_conv1d.weight", (self.norm.size, 1, self.taps), Role.FILTERS)
        return super().params() | {"filters": filters}

    def __call__(self, weights: Tree, x: Float[Array, "tokens width"], context: LayerContext) -> Array:
        x = self.norm(weights["norm"], x, context)
        gated = jax.nn.glu(self.start(weights["start"], x, context).astype(jnp.float32))
        taps = weights["filters"][::-1]  # The last one is for the token itself.
        convolved = sum(tap * earlier for tap, earlier in zip(taps, _delayed(gated, self.taps), strict=True))
        x = self.inner_norm(weights["inner_norm"], jnp.asarray(convolved, x.dtype), context)
        return self.end(weights["end"], context.tokenwise.activate(ACTIVATIONS[self.activation], x), context)


@dataclass(frozen=True)
class ConformerLayer(Block):
    first_mlp: FeedForward
    attention: LocalAttention
    convolution: LightConvolution
    second_mlp: FeedForward
    norm: ClampedNorm

    @classmethod
    def of(cls, hf: Any) -> "ConformerLayer":
        return cls(
            first_mlp=FeedForward.of(hf, "feed_forward1"),
            attention=LocalAttention.of(hf),
            convolution=LightConvolution.of(hf),
            second_mlp=FeedForward.of(hf, "feed_forward2"),
            norm=_clamped_norm(hf, "norm_out"),
        )

    def __call__(self, weights: Tree, x: Float[Array, "tokens width"], context: LayerContext) -> Array:
        x += self.first_mlp(weights["first_mlp"], x, context)
        x += self.attention(weights["attention"], x, context)
        x += self.convolution(weights["convolution"], x, context)
        x += self.second_mlp(weights["second_mlp"], x, context)
        return self.norm(weights["norm"], x, context)


@dataclass(frozen=True)
class Conformer(Block):
    """Encodes each four frames as a token."""

    mel_bins: int
    width: int
    output_size: int
    first: Subsampling
    second: Subsampling
    layers: Stack

    @classmethod
    def of(cls, hf: Any) -> "Conformer":
        _check_supported(hf)
        first_channels, second_channels = hf.subsampling_conv_channels
        return cls(
            mel_bins=first_channels,  # The config has no key for these, and transformers takes the two to be equal.
            width=hf.hidden_size,
            output_size=hf.output_proj_dims,
            first=Subsampling.of(hf, f"{_SUBSAMPLING}.layer0", 1, first_channels),
            second=Subsampling.of(hf, f"{_SUBSAMPLING}.layer1", first_channels, second_channels),
            layers=Stack((ConformerLayer.of(hf),) * hf.num_hidden_layers, "audio_tower.layers.{}."),
        )

    def params(self) -> Tree:
        inputs = self.mel_bins // 4 * self.second.norm.size
        return super().params() | {
            "input": Linear.of(f"{_SUBSAMPLING}.input_proj_linear").replicated(self.width, inputs),
            "output": Linear.of("audio_tower.output_proj", bias=True).replicated(self.output_size, self.width),
        }

    def __call__(
        self, weights: Tree, x: Float[Array, "frames mel_bins"], context: LayerContext
    ) -> Float[Array, "tokens output_size"]:
        assert isinstance(context, AudioContext)
        heard = context.heard
        x = self.first(weights["first"], x[..., None], replace(context, live=heard))
        x = self.second(weights["second"], x, replace(context, live=halved(heard)))
        context = replace(context, live=halved(halved(heard)))
        x = context.linear(weights["input"], x.reshape(len(x), -1))
        x = self.layers(weights["layers"], x, context)
        return context.linear(weights["output"], x)


def _clamped_norm(hf: Any, module: str) -> ClampedNorm:
    return ClampedNorm(module, hf.hidden_size, _NORM_EPS, bound=hf.gradient_clipping)


def _delayed(x: Float[Array, "tokens *width"], distances: int) -> list[Float[Array, "tokens *width"]]:
    """Returns, for each distance, what lies that far before each token. Before the first, there are zeros."""
    padded = jnp.pad(x, [(distances - 1, 0)] + [(0, 0)] * (x.ndim - 1))
    return [padded[start : start + len(x)] for start in reversed(range(distances))]


def _check_supported(hf: Any) -> None:
    check_activation(hf.hidden_act)
    if hf.attention_context_right:
        raise ValueError("An attention_context_right above 0 in audio_config is not supported.")
    if hf.attention_chunk_size != hf.attention_context_left - 1:  # transformers would shift the distances.
        raise ValueError("The attention_chunk_size in audio_config must be one less than attention_context_left.")
    if hf.attention_invalid_logits_value > -2 * hf.attention_logit_cap - 100:
        raise ValueError("The attention_invalid_logits_value in audio_config is too high to hide a token.")
