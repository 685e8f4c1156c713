"""The step loop, which runs one step ahead of the results that it has read."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.results import SamplerResult, StepOutput
from intarsia.serving.engine.batch.scheduler_output import SchedulerOutput
from intarsia.serving.engine.batch.step import (
    DISCARDED,
    DRAW,
    NONE_ALLOWED,
    NOT_FINITE,
    Call,
    Computed,
    Device,
    Sample,
    Sampled,
)
from intarsia.serving.engine.features import BUILT_IN_FEATURES
from intarsia.serving.engine.forward_builder import ForwardBuilder
from intarsia.serving.engine.gil_handoff import GilHandoff
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.request.status import RequestStatus
from intarsia.serving.engine.sample_builder import Owners, build_samples, plan_draws
from intarsia.serving.engine.sched.feature import Feature
from intarsia.serving.engine.sched.manager import RequestManager
from intarsia.serving.engine.sched.scheduler import Scheduler
from intarsia.serving.engine.stats import Durations, EngineStats

MakeFeature = Callable[[RequestManager], Feature]

_FAILURES = {
    NOT_FINITE: "The model's logits stopped being finite. If the prompt has rows, check their scale; "
    "otherwise try dtype float32.",
    NONE_ALLOWED: "No token can be chosen: the request's bans, allowed_token_ids and penalties rule out all.",
}


class _InFlight(NamedTuple):
    """A step that has been launched and not yet read."""

    batch: SchedulerOutput
    features: list[Feature]  # These took part in it.
    computed: Computed | None
    samples: list[tuple[Sample, Owners, Sampled]]


class EngineCore:
    """It is not thread-safe. While it serves, only its `ThreadClient` calls it."""

    def __init__(
        self, limits: Limits, device: Device, run_ahead: bool = True, added_features: Sequence[MakeFeature] = ()
    ) -> None:
        self.device = device
        self.manager = RequestManager(limits)
        self.features = self.manager.features
        for make_feature in (*BUILT_IN_FEATURES, *added_features):
            self.features.add(make_feature(self.manager))
        self.handoff = GilHandoff()
        self.is_frozen = False  # If this is True, no step runs.
        self.sleeping: frozenset[str] = frozenset()  # The device has given these up, and nothing runs on it.
        self.reasons_to_hold: set[str] = set()  # While there is any, new requests are PAUSED.

        self._limits = limits
        self._scheduler = Scheduler(self.manager)
        self._builder = ForwardBuilder(limits, self.manager.slots, self.manager.cache)
        self._run_ahead = run_ahead
        self._in_flight: _InFlight | None = None
        self._counts = {"generated_tokens": 0, "padding_tokens": 0, "weight_updates": 0}
        self._token_gaps = Durations()

    @property
    def has_work(self) -> bool:
        may_run = not (self.is_frozen or self.sleeping)
        return bool(self.manager.running or self.manager.policy.queued or self._in_flight) and may_run

    @property
    def weight_updates(self) -> int:
        return self._counts["weight_updates"]

    def step(self) -> None:
        """Launches backbone n+1, reads the tokens of step n, and then launches sampler n+1."""
        batch = self._scheduler.schedule()
        features = self.features.active
        computed = self._launch_backbone(batch)
        self._read_results()
        samples = self._launch_samplers(batch, computed)
        if computed or samples:
            self._in_flight = _InFlight(batch, features, computed, samples)
        if any(feature.holds_back(batch) for feature in self.features.active) or not self._run_ahead:
            self._read_results()
        if not self.has_work:
            self.handoff.end()
            self.notify_readers()

    def add(self, request: Request) -> None:
        self.manager.unfinished.add(request)
        for feature in self.features:
            feature.receive(request)
        if self.reasons_to_hold:
            request.move_to(RequestStatus.PAUSED)
        else:
            self.manager.start(request)

    def abort(self, request: Request) -> None:
        if request in self.manager.unfinished:
            self.manager.finish(request, "abort")

    def hold(self, reason: str) -> None:
        self.reasons_to_hold.add(reason)

    def let_go(self, reason: str) -> None:
        """Takes back one reason to hold requests, and starts the paused ones if it was the last."""
        self.reasons_to_hold.discard(reason)
        if self.reasons_to_hold:
            return
        for request in self.manager.unfinished:
            if request.status is RequestStatus.PAUSED:
                self.manager.start(request)

    def settle(self) -> None:
        """Reads the step in flight, so that the host knows all that the device has done."""
        self._read_results()
        self._run_calls()
        self.notify_readers()

    def start_over(self) -> None:
        """Drops all that has been computed. Running requests are recomputed, and keep the tokens that they have."""
        self.settle()
        self.manager.start_over()
        self.manager.forget_results()

    def write_weights(self, writes: Iterable[Any]) -> None:
        self.start_over()
        for write in writes:
            self.device.write_weights(write)
        self._counts["weight_updates"] += 1

    def call(self, call: Call) -> Any:
        """Runs one of the device's small programs between two steps, and returns its result."""
        self._run_calls()
        return self.device.call(call)

    def notify_readers(self) -> None:
        self.manager.unfinished.notify_readers()

    def stats(self) -> EngineStats:
        """Takes a snapshot. Unlike the other methods, any thread may call it."""
        manager = self.manager
        waiting = manager.policy.queued + len(manager.awaiting_input)
        if self.reasons_to_hold:
            waiting += sum(request.status is RequestStatus.PAUSED for request in manager.unfinished)
        figures: dict[str, Any] = {
            "running": len(manager.running),
            "waiting": waiting,
            "cache_usage": manager.cache.usage,
            "row_bytes": manager.unfinished.row_bytes,
        }
        for more in (self._counts, manager.counts, *(feature.statistics() for feature in self.features)):
            figures.update(more)
        return EngineStats(figures, self._token_gaps.copy())

    def close(self) -> None:
        """Lets go of the device's memory, whoever still holds the engine."""
        self._in_flight = None
        del self.device

    def _launch_backbone(self, batch: SchedulerOutput) -> Computed | None:
        forward = None
        if batch.token_count:
            forward = self._builder.build(batch)
            for feature in self.features.active:
                feature.prepare_forward(batch, forward)
        # Readers are woken only now, so that they compete for the GIL while this thread waits for the device.
        self.notify_readers()
        self._run_calls()
        if forward is None:
            return None
        self._counts["padding_tokens"] += len(forward.tokens) - batch.token_count
        return self.device.forward(forward)

    def _launch_samplers(
        self, batch: SchedulerOutput, computed: Computed | None
    ) -> list[tuple[Sample, Owners, Sampled]]:
        draws = plan_draws(batch, self.manager.slots, computed)
        for feature in self.features.active:
            feature.prepare_sample(batch, draws)
        launched = []
        for sample, owners in build_samples(batch, draws, self._limits):
            for feature in self.features.active:
                feature.complete_sample(sample, owners)
            launched.append((sample, owners, self.device.sample(sample)))
        return launched

    def _run_calls(self) -> None:
        if self.sleeping:
            return
        for call in self.manager.calls:
            self.device.call(call)
        self.manager.calls.clear()

    def _read_results(self) -> None:
        if self._in_flight is None:
            return
        batch, features, computed, samples = self._in_flight
        self._in_flight = None
        self.handoff.end()
        output = StepOutput(computed, [SamplerResult(*sample) for sample in samples])
        if samples:  # Without any, the wait for the device is still to come.
            self.handoff.begin()

        # This comes before pages are published: within a chunk, one infinity can spoil the positions before it.
        # Past the prompt, a decode's logits show the same.
        if computed and (batch.chunks or batch.is_in_prompt.any()):
            for request in batch.requests[~computed.finite()[: len(batch.requests)]]:
                self._fail(request, NOT_FINITE)
        self._scheduler.step_ended(batch)
        for feature in features:
            feature.process_output(batch, output)
        for result in output.samples:
            result.record_logprobs()
            self._append_tokens(result)

    def _append_tokens(self, result: SamplerResult) -> None:
        now = time.monotonic()
        previous_token_times = []
        targets = result.entries["target"].tolist()
        for request, token, target in zip(result.owners, result.tokens, targets, strict=False):
            if request.finish_reason is not None or token == DISCARDED:
                continue
            if token < 0:
                self._fail(request, token)
            elif target == DRAW:
                if request.output_ids:
                    previous_token_times.append(request.times.last_token_ts)
                else:
                    request.times.first_token_ts = now
                request.times.last_token_ts = now
                self._append(request, token)
        # Most requests got their previous token in the same step, so their gaps are recorded together.
        for previous, count in Counter(previous_token_times).items():
            self._token_gaps.add(now - previous, count)

    def _append(self, request: Request, token: int) -> None:
        self._counts["generated_tokens"] += 1
        request.output_ids.append(token)
        if token in request.constraints.stop_ids:
            self.manager.finish(request, "stop")
        elif len(request.output_ids) == request.max_tokens:
            self.manager.finish(request, "length")
        elif request.wants_each_token and not request.has_unread_tokens:
            self.manager.unfinished.note_new_token(request)

    def _fail(self, request: Request, code: int) -> None:
        if code == NOT_FINITE and request.status is RequestStatus.RUNNING:
            self.manager.cache.forget(self.manager.running[request])  # Its pages may hold NaN.
        self.manager.finish(request, "error", _FAILURES[code])
