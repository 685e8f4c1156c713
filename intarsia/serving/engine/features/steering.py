"""Steering: keeps the books of the device's table of rows, and tells each step which row is in each lane and token."""

from collections import OrderedDict

import numpy as np
from jaxtyping import Int

from intarsia.serving.engine.batch.scheduler_output import SchedulerOutput
from intarsia.serving.engine.batch.step import Forward
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.request.steering import Steering
from intarsia.serving.engine.sched.feature import Feature
from intarsia.serving.engine.sched.manager import RequestManager

NAME = "steering"
ROWS_PER_UPLOAD = 64


class SteeringTable(Feature):
    """Steerings with equal rows share them, and they stay in the table until room is needed.

    A step names a row by its place in the table plus 1, so that 0 is no row.
    """

    def __init__(self, manager: RequestManager) -> None:
        super().__init__(manager.slots)
        self._manager = manager
        self._places: OrderedDict[bytes, Int[np.ndarray, " rows"]] = OrderedDict()  # The least recently used is first.
        self._free = np.arange(manager.limits.steering_rows, dtype=np.int32)
        # By slot and lane, this has the row that applies once all lasting rows have started.
        self._lasting = np.zeros((len(self.slots), manager.limits.steering_lanes), np.int32)

    def has_room(self, request: Request) -> bool:
        steering = request.prompt.steering
        if steering is None or steering.table_key in self._places:
            return True
        return len(steering.rows) <= len(self._free) + sum(len(self._places[key]) for key in self._unused())

    def competes(self, request: Request, blocked: Request) -> bool:
        return request.prompt.steering is not None and blocked.prompt.steering is not None

    def attach(self, slot: int, request: Request) -> bool:
        steering = request.prompt.steering
        if steering is None:
            return False
        if steering.table_key not in self._places:
            self._upload(steering, self._make_room(len(steering.rows)))
        self._places.move_to_end(steering.table_key)
        lasting = slice(len(steering.starts))
        self._lasting[slot, steering.lanes[lasting]] = self._places[steering.table_key][lasting] + 1
        return True

    def prepare_forward(self, batch: SchedulerOutput, forward: Forward) -> None:
        steered = self.subscribed_in(batch)
        if not steered:
            return
        count = batch.token_count
        by_lane = np.zeros((self._lasting.shape[1], len(forward.tokens)), np.int32)
        by_lane[:, :count] = self._lasting[forward.tokens["slot"][:count]].T
        offsets = batch.offsets
        for index in steered:
            start = int(batch.starts[index])
            own = by_lane[:, start + offsets[index] : batch.ends[index] + offsets[index]]
            self._fill_in(batch.requests[index].prompt.steering, start, own)
        forward.inputs[NAME] = by_lane

    def detach(self, slot: int) -> None:
        self._lasting[slot] = 0

    def _fill_in(self, steering: Steering, start: int, by_lane: Int[np.ndarray, "lanes positions"]) -> None:
        """Corrects one sequence's positions from `start` on, which have been given its last lasting rows."""
        places = self._places[steering.table_key]
        if len(steering.starts) and start < steering.starts[-1]:
            by_lane[:] = 0
            for row, first in enumerate(steering.starts.tolist()):
                by_lane[steering.lanes[row], max(first - start, 0) :] = places[row] + 1
        if len(steering.positions):
            rows, positions = steering.between(start, start + by_lane.shape[1])
            by_lane[steering.lanes[rows], positions - start] = places[rows] + 1

    def _unused(self) -> list[bytes]:
        steerings = (request.prompt.steering for request in self.subscribers.values())
        in_use = {steering.table_key for steering in steerings if steering}
        return [key for key in self._places if key not in in_use]

    def _make_room(self, count: int) -> Int[np.ndarray, " rows"]:
        for key in self._unused():
            if len(self._free) < count:
                self._free = np.concatenate([self._places.pop(key), self._free])
        places = self._free[:count].copy()
        self._free = self._free[count:]
        return places

    def _upload(self, steering: Steering, places: Int[np.ndarray, " rows"]) -> None:
        self._places[steering.table_key] = places
        for start in range(0, len(places), ROWS_PER_UPLOAD):
            # The last block is filled up with repeats.
            block = np.resize(np.arange(start, min(start + ROWS_PER_UPLOAD, len(places))), ROWS_PER_UPLOAD)
            self._manager.call("set_steering", places[block], steering.rows[block], steering.factors[block])
