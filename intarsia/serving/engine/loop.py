"""The step loop, which runs one step ahead of the results that it has read."""

import time
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from intarsia.serving.engine.counters import Counters, Durations
from intarsia.serving.engine.encoding import Unit
from intarsia.serving.engine.limits import Limits
from intarsia.serving.engine.prompt import Prompt
from intarsia.serving.engine.request import Request
from intarsia.serving.engine.scheduler import Plan, Scheduler
from intarsia.serving.engine.step import DRAW, LOOK_UP_IDS, NONE_ALLOWED, NOT_FINITE, Computed, Device, Sample, Sampled
from intarsia.serving.engine.step_builder import StepBuilder
from intarsia.serving.outputs import Logprob

_UNWANTED = -3  # in place of a token
_FAILURES = {
    NOT_FINITE: "The model's logits stopped being finite. If the prompt has rows, check their scale; "
    "otherwise try dtype float32.",
    NONE_ALLOWED: "No token can be chosen: the request's bans, allowed_token_ids and penalties rule out all.",
}


class _Slice(NamedTuple):
    sample: Sample
    owners: np.ndarray
    result: Sampled


class Engine:
    """Not thread-safe: `EngineThread` is its only caller while serving."""

    def __init__(self, limits: Limits, device: Device, run_ahead: bool = True) -> None:
        self.scheduler = Scheduler(limits)
        self.counters, self.token_gaps = Counters(), Durations()
        self._builder = StepBuilder(self.scheduler)
        # A guess needs the token before it.
        self._device, self._run_ahead = device, run_ahead and not limits.speculation
        self._in_flight: tuple[Plan, Computed, list[_Slice], list[int]] | None = None
        self._prompt_users: Counter[Prompt] = Counter()  # the n samples of a prompt share its rows
        self._to_notify: list[Request] = []

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running or self._in_flight)

    def add(self, request: Request) -> None:
        self._count_rows(request.prompt, +1)
        self.scheduler.add(request)

    def abort(self, request: Request) -> None:
        if request in self.scheduler.running or request in self.scheduler.waiting:
            self._finish(request, "abort")
            self.notify()

    def close(self) -> None:
        """Lets go of the device's memory, whoever still holds the engine."""
        self._in_flight = None
        del self._device

    def encode(self, unit: Unit) -> ArrayLike:
        """For a caller who wants the rows themselves. They stay out of the encoder cache."""
        return self._device.encode(self.scheduler.encoded.call(unit.bucket, [(unit, np.zeros(0, np.int32))]))

    def look_up(self, ids: np.ndarray) -> ArrayLike:
        return self._device.look_up(np.resize(ids.astype(np.int32), LOOK_UP_IDS))

    def step(self) -> None:
        """Launches backbone n+1, reads the tokens of step n, then launches sampler n+1."""
        plan = self.scheduler.schedule()
        for encode in self.scheduler.encoded.calls():
            self._device.encode(encode)
            self.counters.encoder_calls += 1
        if plan:
            forward = self._builder.forward(plan)
            computed = self._device.forward(forward)
            self._count_step(plan, len(forward.tokens))
        self._read_results()
        if plan:
            slices = [_Slice(s, owners, self._device.sample(s)) for s, owners in self._builder.samples(plan)]
            self._in_flight = plan, computed, slices, self._builder.watched(plan)
        if not self._run_ahead:
            self._read_results()
        # Last, so that whoever wakes up competes for the interpreter while the device is busy.
        self.notify()

    def _read_results(self) -> None:
        if self._in_flight is None:
            return
        (plan, computed, slices, watched), self._in_flight = self._in_flight, None
        results = [part.result.tokens().tolist() for part in slices]
        if plan.chunks or watched:
            # Before pages are published: within a chunk, one infinity can spoil the positions before it.
            for request in plan.requests[~computed.finite()[: len(plan.requests)]]:
                if request.finish_reason is None:
                    self._fail(request, NOT_FINITE)
        self.scheduler.step_ended(plan)
        if watched:
            self._record_states(plan, computed, watched)
        guessing = [chunk for chunk in plan.chunks if chunk.guesses]
        if guessing:
            self._check_guesses(slices, results)
        now = time.monotonic()
        for part, tokens in zip(slices, results, strict=True):
            if part.sample.rows["wants_logprobs"].any():
                self._record_logprobs(part, tokens)
            targets = part.sample.rows["target"].tolist()
            for request, token, target in zip(part.owners.tolist(), tokens, targets, strict=False):
                if request.finish_reason is not None or token == _UNWANTED:
                    continue
                if token < 0:
                    self._fail(request, token)
                elif target == DRAW:
                    self._append(request, token, now)
        for chunk in guessing:
            self.scheduler.guesses_checked(chunk)

    def _check_guesses(self, slices: list[_Slice], results: list[list[int]]) -> None:
        """Strikes out the draws that came after a wrong guess."""
        wrong: set[Request] = set()
        for part, tokens in zip(slices, results, strict=True):
            for row, (request, index) in enumerate(zip(part.owners, part.sample.rows["index"].tolist(), strict=False)):
                if request in wrong:
                    tokens[row] = _UNWANTED
                elif request.guessed and (place := index - len(request.output_ids)) < len(request.guessed):
                    is_right = tokens[row] == request.guessed[place]
                    self.counters.accepted_guesses += is_right
                    wrong.update([] if is_right else [request])

    def _append(self, request: Request, token: int, now: float) -> None:
        if request.output_ids:
            self.token_gaps.add(now - request.times.last_token_ts)
        else:
            request.times.first_token_ts = now
        request.times.last_token_ts = now
        request.output_ids.append(token)
        self.counters.generated_tokens += 1
        if token in request.rules.stop_ids:
            self._finish(request, "stop")
        elif len(request.output_ids) == request.max_tokens:
            self._finish(request, "length")
        elif request.streams:
            self._to_notify.append(request)

    @staticmethod
    def _record_states(plan: Plan, computed: Computed, watched: list[int]) -> None:
        ends = np.cumsum(plan.ends - plan.starts)
        for index in watched:
            request: Request = plan.requests[index]
            start, end = int(plan.starts[index]), int(plan.ends[index])
            if request.finish_reason is None and request.unknown_rows:
                request.record_latent(end, computed.states(tapped=False)[ends[index] - 1])
            if request.finish_reason is None and request.states and end > request.states.next:
                request.states.record(
                    start, computed.states(request.tap is not None)[ends[index] - (end - start) : ends[index]]
                )

    def _record_logprobs(self, part: _Slice, tokens: list[int]) -> None:
        ranks, best, values = part.result.logprobs()
        rows, width = part.sample.rows, best.shape[1]
        for row in np.flatnonzero(rows["wants_logprobs"]).tolist():
            request: Request = part.owners[row]
            if request.finish_reason is not None or tokens[row] < 0:
                continue
            drawn = rows["target"][row] == DRAW
            found = {tokens[row]: Logprob(float(values[row, 0]), int(ranks[row]))}
            if drawn and request.params.logprob_token_ids is not None:
                for token, value in zip(request.params.logprob_token_ids, values[row, 1 + width :], strict=False):
                    found.setdefault(token, Logprob(float(value)))
            else:
                count = request.params.logprobs if drawn else request.params.prompt_logprobs
                for rank, token in enumerate(best[row, : width if count == -1 else count].tolist(), 1):
                    found[token] = Logprob(float(values[row, rank]), rank)
            if drawn:
                request.logprobs.append(found)
            else:
                request.prompt_logprobs[int(rows["index"][row])] = found

    def _fail(self, request: Request, code: int) -> None:
        if code == NOT_FINITE and (slot := self.scheduler.running.get(request)) is not None:
            self.scheduler.pool.forget(self.scheduler.pages_of(slot))  # they may hold NaN
        request.error = _FAILURES[code]
        self._finish(request, "error")

    def _finish(self, request: Request, reason: str) -> None:
        self.scheduler.remove(request)
        self._count_rows(request.prompt, -1)
        request.prompt = replace(request.prompt, spans=())
        request.finish_reason = reason
        self._to_notify.append(request)

    def notify(self) -> None:
        for request in self._to_notify:
            request.notify()
        self._to_notify.clear()

    def _count_rows(self, prompt: Prompt, change: int) -> None:
        before = self._prompt_users.pop(prompt, 0)
        if before + change:
            self._prompt_users[prompt] = before + change
        if not before or not before + change:
            self.counters.row_bytes += change * prompt.row_bytes

    def _count_step(self, plan: Plan, bucket: int) -> None:
        self.counters.padding_tokens += bucket - int((plan.ends - plan.starts).sum())
        for chunk in plan.chunks:
            self.counters.guesses += chunk.guesses
            if chunk.request.cached_tokens is None:
                chunk.request.cached_tokens = chunk.start
                chunk.request.times.scheduled_ts = time.monotonic()
                self.counters.prompt_tokens += len(chunk.request.prompt)
                self.counters.cache_queries += len(chunk.request.prompt) if chunk.request.page_keys else 0
                self.counters.cached_tokens += chunk.start
