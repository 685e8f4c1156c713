"""Shares this host's GPUs, TPU chips or cores out among replicas."""

import os
from typing import NamedTuple

from intarsia.ops import accelerators, host_limits
from intarsia.serving.worker.startup.cpu_fallback import wanted_accelerator

_TPU_GRIDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}  # libtpu wants to be told how a process's chips are joined.
_FIRST_TPU_PORT = 8476


class Share(NamedTuple):
    environment: dict[str, str]
    cores: list[int] | None = None  # None leaves the process on all of them.


def share_out(replicas: int, devices_each: int) -> list[Share]:
    platform = wanted_accelerator()
    if platform is None:
        return _share_cores(replicas)

    variable = "CUDA_VISIBLE_DEVICES" if platform == "gpu" else "TPU_VISIBLE_CHIPS"
    devices = [str(index) for index in range(accelerators.attached_count())]
    if os.environ.get(variable):
        devices = [name.strip() for name in os.environ[variable].split(",")]
    if replicas * devices_each > len(devices):
        raise ValueError(
            f"data_parallel_size {replicas} with tensor_parallel_size {devices_each} needs {replicas * devices_each} "
            f"{platform.upper()}s, and this host shows {len(devices)}."
        )
    shares = []
    for rank in range(replicas):
        environment = {variable: ",".join(devices[rank * devices_each : (rank + 1) * devices_each])}
        shares.append(Share(environment | (_as_own_tpu_slice(rank, devices_each) if platform == "tpu" else {})))
    return shares


def _as_own_tpu_slice(rank: int, chips: int) -> dict[str, str]:
    if chips not in _TPU_GRIDS:
        raise ValueError(f"Replicas on one TPU host have 1, 2 or 4 chips each, and not {chips}.")
    port = _FIRST_TPU_PORT + rank
    return {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": _TPU_GRIDS[chips],
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
        "TPU_PROCESS_PORT": str(port),
    }


def _share_cores(replicas: int) -> list[Share]:
    """Gives each replica cores of its own where there are enough, since the kernels' threads spin while they wait."""
    threads = max(host_limits.thread_count() // replicas, 1)
    environment = {"INTARSIA_NUM_THREADS": str(threads)}
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    each = len(cores) // replicas
    return [Share(environment, cores[rank * each : (rank + 1) * each] or None) for rank in range(replicas)]
