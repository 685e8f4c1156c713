"""Implements the recurrence in plain XLA: one loop over the decodes, and one over the longer sequences' tiles."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from intarsia.ops.recurrent.contract import RecurrentInputs, StateRoutes
from intarsia.ops.recurrent.kernel import RecurrentKernel
from intarsia.ops.recurrent.tile import advance_tile

TILE_TOKENS = 64


@dataclass(frozen=True)
class XlaRecurrent(RecurrentKernel):
    name = "xla"

    def recur(self, inputs: RecurrentInputs, routes: StateRoutes, layer: Array, pool: Array) -> tuple[Array, Array]:
        out, pool = self.decode(inputs, routes, layer, pool)
        if len(out) == 1:
            return out, pool
        return _prefill(inputs, routes, layer, out, pool)

    def decode(self, inputs: RecurrentInputs, routes: StateRoutes, layer: Array, pool: Array) -> tuple[Array, Array]:
        """Runs the sequences that have one token. The others' outputs are zeros."""
        is_decode = routes.counts == 1
        decodes = jnp.flatnonzero(is_decode, size=len(is_decode))

        def run_one(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            out, pool = carry
            seq = decodes[index]
            token = routes.query_starts[seq]
            own = _by_head(jax.tree.map(lambda x: x[token][None], inputs))
            state = _read(pool, layer, routes.reads[seq])
            q, k = own.q[0], own.k[0]
            beta = None if own.beta is None else own.beta[0]
            # Each sum is a contraction. XLA would fuse a plain one with the read of the state, and then copy the pool
            # so that the write could not come before it.
            state *= jnp.exp(own.log_decay[0])[:, None, None]
            v = own.v[0]
            if beta is not None:
                v = beta[:, None] * (v - _contract(k, state))
            state += k[:, :, None] * v[:, None]
            return out.at[token].set(_contract(q, state)), _write(pool, layer, routes.writes[token], state)

        return lax.fori_loop(0, is_decode.sum(), run_one, (jnp.zeros_like(inputs.v), pool))


def dense_recurrence(inputs: RecurrentInputs) -> Float[Array, "tokens heads value_dim"]:
    """Runs one sequence from zeros, with no pool. Unlike the back ends' loops, it has a gradient."""
    tokens, heads, value_dim = inputs.v.shape
    size = _tile_size(tokens)

    def in_tiles(x: Array) -> Array:
        padding = [(0, -tokens % size)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(-1, size, *x.shape[1:])

    zeros = jnp.zeros((heads, inputs.k.shape[2], value_dim), jnp.float32)
    _, out = lax.scan(_advance_heads, zeros, jax.tree.map(in_tiles, inputs))
    return out.reshape(-1, heads, value_dim)[:tokens]


def _prefill(
    inputs: RecurrentInputs, routes: StateRoutes, layer: Array, out: Array, pool: Array
) -> tuple[Array, Array]:
    tokens = len(out)
    size = _tile_size(tokens)
    index = routes.tokens
    segment_ends = routes.segment_ends
    is_prefill = index.is_live & (routes.counts[index.seq] > 1)
    next_prefill = lax.cummin(jnp.where(is_prefill, jnp.arange(tokens, dtype=jnp.int32), tokens), reverse=True)
    next_prefill = jnp.append(next_prefill, tokens)

    def run_tile(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        start, state, out, pool = carry
        end = jnp.minimum(start + size, segment_ends[start])
        token = start + jnp.arange(size)
        # Padding goes out of bounds, so that it reads zeros and is dropped.
        token = jnp.where(token < end, token, tokens)
        tile = jax.tree.map(lambda x: x.at[token].get(mode="fill", fill_value=0), inputs)
        state = jnp.where(index.offset[start] == 0, _read(pool, layer, routes.reads[index.seq[start]]), state)
        state, y = _advance_heads(state, tile)
        pool = _write(pool, layer, routes.writes[end - 1], state)
        return next_prefill[end], state, out.at[token].set(y, mode="drop"), pool

    start: Any = (next_prefill[0], jnp.zeros(pool.shape[2:], jnp.float32), out, pool)
    _, _, out, pool = lax.while_loop(lambda carry: carry[0] < tokens, run_tile, start)
    return out, pool


def _advance_heads(state: Array, tile: RecurrentInputs) -> tuple[Array, Float[Array, "tile heads value_dim"]]:
    tile = _by_head(tile)
    advance = jax.vmap(advance_tile, in_axes=(0, 1, 1, 1, 1, 1), out_axes=(1, 0))
    out, state = advance(state, tile.q, tile.k, tile.v, tile.log_decay, tile.beta)
    return state, out


def _by_head(inputs: RecurrentInputs) -> RecurrentInputs:
    """Repeats the queries and the keys, so that every head has its own."""
    return replace(inputs, q=inputs.q.repeat(inputs.group_size, 1), k=inputs.k.repeat(inputs.group_size, 1))


def _contract(x: Float[Array, "heads key_dim"], state: Array) -> Float[Array, "heads value_dim"]:
    return jnp.einsum("hk,hkv->hv", x, state, precision=lax.Precision.HIGHEST)


def _read(pool: Array, layer: Array, entry: Array) -> Array:
    return jnp.where(entry >= 0, pool[layer, entry], 0)


def _write(pool: Array, layer: Array, entry: Array, state: Array) -> Array:
    spare = pool.shape[1] - 1
    # Without the barrier, XLA fuses the read of one entry into the write of another, and copies the pool to keep them
    # apart.
    state = lax.optimization_barrier(state)
    return lax.dynamic_update_slice(pool, state[None, None], (layer, jnp.where(entry >= 0, entry, spare), 0, 0, 0))


def _tile_size(tokens: int) -> int:
    return min(1 << (tokens - 1).bit_length(), TILE_TOKENS)
