"""Compiles programs ahead of time and keeps them on disk, so that a second start does not even trace them."""

import functools
import logging
import os
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import jax
import jaxlib.version
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding
from jax.stages import Compiled, Lowered
from tqdm.auto import tqdm

from intarsia.compile_cache import events
from intarsia.compile_cache.source import source_digest, source_has_changed
from intarsia.model.sharding import REPLICATED, whole_spec
from intarsia.ops import accelerators, host

logger = logging.getLogger(__name__)

_MOST_THREADS = 8
_GPU_OPTIONS: dict[str, Any] = {
    # XLA takes a GPU to have 80% of its memory, and would recompute values to save what the cache has taken.
    "xla_disable_hlo_passes": "rematerialization",
    # Or else a host that compiles would wait for hosts that found the program on disk.
    "xla_gpu_shard_autotuning": False,
}
# How JAX and pickle refuse a program. One that calls back into Python holds a local function: an AttributeError.
_UNSERIALIZABLE = (pickle.PicklingError, AttributeError, NotImplementedError, ValueError, jax.errors.JaxRuntimeError)
_JAX_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_threefry_partitionable",
    "jax_disable_most_optimizations",
)


@dataclass(frozen=True)
class Program:
    """A function of one shard's arrays, with their shapes. The reprs of `static` are part of its cache key."""

    name: str
    function: Callable[..., Any]
    static: tuple[Any, ...]
    arguments: tuple[Any, ...]
    donated: tuple[int, ...] = ()
    # Prefixes of the trees of arguments and results, which say what is sharded.
    inputs: Any = REPLICATED
    outputs: Any = REPLICATED

    def lower(self, mesh: Any, platform: str | None = None) -> Lowered:
        """`mesh` may be abstract, if a `platform` is named."""
        function = functools.partial(self.function, *self.static)
        mapped = jax.shard_map(function, mesh=mesh, in_specs=self.inputs, out_specs=self.outputs, check_vma=False)
        results = jax.tree.map(lambda partition: NamedSharding(mesh, partition), self.outputs)
        partitions = jax.tree.broadcast(self.inputs, self.arguments)
        arguments = jax.tree.map(lambda spec, how: whole_spec(spec, mesh, how), self.arguments, partitions)
        jitted = jax.jit(mapped, out_shardings=results, donate_argnums=self.donated)
        # The sampler's random bits and the kernels' index types must not follow a notebook's settings.
        with jax.enable_x64(False), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return jitted.trace(*arguments).lower(lowering_platforms=(platform,) if platform else None)

    def compile(self, mesh: Mesh) -> Compiled:
        return self.lower(mesh).compile(_GPU_OPTIONS if mesh.devices.flat[0].platform == "gpu" else None)


def load_or_compile(programs: Sequence[Program], mesh: Mesh, progress: bool) -> dict[str, Compiled]:
    environment = _environment(mesh)
    uses_cache = not source_has_changed()
    if not uses_cache:
        logger.warning("Intarsia's source has changed since it was imported, so the compile cache is not used.")
    writable = uses_cache

    def prepare(program: Program) -> tuple[str, Compiled, bool, bool]:
        """Its entry, itself, whether it was compiled, and whether it can be stored."""
        entry = f"{program.name}-{host.digest(environment, program.static, program.arguments)}.xla"
        if uses_cache and (compiled := _load(entry, mesh)) is not None:
            return entry, compiled, False, False
        hits = events.jax_cache_hits()
        # What came out of JAX's own cache serialises to a file that loads, and then fails when run.
        return entry, program.compile(mesh), True, events.jax_cache_hits() == hits

    ready: dict[str, Compiled] = {}
    built, pool = 0, ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        prepared = tqdm(
            pool.map(prepare, programs), "Preparing programs", len(programs), unit=" programs", disable=not progress
        )
        for (entry, compiled, is_new, is_storable), program in zip(prepared, programs, strict=True):
            ready[program.name], built = compiled, built + is_new
            if writable and is_storable:
                writable = _store(entry, compiled)
    finally:
        pool.shutdown(cancel_futures=True)
    logger.info("Compiled %d programs and loaded %d from %s", built, len(ready) - built, host.cache_dir())
    return ready


def _load(entry: str, mesh: Mesh) -> Compiled | None:
    try:
        if (stored := host.read_entry(entry)) is None:
            return None
        executable, inputs, outputs = pickle.loads(stored)
        devices = list(mesh.devices.flat)
        return serialize_executable.deserialize_and_load(executable, inputs, outputs, devices[0].client, devices)
    except (OSError, pickle.UnpicklingError, ImportError, jax.errors.JaxRuntimeError) as error:
        logger.warning("Compiling again, as a cached program cannot be used: %s", error)
        return None


def _store(entry: str, compiled: Compiled) -> bool:
    """False if the folder cannot be written."""
    try:
        content = pickle.dumps(serialize_executable.serialize(compiled))
    except _UNSERIALIZABLE as error:
        logger.warning("%s cannot be cached, so each start compiles it: %s", entry.rpartition("-")[0], error)
        return True
    try:
        host.write_entry(entry, content)
    except OSError as error:
        logger.warning("Programs cannot be cached, so the next start compiles again: %s", error)
        return False
    return True


def _environment(mesh: Mesh) -> str:
    """Everything but its arguments that decides what a program compiles to."""
    device = mesh.devices.flat[0]
    return host.digest(
        source_digest(),
        (jax.__version__, jaxlib.version.__version__, device.client.platform_version),
        (device.device_kind, mesh.device_ids.tolist(), device.client.process_index(), host.processor(), os.cpu_count()),
        [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
        [jax.config.values.get(name) for name in _JAX_SETTINGS],
        _cuda_versions() if device.platform == "gpu" else None,
    )


def _cuda_versions() -> tuple[str | None, list[str]]:
    """The driver, and the packages that hold CUDA's compiler and libraries. Each can be upgraded without jaxlib."""
    installed = [f"{package.name} {package.version}" for package in metadata.distributions()]
    return accelerators.gpu_driver(), sorted(name for name in installed if name.startswith(("nvidia", "jax")))
