"""Encoders on the device. A chunk goes as far as the step's encoder budget reaches, and gathers its rows by place."""

import numpy as np

from intarsia.serving.engine.batch.scheduler_output import SchedulerOutput
from intarsia.serving.engine.batch.step import Call, Forward
from intarsia.serving.engine.features.encoders.cache import EncoderCache
from intarsia.serving.engine.features.lora import Adapter
from intarsia.serving.engine.request.prompt import Span
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.request.spans.encoding import Encoding
from intarsia.serving.engine.sched.feature import Feature
from intarsia.serving.engine.sched.manager import RequestManager

NAME = "encoded"


class DeviceEncoders(Feature):
    """It also uploads the rest of a user's rows that are as wide as a tower's, such as Qwen3-VL's."""

    def __init__(self, manager: RequestManager) -> None:
        super().__init__(manager.slots)
        self._manager = manager
        self._limits = manager.limits
        self._cache = EncoderCache(manager.limits)
        self._call_count = 0

    def attach(self, slot: int, request: Request) -> bool:
        return any(isinstance(span.rows, Encoding) or self._is_wide(span) for span in request.prompt.spans)

    def limit_chunk(self, slot: int, start: int, end: int) -> int:
        return self._cache.schedule_encoding(self.subscribers[slot], start, end, int(self.slots.weight_set[slot]))

    def complete_batch(self, batch: SchedulerOutput) -> SchedulerOutput:
        calls = self._cache.end_step()
        self._manager.calls.extend(calls)
        self._call_count += len(calls)
        return batch

    def prepare_forward(self, batch: SchedulerOutput, forward: Forward) -> None:
        limits = self._limits
        for chunk, offset in batch.chunks_with_offsets():
            for span, first, last in chunk.request.prompt.overlaps(chunk.start, chunk.end):
                in_step = slice(offset + first - chunk.start, offset + last - chunk.start)
                in_span = slice(first - span.start, last - span.start)
                if isinstance(span.rows, Encoding):
                    forward.tokens["source"][in_step] = self._cache.places_of(chunk.request, span.rows)[in_span]
                elif isinstance(span.rows, np.ndarray) and self._is_wide(span):
                    if NAME not in forward.inputs:
                        shape = len(forward.tokens), limits.added_width
                        forward.inputs[NAME] = np.zeros(shape, limits.activation_dtype)
                    forward.inputs[NAME][in_step] = span.rows[in_span, limits.hidden_size :]

    def calls_for_caller(
        self, encoding: Encoding, index: int, adapter: Adapter | None, salt: str | None, weight_set: int, must_run: bool
    ) -> list[Call]:
        calls = self._cache.calls_for_caller(encoding, index, adapter, salt, weight_set, must_run)
        self._call_count += sum(call.program == "encode" for call in calls)
        return calls

    def detach(self, slot: int) -> None:
        self._cache.let_go(self.subscribers[slot])

    def forget_results(self) -> None:
        self._cache.clear()

    def statistics(self) -> dict[str, int]:
        return {"encoder_calls": self._call_count}

    def _is_wide(self, span: Span) -> bool:
        return isinstance(span.rows, np.ndarray) and span.rows.shape[1] > self._limits.hidden_size
