"""Turns a plan into the values that the device runs. Decodes take no Python loop; chunks take one each."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Shaped, UInt32

from intarsia.serving.engine.encoding import Encoding
from intarsia.serving.engine.request import Request
from intarsia.serving.engine.scheduler import Chunk, Plan, Scheduler
from intarsia.serving.engine.step import (
    DRAW,
    LATENT,
    LOOKED_UP,
    ROW,
    SAMPLED,
    SEQUENCE,
    TOKEN,
    UPLOADED,
    Forward,
    PlaceAdapter,
    Sample,
    SlotOptions,
    SlotPages,
)
from intarsia.serving.sampling_params import MAX_LISTED_IDS


class StepBuilder:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._limits = scheduler, scheduler.limits
        # By slot: the sampler row that draws its next token.
        self._rows = np.zeros(self._limits.slots, ROW)
        self._prompt_length = np.zeros(self._limits.slots, np.int64)
        self._rotary_offset = np.zeros(self._limits.slots, np.int64)
        self._tap = np.zeros(self._limits.slots, np.int32)
        self._is_watched = np.zeros(self._limits.slots, bool)
        self._placed: dict[int, bytes] = {}  # the adapters on the device

    def watched(self, plan: Plan) -> list[int]:
        """The sequences whose hidden states the host wants."""
        return np.flatnonzero(self._is_watched[plan.slots]).tolist()

    def forward(self, plan: Plan) -> Forward:
        limits, counts = self._limits, plan.ends - plan.starts
        offsets, total = np.cumsum(counts) - counts, int(counts.sum())
        bucket = limits.token_buckets.fit(total)

        sequences = np.zeros(limits.sequences_in(bucket), SEQUENCE)
        used = sequences[: len(counts)]
        used["slot"], used["kv_len"], used["tokens"] = plan.slots, plan.ends, counts

        tokens = np.zeros(bucket, TOKEN)
        tokens["source"], tokens["adapter"], tokens["slot"] = LOOKED_UP, -1, limits.slots
        live, index = tokens[:total], np.repeat(plan.starts - offsets, counts) + np.arange(total)
        live["id"], live["slot"], live["last_visible"] = SAMPLED, np.repeat(plan.slots, counts), index
        live["page_index"] = index // limits.page_size
        live["page"] = self._scheduler.page_table[live["slot"], live["page_index"]]
        setups = [setup for chunk in plan.chunks if chunk.is_first for setup in self._set_up(chunk)]
        live["position"] = (index + self._rotary_offset[live["slot"]])[:, None]
        live["adapter"], live["tap"] = self._scheduler.adapter[live["slot"]], self._tap[live["slot"]]
        decodes = len(plan.slots) - len(plan.chunks)
        live["source"][:decodes][index[:decodes] < self._prompt_length[plan.slots[:decodes]]] = LATENT
        if limits.speculation:  # the device's last token may have come after a wrong guess
            live["id"][:decodes] = [r.output_ids[-1] if r.output_ids else 0 for r in plan.requests[:decodes]]

        embeds = None
        for chunk, offset in self._chunks(plan):
            prompt, shift = chunk.request.prompt, offset - chunk.start
            own = tokens[offset : shift + chunk.end]
            own["id"] = chunk.request.ids(chunk.start, chunk.end)
            if prompt.rotary_offsets is not None:
                index = np.arange(chunk.start, chunk.end)
                own["position"] = index[:, None] + prompt.rotary_offsets.take(index, 0, mode="clip")
            for span, first, last in prompt.overlaps(chunk.start, chunk.end):
                here, there = slice(shift + first, shift + last), slice(first - span.start, last - span.start)
                tokens["source"][here] = UPLOADED
                if span.placement.attends_both_ways:
                    tokens["last_visible"][here] = span.end - 1
                if isinstance(span.rows, Encoding):
                    tokens["source"][here] = self._scheduler.encoded.find(prompt.cache_salt, span.rows)[there]
                else:
                    embeds = (
                        np.zeros((bucket, limits.hidden_size), limits.activation_dtype) if embeds is None else embeds
                    )
                    embeds[here] = span.rows[there]
        return Forward(setups, tokens, sequences, embeds)

    def samples(self, plan: Plan) -> Iterator[tuple[Sample, Shaped[np.ndarray, " rows"]]]:
        """The step's sampler rows, in slices that fit a bucket, each with the requests that own them.

        Built after the previous step has been read, since bans depend on its tokens and it may end requests.
        """
        alive = self._scheduler.final[plan.slots] > 0
        drawing = np.flatnonzero(
            alive & (plan.ends >= np.maximum(self._scheduler.known, self._prompt_length)[plan.slots])
        )
        rows, owners = self._rows[plan.slots[drawing]], plan.requests[drawing]
        rows["token"] = np.cumsum(plan.ends - plan.starts)[drawing] - 1
        rows["index"] = (plan.ends - self._prompt_length[plan.slots])[drawing]
        if any(chunk.guesses for chunk in plan.chunks):
            # A draw at each guessed position too, ahead of the last.
            counts = 1 + np.array([len(request.guessed) for request in owners], np.int64)
            back = np.repeat(np.cumsum(counts), counts) - 1 - np.arange(counts.sum())
            rows, owners = np.repeat(rows, counts), np.repeat(owners, counts)
            rows["token"], rows["index"] = rows["token"] - back, rows["index"] - back
        for chunk, offset in self._chunks(plan):
            if len(chunk.request.unscored) and chunk.request.finish_reason is None:
                # Ahead of the draws, so that a request's first token finds its prompt scored.
                scoring = self._scoring_rows(chunk, offset)
                rows = np.concatenate([scoring, rows])
                owners = np.concatenate([np.full(len(scoring), chunk.request, object), owners])

        buckets = self._limits.row_buckets
        for start in range(0, len(rows), buckets.top):
            part, its_owners = rows[start : start + buckets.top], owners[start : start + buckets.top]
            padded = np.zeros(buckets.fit(len(part)), ROW)
            padded[: len(part)] = part
            yield Sample(padded, self._bans(padded, its_owners)), its_owners

    @staticmethod
    def _chunks(plan: Plan) -> Iterator[tuple[Chunk, int]]:
        """Each chunk with the index of its first token in the step."""
        offset = len(plan.slots) - len(plan.chunks)
        for chunk in plan.chunks:
            yield chunk, offset
            offset += chunk.end - chunk.start

    def _set_up(self, chunk: Chunk) -> Iterator[SlotPages | SlotOptions | PlaceAdapter]:
        request, slot, params = chunk.request, chunk.slot, chunk.request.params
        is_adjusted = request.rules.has_penalties or request.rules.has_bias
        fields = vars(params) | {
            "is_live": True,
            "token": 0,
            "slot": slot,
            "target": DRAW,
            "wants_logprobs": request.wants_logprobs,
            "is_adjusted": is_adjusted,
            "has_bans": request.rules.has_bans,
            "top_k": params.top_k if params.top_k < self._limits.vocab_size else 0,
            "seed_high": request.seed >> 32 & 0xFFFFFFFF,
            "seed_low": request.seed & 0xFFFFFFFF,
            "index": 0,
        }
        self._rows[slot] = tuple(fields[name] for name in ROW.names or ())
        self._prompt_length[slot] = len(request.prompt)
        offsets = request.prompt.rotary_offsets
        self._rotary_offset[slot] = 0 if offsets is None else offsets[-1, 0]
        self._tap[slot], self._is_watched[slot] = request.tap or 0, bool(request.states or request.unknown_rows)
        if request.adapter and self._placed.get(index := int(self._scheduler.adapter[slot])) != request.adapter.key:
            self._placed[index] = request.adapter.key
            yield PlaceAdapter(index, request.adapter.factors)
        if chunk.start > 0:
            yield SlotPages(slot, self._scheduler.page_table[slot].copy())
        if is_adjusted or params.logprob_token_ids:
            yield self._options(request, slot)

    def _options(self, request: Request, slot: int) -> SlotOptions:
        params, vocab = request.params, self._limits.vocab_size
        history = 2 * np.bincount(np.array(request.output_ids, np.int64), minlength=vocab).astype(np.int32)
        history[request.prompt.ids[request.prompt.has_id]] |= 1
        listed = np.resize(np.array(params.logprob_token_ids or [0], np.int32), MAX_LISTED_IDS)
        return SlotOptions(slot, history, request.rules.bias(), listed)

    def _scoring_rows(self, chunk: Chunk, offset: int) -> Shaped[np.ndarray, " rows"]:
        request = chunk.request
        positions, request.unscored = np.split(request.unscored, [np.searchsorted(request.unscored, chunk.end)])
        rows = np.zeros(len(positions), ROW)
        rows["is_live"] = rows["wants_logprobs"] = True
        rows["token"] = positions + offset - chunk.start
        rows["index"] = positions + 1
        rows["target"] = request.prompt.ids[positions + 1]
        return rows

    def _bans(self, rows: np.ndarray, owners: np.ndarray) -> UInt32[np.ndarray, "rows words"] | None:
        bans = None
        for row in np.flatnonzero(rows["has_bans"]).tolist():
            request: Request = owners[row]
            ids = request.rules.banned_after(request.output_ids)
            words = request.grammar.banned_after(request.output_ids) if request.grammar else None
            rows["has_bans"][row] = len(ids) > 0 or words is not None
            if rows["has_bans"][row]:
                bans = np.zeros((len(rows), self._limits.ban_words), np.uint32) if bans is None else bans
                bans[row] = 0 if words is None else words[: self._limits.ban_words]
                np.bitwise_or.at(bans[row], ids // 32, np.uint32(1) << ids % 32)
        return bans
