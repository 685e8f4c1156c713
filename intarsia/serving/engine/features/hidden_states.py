"""Hidden states: has each step keep and return those that requests want, and hands them to their collectors.

The final norm's output comes with every step. A layer's input is kept only if that layer is tapped.
"""

from typing import NamedTuple

import numpy as np

from intarsia.serving.engine.batch.results import StepOutput
from intarsia.serving.engine.batch.scheduler_output import SchedulerOutput
from intarsia.serving.engine.batch.step import Forward
from intarsia.serving.engine.request.hidden_states import HiddenStateCollector
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.sched.feature import Feature
from intarsia.serving.engine.sched.manager import RequestManager

NAME = "taps"


class _Wanted(NamedTuple):
    request: Request
    collector: HiddenStateCollector
    start: int  # This is the first position that is read.
    tokens: range  # These are its indices in the step.


class _Planned(NamedTuple):
    wanted: list[_Wanted]
    read: int | None  # This is the index of the read of the tapped layers, if there are any.


class HiddenStateReadout(Feature):
    def __init__(self, manager: RequestManager) -> None:
        super().__init__(manager.slots)
        self._limits = manager.limits
        self._in_flight: dict[SchedulerOutput, _Planned] = {}

    def has_room(self, request: Request) -> bool:
        layers = _tapped_by(request)
        if not layers:
            return True
        return len(layers.union(*map(_tapped_by, self.subscribers.values()))) <= self._limits.tapped_layers

    def competes(self, request: Request, blocked: Request) -> bool:
        return bool(_tapped_by(request) and _tapped_by(blocked))

    def first_wanted(self, request: Request) -> int:
        if collector := request.get(HiddenStateCollector):
            return collector.next_position
        return request.length

    def attach(self, slot: int, request: Request) -> bool:
        return HiddenStateCollector in request.features

    def prepare_forward(self, batch: SchedulerOutput, forward: Forward) -> None:
        wanted = []
        offsets = batch.offsets
        for index in self.subscribed_in(batch):
            request = batch.requests[index]
            collector = request.features[HiddenStateCollector]
            start = max(int(batch.starts[index]), collector.next_position)
            tokens = range(start + offsets[index], batch.ends[index] + offsets[index])
            if tokens:
                wanted.append(_Wanted(request, collector, start, tokens))
        if wanted:
            self._in_flight[batch] = _Planned(wanted, self._tap(wanted, forward))

    def process_output(self, batch: SchedulerOutput, output: StepOutput) -> None:
        planned = self._in_flight.pop(batch, None)
        if planned is None or output.computed is None:
            return
        tapped = np.zeros(0)
        if planned.read is not None:
            tapped = output.computed.read(planned.read)
        for request, collector, start, tokens in planned.wanted:
            by_layer = []
            for layer in collector.layers:
                if layer is None:
                    by_layer.append(output.computed.hidden_states()[tokens.start : tokens.stop])
                else:
                    by_layer.append(tapped[: len(tokens)])
                    tapped = tapped[len(tokens) :]
            if request.finish_reason is None and start + len(tokens) > collector.next_position:
                collector.record(start, np.stack(by_layer, 1))

    def _tap(self, wanted: list[_Wanted], forward: Forward) -> int | None:
        """Gives each tapped layer a lane of the device's buffer, and reads the wanted tokens from there."""
        taps = [(layer, one.tokens) for one in wanted for layer in one.collector.layers if layer is not None]
        if not taps:
            return None
        layers = np.unique([layer for layer, _ in taps])
        lanes = np.zeros(self._limits.layers + 1, np.int32)  # Lane 0 takes the layers that nobody wants.
        lanes[layers] = 1 + np.arange(len(layers))
        forward.inputs[NAME] = lanes
        reads = [np.stack(np.broadcast_arrays(lanes[layer], np.array(tokens)), 1) for layer, tokens in taps]
        return forward.add_read("read_taps", np.concatenate(reads, dtype=np.int32))


def _tapped_by(request: Request) -> set[int]:
    if collector := request.get(HiddenStateCollector):
        return collector.tapped_layers
    return set()
