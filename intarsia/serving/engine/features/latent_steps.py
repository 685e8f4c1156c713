"""Latent and soft steps. A prefill stops before a run of them, they run as decodes, and then it goes on."""

import numpy as np
from jaxtyping import Int

from intarsia.serving.engine.batch.scheduler_output import SchedulerOutput
from intarsia.serving.engine.batch.step import Forward
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.request.spans.latent import LatentRows
from intarsia.serving.engine.sched.feature import Feature
from intarsia.serving.engine.sched.manager import RequestManager

LATENT = -3  # A token with this `source` is fed the slot's last hidden state.
SOFT_ENTRIES = 16  # One call of `mix_embeddings` takes this many.
SOFT_ENTRY = np.dtype([("slot", "i4"), ("top_k", "i4"), ("temperature", "f4")])  # In padding, top_k is 0.
_NEVER = 2**62


class LatentSteps(Feature):
    def __init__(self, manager: RequestManager) -> None:
        super().__init__(manager.slots)
        self._manager = manager
        # These describe each slot's next run of steps, or the one under way.
        self._run_end = np.full(len(self.slots), _NEVER, np.int64)
        self._soft_entry = np.zeros(len(self.slots), SOFT_ENTRY)

    def attach(self, slot: int, request: Request) -> bool:
        if request.prompt.next_latent_span(int(self.slots.computed[slot])) is None:
            return False
        self._find_next_run(slot)
        return True

    def before_schedule(self) -> None:
        for slot in np.flatnonzero(self.is_subscribed & (self.slots.computed == self._run_end)).tolist():
            self._find_next_run(slot)

    def prepare_forward(self, batch: SchedulerOutput, forward: Forward) -> None:
        is_step = (self.is_subscribed[batch.slots] & batch.is_in_prompt)[: len(batch.decodes)]
        steps = np.flatnonzero(is_step)
        forward.tokens["source"][steps] = LATENT
        if (pad_id := self._manager.limits.pad_id) is not None:
            forward.tokens["id"][steps] = pad_id
        self._mix_embeddings(batch.decodes[steps])

    def _find_next_run(self, slot: int) -> None:
        slots = self.slots
        prompt = slots.request[slot].prompt
        span = prompt.next_latent_span(int(slots.computed[slot]))
        if span and isinstance(span.rows, LatentRows):
            slots.chunk_end[slot] = span.start
            slots.rotary_offset[slot] = prompt.rotary_offset_at(span.start)
            self._run_end[slot] = span.end
            self._soft_entry[slot] = slot, span.rows.top_k, span.rows.temperature
        else:
            slots.chunk_end[slot] = slots.prefill_len[slot]
            slots.rotary_offset[slot] = prompt.rotary_offset_at(len(prompt))
            self._run_end[slot] = _NEVER

    def _mix_embeddings(self, stepping: Int[np.ndarray, " slots"]) -> None:
        """Has the last hidden state of each slot at a soft step replaced with a mix of the likeliest embeddings."""
        entries = self._soft_entry[stepping]
        entries = entries[entries["top_k"] > 0]
        weight_sets = self.slots.weight_set[entries["slot"]]
        for weight_set in set(weight_sets.tolist()):
            own = entries[weight_sets == weight_set]
            for start in range(0, len(own), SOFT_ENTRIES):
                some = own[start : start + SOFT_ENTRIES]
                padding = np.zeros(SOFT_ENTRIES - len(some), SOFT_ENTRY)
                self._manager.call("mix_embeddings", np.concatenate([some, padding]), weight_set)
