"""The decoder that every family shares, as pure functions."""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from intarsia.model.activations import ACTIVATIONS
from intarsia.model.config import DecoderConfig
from intarsia.model.lora import Mix
from intarsia.model.rope import rotate
from intarsia.model.sharding import join_shards, shard_index, sum_shards
from intarsia.model.weights import Layer, Weights
from intarsia.ops.attention import NO_WINDOW
from intarsia.ops.linear import at_layer, linear, take_rows

Cache = TypeVar("Cache")
# (q, k, v, layer, window, cache) -> (output, cache)
Attend = Callable[[Array, Array, Array, Array, Array, Cache], tuple[Array, Cache]]


class Decoded(NamedTuple, Generic[Cache]):
    hidden: Float[Array, "tokens hidden"]  # after the final norm
    cache: Cache
    tapped: Float[Array, "tokens hidden"]  # what each token's chosen layer got


def embed(
    config: DecoderConfig,
    weights: Weights[Any],
    ids: Int[Array, " tokens"],
    embeds: Float[Array, "tokens hidden"],
    is_token: Bool[Array, " tokens"],
) -> Float[Array, "tokens hidden"]:
    """The one place where tokens and rows meet."""
    owner, row = jnp.divmod(ids, config.shard_vocab)
    rows = take_rows(weights.embedding, row)
    rows = sum_shards(jnp.where(owner[:, None] == shard_index(config.shards), rows, 0), config.shards)
    if config.embedding_scale != 1:
        # Rounded as transformers rounds it, so that a text and its rows are the same input.
        stored = jnp.finfo(rows.dtype)
        scaled = rows.astype(jnp.float32) * np.array(config.embedding_scale, rows.dtype).astype(np.float32)
        rows = lax.reduce_precision(scaled, stored.nexp, stored.nmant)
    return jnp.where(is_token[:, None], rows.astype(embeds.dtype), embeds)


def decode(
    config: DecoderConfig,
    weights: Weights[Any],
    x: Float[Array, "tokens hidden"],
    positions: Int[Array, "tokens axes"],
    attend: Attend[Cache],
    cache: Cache,
    live: Int[Array, ""] | None = None,
    taps: Int[Array, " tokens"] | None = None,
    adapters: Mix | None = None,
) -> Decoded[Cache]:
    """Tokens from `live` on are padding. `taps` names a layer for each token."""
    ropes = list(dict.fromkeys(config.ropes))
    tables = jnp.stack([rope.table(positions, config.head_dim) for rope in ropes])
    table_of_layer = np.array([ropes.index(rope) for rope in config.ropes], np.int32)
    windows = np.array([window or NO_WINDOW for window in config.windows], np.int32)
    norm = partial(_rms_norm, config)

    def run_layer(carry: tuple[Array, Cache, Array], scanned: tuple[Any, ...]) -> tuple[Any, None]:
        (x, cache, tapped), (index, window, table) = carry, scanned
        layer: Layer[Any] = at_layer(weights.layers, index)
        tapped = tapped if taps is None else jnp.where(taps[:, None] == index, x, tapped)

        def project(x: Array, name: str, shards: int = 1) -> Array:
            """`shards` is how many hold a share of its input."""
            y, bias = linear(x, getattr(layer, name), live=live), getattr(layer, f"{name}_bias")
            y = sum_shards(adapters.add(name, index, x, y) if adapters else y, shards)
            return y if bias is None else (y + bias).astype(y.dtype)

        qkv = project(norm(x, layer.attention_norm), "qkv").reshape(len(x), -1, config.head_dim)
        q, k, v = jnp.split(qkv, [config.shard_heads, config.shard_heads + config.shard_kv_heads], 1)
        q, k = rotate(norm(q, layer.q_norm), tables[table]), rotate(norm(k, layer.k_norm), tables[table])
        attended, cache = attend(q, k, v, index, window, cache)
        x += norm(project(attended.reshape(len(x), -1), "out", config.shards), layer.post_attention_norm)

        gate, up = jnp.split(project(norm(x, layer.mlp_norm), "gate_up"), 2, 1)
        x += norm(project(ACTIVATIONS[config.activation](gate) * up, "down", config.shards), layer.post_mlp_norm)
        return (x, cache, tapped), None

    indices = np.arange(config.layers, dtype=np.int32)
    (x, cache, tapped), _ = lax.scan(run_layer, (x, cache, x), (indices, windows, table_of_layer))
    return Decoded(norm(x, weights.final_norm), cache, tapped)


def logits(
    config: DecoderConfig,
    weights: Weights[Any],
    hidden: Float[Array, "rows hidden"],
    live: Int[Array, ""] | None = None,
) -> Float[Array, "rows vocab"]:
    head = weights.embedding if weights.head is None else weights.head
    scores = join_shards(linear(hidden, head, live=live, dtype=jnp.float32), config.shards)[:, : config.vocab_size]
    return config.logit_soft_cap * jnp.tanh(scores / config.logit_soft_cap) if config.logit_soft_cap else scores


def _rms_norm(config: DecoderConfig, x: Float[Array, "*n size"], weight: Float[Array, " size"] | None) -> Array:
    if weight is None:
        return x
    wide = x.astype(jnp.float32)
    wide *= lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + config.norm_eps)
    return (wide * (weight + config.norm_offset)).astype(x.dtype)
