"""Times the GPU's kernels alone: Triton beside Mosaic, and attention at each block size."""

import sys
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu_report import tables
from benchmarks.gpu_report.machine import percent_of_roofline
from benchmarks.gpu_report.run import Results, Run
from benchmarks.gpu_report.sizes import Sizes
from intarsia.commands.attention_timing import AttentionTimer, Workload
from intarsia.ops.attention.check import AttentionShape
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.experts.contract import ExpertKernel
from intarsia.ops.registry import choose_attention, choose_experts
from intarsia.ops.roofline import best_seconds

# Mosaic is last, since its compiler can abort the process.
_BACKENDS = ("pallas-triton", "pallas-mosaic")
_BFLOAT16 = np.dtype(jnp.bfloat16)
_COMPILING_THREADS = 8


class _Case(NamedTuple):
    workload: Workload
    block_keys: int | None = None
    block_queries: int | None = None


def time_kernels(run: Run, results: Results) -> None:
    failed_backends = []
    for backend in _BACKENDS:
        try:
            kernel = choose_attention(
                backend, jax.default_backend(), run.sizes.max_model_len, None, cache_dtype=_BFLOAT16
            )
        except ValueError as refusal:
            results.add(tables.UNAVAILABLE, {"what": backend, "why": str(refusal)})
            continue
        try:
            _time_attention(run, results, kernel)
            _time_experts(run, results, choose_experts(kernel))
        except Exception:  # the other back end may still run
            traceback.print_exc()
            failed_backends.append(backend)
    if failed_backends:
        sys.exit(f"These back ends failed: {', '.join(failed_backends)}.")


def _attention_cases(sizes: Sizes) -> list[_Case]:
    decodes = [Workload(sequences, 1, keys) for sequences, keys in sizes.decodes]
    prefill = Workload(1, sizes.prefill_tokens, sizes.prefill_tokens)
    return [
        *map(_Case, [*decodes, prefill]),
        *(_Case(workload, block_keys=keys) for workload in (decodes[0], prefill) for keys in sizes.block_keys),
        *(_Case(prefill, block_queries=queries) for queries in sizes.block_queries),
    ]


def _time_attention(run: Run, results: Results, kernel: AttentionKernel) -> None:
    shape = AttentionShape(*run.sizes.heads, _BFLOAT16)

    def compile_case(case: _Case) -> AttentionTimer:
        resized = replace(kernel, block_keys=case.block_keys, block_queries=case.block_queries)
        return AttentionTimer(resized, shape, case.workload)

    cases = _attention_cases(run.sizes)
    with ThreadPoolExecutor(_COMPILING_THREADS) as pool:
        compiling = [pool.submit(compile_case, case) for case in cases]
        wait(compiling)  # so that nothing else runs while a kernel is timed

    for case, compiled in zip(cases, compiling, strict=True):
        columns = {
            "back end": kernel.name,
            "sequences": case.workload.sequences,
            "new tokens": case.workload.tokens,
            "keys": case.workload.context,
            "block keys": case.block_keys,
            "block queries": case.block_queries,
        }
        # A block may not fit the GPU's shared memory. That is a finding, unless the kernel chose the block itself.
        refusal = compiled.exception()
        if refusal and (case.block_keys or case.block_queries):
            results.add(tables.ATTENTION, columns | {"refused": f"{type(refusal).__name__}: {refusal}"})
            continue
        timer = compiled.result()
        results.add(tables.ATTENTION, columns | _speed(run, timer.flops, timer.bytes, timer.seconds()))


def _time_experts(run: Run, results: Results, kernel: ExpertKernel) -> None:
    experts, outputs, inputs = run.sizes.experts
    stack = jax.random.normal(jax.random.key(0), (experts, outputs, inputs), _BFLOAT16)
    for pairs in run.sizes.expert_pairs:
        group_sizes = np.random.default_rng(0).multinomial(pairs, np.full(experts, 1 / experts))
        x = jax.random.normal(jax.random.key(1), (pairs, inputs), _BFLOAT16)
        seconds = best_seconds(jax.jit(kernel.multiply), x, stack, jnp.int32(0), jnp.asarray(group_sizes, jnp.int32))
        flops = 2 * pairs * outputs * inputs
        read_bytes = int(np.count_nonzero(group_sizes)) * outputs * inputs * _BFLOAT16.itemsize
        columns = {"back end": kernel.name, "matrices": f"{experts} x {outputs} x {inputs}", "pairs": pairs}
        results.add(tables.EXPERTS, columns | _speed(run, flops, read_bytes, seconds))


def _speed(run: Run, flops: float, moved_bytes: float, seconds: float) -> dict[str, float]:
    return {
        "microseconds": 1e6 * seconds,
        "GB/s": moved_bytes / seconds / 1e9,
        "TFLOP/s": flops / seconds / 1e12,
        "% of roofline": percent_of_roofline(run, flops, moved_bytes, seconds),
    }
