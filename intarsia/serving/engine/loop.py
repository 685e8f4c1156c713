"""The step loop, which runs one step ahead of the results that it has read."""

import time
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from intarsia.serving.engine.adapter_slots import Adapter
from intarsia.serving.engine.counters import Counters, Durations
from intarsia.serving.engine.encoding import EncoderInput
from intarsia.serving.engine.forward_builder import ForwardBuilder
from intarsia.serving.engine.limits import Limits
from intarsia.serving.engine.parked import failure_of
from intarsia.serving.engine.plan import Plan
from intarsia.serving.engine.prompt import Prompt
from intarsia.serving.engine.request import Request
from intarsia.serving.engine.sample_builder import Owners, build_samples
from intarsia.serving.engine.sampler_results import DISCARDED, SamplerResult
from intarsia.serving.engine.scheduler import Scheduler
from intarsia.serving.engine.speculation.speculator import Speculator
from intarsia.serving.engine.step import (
    DRAW,
    LOOK_UP_IDS,
    NO_ADAPTER,
    NONE_ALLOWED,
    NOT_FINITE,
    Computed,
    Device,
    Encode,
    Encoded,
    Sample,
    Sampled,
)

_FAILURES = {
    NOT_FINITE: "The model's logits stopped being finite. If the prompt has rows, check their scale; "
    "otherwise try dtype float32.",
    NONE_ALLOWED: "No token can be chosen: the request's bans, allowed_token_ids and penalties rule out all.",
}


class _InFlight(NamedTuple):
    """A step that has been launched and not yet read."""

    plan: Plan
    computed: Computed
    samples: list[tuple[Sample, Owners, Sampled]]
    hidden_state_readers: list[int]  # indices into the plan's sequences


