"""Keeps each slot's draft tokens on the device, and brings a slot to the last of them that was right."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax import ShapeDtypeStruct as Spec
from jaxtyping import Bool, Float, Int

from intarsia.compile_cache.programs import Program
from intarsia.model.cache_layout import KVShape
from intarsia.model.drafters.drafter import Drafter
from intarsia.model.params import Tree
from intarsia.model.sharding import REPLICATED, SHARDED
from intarsia.ops import sampling
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.step import BASE_WEIGHTS, LOOKED_UP, Call, as_words, drafted_id
from intarsia.serving.engine.features.spec_decode.on_device import DRAFT_ENTRY
from intarsia.serving.engine.features.spec_decode.speculator import DRAFTS_INPUT, NAME, SETTLE_ENTRY
from intarsia.serving.worker.feature import BackboneStep, DeviceFeature, Handler, Layer, Rows
from intarsia.serving.worker.programs import drafting
from intarsia.serving.worker.programs.paged_context import PagedContext
from intarsia.serving.worker.programs.records import ints, unpack, words_of
from intarsia.serving.worker.programs.sampler import randomness_of
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.state import BackboneState, RecurrentPools, Resident

DRAFTER_WEIGHTS = "drafter"  # The backbone's weights have the drafter's under this key.


class DraftState(NamedTuple):
    rejected: Int[Array, " slots"]  # This many tokens of each slot's last draft were wrong.
    tokens: Int[Array, "slots drafts"]
    guessed: Float[Array, "slots summary_width"] | None  # The drafter's last pass has left these summaries.
    # These are of the last step's tokens.
    summaries: Float[Array, "budget summary_width"] | None
    pages: Int[Array, " budget"] | None


class _Carry(NamedTuple):
    state: DraftState
    rows: Rows | None = None  # These have entered the model.
    taps: tuple[Rows, ...] = ()


@dataclass(frozen=True)
class Drafts(DeviceFeature):
    """Without a drafter, the host uploads the draft tokens."""

    name = NAME
    model: ServedModel = field(repr=False)
    drafter: Drafter | None
    may_skip_drafter: bool

    @property
    def singled_out(self) -> frozenset[int]:
        return frozenset(self._tapped_layers)

    def state(self, limits: Limits) -> DraftState:
        state = DraftState(ints(limits.slots), ints(limits.slots, limits.most_drafts), None, None, None)
        if not self._summary_width:
            return state
        by_slot, by_token = (self._summaries(limits, count) for count in (limits.slots, limits.token_budget))
        return state._replace(guessed=by_slot, summaries=by_token, pages=ints(limits.token_budget))

    def state_by_page(self, limits: Limits) -> dict[KVShape, Any]:
        if not (self.drafter and self._summary_width):
            return {}
        return {drafting.summaries_key(self.drafter): self._summaries(limits, 1, limits.pages)}

    def inputs(self, limits: Limits, tokens: int) -> Spec:
        return words_of(tokens, DRAFTS_INPUT)

    def programs(self, limits: Limits, state: BackboneState) -> Iterator[Program]:
        model = self.model
        own = self.state(limits)
        for size in limits.draft_buckets.sizes:
            changed = state.caches, state.recurrent, state.last_hidden, own
            yield Program(
                f"settle_{size}",
                settle,
                static=(self.drafter if self._summary_width else None, model.on_cpu),
                arguments=(*changed, state.hidden, ints(limits.slots), words_of(size, SETTLE_ENTRY)),
                donated=(0, 1, 2, 3),
                inputs=(SHARDED, SHARDED, *[REPLICATED] * 5),
                outputs=(SHARDED, SHARDED, REPLICATED, REPLICATED),
            )
            if self.drafter:
                target = model.weight_specs()
                weights = _with_target(model.drafter_specs(), target["embedding"], model.spec.head_matrix(target))
                of_sampler = ints(limits.slots), Spec((limits.slots, limits.vocab_size), np.float32)
                yield Program(
                    f"draft_{size}",
                    draft,
                    static=(model, self),
                    arguments=(weights, state.caches, own, state.page_table, *of_sampler, words_of(size, DRAFT_ENTRY)),
                    donated=(1, 2),
                    inputs=(SHARDED, SHARDED, *[REPLICATED] * 5),
                    outputs=(SHARDED, REPLICATED, REPLICATED),
                )

    def handlers(self) -> dict[str, Handler]:
        return {"settle": _settle, "draft": _draft, "read_drafts": _start_reading}

    def warm_up_calls(self, limits: Limits) -> Iterator[Call]:
        for size in limits.draft_buckets.sizes:
            padding = np.zeros(size, SETTLE_ENTRY)
            padding["slot"] = limits.spare_slot
            yield Call("settle", (as_words(padding),))
            if self.drafter:
                yield Call("draft", (as_words(np.zeros(size, DRAFT_ENTRY)),))

    def revise(self, step: BackboneStep) -> BackboneStep:
        """Moves back the positions that the host has planned too far on, and fills in the draft tokens."""
        tokens = dict(step.tokens)
        slots = tokens["slot"]
        excess = jnp.where(unpack(step.inputs, DRAFTS_INPUT)["is_unsure"] == 1, step.state.rejected[slots], 0)
        tokens["position"] -= excess[:, None]
        tokens["last_visible"] -= excess
        depth = drafted_id(0) - tokens["id"]
        tokens["id"] = jnp.where(depth >= 0, step.state.tokens[slots, jnp.maximum(depth, 0)], tokens["id"])

        counts = step.sequences["tokens"]
        of_sequence = jnp.where(counts > 0, excess[jnp.cumsum(counts) - 1], 0)
        return step._replace(
            tokens=tokens, sequences=step.sequences | {"kv_len": step.sequences["kv_len"] - of_sequence}
        )

    def begin_step(self, step: BackboneStep) -> _Carry:
        return _Carry(step.state)

    def embed(self, step: BackboneStep, carry: _Carry, x: Rows) -> tuple[_Carry, Rows]:
        return carry._replace(rows=x, taps=(x,) * len(self._tapped_layers)), x

    def layers_entered(self, step: BackboneStep) -> Bool[Array, " layers+1"] | None:
        if not self._tapped_layers:
            return None
        return jnp.asarray(np.isin(range(len(self.model.spec.layers.layers) + 1), self._tapped_layers))

    def enter_layer(self, step: BackboneStep, carry: _Carry, x: Rows, layer: Layer) -> tuple[_Carry, Rows]:
        taps = (
            jnp.where(layer.index == tapped, x, tap) if tapped in layer.candidates else tap
            for tapped, tap in zip(self._tapped_layers, carry.taps, strict=True)
        )
        return carry._replace(taps=tuple(taps)), x

    def leave_model(
        self, step: BackboneStep, carry: _Carry, weights: Tree, hidden: Rows, context: PagedContext
    ) -> _Carry:
        if self.drafter is None:
            return carry
        model = self.model
        positions = drafting.Positions(context.batch, step.tokens["id"], step.tokens["position"])
        is_token = step.tokens["source"] == LOOKED_UP

        def follow(caches: drafting.Caches) -> tuple[drafting.Caches, Array]:
            assert carry.rows is not None
            own = weights[DRAFTER_WEIGHTS]
            return drafting.follow(model, own, caches, positions, carry.rows, is_token, hidden, carry.taps)

        caches = context.state.caches
        if self.may_skip_drafter:
            # These are loops of one turn or none, since a conditional would copy the caches.
            is_blank = unpack(step.inputs, DRAFTS_INPUT)["is_blank"][0]
            caches = lax.fori_loop(0, is_blank, lambda _, own: drafting.follow_blindly(model, own, positions), caches)
            caches = lax.fori_loop(is_blank, 1, lambda _, own: follow(own)[0], caches)
        else:
            caches, summaries = follow(caches)
        context.state = context.state._replace(caches=caches)

        state = carry.state
        if state.summaries is None or state.pages is None:
            return carry
        pages = drafting.first_group_pages(model, context.batch)
        state = state._replace(
            summaries=lax.dynamic_update_slice_in_dim(state.summaries, summaries, 0, 0),
            pages=lax.dynamic_update_slice_in_dim(state.pages, pages, 0, 0),
        )
        return carry._replace(state=state)

    def end_step(self, step: BackboneStep, carry: _Carry) -> DraftState:
        return carry.state

    @property
    def _tapped_layers(self) -> tuple[int, ...]:
        return self.drafter.tapped_layers if self.drafter else ()

    @property
    def _summary_width(self) -> int:
        return self.drafter.summary_width if self.drafter else 0

    def _summaries(self, limits: Limits, *counts: int) -> Any:
        return Spec((*counts, self._summary_width), limits.activation_dtype)


def settle(
    drafter: Drafter | None,
    on_cpu: bool,
    caches: drafting.Caches,
    recurrent: dict[Any, RecurrentPools],
    last_hidden: Float[Array, "slots hidden"],
    state: DraftState,
    hidden: Float[Array, "budget hidden"],
    last_depth: Int[Array, " slots"],
    entry_words: Int[Array, "entries fields"],
) -> tuple[Any, ...]:
    """Leaves each slot as if its step had ended with the last draft token that was right."""
    entries = unpack(entry_words, SETTLE_ENTRY)
    slots = entries["slot"]
    is_live = slots < len(last_hidden)
    accepted = jnp.where(entries["was_judged"] == 1, last_depth[slots], 0)
    token = entries["token"] + accepted
    state = state._replace(rejected=state.rejected.at[slots].set(entries["drafted"] - accepted, mode="drop"))
    if drafter and state.summaries is not None and state.pages is not None:
        caches = drafting.with_summaries(drafter, caches, state.pages[token], state.summaries[token], is_live)

    def keep_states(pool: Array) -> Array:
        def keep(entry: Array | int, pool: Array) -> Array:
            # Without the barrier, XLA may fuse the read into the write, and then copy the whole pool to be safe.
            own = lax.optimization_barrier(lax.dynamic_slice_in_dim(pool, (entries["state"] + accepted)[entry], 1, 1))
            return lax.dynamic_update_slice_in_dim(pool, own, jnp.where(is_live, slots, pool.shape[1] - 1)[entry], 1)

        if on_cpu:
            return lax.fori_loop(0, is_live.sum(), keep, pool)
        return lax.fori_loop(0, len(slots), keep, pool, unroll=True)

    return caches, jax.tree.map(keep_states, recurrent), last_hidden.at[slots].set(hidden[token], mode="drop"), state


def draft(
    model: ServedModel,
    feature: Drafts,
    weights: Tree,
    caches: drafting.Caches,
    state: DraftState,
    page_table: Int[Array, "kv_groups slots max_pages"],
    last_token: Int[Array, " slots"],
    bias: Float[Array, "slots vocab"],
    entry_words: Int[Array, "entries fields"],
) -> tuple[drafting.Caches, DraftState, tuple[Array, Array]]:
    """Adds a token to each entry's draft, or a whole block of them. Also returns all drafts, and the logits."""
    entries = unpack(entry_words, DRAFT_ENTRY)
    slots = entries["slot"]
    depth = entries["depth"]
    excess = jnp.where(entries["is_unsure"] == 1, state.rejected[slots], 0)
    entries["position"] -= excess
    entries["index"] += depth - excess
    page_table = page_table[:, slots]

    ids = jnp.where(depth == 0, last_token[slots], state.tokens[slots, depth - 1])
    summaries = jnp.zeros((len(slots), 0), model.activation_dtype)
    if state.guessed is not None:
        known = drafting.summaries_before(model, caches, page_table[0], entries["position"])
        summaries = jnp.where(depth[:, None] == 0, known, state.guessed[slots])
    caches, logits, summaries = drafting.advance(model, weights, caches, page_table, entries, ids, summaries)

    # Each pass gives one token for each entry, or all of a draft.
    logits = logits.reshape(len(slots), -1, logits.shape[1])[:, : state.tokens.shape[1]]
    live_slots = jnp.where(entries["is_live"] == 1, slots, len(last_token))
    places = depth[:, None] + jnp.arange(logits.shape[1])
    tokens = state.tokens.at[live_slots[:, None], places].set(_choose(model, logits, bias[slots], entries), mode="drop")
    state = state._replace(tokens=tokens)
    if state.guessed is not None:
        state = state._replace(guessed=state.guessed.at[live_slots].set(summaries, mode="drop"))
    return caches, state, (jnp.copy(tokens), logits)


