"""Takes hidden states to tokens and logprobs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from intarsia.model.blocks.vocabulary import Head
from intarsia.ops import sampling
from intarsia.ops.matmul.linear import Matrix
from intarsia.ops.tokenwise.xla import Tokenwise
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.step import DISCARDED, DRAW, LAST_OF_SLOT, NONE_ALLOWED, NOT_FINITE, SAMPLER_ENTRY
from intarsia.serving.worker.feature import DeviceFeature, SamplerStep
from intarsia.serving.worker.programs.records import ints, unpack, zeros
from intarsia.serving.worker.state import SamplerState

Records = dict[str, list[Array]]  # These are by the name of a feature.


@dataclass(frozen=True)
class SamplerSpec:
    """All that the sampler knows of the model, so that models with the same head share its compiled programs."""

    head: Head
    vocab_size: int
    shards: int
    on_cpu: bool
    max_logprobs: int
    tokenwise: Tokenwise
    processes_logprobs: bool = False  # If True, logprobs are those that tokens are drawn from.
    features: tuple[DeviceFeature, ...] = ()  # These take part in sampling.
    most_drafts: int = 0


def head_size_spec(limits: Limits) -> Any:
    """Returns the shape of the argument that says how many tokens a head has. Only adapters make it vary."""
    return ints() if limits.adapter_slots else None


def sampler(
    spec: SamplerSpec,
    head_matrix: Matrix,
    state: SamplerState,
    hidden: Float[Array, "budget hidden"],
    ids: Int[Array, " budget"],
    last_hidden: Float[Array, "slots hidden"],
    entry_words: Int[Array, "entries fields"],
    head_size: Int[Array, ""] | None,
    feature_states: dict[str, Any],
    feature_inputs: dict[str, Array],
) -> tuple[SamplerState, tuple[tuple[Array, ...], Records]]:
    """Returns the new state, and what `Sampled` reads."""
    entries = unpack(entry_words, SAMPLER_ENTRY)
    live = entries["is_live"].sum()
    is_late = entries["token"][:, None] == LAST_OF_SLOT
    rows = jnp.where(is_late, last_hidden[entries["slot"]], hidden[entries["token"]])
    logits, records = model_logits(spec, head_matrix, rows, entry_words, head_size, feature_states, feature_inputs)
    fed = ids[entries["token"]]
    choose = partial(_choose, spec, state, feature_states)
    by_entry = logits, entry_words, _drafts_before(fed, entries["depth"], spec), feature_inputs
    if spec.on_cpu and len(entry_words) > 1:
        # One entry's logits fit the processor's cache, and no entry pays for another's options.
        chosen, *logprobs = _one_by_one(choose, by_entry, live)
    else:
        chosen, *logprobs = choose(*by_entry)
    if spec.most_drafts:
        chosen = jnp.where(_follows_right_drafts(chosen, fed, entries["depth"]), chosen, DISCARDED)
    return _with_draws(state, chosen, entries), ((chosen, *logprobs), records)


def randomness_of(entries: dict[str, Array]) -> sampling.Randomness:
    return sampling.Randomness(
        temperature=entries["temperature"],
        top_k=entries["top_k"],
        top_p=entries["top_p"],
        min_p=entries["min_p"],
        seed=jnp.stack([entries["seed_high"], entries["seed_low"]], 1),
        index=entries["index"],
    )


def _drafts_before(
    fed: Int[Array, " entries"], depth: Int[Array, " entries"], spec: SamplerSpec
) -> Int[Array, "entries drafts"]:
    """Returns the draft tokens that each entry follows. Where it follows fewer, the id is past the vocabulary."""
    back = jnp.arange(spec.most_drafts)
    return jnp.where(back < depth[:, None], fed[jnp.arange(len(fed))[:, None] - back], spec.vocab_size)


def _follows_right_drafts(
    chosen: Int[Array, " entries"], fed: Int[Array, " entries"], depth: Int[Array, " entries"]
) -> Bool[Array, " entries"]:
    """Marks the entries before which each draft token is the very one that was drawn in its place."""
    wrong_so_far = jnp.cumsum((depth > 0) & (fed != jnp.roll(chosen, 1)))
    return wrong_so_far == wrong_so_far[jnp.arange(len(fed)) - depth]


def _with_draws(state: SamplerState, chosen: Int[Array, " entries"], entries: dict[str, Array]) -> SamplerState:
    is_drawn = (entries["target"] == DRAW) & (chosen != DISCARDED)
    is_last = is_drawn & ~jnp.roll(is_drawn & (entries["depth"] > 0), -1)
    tokens = jnp.maximum(chosen, 0)
    # The other entries get a slot past the last, so that their writes are dropped.
    drawn_slots, last_slots = (jnp.where(own, entries["slot"], len(state.last_token)) for own in (is_drawn, is_last))
    return replace(
        state,
        last_token=state.last_token.at[last_slots].set(tokens, mode="drop"),
        last_depth=state.last_depth.at[last_slots].set(entries["depth"], mode="drop"),
        history=state.history.at[drawn_slots, tokens].add(2, mode="drop"),
    )


def model_logits(
    spec: SamplerSpec,
    head_matrix: Matrix,
    hidden: Float[Array, "entries hidden"],
    entry_words: Int[Array, "entries fields"],
    head_size: Int[Array, ""] | None,
    feature_states: dict[str, Any],
    feature_inputs: dict[str, Array],
) -> tuple[Float[Array, "entries vocab"], Records]:
    """Returns the logits before any option of sampling. With adapters, a head may have fewer tokens than the engine."""
    entries = unpack(entry_words, SAMPLER_ENTRY)
    logits = logits_of(
        spec.head, head_matrix, hidden, spec.shards, entries["is_live"].sum(), spec.vocab_size, head_size
    )
    records = {}
    for feature in spec.features:
        step = SamplerStep(feature_states[feature.name], feature_inputs[feature.name], entries)
        logits, records[feature.name] = feature.leave_head(step, logits)
    return logits, records


def logits_of(
    head: Head,
    matrix: Matrix,
    hidden: Float[Array, "entries hidden"],
    shards: int,
    live: Int[Array, ""],
    vocab_size: int,
    head_size: Int[Array, ""] | None,
) -> Float[Array, "entries vocab"]:
    logits = head(matrix, hidden, shards, live)[:, :vocab_size]
    return logits if head_size is None else jnp.where(jnp.arange(vocab_size) < head_size, logits, sampling.ABSENT_LOGIT)


def _choose(
    spec: SamplerSpec,
    state: SamplerState,
    feature_states: dict[str, Any],
    logits: Float[Array, "entries vocab"],
    entry_words: Int[Array, "entries fields"],
    drafts: Int[Array, "entries drafts"],
    feature_inputs: dict[str, Array],
) -> tuple[Array, ...]:
    """Returns each entry's token, followed by what `sampling.logprobs` gives."""
    entries = unpack(entry_words, SAMPLER_ENTRY)
    slots = entries["slot"]
    is_adjusted = entries["is_adjusted"] == 1
    steps = [(one, SamplerStep(feature_states[one.name], feature_inputs[one.name], entries)) for one in spec.features]
    is_changed = is_adjusted
    for feature, step in steps:
        is_changed |= feature.changes_logits(step)

    def changed() -> Array:
        history = state.history[slots].at[jnp.arange(len(slots))[:, None], drafts].add(2, mode="drop")
        adjusted = sampling.penalise(
            logits + state.bias[slots],
            in_prompt=history & 1 == 1,
            generated=history >> 1,
            repetition=entries["repetition_penalty"],
            frequency=entries["frequency_penalty"],
            presence=entries["presence_penalty"],
        )
        scores = jnp.where(is_adjusted[:, None], adjusted, logits)
        for feature, step in steps:
            scores = feature.logits(step, scores)
        return scores

    scores = sampling.when(is_changed, changed, logits)
    randomness = randomness_of(entries)
    drawn = sampling.sample(scores, randomness, spec.on_cpu, spec.tokenwise.argmax)
    tokens = jnp.where(entries["target"] == DRAW, drawn, entries["target"])

    def score() -> tuple[Array, ...]:
        reported = sampling.truncate(scores, randomness, spec.on_cpu) if spec.processes_logprobs else logits
        ranked_by = jnp.where(entries["ranks_allowed"][:, None] == 1, scores, reported)
        return sampling.logprobs(reported, tokens, state.listed_ids[slots], spec.max_logprobs, ranked_by)

    logprobs = sampling.when(entries["wants_logprobs"] == 1, score, zeros(jax.eval_shape(score)))

    chosen_scores = jnp.take_along_axis(scores, tokens[:, None], 1)[:, 0]
    tokens = jnp.where(jnp.isfinite(chosen_scores), tokens, NONE_ALLOWED)
    # A sum carries any NaN or infinity; a vectorised maximum need not.
    tokens = jnp.where(jnp.isfinite(spec.tokenwise.total(logits)[:, 0]), tokens, NOT_FINITE)
    return tokens, *logprobs


def _one_by_one(
    function: Callable[..., tuple[Array, ...]], inputs: tuple[Any, ...], live: Int[Array, ""]
) -> tuple[Array, ...]:
    def run_one(index: Array, results: tuple[Array, ...]) -> tuple[Array, ...]:
        new = function(*jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index, 1), inputs))
        return tuple(lax.dynamic_update_slice_in_dim(x, y, index, 0) for x, y in zip(results, new, strict=True))

    return lax.fori_loop(0, live, run_one, zeros(jax.eval_shape(function, *inputs)))


def set_options(
    state: SamplerState, slot: Int[Array, ""], history: Array, bias: Array, listed_ids: Array
) -> SamplerState:
    return replace(
        state,
        history=state.history.at[slot].set(history),
        bias=state.bias.at[slot].set(bias),
        listed_ids=state.listed_ids.at[slot].set(listed_ids),
    )
