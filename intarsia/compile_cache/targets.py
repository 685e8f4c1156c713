"""Hardware to compile for with none attached."""

import importlib.util
import mmap
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

GIB = 2**30
# Memory per device as the compiler counts it, then the topology for each number of devices.
_FLAT = {1: "2x2", 2: "2x2", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_TPUS = {
    "v5e": (15.75, _FLAT),
    "v6e": (31.24, _FLAT),
    "tpu7x": (94.74, {1: "2x2x1", 2: "2x2x1", 4: "2x2x1", 8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4"}),
}
# How the CUDA plugin's own descriptions name them.
_GPUS = {"a100": "NVIDIA A100-SXM4-80GB", "h100": "NVIDIA H100 80GB HBM3", "b200": "NVIDIA B200"}
NAMES = "v5e-N, v6e-N, tpu7x-N, A100-N, H100-N or B200-N, for N devices (1 if left out)"


@dataclass(frozen=True)
class Target:
    name: str
    devices: list[Any]
    memory_bytes: int  # of one device


def open_target(name: str) -> Target:
    """Must come before any other use of JAX in the process."""
    chip, _, number = name.lower().partition("-")
    if chip not in (*_TPUS, *_GPUS) or not re.fullmatch(r"([1-9]\d{0,2})?", number):
        raise ValueError(f"The target {name!r} is unknown; these are known: {NAMES}.")
    count = int(number or 1)
    jax.config.update("jax_platforms", "cpu")
    devices, memory = _tpu(chip, count) if chip in _TPUS else _gpu(chip, count)
    return Target(name, list(devices[:count]), memory)


def _tpu(chip: str, count: int) -> tuple[list[Any], int]:
    memory, shapes = _TPUS[chip]
    if count not in shapes:
        raise ValueError(f"{chip} comes in slices of {', '.join(map(str, shapes))} devices, not {count}.")
    if not (importlib.util.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")):
        raise ValueError("Compiling for a TPU needs libtpu: install Intarsia with the `tpu` extra.")
    # Otherwise libtpu asks a cloud metadata service, and then complains of what it did not learn.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    for variable, value in (("ACCELERATOR_TYPE", "v6e-4"), ("WORKER_HOSTNAMES", "localhost"), ("WORKER_ID", "0")):
        os.environ.setdefault(f"TPU_{variable}", value)
    return topologies.get_topology_desc(f"{chip}:{shapes[count]}", "tpu").devices, int(memory * GIB)


def _gpu(chip: str, count: int) -> tuple[list[Any], int]:
    description = _gpu_description(_GPUS[chip])
    memory = re.findall(r"device_memory_size: (\d+)", description)[0]
    topology = topologies.get_topology_desc(chip, "cuda", target_config=description, topology=f"1x1x{count}")
    return topology.devices, int(memory)


def _gpu_description(name: str) -> str:
    """XLA describes its known GPUs in text that is built into the plugin, and offers no call that returns it."""
    package = importlib.util.find_spec("jax_plugins")
    folders = package.submodule_search_locations or [] if package else []
    for plugin in (path for folder in folders for path in Path(folder).glob("xla_cuda*/xla_cuda_plugin.so")):
        with plugin.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = content.find(f'device_description_str: "{name}"'.encode())
            if end >= 0 and (start := content.rfind(b"gpu_device_info {", 0, end)) >= 0:
                return re.split(rb"[^\n -~]", content[start : end + 4096])[0].decode()
    raise ValueError(f"Compiling for an {name} needs the CUDA plugin of jax 0.12 or newer: install the `cuda` extra.")
