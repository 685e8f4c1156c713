"""From a step's tokens and rows to hidden states, and what prepares the state for that."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from intarsia.model import decoder
from intarsia.model.lora import Factors, Mix
from intarsia.model.weights import Weights
from intarsia.ops.attention import Attention, RaggedBatch
from intarsia.serving.device.programs.model import Model
from intarsia.serving.device.programs.records import unpack
from intarsia.serving.engine.step import (
    LATENT,
    LOOKED_UP,
    SAMPLED,
    SEQUENCE,
    TOKEN,
)


@struct.dataclass
class BackboneState:
    cache: Array
    page_table: Int[Array, "slots max_pages"]
    # Of one size for every bucket, so that samplers need not be compiled for each.
    hidden: Float[Array, "budget hidden"]
    last_hidden: Float[Array, "slots hidden"]  # what a latent step feeds
    encoded: Float[Array, "encoder_rows hidden"] | None
    adapters: Factors | None


def backbone(
    model: Model,
    weights: Weights[Any],
    state: BackboneState,
    last_token: Int[Array, " slots"],
    tokens: Int[Array, "tokens fields"],
    sequences: Int[Array, "seqs fields"],
    embeds: Float[Array, "tokens hidden"],
) -> tuple[BackboneState, tuple[Array, Array, Array]]:
    """The new state, and what `Computed` reads."""
    token, sequence, config = unpack(tokens, TOKEN), unpack(sequences, SEQUENCE), model.config
    page_table = state.page_table.at[token["slot"], token["page_index"]].set(token["page"], mode="drop")
    starts = jnp.cumulative_sum(sequence["tokens"], include_initial=True)
    batch = RaggedBatch(page_table[sequence["slot"]], sequence["kv_len"], starts, token["last_visible"])

    def attend(q: Array, k: Array, v: Array, layer: Array, window: Array, cache: Array) -> tuple[Array, Array]:
        call = Attention(batch, config.attention_scale, config.attention_soft_cap, q, k, v, layer, window)
        return model.backend.attend(call, cache)

    ids, source = jnp.where(token["id"] == SAMPLED, last_token[token["slot"]], token["id"]), token["source"][:, None]
    embeds = jnp.where(source == LATENT, state.last_hidden[token["slot"]], embeds)
    if state.encoded is not None:
        embeds = jnp.where(source >= 0, state.encoded[token["source"]], embeds)
    x = decoder.embed(config, weights, ids, embeds, token["source"] == LOOKED_UP)
    adapters = Mix(state.adapters, token["adapter"]) if state.adapters else None
    hidden, cache, tapped = decoder.decode(
        config, weights, x, token["position"], attend, state.cache, starts[-1], token["tap"], adapters
    )

    spoiled = jnp.cumulative_sum(~jnp.isfinite(hidden).all(1), dtype=jnp.int32, include_initial=True)
    slots = jnp.where(sequence["tokens"] > 0, sequence["slot"], len(state.last_hidden))
    state = replace(
        state,
        cache=cache,
        page_table=page_table,
        hidden=lax.dynamic_update_slice_in_dim(state.hidden, hidden, 0, 0),
        last_hidden=state.last_hidden.at[slots].set(hidden[starts[1:] - 1], mode="drop"),
    )
    return state, (jnp.diff(spoiled[starts]) == 0, hidden, tapped)


def encoder(
    apply: Callable[..., Array],
    weights: Any,
    state: BackboneState,
    destinations: Int[Array, "batch rows"],
    inputs: tuple[Array, ...],
) -> tuple[BackboneState, Float[Array, "batch rows hidden"]]:
    assert state.encoded is not None
    rows = apply(weights, *inputs).astype(state.encoded.dtype)
    return replace(state, encoded=state.encoded.at[destinations].set(rows, mode="drop")), rows


@dataclass(frozen=True)
class Tower:
    """The vision tower as an encoder. Its batch is one call, which has patches enough to fill any device."""

    model: Model

    def __call__(self, weights: Any, *inputs: Array) -> Float[Array, "1 rows hidden"]:
        assert self.model.config.vision
        (factor, offset), pixels, *more = (batch[0] for batch in inputs)
        patches = (pixels * factor[:, None] + offset[:, None]).reshape(len(pixels), -1)
        return self.model.config.vision.encode(
            self.model.backend, weights, patches.astype(self.model.activation_dtype), *more
        )[None]


def look_up(model: Model, weights: Weights[Any], ids: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
    nothing = jnp.zeros((len(ids), model.config.hidden_size), model.activation_dtype)
    return decoder.embed(model.config, weights, ids, nothing, jnp.ones(len(ids), bool))


def set_pages(state: BackboneState, slot: Int[Array, ""], pages: Int[Array, " max_pages"]) -> BackboneState:
    return replace(state, page_table=state.page_table.at[slot].set(pages))


def set_adapter(state: BackboneState, index: Int[Array, ""], factors: Factors) -> BackboneState:
    return replace(state, adapters=jax.tree.map(lambda slots, new: slots.at[index].set(new), state.adapters, factors))
