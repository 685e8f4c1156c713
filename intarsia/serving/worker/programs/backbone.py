"""Takes a step's tokens and rows to hidden states."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from intarsia.model.params import Tree
from intarsia.ops.attention.contract import RaggedBatch
from intarsia.ops.recurrent.contract import StateRoutes
from intarsia.serving.engine.batch.step import LOOKED_UP, SAMPLED, SEQUENCE, token_record
from intarsia.serving.worker.feature import BackboneStep, DeviceFeature
from intarsia.serving.worker.programs.paged_context import PagedContext, PagedState, attention_plans
from intarsia.serving.worker.programs.records import unpack
from intarsia.serving.worker.programs.step_features import StepFeatures
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.state import BackboneState


def backbone(
    model: ServedModel,
    features: Sequence[DeviceFeature],
    weights: Tree,
    state: BackboneState,
    last_token: Int[Array, " slots"],
    token_words: Int[Array, "tokens fields"],
    sequence_words: Int[Array, "seqs fields"],
    uploaded: Float[Array, "tokens hidden"],
    inputs: dict[str, Any],
) -> tuple[BackboneState, tuple[Array, Array]]:
    """Returns the new state, and what `Computed` reads."""
    tokens = unpack(token_words, token_record(len(state.page_table)))
    tokens["id"] = jnp.where(tokens["id"] == SAMPLED, last_token[tokens["slot"]], tokens["id"])
    sequences = unpack(sequence_words, SEQUENCE)

    def step_of(feature: DeviceFeature) -> BackboneStep:
        return BackboneStep(
            state.features[feature.name], inputs.get(feature.name), tokens, sequences, state.last_hidden
        )

    for feature in features:
        revised = feature.revise(step_of(feature))
        tokens = revised.tokens
        sequences = revised.sequences
    steps = [(one, step_of(one)._replace(inputs=one.prepare_inputs(step_of(one)))) for one in features]
    for feature, step in steps:
        weights = feature.adapt_weights(step, weights)

    # This is the one place where tokens and rows meet. Each position's `source` says where its row comes from.
    x = jnp.where(tokens["source"][:, None] == LOOKED_UP, look_up(model, weights, tokens["id"]), uploaded)
    of_step = StepFeatures(steps, may_branch=not model.on_gpu)
    carries, x = of_step.embed(of_step.begin(), x)

    page_table = state.page_table.at[:, tokens["slot"], tokens["page_index"]].set(tokens["pages"].T, mode="drop")
    starts = jnp.cumulative_sum(sequences["tokens"], include_initial=True)
    batch = RaggedBatch(page_table[:, sequences["slot"]], sequences["kv_len"], starts, tokens["last_visible"])
    context = PagedContext(
        ids=tokens["id"],
        positions=tokens["position"],
        rotary_tables=model.spec.rotary_tables(tokens["position"]),
        live=starts[-1],
        shards=model.shards,
        state=PagedState(state.caches, state.recurrent, carries),
        singled_out=frozenset().union(*(feature.singled_out for feature in features)),
        kernel=model.attention,
        expert_kernel=model.experts,
        tokenwise=model.tokenwise,
        recurrent_kernel=model.recurrent,
        layout=model.cache_layout,
        batch=batch,
        plans=attention_plans(model, model.spec.states(), batch),
        routes=StateRoutes(starts, sequences["state_read"], tokens["state_write"]),
        features=of_step,
    )
    hidden = model.spec.hidden_states(weights, x, context)
    carries = of_step.leave_model(context.state.carries, weights, hidden, context)

    slots = slots_of_sequences(sequences, len(state.last_hidden))
    state = replace(
        state,
        caches=context.state.caches,
        recurrent=context.state.recurrent,
        page_table=page_table,
        hidden=lax.dynamic_update_slice_in_dim(state.hidden, hidden, 0, 0),
        last_hidden=state.last_hidden.at[slots].set(hidden[starts[1:] - 1], mode="drop"),
        ids=lax.dynamic_update_slice_in_dim(state.ids, tokens["id"], 0, 0),
        features=of_step.end(carries),
    )
    return state, (_is_finite_by_sequence(hidden, starts), hidden)


def look_up(model: ServedModel, weights: Tree, ids: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
    return model.spec.embed(weights, ids, model.shards).astype(model.activation_dtype)


def slots_of_sequences(sequences: dict[str, Array], slot_count: int) -> Int[Array, " seqs"]:
    """Returns each sequence's slot. Padding gets one past the last, so that a write there is dropped."""
    return jnp.where(sequences["tokens"] > 0, sequences["slot"], slot_count)


def _is_finite_by_sequence(
    hidden: Float[Array, "tokens hidden"], starts: Int[Array, " seqs+1"]
) -> Bool[Array, " seqs"]:
    bad_before = jnp.cumulative_sum(~jnp.isfinite(hidden).all(1), dtype=jnp.int32, include_initial=True)
    return jnp.diff(bad_before[starts]) == 0