class Engine:
    """Not thread-safe: `EngineThread` is its only caller while serving."""

    def __init__(self, limits: Limits, device: Device, run_ahead: bool = True) -> None:
        self.scheduler = Scheduler(limits)
        self.counters = Counters()
        self.token_gaps = Durations()
        self._limits = limits
        self._device = device
        self._builder = ForwardBuilder(self.scheduler)
        self._speculator = None
        if limits.speculation:
            self._speculator = Speculator(limits.speculation, self.scheduler, self.counters)
        self._run_ahead = run_ahead and self._speculator is None
        self._in_flight: _InFlight | None = None
        self._prompt_users: Counter[Prompt] = Counter()  # the n samples of a prompt share its rows
        self._to_notify: list[Request] = []

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running or self._in_flight)

    def add(self, request: Request) -> None:
        if request.prompt not in self._prompt_users:
            self.counters.row_bytes += request.prompt.row_bytes
        self._prompt_users[request.prompt] += 1
        self.scheduler.add(request)

    def abort(self, request: Request) -> None:
        if self.scheduler.holds(request):
            self._finish(request, "abort")
            self.notify()

    def unpark(self, request: Request) -> None:
        if request not in self.scheduler.parked.requests:  # it has been aborted
            return
        request.error = failure_of(request)
        if request.error:
            self._finish(request, "error")
            self.notify()
        else:
            self.scheduler.put_first(request)

    def close(self) -> None:
        """Lets go of the device's memory, whoever still holds the engine."""
        self._in_flight = None
        del self._device

    def encode(self, one: EncoderInput, adapter: Adapter | None = None) -> Encoded | None:
        """For a caller who wants the rows themselves. They stay out of the encoder cache.

        None if the adapter must wait for a slot.
        """
        adapter_slot: int | None = NO_ADAPTER
        if adapter and adapter.tower_key:
            adapter_slot = self.scheduler.adapters.assign(adapter, self.scheduler.slots.adapters_in_use())
        if adapter_slot is None:
            return None
        no_places = np.zeros(0, np.int32)
        return self._launch_encoder(
            self.scheduler.encoder_cache.make_call(one.bucket, [(one, no_places)], adapter_slot)
        )

    def look_up(self, ids: np.ndarray) -> ArrayLike:
        return self._device.look_up(np.resize(ids.astype(np.int32), LOOK_UP_IDS))

    def step(self) -> None:
        """Launches backbone n+1, reads the tokens of step n, then launches sampler n+1."""
        plan = self.scheduler.schedule()
        for call in self.scheduler.encoder_cache.calls():
            self._launch_encoder(call)
            self.counters.encoder_calls += 1
        if plan is None:
            self._read_results()
        else:
            if self._speculator:
                plan = self._speculator.add_drafts(plan)
            computed = self._launch_backbone(plan)
            self._read_results()
            self._in_flight = self._launch_samplers(plan, computed)
        if not self._run_ahead:
            self._read_results()
        # Last, so that whoever wakes up competes for the interpreter while the device is busy.
        self.notify()

    def notify(self) -> None:
        for request in self._to_notify:
            request.notify()
        self._to_notify.clear()

    def _launch_encoder(self, call: Encode) -> Encoded:
        return self._device.encode(replace(call, setups=self.scheduler.adapters.claim_upload(call.adapter_slot)))

    def _launch_backbone(self, plan: Plan) -> Computed:
        forward = self._builder.build(plan)
        computed = self._device.forward(forward)
        self.counters.padding_tokens += len(forward.tokens) - plan.token_count
        for chunk in plan.chunks:
            if chunk.request.cached_tokens is None:
                self._count_first_run(chunk.request, cached=chunk.start)
        return computed

    def _launch_samplers(self, plan: Plan, computed: Computed) -> _InFlight:
        slots = self.scheduler.slots
        batches = build_samples(plan, slots, self._limits)
        samples = [(sample, owners, self._device.sample(sample)) for sample, owners in batches]
        return _InFlight(plan, computed, samples, np.flatnonzero(slots.reads_hidden_states[plan.slots]).tolist())

    def _read_results(self) -> None:
        if self._in_flight is None:
            return
        plan, computed, samples, hidden_state_readers = self._in_flight
        self._in_flight = None
        results = [SamplerResult(*sample) for sample in samples]
        if plan.chunks or hidden_state_readers:
            # Before pages are published: within a chunk, one infinity can spoil the positions before it.
            for request in plan.requests[~computed.finite()[: len(plan.requests)]]:
                if request.finish_reason is None:
                    self._fail(request, NOT_FINITE)
        self.scheduler.step_ended(plan)
        if hidden_state_readers:
            _record_hidden_states(plan, computed, hidden_state_readers)
        if self._speculator:
            self._speculator.verify(plan, results)
        for result in results:
            result.record_logprobs()
            self._append_tokens(result)
        if self._speculator:
            self._speculator.roll_back(plan)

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
                self._append(request, token, now)
        # Most requests got their previous token in the same step, so their gaps are recorded together.
        for previous, count in Counter(previous_token_times).items():
            self.token_gaps.add(now - previous, count)

    def _append(self, request: Request, token: int, now: float) -> None:
        if not request.output_ids:
            request.times.first_token_ts = now
        request.times.last_token_ts = now
        request.output_ids.append(token)
        self.counters.generated_tokens += 1
        if token in request.constraints.stop_ids:
            self._finish(request, "stop")
        elif len(request.output_ids) == request.max_tokens:
            self._finish(request, "length")
        elif request.streams:
            self._to_notify.append(request)

    def _fail(self, request: Request, code: int) -> None:
        if code == NOT_FINITE and request in self.scheduler.running:
            self.scheduler.cache.forget(self.scheduler.running[request])  # its pages may hold NaN
        request.error = _FAILURES[code]
        self._finish(request, "error")

    def _finish(self, request: Request, reason: str) -> None:
        self.scheduler.remove(request)
        self._prompt_users[request.prompt] -= 1
        if not self._prompt_users[request.prompt]:
            del self._prompt_users[request.prompt]
            self.counters.row_bytes -= request.prompt.row_bytes
        request.drop_rows()
        request.finish_reason = reason
        self._to_notify.append(request)

    def _count_first_run(self, request: Request, cached: int) -> None:
        request.cached_tokens = cached
        request.times.scheduled_ts = time.monotonic()
        self.counters.prompt_tokens += len(request.prompt)
        self.counters.cached_tokens += cached
        if request.page_keys:
            self.counters.cache_queries += len(request.prompt)


def _record_hidden_states(plan: Plan, computed: Computed, sequences: list[int]) -> None:
    ends_in_step = np.cumsum(plan.ends - plan.starts)
    for index in sequences:
        request: Request = plan.requests[index]
        if request.finish_reason is not None:
            continue
        start = int(plan.starts[index])
        end = int(plan.ends[index])
        tokens = slice(ends_in_step[index] - (end - start), ends_in_step[index])
        if request.latent.pending:
            request.latent.record(end, computed.hidden_states(tapped=False)[tokens][-1])
        if request.hidden_states and end > request.hidden_states.next_position:
            request.hidden_states.record(start, computed.hidden_states(tapped=request.tap is not None)[tokens])