def _choose(
    model: ServedModel,
    logits: Float[Array, "entries drafts vocab"],
    bias: Float[Array, "entries vocab"],
    entries: dict[str, Array],
) -> Int[Array, "entries drafts"]:
    """Draws with the noise that the target's own draw will have, so that like logits give the same token."""
    _, count, vocab_size = logits.shape
    scores = logits + jnp.where(entries["is_adjusted"][:, None] == 1, bias, 0)[:, None]
    by_draw = {name: jnp.repeat(field, count) for name, field in entries.items()}
    by_draw["index"] += jnp.tile(jnp.arange(count), len(logits))
    drawn = sampling.sample(
        scores.reshape(-1, vocab_size), randomness_of(by_draw), model.on_cpu, model.tokenwise.argmax
    )
    return drawn.clip(0, vocab_size - 1).reshape(-1, count)  # A drafter's NaN must still give a token.


def _with_target(weights: Tree, embedding: Tree, head: Tree) -> Tree:
    return weights | {"vocabulary": weights["vocabulary"] | {"target_embedding": embedding, "target_head": head}}


def _settle(resident: Resident, entry_words: Int[np.ndarray, "entries fields"]) -> None:
    held = resident.backbone
    changed = held.caches, held.recurrent, held.last_hidden, held.features[NAME]
    program = resident.programs[f"settle_{len(entry_words)}"]
    caches, recurrent, last_hidden, state = program(*changed, held.hidden, resident.sampler.last_depth, entry_words)
    resident.backbone = replace(held, caches=caches, recurrent=recurrent, last_hidden=last_hidden)
    resident.set_feature_state(NAME, state)


def _draft(resident: Resident, entry_words: Int[np.ndarray, "entries fields"]) -> Float[Array, "entries drafts vocab"]:
    """Launches one pass of the drafter, and returns its logits."""
    held = resident.backbone
    target = resident.weight_sets[BASE_WEIGHTS]
    weights = _with_target(resident.backbone_weights[DRAFTER_WEIGHTS], target.embedding, target.head)
    of_slots = held.page_table, resident.sampler.last_token, resident.sampler.bias
    program = resident.programs[f"draft_{len(entry_words)}"]
    caches, state, (resident.latest_drafts, logits) = program(
        weights, held.caches, held.features[NAME], *of_slots, entry_words
    )
    resident.backbone = replace(held, caches=caches)
    resident.set_feature_state(NAME, state)
    return logits


def _start_reading(resident: Resident) -> Callable[[], Int[np.ndarray, "slots drafts"]]:
    """Takes the drafts as the drafter gave them, so that reading them does not wait for the backbone."""
    drafts = resident.latest_drafts
    return lambda: np.asarray(drafts)
