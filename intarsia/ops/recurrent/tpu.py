"""The recurrence on a TPU: a Pallas kernel streams the decodes' states through, and XLA takes the prefills' tiles."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from intarsia.ops.recurrent.contract import RecurrentInputs, StateRoutes
from intarsia.ops.recurrent.tile import advance_token
from intarsia.ops.recurrent.xla import XlaRecurrent

_BLOCK_HEADS = 8


@dataclass(frozen=True)
class TpuRecurrent(XlaRecurrent):
    on_cpu: bool
    interpreter: Any = True  # as in `TpuAttention`

    name = "pallas-tpu"

    def decode(self, inputs: RecurrentInputs, routes: StateRoutes, layer: Array, pool: Array) -> tuple[Array, Array]:
        _, entries, heads, key_dim, value_dim = pool.shape
        seqs = len(routes.reads)
        block = math.gcd(heads, _BLOCK_HEADS)
        is_decode = routes.counts == 1
        decodes = jnp.flatnonzero(is_decode, size=seqs)
        token = routes.query_starts[decodes]
        writes = jnp.where(routes.writes[token] >= 0, routes.writes[token], entries - 1)

        def as_columns(x: Array) -> Array:
            """A head's key stands along the state's first axis, so heads go on the lanes."""
            return x[token].repeat(inputs.group_size, 1).reshape(seqs, -1, block, key_dim).swapaxes(2, 3)

        def as_lines(x: Array) -> Array:
            x = x[token].reshape(seqs, heads // block, block, -1)
            return jnp.broadcast_to(x, (*x.shape[:3], value_dim))

        def read_index(seq: Array, heads: Array, layer: Any, reads: Any, writes: Any) -> tuple[Any, ...]:
            return layer[0], jnp.where(reads[seq] >= 0, reads[seq], entries - 1), heads, 0, 0

        def write_index(seq: Array, heads: Array, layer: Any, reads: Any, writes: Any) -> tuple[Any, ...]:
            return layer[0], writes[seq], heads, 0, 0

        columns = pl.BlockSpec((None, None, key_dim, block), lambda seq, heads, *_: (seq, heads, 0, 0))
        lines = pl.BlockSpec((None, None, block, value_dim), lambda seq, heads, *_: (seq, heads, 0, 0))
        state_shape = (None, None, block, key_dim, value_dim)
        v = as_lines(inputs.v)
        has_delta_rule = inputs.beta is not None
        beta = as_lines(inputs.log_decay if inputs.beta is None else inputs.beta)  # unread without the delta rule
        kernel = pl.pallas_call(
            partial(_kernel, has_delta_rule),
            [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (pool, v)],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=3,
                grid=(is_decode.sum(), heads // block),
                in_specs=[pl.BlockSpec(state_shape, read_index), columns, columns, lines, lines, lines],
                out_specs=[pl.BlockSpec(state_shape, write_index), lines],
            ),
            input_output_aliases={3: 0},
            interpret=self.interpreter if self.on_cpu else False,
            name="recurrent_decode",
        )
        arrays = as_columns(inputs.q), as_columns(inputs.k), v, as_lines(inputs.log_decay), beta
        pool, y = kernel(layer[None], routes.reads[decodes], writes, pool, *arrays)
        token = jnp.where(jnp.arange(seqs) < is_decode.sum(), token, len(inputs.v))  # the others are dropped
        return jnp.zeros_like(inputs.v).at[token].set(y.reshape(seqs, heads, value_dim), mode="drop"), pool


def _kernel(has_delta_rule: bool, *refs: Any) -> None:
    _, reads, _, old, q, k, v, log_decay, beta, new, out = refs
    has_state = reads[pl.program_id(0)] >= 0
    for head in range(old.shape[0]):
        own = slice(head, head + 1)
        state = jnp.where(has_state, old[head], 0)
        own_beta = beta[own] if has_delta_rule else None
        out[own], new[head] = advance_token(state, q[:, own], k[:, own], v[own], log_decay[own], own_beta)
