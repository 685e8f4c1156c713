"""An engine with random weights, and the measurements that can be taken of it."""

import time
from statistics import mean, median
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.gpu_report import tables
from benchmarks.gpu_report.machine import percent_of_roofline
from benchmarks.gpu_report.run import Results, Run
from benchmarks.gpu_report.timed_device import TimedDevice, TimedStep
from intarsia import LLM, LoRARequest, SamplingParams
from intarsia.cli import hide_torch_from_transformers
from intarsia.compile_cache import events
from intarsia.compile_cache.buckets import Ladder
from intarsia.serving.device.step_cost import step_cost
from intarsia.serving.engine.loop import Engine

GREEDY = {"temperature": 0}
TOP_K_AND_TOP_P = {"temperature": 1, "top_k": 50, "top_p": 0.9}

_PAGE_SIZE = 16
# The first decodes wait behind a prefill, and record their CUDA graphs.
_WARM_UP_STEPS = 4


class MeasuredEngine:
    def __init__(self, run: Run, results: Results, name: str, buckets: tuple[int, ...], **options: Any) -> None:
        self._run = run
        self._results = results
        self._name = name
        self._random = np.random.default_rng(0)

        hide_torch_from_transformers()
        started = time.perf_counter()
        self.llm = _start(run, buckets, options)
        self._model = self.llm._service.model
        self.backend = self._model.attention.name
        columns = {"engine": name, "back end": self.backend, "seconds": time.perf_counter() - started}
        results.add(tables.START, columns | {"compilations": events.compilations()})
        self._device = self.llm._service.thread.call(_time_device)

    def time_decode(self, streams: int) -> None:
        steps = self._decode(streams, GREEDY, adapter=None)
        seconds = _seconds_per_step(steps)
        context = mean(step.mean_context for step in steps)
        cost = step_cost(self._model, streams, 1, context)
        columns = {
            "engine": self._name,
            "streams": streams,
            "mean keys": context,
            "ms a step": 1000 * seconds,
            "tokens/s": streams / seconds,
            "% of roofline": percent_of_roofline(self._run, cost.flops, cost.bytes, seconds),
        }
        self._results.add(tables.DECODE, columns)

    def time_prefill(self) -> None:
        tokens = self._run.sizes.prefill_tokens
        prompts = self._run.sizes.prefill_prompts
        self._generate(1, tokens, 1, GREEDY)  # warms up
        started = time.perf_counter()
        self._generate(prompts, tokens, 1, GREEDY)
        seconds = (time.perf_counter() - started) / prompts
        cost = step_cost(self._model, 1, tokens, context=tokens / 2)
        columns = {
            "engine": self._name,
            "prompt tokens": tokens,
            "ms a prompt": 1000 * seconds,
            "tokens/s": tokens / seconds,
            "% of roofline": percent_of_roofline(self._run, cost.flops, cost.bytes, seconds),
        }
        self._results.add(tables.PREFILL, columns)

    def time_host(self, requests: str, sampling: dict[str, Any], adapter: LoRARequest | None = None) -> None:
        """At the most streams. `requests` describes them in the report."""
        streams = max(self._run.sizes.streams)
        steps = self._decode(streams, sampling, adapter)
        seconds = _seconds_per_step(steps)
        middle_step = steps[len(steps) // 2]  # its context is the mean one
        replayed = self.llm._service.thread.call(lambda _: self._device.replayed_seconds(middle_step, len(steps)))
        self.llm.reset_prefix_cache()  # the replay wrote over some of its pages
        columns = {
            "engine": self._name,
            "requests": requests,
            "streams": streams,
            "forward, ms": 1000 * median(step.forward_seconds for step in steps),
            "sample, ms": 1000 * median(step.sample_seconds for step in steps),
            "step, ms": 1000 * seconds,
            "replayed, ms": 1000 * replayed,
            "idle, %": 100 * (1 - replayed / seconds),
        }
        self._results.add(tables.HOST, columns)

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


def _start(run: Run, buckets: tuple[int, ...], options: dict[str, Any]) -> LLM:
    sizes = run.sizes
    streams = max(sizes.streams)
    # Room for every stream to its end, so that none is preempted.
    cache_positions = streams * (sizes.prompt_tokens + 2 * sizes.output_tokens) + 2 * sizes.max_model_len

    def few_buckets(limit: int, *_: Any, **__: Any) -> Ladder:
        return Ladder((*(size for size in buckets if size < limit), limit))

    with mock.patch.multiple(Ladder, up_to=few_buckets, for_tokens=few_buckets):
        return LLM(
            run.model,
            hf_overrides=sizes.hf_overrides,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=sizes.max_model_len,
            max_num_seqs=streams,
            max_num_batched_tokens=max(buckets),
            block_size=_PAGE_SIZE,
            num_gpu_blocks_override=cache_positions // _PAGE_SIZE,
            use_tqdm_on_load=False,
            **options,
        )


def _time_device(engine: Engine) -> TimedDevice:
    engine._device = TimedDevice(engine._device)
    return engine._device


def _seconds_per_step(steps: list[TimedStep]) -> float:
    """The engine runs at most one step ahead of the device, so its launches keep the device's pace."""
    return (steps[-1].started - steps[0].started) / (len(steps) - 1)
