"""An engine with random weights, and the measurements that can be taken of it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from statistics import mean, median
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.gpu_report import tables
from benchmarks.gpu_report.agreement import compare_decode_with_prefill
from benchmarks.gpu_report.machine import percent_of_roofline
from benchmarks.gpu_report.memory import note_peak
from benchmarks.gpu_report.reserve import note_reserve
from benchmarks.gpu_report.run import Results, Run
from benchmarks.gpu_report.sizes import ROUND_DRAFTS
from benchmarks.gpu_report.timed_device import TimedDevice, TimedStep
from intarsia import LLM, LoRARequest, SamplingParams
from intarsia.cli import hide_torch_from_transformers
from intarsia.compile_cache import events
from intarsia.compile_cache.buckets import Ladder
from intarsia.serving.engine.core import EngineCore
from intarsia.serving.worker.step_cost import step_cost

GREEDY = {"temperature": 0}
TOP_K_AND_TOP_P = {"temperature": 1, "top_k": 50, "top_p": 0.9}

# The first decodes wait behind a prefill, and record their CUDA graphs.
_WARM_UP_STEPS = 4
_CHANCES_OF_A_DRAFT = (0.6, 0.7, 0.8)


class MeasuredEngine:
    """Starts the engine that the plan has for the stage. Leaving a `with` block closes it, and reports its faults."""

    def __init__(self, run: Run, results: Results, name: str, timed_streams: slice | None = slice(None)) -> None:
        """Compiles the buckets of the plan's `timed_streams` and of a prefill, or with None, all that a server has."""
        [plan] = run.plan.stages[results.stage].engines
        self.streams = plan.streams
        self._run = run
        self._results = results
        self._names = {"engine": name, "shape": plan.shape}
        self._random = np.random.default_rng(0)
        self._faults: list[str] = []

        hide_torch_from_transformers()
        step_sizes = plan.streams[timed_streams or slice(0)]
        if "speculative_config" in plan.options:
            step_sizes = [(1 + ROUND_DRAFTS) * streams for streams in step_sizes]
        started = time.perf_counter()
        with nullcontext() if timed_streams is None else _only_buckets_for(run, step_sizes):
            self.llm = LLM(**plan.options)
        self._model = model = self.llm._service.model
        kernels = dict.fromkeys(kernel.name for kernel in (model.attention, model.experts, model.recurrent))
        columns = {"devices": model.shards, "back end": ", ".join(kernels), "seconds": time.perf_counter() - started}
        results.add(tables.START, self._names | columns | {"compilations": events.compilations()})
        note_peak(results)

        if "xla" in kernels and run.plan.machine.has_kernels:
            self._faults.append("A kernel fell back to XLA, so these are the figures of the slower back end.")
        self._device = self.llm._service.engine.control(_TimeDevice())
        if not note_reserve(results, self._names, model, self.llm._service.limits, self._device.resident.programs):
            self._faults.append("A program needs more than the reserve for temporaries.")

    def __enter__(self) -> "MeasuredEngine":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.llm.close()
        if self._faults and not error_type:
            raise SystemExit(" ".join(self._faults))

    def check_agreement(self) -> None:
        sizes = self._run.sizes
        lengths = [sizes.prompt_tokens, sizes.prefill_tokens + sizes.prompt_tokens]  # The second takes two chunks.
        error, allowed = compare_decode_with_prefill(self.llm, lengths, sizes.output_tokens)
        agrees = error < allowed
        columns = {
            "check": f"decode agrees with prefill[{self._names['shape']}]",
            "outcome": "passed" if agrees else "failed",
            "back end": self._model.attention.name,
        }
        self._results.add(tables.CHECKS, columns | {"error": error, "allowed": allowed})
        if not agrees:
            self._faults.append("Decodes and a prefill give the same tokens other logprobs.")

    def time_decode(self, streams: int) -> None:
        steps = self._decode(streams, GREEDY, adapter=None)
        seconds = _seconds_per_step(steps)
        context = mean(step.mean_context for step in steps)
        columns = {
            "streams": streams,
            "mean keys": context,
            "ms a step": 1000 * seconds,
            "tokens/s": streams / seconds,
            "% of roofline": self._percent_of_roofline(streams, 1, context, seconds),
        }
        self._results.add(tables.DECODE, self._names | columns)

    def time_rounds(self) -> None:
        sizes = self._run.sizes
        drafts = self.llm._service.limits.most_drafts
        self._device.steps.clear()
        self._generate(1, sizes.prompt_tokens, sizes.output_tokens, GREEDY)
        rounds = [step for step in self._device.steps if step.forward.sequences["tokens"].sum() == 1 + drafts]
        seconds = _seconds_per_step(rounds[_WARM_UP_STEPS:])
        columns = {"drafts": drafts, "ms a round": 1000 * seconds}
        for chance in _CHANCES_OF_A_DRAFT:
            columns[f"tokens/s at {chance:.0%}"] = sum(chance**depth for depth in range(1 + drafts)) / seconds
        self._results.add(tables.SPECULATION, self._names | columns)

    def time_prefill(self) -> None:
        tokens = self._run.sizes.prefill_tokens
        prompts = self._run.sizes.prefill_prompts
        self._generate(1, tokens, 1, GREEDY)  # warms up
        started = time.perf_counter()
        self._generate(prompts, tokens, 1, GREEDY)
        seconds = (time.perf_counter() - started) / prompts
        columns = {
            "prompt tokens": tokens,
            "ms a prompt": 1000 * seconds,
            "tokens/s": tokens / seconds,
            "% of roofline": self._percent_of_roofline(1, tokens, tokens / 2, seconds),
        }
        self._results.add(tables.PREFILL, self._names | columns)

    def time_host(self, requests: str, sampling: dict[str, Any], adapter: LoRARequest | None = None) -> None:
        """At the most streams. `requests` describes them in the report."""
        streams = max(self.streams)
        steps = self._decode(streams, sampling, adapter)
        seconds = _seconds_per_step(steps)
        middle_step = steps[len(steps) // 2]  # its context is the mean one
        replayed = self.llm._service.engine.control(_Replay(self._device, middle_step, len(steps)))
        self.llm.reset_prefix_cache()  # the replay wrote over some of its pages
        columns = {
            "requests": requests,
            "streams": streams,
            "forward, ms": 1000 * median(step.forward_seconds for step in steps),
            "sample, ms": 1000 * median(step.sample_seconds for step in steps),
            "step, ms": 1000 * seconds,
            "replayed, ms": 1000 * replayed,
            "idle, %": 100 * (1 - replayed / seconds),
        }
        self._results.add(tables.HOST, self._names | columns)

    def _decode(self, streams: int, sampling: dict[str, Any], adapter: LoRARequest | None) -> list[TimedStep]:
        """Returns the steps in which all the streams were decoding."""
        sizes = self._run.sizes
        # The first stream must outlast the steps that the others' prompts take, beside the decodes.
        prompt_steps = streams * sizes.prompt_tokens // self.llm._service.limits.token_budget
        self._device.steps.clear()
        self._generate(streams, sizes.prompt_tokens, sizes.output_tokens + 2 * prompt_steps, sampling, adapter)
        steps = [step for step in self._device.steps if step.is_decode_of(streams)][_WARM_UP_STEPS:]
        if len(steps) < 2:
            raise RuntimeError(f"The {streams} streams hardly ever decoded together.")
        return steps

    def _generate(
        self, count: int, length: int, new_tokens: int, sampling: dict[str, Any], adapter: LoRARequest | None = None
    ) -> None:
        # Each prompt is new, so that none is in the prefix cache.
        prompts = self._random.integers(0, self._model.spec.vocab_size, (count, length)).tolist()
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, **sampling)
        for output in self.llm.generate(prompts, params, lora_request=adapter, use_tqdm=False):
            [choice] = output.outputs
            if len(choice.token_ids) != new_tokens:
                raise RuntimeError(f"A request ended after {len(choice.token_ids)} tokens: {choice.stop_reason}")

    def _percent_of_roofline(self, sequences: int, tokens: int, context: float, seconds: float) -> float:
        cost = step_cost(self._model, sequences, tokens, context)
        shards = self._model.shards
        return percent_of_roofline(self._run, cost.flops / shards, cost.bytes / shards, seconds)


