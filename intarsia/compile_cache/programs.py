"""Compiles programs ahead of time and keeps them on disk, so that a second start does not even trace them."""

import functools
import logging
import os
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from typing import Any, NamedTuple, Self

import jax
import jaxlib.version
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding
from jax.stages import Compiled, Lowered

from intarsia.compile_cache import events
from intarsia.compile_cache.source import source_digest, source_has_changed
from intarsia.model.sharding import REPLICATED, whole_spec
from intarsia.ops import accelerators, host, host_limits
from intarsia.progress import progress_bar

logger = logging.getLogger(__name__)

_MAX_THREADS = 8
_GPU_OPTIONS: dict[str, Any] = {
    # XLA assumes that it has 80% of a GPU's memory, and would recompute values to win back what the KV cache takes.
    "xla_disable_hlo_passes": "rematerialization",
    # With sharded autotuning, a host that compiles would wait for hosts that found the program on disk.
    "xla_gpu_shard_autotuning": False,
    # The tuner times a fusion on copies of its operands, and one operand is the KV cache, which would not fit twice.
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    # Our sorts are short. XLA's own are plain kernels, and unlike CUB's they compile with no GPU attached.
    "xla_gpu_enable_cub_radix_sort": False,
}
_SERIAL_OPTIONS: dict[str, Any] = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    # The schedule is for memory, and not for running operations side by side.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
# Older versions give a CPU's sums to YNNPACK, which gets some of them wrong, such as a scaled sum of products with a
# broadcast. This leaves it only the matrix products.
_ONLY_PRODUCTS: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
# Where XLA still has its older emitters, they compile in two thirds of the time, and their code is as fast.
_OLDER_EMITTERS: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}
_CPU_OPTIONS = {
    **(_ONLY_PRODUCTS if jax.__version_info__ < (0, 12, 1) else {}),
    **(_OLDER_EMITTERS if jax.__version_info__ < (0, 11) else {}),
}
# JAX and pickle raise these for a program that they cannot store. The AttributeError is for a program that calls back
# into Python, since it holds a local function.
_UNSERIALIZABLE = (pickle.PicklingError, AttributeError, NotImplementedError, ValueError, jax.errors.JaxRuntimeError)
_JAX_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_threefry_partitionable",
    "jax_disable_most_optimizations",
)


@contextmanager
def standard_tracing() -> Iterator[None]:
    """Sets the user's JAX settings aside, on which the sampler's random bits and the kernels' types must not depend."""
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@dataclass(frozen=True)
class Program:
    """A function to compile. It sees one shard's arrays."""

    name: str
    function: Callable[..., Any]
    static: tuple[Any, ...]  # These first arguments are fixed at compile time. Their reprs are in the cache key.
    arguments: tuple[Any, ...]  # These are the shapes and types of the other arguments, on one shard.
    donated: tuple[int, ...] = ()  # These are indices into `arguments`.
    # These partition specs say what is sharded. They are prefixes of the trees of arguments and results.
    inputs: Any = REPLICATED
    outputs: Any = REPLICATED
    is_serial: bool = False  # If True, XLA's own loops on a CPU stay on one thread.
    # If True, a GPU's matmuls are cuBLAS's. XLA would otherwise compile and time dozens of its own for each shape.
    uses_cublas: bool = False

    @property
    def gpu_options(self) -> dict[str, Any]:
        return _GPU_OPTIONS | {"xla_gpu_enable_triton_gemm": False} if self.uses_cublas else _GPU_OPTIONS

    def lower(self, mesh: Any, platform: str | None = None) -> Lowered:
        """Traces and lowers the program. `mesh` may be abstract if a `platform` is named."""
        function = functools.partial(self.function, *self.static)
        mapped = jax.shard_map(function, mesh=mesh, in_specs=self.inputs, out_specs=self.outputs, check_vma=False)
        out_shardings = jax.tree.map(lambda partition: NamedSharding(mesh, partition), self.outputs)
        partitions = jax.tree.broadcast(self.inputs, self.arguments)
        arguments = jax.tree.map(lambda spec, partition: whole_spec(spec, mesh, partition), self.arguments, partitions)
        jitted = jax.jit(mapped, out_shardings=out_shardings, donate_argnums=self.donated)
        platforms = (platform,) if platform else None
        with standard_tracing():
            return jitted.trace(*arguments).lower(lowering_platforms=platforms)

    def compile(self, mesh: Mesh) -> Compiled:
        cpu_options = _CPU_OPTIONS | _SERIAL_OPTIONS if self.is_serial else _CPU_OPTIONS
        by_platform = {"cpu": cpu_options, "gpu": self.gpu_options}
        return self.lower(mesh).compile(by_platform.get(mesh.devices.flat[0].platform) or None)


