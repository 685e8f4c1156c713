"""Opens the devices that a model runs on, and says how much of their memory it may take."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
from jax.sharding import Mesh

from intarsia.serving.device.cpu_fallback import warn_of_cpu_fallback

logger = logging.getLogger(__name__)

_GRAIN = 2**28
_FRACTION_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


def open_devices(hosts: int, count: int, utilization: float) -> list[list[Any]]:
    """Each host's. JAX reads its count of CPU devices and its share of a GPU's memory once, as it starts."""
    wanted = count // hosts
    if wanted > max(jax.config.jax_num_cpu_devices, 1):  # type: ignore[attr-defined]
        with suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", wanted)
    preset = next((name for name in _FRACTION_VARIABLES if name in os.environ), None)
    # JAX has no public way to ask this without starting the back end; a wrong answer costs only the warning.
    started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", bool)()
    with _environment({} if preset else {_FRACTION_VARIABLES[0]: str(utilization)}):
        own = jax.local_devices()
    warn_of_cpu_fallback(own[0].platform)
    if own[0].platform == "gpu" and (preset or started):
        cause = f"{preset} is set" if preset else "JAX had already started its GPU back end"
        logger.warning("gpu_memory_utilization has no effect, because %s.", cause)
    return [own] if hosts == 1 else [jax.local_devices(host) for host in range(hosts)]


def pick_devices(of_hosts: list[list[Any]], count: int, sizes_that_split: list[int]) -> list[Any]:
    """As many from each host."""
    hosts, each, platform = len(of_hosts), min(map(len, of_hosts)), of_hosts[0][0].platform
    if count % hosts or count > each * hosts:
        sizes = ", ".join(str(size) for size in sizes_that_split if size % hosts == 0 and size <= each * hosts)
        there = f"only {each} {platform} device{'s' * (each > 1)}" + f" on each of {hosts} hosts" * (hosts > 1)
        advice = f" For more on a CPU, set JAX_NUM_CPU_DEVICES={count}." * (platform == "cpu" and hosts == 1)
        raise ValueError(
            f"tensor_parallel_size is {count}, but there {'are' if each > 1 else 'is'} {there}; "
            f"these sizes work: {sizes or 'none'}.{advice}"
        )
    return [device for devices in of_hosts for device in devices[: count // hosts]]


def usable_bytes(mesh: Mesh, utilization: float) -> int | None:
    """On each of this host's accelerators. None if their allocator keeps no count, as JAX's `platform` one does not."""
    # On a GPU the allocator's limit is already the chosen share.
    share = 1 if mesh.local_devices[0].platform == "gpu" else utilization
    stats = [device.memory_stats() or {} for device in mesh.local_devices]
    if not all(one.get("bytes_limit") for one in stats):
        logger.warning(
            "JAX does not report this device's memory, so gpu_memory_utilization cannot size the KV cache. "
            "It is as small as on a CPU, unless kv_cache_memory_bytes is set."
        )
        return None
    # Another model, or a notebook's arrays. Rounded, so that the programs' keys on disk stay the same.
    taken = round(max(one["bytes_in_use"] for one in stats) / _GRAIN) * _GRAIN
    limit = min(one["bytes_limit"] for one in stats)
    return min(int(share * limit), limit - taken)


@contextmanager
def _environment(added: dict[str, str]) -> Iterator[None]:
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
