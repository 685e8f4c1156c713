"""The one way in which models use a weight matrix, whatever its layout."""

from abc import ABC, abstractmethod
from typing import Any, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int

Tree = TypeVar("Tree")


class CustomMatrix(ABC):
    """A matrix in a layout that only its own kernel reads."""

    @abstractmethod
    def multiply(self, x: Float[Array, "tokens in"], live: Array | None) -> Float[Array, "tokens out"]: ...

    @abstractmethod
    def take(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]: ...

    @abstractmethod
    def at_layer(self, layer: Int[Array, ""]) -> Self: ...


Matrix: TypeAlias = Float[Array, "*layers out in"] | CustomMatrix


def precision_for(dtype: DTypeLike) -> lax.Precision | None:
    """Accelerators round float32 operands to fewer bits unless told not to."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else None


def linear(
    x: Float[Array, "tokens in"],
    weight: Matrix,
    bias: Float[Array, " out"] | None = None,
    *,
    live: Int[Array, ""] | None = None,
    dtype: DTypeLike | None = None,
) -> Float[Array, "tokens out"]:
    """`x @ weight.T + bias`. Rows from `live` on are padding, which a kernel may skip."""
    if isinstance(weight, CustomMatrix):
        y = weight.multiply(x, live).astype(dtype or x.dtype)
    else:
        weight = weight.astype(x.dtype) if weight.dtype == jnp.int8 else weight
        y = jnp.einsum(
            "ti,oi->to", x, weight, precision=precision_for(x.dtype), preferred_element_type=dtype or x.dtype
        )
    return y if bias is None else (y + bias).astype(y.dtype)


def take_rows(weight: Matrix, ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
    return weight.take(ids) if isinstance(weight, CustomMatrix) else weight[ids]


def at_layer(stacked: Tree, layer: Int[Array, ""]) -> Tree:
    """One layer of a tree of stacked weights. Custom kernels get the whole stack, as a slice is a copy."""

    def is_custom(leaf: Any) -> bool:
        return isinstance(leaf, CustomMatrix)

    return jax.tree.map(lambda w: w.at_layer(layer) if is_custom(w) else w[layer], stacked, is_leaf=is_custom)
