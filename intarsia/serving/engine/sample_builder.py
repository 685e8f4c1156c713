"""Builds the sampler's inputs: an entry for each token to draw, and for each prompt position to score."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Shaped

from intarsia.serving.engine.batch.draws import Draws
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.scheduler_output import SchedulerOutput
from intarsia.serving.engine.batch.slots import SlotTable
from intarsia.serving.engine.batch.step import BASE_WEIGHTS, DRAW, SAMPLER_ENTRY, Computed, Sample
from intarsia.serving.engine.request.request import Request

Entries = Shaped[np.ndarray, " entries"]
Owners = Shaped[np.ndarray, " entries"]  # Each entry belongs to the request at its index.


def plan_draws(batch: SchedulerOutput, slots: SlotTable, computed: Computed | None) -> Draws:
    """Plans a draw at the end of each sequence that is past its prefill.

    Call it after the step before has been read, since that may have ended requests and given their slots to others.
    """
    still_runs = slots.request[batch.slots] == batch.requests
    drawing = np.flatnonzero(still_runs & (batch.ends >= slots.prefill_len[batch.slots]))
    drawing_slots = batch.slots[drawing]
    entries = slots.sampler_entry[drawing_slots]
    entries["token"] = np.cumsum(batch.ends - batch.starts)[drawing] - 1
    entries["index"] = batch.ends[drawing] - slots.prompt_len[drawing_slots]
    return Draws(entries, batch.requests[drawing], computed)


def build_samples(batch: SchedulerOutput, draws: Draws, limits: Limits) -> Iterator[tuple[Sample, Owners]]:
    """Adds the prompt positions to score, and splits all entries into calls that fit a bucket and share a head."""
    entries = draws.entries
    owners = draws.owners
    for index in np.flatnonzero(batch.is_in_prompt).tolist():
        request: Request = batch.requests[index]
        if len(request.unscored) and request.finish_reason is None:
            scoring = _scoring_entries(request, int(batch.ends[index]), int(batch.offsets[index]))
            scoring["slot"] = batch.slots[index]
            # These go ahead of the draws, so that a request's first token finds its prompt scored.
            entries = np.concatenate([scoring, entries])
            owners = np.concatenate([np.full(len(scoring), request, object), owners])

    if draws.heads is None:
        yield from _in_buckets(entries, owners, draws, BASE_WEIGHTS, limits)
        return
    heads = draws.heads[entries["slot"]]
    for head in np.unique(heads).tolist():
        yield from _in_buckets(entries[heads == head], owners[heads == head], draws, head, limits)


def _scoring_entries(request: Request, end: int, offset: int) -> Entries:
    count = np.searchsorted(request.unscored, end)
    positions = request.unscored[:count]
    request.unscored = request.unscored[count:]
    entries = np.zeros(len(positions), SAMPLER_ENTRY)
    entries["is_live"] = True
    entries["wants_logprobs"] = True
    entries["token"] = positions + offset
    entries["index"] = positions + 1
    entries["target"] = request.prompt.ids[positions + 1]
    return entries


def _in_buckets(
    entries: Entries, owners: Owners, draws: Draws, head: int, limits: Limits
) -> Iterator[tuple[Sample, Owners]]:
    buckets = limits.sampler_buckets
    while len(entries):
        count = min(len(entries), buckets.top)
        if count < len(entries):
            count -= int(entries["depth"][count])  # One call judges all of a slot's tentative tokens.
        padded = np.zeros(buckets.fit(count), SAMPLER_ENTRY)
        padded[:count] = entries[:count]
        yield Sample(padded, _inputs_by_entry(padded, owners[:count], draws), head), owners[:count]
        entries = entries[count:]
        owners = owners[count:]


def _inputs_by_entry(entries: Entries, owners: Owners, draws: Draws) -> dict[str, np.ndarray]:
    inputs: dict[str, np.ndarray] = {}
    for name, by_request in draws.inputs.items():
        for entry in np.flatnonzero(entries["target"] == DRAW).tolist():
            own = by_request.get(owners[entry])
            if isinstance(own, list):
                own = own[entries["depth"][entry]]
            if own is None:
                continue
            if name not in inputs:
                inputs[name] = np.zeros((len(entries), *own.shape), own.dtype)
            inputs[name][entry] = own
    return inputs
