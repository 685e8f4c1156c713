"""Sessions. A sequence is a chain of requests, each of which draws no token, retains its state and is forked from.

A request that samples from there has no position to compute first. It draws from its slot's last hidden state.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from intarsia.serving.engine.batch.draws import Draws
from intarsia.serving.engine.batch.results import StepOutput
from intarsia.serving.engine.batch.scheduler_output import SchedulerOutput
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.sched.feature import Feature
from intarsia.serving.engine.sched.manager import RequestManager


@dataclass
class OnlyFed:
    """Marks a request that ends with its prompt, and gets the final hidden state of its last position."""

    hidden: Float[np.ndarray, " hidden"] | None = None


class Sessions(Feature):
    def __init__(self, manager: RequestManager) -> None:
        super().__init__(manager.slots)
        self._manager = manager
        self._is_only_fed = np.zeros(len(self.slots), bool)
        self._owes_draw = np.zeros(len(self.slots), bool)

    def attach(self, slot: int, request: Request) -> bool:
        self._is_only_fed[slot] = OnlyFed in request.features
        if self.slots.computed[slot] == request.length:
            self._owes_draw[slot] = True
            self.slots.is_ready[slot] = False
        return bool(self._is_only_fed[slot] or self._owes_draw[slot])

    def prepare_sample(self, batch: SchedulerOutput, draws: Draws) -> None:
        draws.keep(~self._is_only_fed[draws.entries["slot"]])
        if self._owes_draw.any():
            draws.add_from_last_hidden(self.slots, np.flatnonzero(self._owes_draw))
            self.slots.is_ready[self._owes_draw] = True
            self._owes_draw[:] = False

    def process_output(self, batch: SchedulerOutput, output: StepOutput) -> None:
        """Ends the requests whose last position the step has computed, even any that has been preempted since."""
        if output.computed is None:
            return
        last_tokens = batch.ends + batch.offsets - 1
        for index in np.flatnonzero(batch.is_in_prompt).tolist():
            request = batch.requests[index]
            fed = request.get(OnlyFed)
            if fed and batch.ends[index] == request.length and request.finish_reason is None:
                fed.hidden = output.computed.hidden_states()[last_tokens[index]].astype(np.float32)
                self._manager.finish(request, "length")

    def detach(self, slot: int) -> None:
        self._is_only_fed[slot] = False
        self._owes_draw[slot] = False
