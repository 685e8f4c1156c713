"""The served model as a differentiable function, to train an encoder or a soft prompt against."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from intarsia.model import decoder
from intarsia.model.checkpoint import Checkpoint
from intarsia.model.config import DecoderConfig
from intarsia.model.hf_config import as_stored, read_config
from intarsia.model.loader import load_weights
from intarsia.model.sharding import make_mesh
from intarsia.model.weights import Weights, sources
from intarsia.ops.xla import XlaBackend, dense_attention


def load_differentiable(
    model: str | os.PathLike[str], *, dtype: Any = "float32", revision: str | None = None
) -> tuple[Callable[..., Array], Any]:
    """Gives `logits(weights, ids, embeds, is_token)` and the weights, a tree of plain arrays on one device.

    `ids` and `is_token` are (..., T) and `embeds` is (..., T, hidden); the result is (..., T, vocab) in float32.
    Where `is_token` is true the id is looked up, and elsewhere the row is fed. Attention is causal: pad at the end.
    """
    checkpoint, dtype = Checkpoint(os.fspath(model), revision), np.dtype(dtype)
    folder = checkpoint.small_files()
    config = read_config(folder, {})[1]
    read = checkpoint.tensor_reader(folder)
    config = as_stored(config, read)
    # Not `on_cpu`, whose 16-bit weights are held as integers, which have no gradient.
    backend, mesh = XlaBackend(1, dtype, on_cpu=False), make_mesh(jax.local_devices()[:1])
    weights = load_weights(sources(config), read, backend, dtype, mesh, progress=False)
    return partial(_logits, config), jax.tree.map(lambda array: array.addressable_data(0), weights)


def _logits(
    config: DecoderConfig,
    weights: Weights[Array],
    ids: Int[Array, "*batch tokens"],
    embeds: Float[Array, "*batch tokens hidden"],
    is_token: Bool[Array, "*batch tokens"],
) -> Float[Array, "*batch tokens vocab"]:
    if jnp.shape(embeds)[-1:] != (config.hidden_size,):
        raise ValueError(f"embeds has the shape {jnp.shape(embeds)}; expected (..., T, {config.hidden_size}).")

    def attend(q: Array, k: Array, v: Array, _layer: Array, window: Array, _cache: None) -> tuple[Array, None]:
        return dense_attention(q, k, v, window, config.attention_scale, config.attention_soft_cap), None

    def of_one(ids: Array, embeds: Array, is_token: Array) -> Array:
        x = decoder.embed(config, weights, ids, embeds.astype(weights.embedding.dtype), is_token)
        positions = jnp.broadcast_to(jnp.arange(len(ids))[:, None], (len(ids), 3))
        return decoder.logits(config, weights, decoder.decode(config, weights, x, positions, attend, None).hidden)

    return jnp.vectorize(of_one, signature="(t),(t,h),(t)->(t,v)")(ids, embeds, is_token)
