"""Fits every stage to a machine from shapes alone: which model it runs, how large, and in how much memory."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import jax

from benchmarks.gpu_report import sizes
from benchmarks.gpu_report.plan import GIB, HOST_BYTES_PER_PROCESS, EnginePlan, Machine, Plan, StagePlan
from benchmarks.gpu_report.process import MACHINE_SHARE
from benchmarks.gpu_report.shapes import SHAPES, Shape
from intarsia.commands.attention_timing import LAYERS as TIMED_LAYERS
from intarsia.compile_cache.targets import DescribedDevice, Target
from intarsia.model.params import activation_width
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.worker.sizing import size_in_bytes
from intarsia.serving.worker.startup.bootstrap import Setup, set_up

Choice = TypeVar("Choice")
Found = TypeVar("Found")

_DENSE_SHAPES = ("llama-3.1-8b", "qwen3-4b", "qwen3-0.6b")
_EXPERT_SHAPE = "qwen3.5-35b-a3b"  # It has recurrent layers too.
_MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_RESERVE_SHAPES = (
    Shape.of(SHAPES / "qwen3-vl-4b"),
    Shape.of(SHAPES / "nemotron-3-nano-30b-a3b"),
    Shape.of(SHAPES / "gpt-oss-20b", quantization_config=_MXFP4),
    Shape.of(SHAPES / "llama-3.1-8b", quantization_config=_FP8),
    Shape.of(SHAPES / _EXPERT_SHAPE),
)
# A shape that does not fit is cut to the first of these that does. With 8, each still has every kind of layer.
_LAYER_COUNTS = (64, 32, 24, 16, 12, 8, 4)
_UNROLLED_RESERVE_LAYER_COUNTS = (8, 4)

# Beyond its arrays, a process gets the larger of these for XLA's autotuner and for gaps. The share is of the device.
_SLACK_BYTES = 3 * GIB // 2
_SLACK_SHARE = 0.035
# No kernel's check holds more than this, apart from its one large array.
_SMALL_CASE_BYTES = GIB // 2
# The tests mostly compile, so each worker needs some cores.
_CORES_PER_WORKER = 4
_MAX_WORKERS = 4
_MAX_LARGE_WORKERS = 2


class _LeftOut(Exception):
    """Says why a stage cannot run on this machine."""


def plan_stages(machine: Machine, model: Path | None = None, is_small: bool = False) -> Plan:
    """`model` is the folder of a dense model, which then takes the place of the largest of ours that fits."""
    planner = _Planner(machine, model, is_small)
    by_stage: dict[str, Callable[[], StagePlan]] = {
        "machine": planner.roofline,
        "start": planner.default_start,
        "models": planner.models,
        "kernels": lambda: planner.kernel_checks(0, _MAX_WORKERS),
        "large-arrays": lambda: planner.kernel_checks(sizes.LARGE_CACHE_MIB * 2**20, _MAX_LARGE_WORKERS),
        "reserve": planner.reserve,
        "experts": planner.experts,
        "transformers": planner.transformers,
        "kernel-speed": planner.kernel_speed,
        "scanned": lambda: planner.timed(unroll_layers=False),
        "unrolled": lambda: planner.timed(unroll_layers=True),
        "speculation": planner.speculation,
        "lora": lambda: planner.timed(enable_lora=True),
        "while": planner.scanned_in_graph,
    }
    stages = {}
    for name, plan_stage in by_stage.items():
        try:
            stages[name] = plan_stage()
        except _LeftOut as reason:
            stages[name] = StagePlan(left_out=str(reason))
    return Plan(machine, stages)


class _Planner:
    def __init__(self, machine: Machine, model: Path | None, is_small: bool) -> None:
        self._machine = machine
        self._is_small = is_small
        self._sizes = sizes.sizes_for(machine.platform, is_small)
        self._on_tpu = machine.platform == "tpu"
        self._usable = int(EngineConfig.gpu_memory_utilization * machine.memory_bytes)
        folders = [model] if model else [SHAPES / name for name in _DENSE_SHAPES]
        self._dense_shapes = [Shape.of(folder, **self._sizes.hf_overrides) for folder in folders]
        small_experts = self._sizes.hf_overrides | sizes.SMALL_EXPERTS
        self._expert_shape = Shape.of(SHAPES / _EXPERT_SHAPE, **small_experts if is_small else {})

    def roofline(self) -> StagePlan:
        # It reads 8 x side^2 numbers in float32, and multiplies two 16-bit matrices that were drawn in float32.
        array_bytes = (8 * 4 + 2 * 2 + 4) * self._sizes.matrix**2
        share = 1 if self._on_tpu else MACHINE_SHARE
        return StagePlan(array_bytes, int(share * self._machine.memory_bytes))

    def default_start(self) -> StagePlan:
        shape, streams = self._dense
        return self._serving(self._engine(shape, streams))

    def timed(self, **options: Any) -> StagePlan:
        shape, streams = self._dense
        return self._serving(self._timed_engine(shape, streams, **options))

    def speculation(self) -> StagePlan:
        shape, _ = self._dense
        streams = self._sizes.few_streams[:1]
        config = {
            "model": str(shape.eagle_head()),
            "num_speculative_tokens_per_batch_size": [[1, 1, sizes.ROUND_DRAFTS]],
        }
        return self._serving(self._timed_engine(shape, streams, speculative_config=config))

    def scanned_in_graph(self) -> StagePlan:
        if self._on_tpu:
            raise _LeftOut("It tries CUDA graphs, which a TPU does not have.")
        return self.timed(unroll_layers=False)

    def experts(self) -> StagePlan:
        def with_layers(count: int) -> StagePlan:
            shape = self._expert_shape.first_layers(count)
            is_parallel = self._shards(shape) > 1
            streams = self._sizes.many_streams if self._is_small else self._sizes.few_streams
            return self._serving(self._timed_engine(shape, streams, enable_expert_parallel=is_parallel or None))

        return _first_that_fits(with_layers, _LAYER_COUNTS)

    def models(self) -> StagePlan:
        # The tests set these smaller still, and the widest models then hold the most.
        options = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 64, "max_model_len": 2048}
        options |= {"num_gpu_blocks_override": 128, "tensor_parallel_size": 1}
        shapes = [Shape.of(SHAPES / name, **overrides) for name, overrides in sizes.WIDE_MODELS.items()]
        array_bytes = max(self._size(self._engine(shape, (), **options)).memory.total for shape in shapes)
        # The restart's test starts a process. On a TPU it runs first, while its worker has not opened the device.
        return self._in_workers(array_bytes, _MAX_WORKERS, more_processes=0 if self._on_tpu else 1)

    def kernel_checks(self, large_array_bytes: int, most_workers: int) -> StagePlan:
        self._need_kernels()
        return self._in_workers(large_array_bytes + _SMALL_CASE_BYTES, most_workers)

    def reserve(self) -> StagePlan:
        """Plans to compile default engines' largest programs. Nothing is loaded, but XLA's autotuner holds operands."""
        # A GPU's layers are unrolled, so more of them only take longer. In a loop, all layers' weights might be copied.
        layer_counts = _LAYER_COUNTS if self._on_tpu else _UNROLLED_RESERVE_LAYER_COUNTS

        def fit(shape: Shape) -> tuple[EnginePlan, int]:
            engine = self._engine(shape, ())
            setup = self._size(engine)
            largest_weight = max(map(size_in_bytes, jax.tree.leaves(setup.model.weight_specs())))
            # The autotuner keeps a second result, to compare its candidates with.
            return engine, 0 if self._on_tpu else 2 * (largest_weight + setup.memory.temporaries)

        engines, needs = [], []
        for shape in [self._expert_shape] if self._is_small else _RESERVE_SHAPES:
            engine, need = _first_that_fits(fit, map(shape.first_layers, layer_counts))
            engines.append(engine)
            needs.append(need)
        return StagePlan(max(needs), self._shared_limit(max(needs)), engines=engines)

    def transformers(self) -> StagePlan:
        if self._on_tpu:
            raise _LeftOut("It times torch, which does not run on a TPU here.")
        shape, all_streams = self._dense

        def with_streams(streams: tuple[int, ...]) -> StagePlan:
            engine = self._timed_engine(shape, streams)
            setup = self._size(engine)
            tokens = max(max(streams) * self._sizes.prompt_tokens, self._sizes.prefill_tokens)  # of one forward pass
            activations = 2 * tokens * activation_width(setup.model.spec.layers.params())
            memory = setup.memory
            return self._alone(memory.weights + memory.kv_cache + memory.temporaries + activations, [engine])

        return _first_that_fits(with_streams, [all_streams, self._sizes.few_streams])

    def kernel_speed(self) -> StagePlan:
        self._need_kernels()
        _, kv_heads, head_dim = self._sizes.heads
        positions = max(sequences * keys for sequences, keys in self._sizes.decodes)
        cache_bytes = 2 * TIMED_LAYERS * positions * 2 * kv_heads * head_dim
        stack_bytes = (4 + 2) * math.prod(self._sizes.experts)  # It is drawn in float32.
        return self._alone(max(cache_bytes, stack_bytes) + _SMALL_CASE_BYTES)

    @cached_property
    def _dense(self) -> tuple[Shape, tuple[int, ...]]:
        """Chooses one model and one set of batch sizes for all dense stages, so that their figures can be compared."""

        def fit(choice: tuple[Shape, int]) -> tuple[Shape, tuple[int, ...]]:
            shape, most_streams = choice
            streams = (*self._sizes.few_streams, most_streams)
            limits = self._size(self._engine(shape, streams)).limits
            has_cache = limits.pages * limits.page_size // limits.kv_groups >= self._cache_positions(streams)
            has_steps = limits.slots >= most_streams and limits.token_budget >= self._sizes.prefill_tokens
            if not (has_cache and has_steps):
                raise _LeftOut(f"A default start of {shape.name} has no room for {most_streams} streams.")
            self._size(self._timed_engine(shape, streams, unroll_layers=False, enable_lora=True))
            return shape, streams

        choices = [(shape, most) for shape in self._dense_shapes for most in self._sizes.many_streams]
        return _first_that_fits(fit, choices)

    def _engine(self, shape: Shape, streams: tuple[int, ...], **options: Any) -> EnginePlan:
        arguments = {"model": str(shape.folder), "hf_overrides": shape.overrides, "load_format": "dummy"}
        arguments |= {"tensor_parallel_size": self._shards(shape), "use_tqdm_on_load": False}
        return EnginePlan(shape.name, arguments | self._sizes.engine_options | options, streams)

    def _timed_engine(self, shape: Shape, streams: tuple[int, ...], **options: Any) -> EnginePlan:
        return self._engine(
            shape,
            streams,
            max_model_len=self._sizes.max_model_len,
            max_num_seqs=max(streams),
            max_num_batched_tokens=self._sizes.prefill_tokens,
            block_size=self._sizes.page_size,
            num_gpu_blocks_override=self._cache_positions(streams) // self._sizes.page_size,
            **options,
        )

    def _cache_positions(self, streams: tuple[int, ...]) -> int:
        """Returns room for every stream to its end, so that none is preempted."""
        for_streams = max(streams) * (self._sizes.prompt_tokens + 2 * self._sizes.output_tokens)
        return max(for_streams, self._sizes.max_model_len) + self._sizes.prefill_tokens

    def _shards(self, shape: Shape) -> int:
        return shape.most_shards(self._machine.devices) if self._on_tpu else 1

    def _size(self, engine: EnginePlan) -> Setup:
        """Chooses the kernels and the sizes as a start would, without touching a device."""
        machine = self._machine
        device = DescribedDevice(machine.platform, machine.kind, machine.compute_capability)
        target = Target(machine.kind, [device] * machine.devices, machine.memory_bytes)
        try:
            return set_up(EngineConfig.from_arguments(**engine.options), target)
        except ValueError as refusal:
            raise _LeftOut(f"{engine.shape}: {str(refusal).splitlines()[0]}") from refusal

    def _serving(self, engine: EnginePlan) -> StagePlan:
        return StagePlan(self._size(engine).memory.total, self._usable, engines=[engine])

    def _alone(self, array_bytes: int, engines: Iterable[EnginePlan] = ()) -> StagePlan:
        limit = max(self._shared_limit(array_bytes), self._usable)
        return StagePlan(array_bytes, limit, engines=list(engines))

    def _in_workers(self, array_bytes: int, most_workers: int, more_processes: int = 0) -> StagePlan:
        machine = self._machine
        limit = self._shared_limit(array_bytes)
        on_device = machine.memory_bytes // (limit + machine.context_bytes) - more_processes
        if on_device < 1:
            raise _LeftOut(f"The device has no room for {1 + more_processes} processes of {limit / GIB:.1f} GiB.")
        # One more process leads the workers.
        on_host = machine.host_bytes // HOST_BYTES_PER_PROCESS - more_processes - 1
        workers = max(min(most_workers, machine.cores // _CORES_PER_WORKER, on_device, on_host), 1)
        return StagePlan(array_bytes, limit, workers + more_processes, workers)

    def _shared_limit(self, array_bytes: int) -> int:
        """Returns the least limit that holds these arrays. A process on a TPU has no limit but the chip."""
        limit = array_bytes + max(_SLACK_BYTES, int(_SLACK_SHARE * self._machine.memory_bytes))
        if limit > self._usable:
            raise _LeftOut(f"It needs {limit / GIB:.1f} GiB, and JAX may use {self._usable / GIB:.1f}.")
        return self._machine.memory_bytes if self._on_tpu else limit

    def _need_kernels(self) -> None:
        if not self._machine.has_kernels:
            capability = self._machine.compute_capability
            raise _LeftOut(f"The kernels need compute capability 8.0, and this GPU has {capability}.")


def _first_that_fits(fit: Callable[[Choice], Found], choices: Iterable[Choice]) -> Found:
    """Raises the last choice's reason if none fits."""
    *larger, smallest = choices
    for choice in larger:
        try:
            return fit(choice)
        except _LeftOut:
            continue
    return fit(smallest)