class _Prepared(NamedTuple):
    compiled: Compiled
    was_compiled: bool  # This is False if the program was loaded from disk.


def load_or_compile(programs: Sequence[Program], mesh: Mesh, progress: bool) -> dict[str, Compiled]:
    with ProgramLoader(programs, mesh) as loader:
        loader.start()
        return loader.wait(progress)


class ProgramLoader:
    """Loads or compiles programs on threads of its own, while the caller does other work."""

    def __init__(self, programs: Sequence[Program], mesh: Mesh) -> None:
        self._programs = programs
        self._mesh = mesh
        self._environment = _environment(mesh)
        self._uses_cache = not source_has_changed()
        self._can_store = self._uses_cache
        self._store_lock = threading.Lock()
        self._pool = ThreadPoolExecutor(min(host_limits.thread_count(), _MAX_THREADS), "intarsia-compile")
        self._futures: list[Future[_Prepared]] = []
        if not self._uses_cache:
            logger.warning("Intarsia's source has changed since it was imported, so the compile cache is not used.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self) -> None:
        self._futures = [self._pool.submit(self._prepare, program) for program in self._programs]

    def wait(self, progress: bool) -> dict[str, Compiled]:
        """Returns the programs by name, once all are ready."""
        with_progress = progress_bar(self._futures, "Preparing programs", unit=" programs", is_wanted=progress)
        prepared = [future.result() for future in with_progress]
        compiled_count = sum(one.was_compiled for one in prepared)
        loaded_count = len(prepared) - compiled_count
        logger.info("Compiled %d programs and loaded %d from %s", compiled_count, loaded_count, host.cache_dir())
        return {program.name: one.compiled for program, one in zip(self._programs, prepared, strict=True)}

    def _prepare(self, program: Program) -> _Prepared:
        digest = host.digest(self._environment, program.static, program.arguments, program.is_serial)
        entry = f"{program.name}-{digest}.xla"
        if self._uses_cache and (loaded := _load(entry, self._mesh)) is not None:
            return _Prepared(loaded, was_compiled=False)
        hits_before = events.jax_cache_hits()
        compiled = program.compile(self._mesh)
        # A program from JAX's own cache serialises to a file that loads, but then fails when it is run.
        may_be_from_jax_cache = events.jax_cache_hits() != hits_before
        with self._store_lock:
            if self._can_store and not may_be_from_jax_cache:
                self._can_store = _store(entry, compiled)
        return _Prepared(compiled, was_compiled=True)


def working_bytes(compiled: Compiled) -> int:
    """Returns what a program allocates on one device while it runs: its temporaries, and the results that are new."""
    memory: Any = compiled.memory_analysis()
    if memory is None:
        return 0
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def _load(entry: str, mesh: Mesh) -> Compiled | None:
    try:
        stored = host.read_entry(entry)
        if stored is None:
            return None
        executable, inputs, outputs = pickle.loads(stored)
        devices = list(mesh.devices.flat)
        return serialize_executable.deserialize_and_load(executable, inputs, outputs, devices[0].client, devices)
    except (OSError, pickle.UnpicklingError, ImportError, jax.errors.JaxRuntimeError) as error:
        logger.warning("Compiling again, as a cached program cannot be used: %s", error)
        return None


def _store(entry: str, compiled: Compiled) -> bool:
    """Stores a program. Returns False if the cache folder cannot be written, so that no other need be tried."""
    try:
        content = pickle.dumps(serialize_executable.serialize(compiled))
    except _UNSERIALIZABLE as error:
        program_name = entry.rpartition("-")[0]
        logger.warning("%s cannot be cached, so each start compiles it: %s", program_name, error)
        return True
    try:
        host.write_entry(entry, content)
    except OSError as error:
        logger.warning("Programs cannot be cached, so the next start compiles again: %s", error)
        return False
    return True


def _environment(mesh: Mesh) -> str:
    """Returns a digest of everything that decides what a program compiles to, apart from its own arguments."""
    device = mesh.devices.flat[0]
    client = device.client
    versions = (jax.__version__, jaxlib.version.__version__, client.platform_version)
    hardware = (device.device_kind, mesh.device_ids.tolist(), client.process_index(), host.processor(), os.cpu_count())
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    settings = [jax.config.values.get(name) for name in _JAX_SETTINGS]
    cuda_versions = _cuda_versions() if device.platform == "gpu" else None
    return host.digest(source_digest(), versions, hardware, flags, settings, cuda_versions)


def _cuda_versions() -> tuple[str | None, list[str]]:
    """Returns the versions of the driver and of the CUDA packages, since each can be upgraded without jaxlib."""
    installed = [f"{package.name} {package.version}" for package in metadata.distributions()]
    cuda_packages = sorted(name for name in installed if name.startswith(("nvidia", "jax")))
    return accelerators.gpu_driver(), cuda_packages
