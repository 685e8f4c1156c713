"""Defines norms over the last axis, which are computed in float32."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.context import LayerContext
from intarsia.model.params import Param, Role, Tree


@dataclass(frozen=True)
class RMSNorm(Block):
    module: str
    size: int
    eps: float
    offset: float = 0.0  # This is added to the stored scale.

    @classmethod
    def of(cls, hf: Any, module: str, size: int | None = None, offset: float = 0.0) -> "RMSNorm":
        return cls(module, size or hf.hidden_size, hf.rms_norm_eps, offset)

    def params(self) -> Tree:
        return Param.of(f"{self.module}.weight", (self.size,), Role.NORM)

    def __call__(self, weights: Tree, x: Float[Array, "*tokens size"], context: LayerContext) -> Array:
        return _rms_norm(x, self.eps, weights + self.offset, context).astype(x.dtype)


@dataclass(frozen=True)
class UnitNorm(Block):
    """An RMS norm with no scale."""

    eps: float

    def __call__(self, weights: Tree, x: Float[Array, "*tokens size"], context: LayerContext) -> Array:
        return context.tokenwise.rms_norm(x, self.eps).astype(x.dtype)


@dataclass(frozen=True)
class LayerNorm(Block):
    module: str
    size: int
    eps: float
    has_bias: bool = True
    offset: float = 0.0  # This is added to the stored scale.

    def params(self) -> Tree:
        params = {"weight": Param.of(f"{self.module}.weight", (self.size,), Role.NORM)}
        if self.has_bias:
            params["bias"] = Param.of(f"{self.module}.bias", (self.size,), Role.VECTOR)
        return params

    def __call__(self, weights: Tree, x: Float[Array, "*tokens size"], context: LayerContext) -> Array:
        y = _rms_norm(_centered(x, context), self.eps, weights["weight"] + self.offset, context)
        return (y + _along(weights["bias"], x) if self.has_bias else y).astype(x.dtype)


@dataclass(frozen=True)
class UnitLayerNorm(Block):
    """A layer norm with no scale and no bias."""

    eps: float

    def __call__(self, weights: Tree, x: Float[Array, "*tokens size"], context: LayerContext) -> Array:
        return context.tokenwise.rms_norm(_centered(x, context), self.eps).astype(x.dtype)


def _centered(x: Float[Array, "*tokens size"], context: LayerContext) -> Array:
    wide = x.astype(jnp.float32)
    return wide - context.tokenwise.total(wide) / x.shape[-1]


def _rms_norm(x: Array, eps: float, scale: Float[Array, "*tokens size"], context: LayerContext) -> Array:
    if scale.ndim == 1:
        return context.tokenwise.rms_norm(x, eps, scale)
    return context.tokenwise.rms_norm(x, eps) * _along(scale, x)


def _along(vector: Float[Array, "*tokens size"], x: Array) -> Array:
    """Shapes a vector to broadcast against `x`. Where adapters replace a norm, each token has a vector of its own."""
    return vector if vector.ndim == 1 else jnp.expand_dims(vector, range(1, x.ndim - 1))
