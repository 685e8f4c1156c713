"""Offers the served model as a differentiable function, to train an encoder, a soft prompt or a KV prefix against."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from intarsia.model.adapters.own_adapter import open_weights
from intarsia.model.blocks.score_head import ScoreHead
from intarsia.model.config.hf_config import read_config, with_stored_head
from intarsia.model.config.schemes import without_schemes
from intarsia.model.context import LayerContext
from intarsia.model.kv_prefix import prefix_shape
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.model.loading.loader import load_weights
from intarsia.model.loading.weight_formats import Formats
from intarsia.model.params import Tree
from intarsia.model.sharding import make_mesh
from intarsia.model.spec import ModelSpec
from intarsia.ops.attention.contract import NO_WINDOW
from intarsia.ops.attention.xla import dense_attention
from intarsia.ops.experts.xla import XlaExperts
from intarsia.ops.matmul.kernel import XlaMatmul
from intarsia.ops.recurrent.contract import RecurrentInputs
from intarsia.ops.recurrent.convolution import dense_convolution
from intarsia.ops.recurrent.xla import dense_recurrence

HalfPrefix = Float[Array, "*batch layers kv_heads prefix head_dim"]


def load_differentiable(
    model: str | os.PathLike[str], *, dtype: Any = "float32", revision: str | None = None
) -> tuple[Callable[..., Array], Any]:
    """Loads a language model as a pure JAX function, which has gradients for its rows, a KV prefix and its weights.

    Args:
        model: A folder, or a name on the hub. A quantized checkpoint is widened.
        dtype: The type of the matrices and the activations.
        revision: A branch, tag or commit on the hub.

    Returns:
        The function `logits(weights, ids, embeds, is_token)`, and the weights: a tree of plain arrays on one device.
        `ids` and `is_token` are (..., T), `embeds` is (..., T, hidden), and the result is (..., T, vocab) in float32.
        Where `is_token` is true the id is looked up, and elsewhere the row is fed. Attention is causal: pad at the end.
        A model that reads ids beside its rows reads all of `ids`, so give the pad id where serving would.
        A fifth argument, `kv_prefix`, may map "keys" and "values" to arrays of (..., layers, kv_heads, P, head_dim),
        as `LLM.encode_prefix` gives them. The T positions then follow those P.

    Raises:
        ValueError: If the model's files are missing or damaged, or it is of no family that we have.
    """
    checkpoint = Checkpoint(os.fspath(model), revision)
    _, spec = read_config(checkpoint.small_files(), {}, checkpoint.links)
    read = open_weights(checkpoint, spec)
    if isinstance(spec.score_head, ScoreHead):
        raise ValueError(f"{checkpoint.name} has a head for scores and none for tokens, so it gives no logits.")
    if not spec.head.is_tied and not read.has(spec.head.tensor):
        raise ValueError(f"The weights of {checkpoint.name} lack the tensor {spec.head.tensor}, so it gives no logits.")
    spec = without_schemes(with_stored_head(spec, read))
    # With `on_cpu`, 16-bit weights would be held as integers, and those have no gradient.
    formats = Formats(XlaMatmul(on_cpu=False), np.dtype(dtype))
    weights = load_weights(spec.params(), read, formats, make_mesh(jax.local_devices()[:1]))
    return partial(_logits, spec), jax.tree.map(lambda array: array.addressable_data(0), weights)


@dataclass(kw_only=True)
class DenseContext(LayerContext):
    """Runs layers over one whole sequence, with no cache."""

    prefix: tuple[HalfPrefix, ...] = ()  # These are the keys and the values of the positions before it, if any.

    def attend(self, q: Array, k: Array, v: Array, sinks: Array | None = None) -> Array:
        if self.prefix:
            assert self.layer
            earlier_keys, earlier_values = (half[self.layer.index].swapaxes(0, 1) for half in self.prefix)
            k = jnp.concatenate([earlier_keys.astype(k.dtype), k])
            v = jnp.concatenate([earlier_values.astype(v.dtype), v])
        if self.kv.is_latent:
            k = v = jnp.concatenate([k, v], axis=2)
        return dense_attention(q, k, v, self.kv.window or NO_WINDOW, self.kv.scale, self.kv.soft_cap, sinks)

    def convolve(self, x: Array, filters: Array) -> Array:
        return dense_convolution(x, filters)

    def recur(self, inputs: RecurrentInputs) -> Array:
        return dense_recurrence(inputs)


def _logits(
    spec: ModelSpec,
    weights: Tree,
    ids: Int[Array, "*batch tokens"],
    embeds: Float[Array, "*batch tokens hidden"],
    is_token: Bool[Array, "*batch tokens"],
    kv_prefix: Mapping[str, HalfPrefix] | None = None,
) -> Float[Array, "*batch tokens vocab"]:
    if jnp.shape(embeds)[-1:] != (spec.hidden_size,):
        raise ValueError(f"embeds has the shape {jnp.shape(embeds)}; expected (..., T, {spec.hidden_size}).")
    dtype = weights["embedding"].dtype
    halves = () if kv_prefix is None else _checked_halves(spec, kv_prefix)
    start = halves[0].shape[-2] if halves else 0

    def of_sequence(ids: Array, embeds: Array, is_token: Array, *prefix: HalfPrefix) -> Array:
        x = jnp.where(is_token[:, None], spec.embed(weights, ids).astype(dtype), embeds.astype(dtype))
        positions = jnp.broadcast_to(start + jnp.arange(len(ids))[:, None], (len(ids), 3))
        context = DenseContext(
            ids=ids,
            positions=positions,
            rotary_tables=spec.rotary_tables(positions),
            expert_kernel=XlaExperts(is_differentiable=True),
            prefix=prefix,
        )
        return spec.logits(weights, spec.hidden_states(weights, x, context))

    signature = "(t),(t,h),(t)" + ",(l,k,p,d)" * len(halves) + "->(t,v)"
    return jnp.vectorize(of_sequence, signature=signature)(ids, embeds, is_token, *halves)


def _checked_halves(spec: ModelSpec, kv_prefix: Mapping[str, HalfPrefix]) -> tuple[HalfPrefix, HalfPrefix]:
    try:
        layers, kv_heads, head_dim = prefix_shape(spec.states())
    except ValueError as error:
        raise ValueError(f"This model takes no kv_prefix, since {error}.") from None
    if not (isinstance(kv_prefix, Mapping) and {"keys", "values"} <= kv_prefix.keys()):
        raise ValueError("kv_prefix must be a dict with keys and values.")
    keys = jnp.asarray(kv_prefix["keys"])
    values = jnp.asarray(kv_prefix["values"])
    if keys.shape != values.shape or (keys.shape[-4:-2], keys.shape[-1:]) != ((layers, kv_heads), (head_dim,)):
        raise ValueError(
            f"kv_prefix has keys of {keys.shape} and values of {values.shape}; "
            f"expected both to be (..., {layers}, {kv_heads}, P, {head_dim})."
        )
    return keys, values
