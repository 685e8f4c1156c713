"""The interface through which a feature takes part in scheduling and in each step."""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np
from jaxtyping import Shaped

from intarsia.serving.engine.batch.draws import Draws
from intarsia.serving.engine.batch.results import StepOutput
from intarsia.serving.engine.batch.scheduler_output import SchedulerOutput
from intarsia.serving.engine.batch.slots import SlotTable
from intarsia.serving.engine.batch.step import Forward, Sample
from intarsia.serving.engine.request.request import Request


class Feature:
    """A feature overrides the methods that it needs, and they are all called on the engine's thread.

    It finds a request's options in `request.features`, keeps its own state by slot, and directs the scheduler
    through the columns of the `SlotTable`. A feature with no subscribed slot costs a step nothing.
    """

    def __init__(self, slots: SlotTable) -> None:
        self.slots = slots
        self.is_subscribed = np.zeros(len(slots), bool)
        self.subscribers: dict[int, Request] = {}  # These are by slot.

    def subscribed_in(self, batch: SchedulerOutput) -> list[int]:
        """Returns the indices of the batch's sequences whose slots are subscribed."""
        return np.flatnonzero(self.is_subscribed[batch.slots]).tolist()

    # These are called for every request, in this order.

    def receive(self, request: Request) -> None:
        """Sees a request that a caller has submitted, even if it is about to be paused."""

    def take_over(self, request: Request) -> bool:
        """Returns True if the feature has dealt with a new request, which then does not queue."""
        return False

    def has_room(self, request: Request) -> bool:
        """Returns False if running requests leave no room for this one. It takes no room: `attach` does."""
        return True

    def competes(self, request: Request, blocked: Request) -> bool:
        """Returns True if admitting the request could keep a blocked one waiting for the same room."""
        return False

    def first_wanted(self, request: Request) -> int:
        """Returns the first position that must be computed, and not found in the prefix cache."""
        return request.length

    def pending_input(self, request: Request, start: int) -> "Future[str | None] | None":
        """Returns a future if the positions from `start` on need another thread's work. Its result is any error."""
        return None

    def attach(self, slot: int, request: Request) -> bool:
        """Sets the slot up for the request, which may have run before. Returns True to subscribe the slot."""
        return False

    def finish(self, request: Request, reason: str) -> None:
        """Sees a request that has just left its slot or its queue for good."""

    # These are called only while some slot is subscribed, in this order.

    def before_schedule(self) -> None:
        """Brings the slots' columns up to date for the step that is about to be planned."""

    def limit_chunk(self, slot: int, start: int, end: int) -> int:
        """Returns how far a subscribed slot's chunk may go. Returning `start` makes it wait."""
        return end

    def complete_batch(self, batch: SchedulerOutput) -> SchedulerOutput:
        """Returns the batch to run, to which it may add. The batch may be empty."""
        return batch

    def prepare_forward(self, batch: SchedulerOutput, forward: Forward) -> None:
        """Adds the feature's inputs and reads to the backbone's call."""

    def prepare_sample(self, batch: SchedulerOutput, draws: Draws) -> None:
        """Changes what the step draws. The tokens of all earlier steps are known by now."""

    def complete_sample(self, sample: Sample, owners: Shaped[np.ndarray, " entries"]) -> None:
        """Adds inputs to a call of the sampler, whose entries may also score positions of prompts."""

    def holds_back(self, batch: SchedulerOutput) -> bool:
        """Returns True if the step that has just been launched must be read before the next one is planned."""
        return False

    def process_output(self, batch: SchedulerOutput, output: StepOutput) -> None:
        """Sees a step's results before its tokens are appended. It is called if `complete_batch` was."""

    def detach(self, slot: int) -> None:
        """Lets go of a subscribed slot, whose request has ended or been preempted."""

    # These are called between steps.

    def forget_results(self) -> None:
        """Drops what it has cached of the model's results."""

    def weights_changed(self) -> None:
        """Sees that the model has new weights. No request is running."""

    def statistics(self) -> Mapping[str, Any]:
        """Returns its figures for the metrics. Unlike the other methods, any thread may call it."""
        return {}
