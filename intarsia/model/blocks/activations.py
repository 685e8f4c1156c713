"""Activation functions, by transformers' names."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from intarsia.ops.tokenwise.xla import Tokenwise

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": jax.nn.gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
}


def gated(name: str, gate_up: Float[Array, "tokens 2*size"], kernel: Tokenwise) -> Float[Array, "tokens size"]:
    """The activation of the first half, times the second."""
    if ACTIVATIONS[name] is jax.nn.silu:
        return kernel.silu_and_mul(gate_up)
    gate, up = jnp.split(gate_up, 2, axis=1)
    return ACTIVATIONS[name](gate) * up


def check_activation(name: str) -> None:
    if name not in ACTIVATIONS:
        raise ValueError(f"The activation {name!r} is not supported; these are: {', '.join(ACTIVATIONS)}.")
