"""The decoder that every family shares, as pure functions."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from intarsia.model.activations import ACTIVATIONS
from intarsia.model.config import DecoderConfig
from intarsia.model.rope import rotate
from intarsia.model.sharding import join_shards, shard_index, sum_shards
from intarsia.model.weights import Layer, Weights
from intarsia.ops.attention import NO_WINDOW
from intarsia.ops.linear import Matrix, at_layer, linear, take_rows

Cache = TypeVar("Cache")
# (q, k, v, layer, window, cache) -> (output, cache)
Attend = Callable[[Array, Array, Array, Array, Array, Cache], tuple[Array, Cache]]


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
) -> tuple[Float[Array, "tokens hidden"], Cache]:
    """Every token's hidden state after the final norm. Tokens from `live` on are padding."""
    ropes = list(dict.fromkeys(config.ropes))
    tables = jnp.stack([rope.table(positions, config.head_dim) for rope in ropes])
    table_of_layer = np.array([ropes.index(rope) for rope in config.ropes], np.int32)
    windows = np.array([window or NO_WINDOW for window in config.windows], np.int32)
    norm, project = partial(_rms_norm, config), partial(linear, live=live)

    def project_back(x: Array, weight: Matrix, bias: Array | None) -> Array:
        y = sum_shards(project(x, weight), config.shards)
        return y if bias is None else (y + bias).astype(y.dtype)

    def run_layer(carry: tuple[Array, Cache], scanned: tuple[Any, ...]) -> tuple[tuple[Array, Cache], None]:
        (x, cache), (index, window, table) = carry, scanned
        layer: Layer[Any] = at_layer(weights.layers, index)

        qkv = project(norm(x, layer.attention_norm), layer.qkv, layer.qkv_bias).reshape(len(x), -1, config.head_dim)
        q, k, v = jnp.split(qkv, [config.shard_heads, config.shard_heads + config.shard_kv_heads], 1)
        q, k = rotate(norm(q, layer.q_norm), tables[table]), rotate(norm(k, layer.k_norm), tables[table])
        attended, cache = attend(q, k, v, index, window, cache)
        x += norm(project_back(attended.reshape(len(x), -1), layer.out, layer.out_bias), layer.post_attention_norm)

        gate, up = jnp.split(project(norm(x, layer.mlp_norm), layer.gate_up, layer.gate_up_bias), 2, 1)
        x += norm(
            project_back(ACTIVATIONS[config.activation](gate) * up, layer.down, layer.down_bias), layer.post_mlp_norm
        )
        return (x, cache), None

    indices = np.arange(config.layers, dtype=np.int32)
    (x, cache), _ = lax.scan(run_layer, (x, cache), (indices, windows, table_of_layer))
    return norm(x, weights.final_norm), cache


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
