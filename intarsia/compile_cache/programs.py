"""Compiles programs ahead of time and keeps them on disk, so that a second start does not even trace them."""

import functools
import logging
import os
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
from jax.experimental import serialize_executable
from jax.stages import Compiled
from tqdm.auto import tqdm

from intarsia.compile_cache import events
from intarsia.ops import host

logger = logging.getLogger(__name__)

_JAX_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_threefry_partitionable")


@dataclass(frozen=True)
class Program:
    """A function with the shapes of its arguments. The reprs of `static` are part of its cache key."""

    name: str
    function: Callable[..., Any]
    static: tuple[Any, ...]
    arguments: tuple[Any, ...]
    donated: tuple[int, ...] = ()

    def compile(self, device: Any) -> Compiled:
        here = jax.sharding.SingleDeviceSharding(device)
        function = functools.partial(self.function, *self.static)
        jitted = jax.jit(function, in_shardings=here, out_shardings=here, donate_argnums=self.donated)
        # The sampler's random bits and the kernels' index types must not follow a notebook's settings.
        with jax.enable_x64(False), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return jitted.lower(*self.arguments).compile()


def load_or_compile(programs: Sequence[Program], device: Any, progress: bool) -> dict[str, Compiled]:
    ready: dict[str, Compiled] = {}
    built, writable, environment = 0, True, _environment(device)
    for program in tqdm(programs, desc="Preparing programs", unit=" programs", disable=not progress):
        entry = f"{program.name}-{host.digest(environment, program.static, program.arguments)}.xla"
        if (compiled := _load(entry, device)) is None:
            hits = events.jax_cache_hits()
            compiled = program.compile(device)
            built += 1
            # What came out of JAX's own cache serialises to a file that loads, and then fails when run.
            if writable and events.jax_cache_hits() == hits:
                writable = _store(entry, compiled)
        ready[program.name] = compiled
    logger.info("Compiled %d programs and loaded %d from %s", built, len(ready) - built, host.cache_dir())
    return ready


def _load(entry: str, device: Any) -> Compiled | None:
    try:
        if (stored := host.read_entry(entry)) is None:
            return None
        executable, inputs, outputs = pickle.loads(stored)
        return serialize_executable.deserialize_and_load(executable, inputs, outputs, device.client, [device])
    except Exception as error:  # whatever is wrong with an entry, compiling mends it
        logger.warning("Compiling again, as a cached program cannot be used: %s", error)
        return None


def _store(entry: str, compiled: Compiled) -> bool:
    try:
        host.write_entry(entry, pickle.dumps(serialize_executable.serialize(compiled)))
    except (OSError, ValueError, jax.errors.JaxRuntimeError) as error:
        logger.warning("Programs cannot be cached, so the next start compiles again: %s", error)
        return False
    return True


def _environment(device: Any) -> str:
    """Everything but its arguments that decides what a program compiles to."""
    return host.digest(
        _source_digest(),
        (jax.__version__, jaxlib.version.__version__, device.client.platform_version),
        (device.device_kind, device.id, host.processor(), os.cpu_count()),
        [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
        [getattr(jax.config, name, None) for name in _JAX_SETTINGS],
    )


@functools.cache
def _source_digest() -> str:
    return host.digest([path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))])
