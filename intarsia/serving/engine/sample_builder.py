"""Turns a plan into the sampler's inputs: an entry for each token to draw, and for each prompt position to score."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Shaped, UInt32

from intarsia.serving.engine.limits import Limits
from intarsia.serving.engine.plan import Plan
from intarsia.serving.engine.request import Request
from intarsia.serving.engine.slots import SlotTable
from intarsia.serving.engine.step import NO_ADAPTER, SAMPLER_ENTRY, Sample

Entries = Shaped[np.ndarray, " entries"]
Owners = Shaped[np.ndarray, " entries"]  # the request of each entry


def build_samples(plan: Plan, slots: SlotTable, limits: Limits) -> Iterator[tuple[Sample, Owners]]:
    """In batches that fit a bucket and share a head.

    Call it after the step before has been read: masks depend on its tokens, and it may have ended requests.
    """
    entries, owners = _draws(plan, slots)
    for index in np.flatnonzero(plan.starts < slots.prompt_len[plan.slots]).tolist():
        request: Request = plan.requests[index]
        if len(request.unscored) and request.finish_reason is None:
            # Ahead of the draws, so that a request's first token finds its prompt scored.
            scoring = _scoring_entries(request, int(plan.ends[index]), int(plan.offsets[index]))
            scoring["slot"] = plan.slots[index]
            entries = np.concatenate([scoring, entries])
            owners = np.concatenate([np.full(len(scoring), request, object), owners])

    if not limits.adapter_slots:
        yield from _batches(entries, owners, NO_ADAPTER, limits)
        return
    heads = slots.head[entries["slot"]]
    for head in np.unique(heads).tolist():
        yield from _batches(entries[heads == head], owners[heads == head], head, limits)


def _batches(entries: Entries, owners: Owners, head: int, limits: Limits) -> Iterator[tuple[Sample, Owners]]:
    buckets = limits.sampler_buckets
    for start in range(0, len(entries), buckets.top):
        batch = slice(start, start + buckets.top)
        count = len(entries[batch])
        padded = np.zeros(buckets.fit(count), SAMPLER_ENTRY)
        padded[:count] = entries[batch]
        yield Sample(padded, _token_masks(padded, owners[batch], limits.mask_words), head), owners[batch]


def _draws(plan: Plan, slots: SlotTable) -> tuple[Entries, Owners]:
    """One at the end of each sequence that is past its prefill, and one before each draft token."""
    prompt_len = slots.prompt_len[plan.slots]
    is_drawing = slots.is_live[plan.slots] & (plan.ends >= slots.prefill_len[plan.slots])
    sequences = np.flatnonzero(is_drawing)
    from_end = np.zeros(len(sequences), np.int64)
    if any(chunk.draft_tokens for chunk in plan.chunks):
        counts = 1 + plan.draft_counts()[sequences]
        sequences = np.repeat(sequences, counts)
        from_end = np.repeat(np.cumsum(counts), counts) - 1 - np.arange(len(sequences))
    entries = slots.sampler_entry[plan.slots[sequences]]
    entries["token"] = np.cumsum(plan.ends - plan.starts)[sequences] - 1 - from_end
    entries["index"] = (plan.ends - prompt_len)[sequences] - from_end
    return entries, plan.requests[sequences]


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


def _token_masks(entries: Entries, owners: Owners, words: int) -> UInt32[np.ndarray, "entries words"] | None:
    """None if nothing is ruled out. Clears `has_mask` where an entry's mask turns out empty."""
    masks = None
    for entry in np.flatnonzero(entries["has_mask"]).tolist():
        request: Request = owners[entry]
        banned_ids = request.constraints.banned_ids(request.output_ids)
        of_grammar = request.grammar.token_mask(request.output_ids) if request.grammar else None
        if of_grammar is None and not len(banned_ids):
            entries["has_mask"][entry] = False
            continue
        if masks is None:
            masks = np.zeros((len(entries), words), np.uint32)
        if of_grammar is not None:
            masks[entry] = of_grammar[:words]
        np.bitwise_or.at(masks[entry], banned_ids // 32, np.uint32(1) << banned_ids % 32)
    return masks