@contextmanager
def _only_buckets_for(run: Run, step_sizes: Sequence[int]) -> Iterator[None]:
    """Leaves out the buckets that no timed step uses, since each takes up to a minute to compile."""
    ladder = Ladder.for_tokens(run.sizes.prefill_tokens, run.plan.machine.platform)
    buckets = [] if run.is_small else sorted({ladder.fit(count) for count in step_sizes})

    def few_buckets(limit: int, *_: Any, **__: Any) -> Ladder:
        return Ladder((*(size for size in buckets if size < limit), limit))

    with mock.patch.multiple(Ladder, up_to=few_buckets, for_tokens=few_buckets):
        yield


class _TimeDevice:
    """A command that puts a `TimedDevice` between the engine and its device."""

    def run(self, core: EngineCore) -> TimedDevice:
        core.device = TimedDevice(core.device)
        return core.device


@dataclass(frozen=True)
class _Replay:
    """A command that times a step's replays on the engine's own thread."""

    device: TimedDevice
    step: TimedStep
    times: int

    def run(self, core: EngineCore) -> float:
        return self.device.replayed_seconds(self.step, self.times)


def _seconds_per_step(steps: list[TimedStep]) -> float:
    """The engine runs at most one step ahead of the device, so its launches keep the device's pace."""
    return (steps[-1].started - steps[0].started) / (len(steps) - 1)
