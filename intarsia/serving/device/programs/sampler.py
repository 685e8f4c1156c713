"""From hidden states to tokens and logprobs."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int, UInt32

from intarsia.model import decoder
from intarsia.model.weights import Weights
from intarsia.ops import sampling
from intarsia.serving.device.programs.model import Model
from intarsia.serving.device.programs.records import unpack, zeros
from intarsia.serving.engine.step import DRAW, NONE_ALLOWED, NOT_FINITE, ROW


@struct.dataclass
class SamplerState:
    """The last token of each slot, and its `SlotOptions`."""

    last_token: Int[Array, " slots"]
    history: Int[Array, "slots vocab"]
    bias: Float[Array, "slots vocab"]
    listed: Int[Array, "slots listed"]


def sampler(
    model: Model,
    top: int,
    weights: Weights[Any],
    state: SamplerState,
    hidden: Float[Array, "budget hidden"],
    rows: Int[Array, "rows fields"],
    bans: UInt32[Array, "rows words"],
) -> tuple[SamplerState, tuple[Array, ...]]:
    row = unpack(rows, ROW)
    live = row["is_live"].sum()
    inputs = decoder.logits(model.config, weights, hidden[row["token"]], live), rows, bans
    choose = partial(_choose, state, top)
    # On a CPU one row's logits fit the cache, and no row pays for another's options.
    results = _row_by_row(choose, inputs, live) if model.backend.on_cpu and len(rows) > 1 else choose(*inputs)

    token = jnp.maximum(results[0], 0)
    slot = jnp.where(row["target"] == DRAW, row["slot"], len(state.last_token))
    last_token = state.last_token.at[slot].set(token, mode="drop")
    history = state.history.at[slot, token].add(2, mode="drop")
    return SamplerState(last_token, history, state.bias, state.listed), results


def _choose(
    state: SamplerState, top: int, logits: Float[Array, "rows vocab"], rows: Array, bans: Array
) -> tuple[Array, ...]:
    """Each row's token, then what `sampling.logprobs` gives."""
    row = unpack(rows, ROW)
    adjusted = row["is_adjusted"] == 1
    seed = jnp.stack([row["seed_high"], row["seed_low"]], 1)
    how = sampling.Randomness(row["temperature"], row["top_k"], row["top_p"], row["min_p"], seed, row["index"])

    def with_options() -> Array:
        history = state.history[row["slot"]]
        penalties = row["repetition_penalty"], row["frequency_penalty"], row["presence_penalty"]
        changed = sampling.penalise(logits + state.bias[row["slot"]], history & 1 == 1, history >> 1, *penalties)
        return sampling.forbid(jnp.where(adjusted[:, None], changed, logits), bans)

    scores = sampling.when(adjusted | (row["has_bans"] == 1), with_options, logits)
    token = jnp.where(row["target"] == DRAW, sampling.sample(scores, how), row["target"])
    score = partial(sampling.logprobs, logits, token, state.listed[row["slot"]], top)
    logprobs = sampling.when(row["wants_logprobs"] == 1, score, zeros(jax.eval_shape(score)))

    picked = jnp.take_along_axis(scores, token[:, None], 1)[:, 0]
    token = jnp.where(jnp.isfinite(picked), token, NONE_ALLOWED)
    # A sum carries any NaN or infinity; a vectorised maximum need not.
    return jnp.where(jnp.isfinite(logits.sum(1)), token, NOT_FINITE), *logprobs


def _row_by_row(function: Any, inputs: tuple[Array, ...], live: Int[Array, ""]) -> tuple[Array, ...]:
    def run_row(index: Array, results: tuple[Array, ...]) -> tuple[Array, ...]:
        new = function(*(lax.dynamic_slice_in_dim(x, index, 1) for x in inputs))
        return tuple(lax.dynamic_update_slice_in_dim(x, y, index, 0) for x, y in zip(results, new, strict=True))

    return lax.fori_loop(0, live, run_row, zeros(jax.eval_shape(function, *inputs)))


def set_options(state: SamplerState, slot: Int[Array, ""], history: Array, bias: Array, listed: Array) -> SamplerState:
    tables = zip((state.history, state.bias, state.listed), (history, bias, listed), strict=True)
    return SamplerState(state.last_token, *(table.at[slot].set(row) for table, row in tables))
