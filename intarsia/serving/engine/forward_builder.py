"""Turns the scheduler's output into the backbone's inputs. Decodes take no Python loop, and chunks take one each."""

import numpy as np
from jaxtyping import Shaped

from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.scheduler_output import Chunk, SchedulerOutput
from intarsia.serving.engine.batch.slots import SlotTable
from intarsia.serving.engine.batch.step import LOOKED_UP, NO_STATE, SAMPLED, SEQUENCE, UPLOADED, Forward, token_record
from intarsia.serving.engine.kv_cache.manager import CacheManager


class ForwardBuilder:
    def __init__(self, limits: Limits, slots: SlotTable, cache: CacheManager) -> None:
        self._limits = limits
        self._slots = slots
        self._cache = cache

    def build(self, batch: SchedulerOutput) -> Forward:
        tokens = self._tokens(batch)
        sequences = np.zeros(self._limits.sequences_in(len(tokens)), SEQUENCE)
        used = sequences[: len(batch.slots)]
        used["slot"] = batch.slots
        used["kv_len"] = batch.ends
        used["tokens"] = batch.ends - batch.starts
        if self._limits.has_state:
            tokens["state_write"] = NO_STATE
            used["state_read"], tokens["state_write"][: batch.token_count] = self._cache.route_states(batch)

        forward = Forward(tokens, sequences)
        for chunk, offset in batch.chunks_with_offsets():
            self._fill_ids(chunk, tokens[offset : offset + chunk.size])
            self._fill_spans(chunk, offset, forward)
        return forward

    def _tokens(self, batch: SchedulerOutput) -> Shaped[np.ndarray, " tokens"]:
        """Returns the tokens, padded to a bucket. They lack only what a chunk's own prompt says."""
        total = batch.token_count
        tokens = np.zeros(self._limits.token_buckets.fit(total), token_record(self._limits.kv_groups))
        tokens["source"] = LOOKED_UP
        tokens["slot"] = self._limits.slots

        slots = batch.slots
        positions = batch.starts
        if batch.chunks:
            counts = batch.ends - batch.starts
            slots = np.repeat(slots, counts)
            positions = np.arange(total) - np.repeat(batch.offsets, counts)
        page_indices = positions // self._limits.page_size
        live = tokens[:total]
        live["slot"] = slots
        live["last_visible"] = positions
        live["position"] = (positions + self._slots.rotary_offset[slots])[:, None]
        live["page_index"] = page_indices
        live["pages"] = self._cache.page_table[slots, :, page_indices]
        live["id"][: len(batch.decodes)] = batch.decode_ids
        return tokens

    def _fill_ids(self, chunk: Chunk, tokens: Shaped[np.ndarray, " tokens"]) -> None:
        # Tentative tokens follow the slot's last one, and their feature names them.
        tokens["id"] = SAMPLED if chunk.tentative else chunk.request.ids(chunk.start, chunk.end)
        rotary_offsets = chunk.request.prompt.rotary_offsets
        if rotary_offsets is not None:
            positions = np.arange(chunk.start, chunk.end)
            tokens["position"] = positions[:, None] + rotary_offsets.take(positions, 0, mode="clip")

    def _fill_spans(self, chunk: Chunk, offset: int, forward: Forward) -> None:
        """Marks the positions that are rows, and uploads the rows that the host has. Features supply the others."""
        limits = self._limits
        prompt = chunk.request.prompt
        for span, first, last in prompt.overlaps(chunk.start, chunk.end):
            in_step = slice(offset + first - chunk.start, offset + last - chunk.start)
            covered = forward.tokens[in_step]
            if limits.pad_id is not None:
                covered["id"][~prompt.has_id[first:last]] = limits.pad_id
            if span.placement.is_bidirectional:
                covered["last_visible"] = span.end - 1
            if (rows := span.host_rows(first, last)) is not None:
                if forward.embeds is None:
                    forward.embeds = np.zeros((len(forward.tokens), limits.hidden_size), limits.activation_dtype)
                covered["source"] = UPLOADED
                forward.embeds[in_step] = rows[:, : limits.hidden_size]
