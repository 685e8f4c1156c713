"""Describes TPUs and GPUs to the compiler, so that programs can be compiled on a machine that has none."""

import importlib.util
import mmap
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from intarsia.ops.gpu_chip import GpuChip

GIB = 2**30
NAMES = "v5e-N, v6e-N, tpu7x-N, A100-N, H100-N or B200-N, for N devices (1 if left out)"


class _Tpu(NamedTuple):
    memory_gib: float  # of one device, as the compiler counts it
    topologies: dict[int, str]  # by the number of devices


_2D_TOPOLOGIES = {1: "2x2", 2: "2x2", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_3D_TOPOLOGIES = {1: "2x2x1", 2: "2x2x1", 4: "2x2x1", 8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4"}
_TPUS = {
    "v5e": _Tpu(15.75, _2D_TOPOLOGIES),
    "v6e": _Tpu(31.24, _2D_TOPOLOGIES),
    "tpu7x": _Tpu(94.74, _3D_TOPOLOGIES),
}
# The names that the CUDA plugin's own descriptions use.
_GPUS = {"a100": "NVIDIA A100-SXM4-80GB", "h100": "NVIDIA H100 80GB HBM3", "b200": "NVIDIA B200"}
_DESCRIPTION_TAIL_BYTES = 4096  # more than a GPU's description has after its name


@dataclass(frozen=True)
class Target:
    name: str
    devices: list[Any]
    memory_bytes: int  # of one device


def open_target(name: str) -> Target:
    """Must come before any other use of JAX in the process."""
    chip, _, number = name.lower().partition("-")
    is_known_chip = chip in _TPUS or chip in _GPUS
    is_valid_number = re.fullmatch(r"([1-9]\d{0,2})?", number)  # 1 to 999, or left out
    if not (is_known_chip and is_valid_number):
        raise ValueError(f"The target {name!r} is unknown; these are known: {NAMES}.")
    count = int(number or 1)
    jax.config.update("jax_platforms", "cpu")
    if chip in _TPUS:
        devices, memory_bytes = _open_tpu(chip, count)
    else:
        devices, memory_bytes = _open_gpu(chip, count)
    return Target(name, list(devices[:count]), memory_bytes)


def _open_tpu(chip: str, count: int) -> tuple[list[Any], int]:
    tpu = _TPUS[chip]
    if count not in tpu.topologies:
        slice_sizes = ", ".join(map(str, tpu.topologies))
        raise ValueError(f"{chip} comes in slices of {slice_sizes} devices, not {count}.")
    if not (importlib.util.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")):
        raise ValueError("Compiling for a TPU needs libtpu: install Intarsia with the `tpu` extra.")
    # Keep libtpu from asking a cloud's metadata service. It complains unless it is given the answers instead.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v6e-4")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("TPU_WORKER_ID", "0")
    topology = topologies.get_topology_desc(f"{chip}:{tpu.topologies[count]}", "tpu")
    return topology.devices, int(tpu.memory_gib * GIB)


def _open_gpu(chip: str, count: int) -> tuple[list[Any], int]:
    description = _gpu_description(_GPUS[chip])
    memory_bytes = re.findall(r"device_memory_size: (\d+)", description)[0]
    topology = topologies.get_topology_desc(chip, "cuda", target_config=description, topology=f"1x1x{count}")
    _tell_mosaic(GpuChip.of(topology.devices[0]).compute_capability)
    return topology.devices, int(memory_bytes)


def _tell_mosaic(compute_capability: str) -> None:
    """Mosaic GPU asks the attached GPU what it is, and with none it assumes an H100. It has no setting for this."""
    from jax.experimental.mosaic.gpu import utils

    architecture = tuple(map(int, compute_capability.split(".")))
    setattr(utils, "_infer_arch", lambda: architecture)  # noqa: B010


def _gpu_description(name: str) -> str:
    """XLA describes its known GPUs in text that is built into the plugin, and offers no call that returns it."""
    for plugin in _cuda_plugins():
        with plugin.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            name_offset = content.find(f'device_description_str: "{name}"'.encode())
            if name_offset < 0:
                continue
            start = content.rfind(b"gpu_device_info {", 0, name_offset)
            if start < 0:
                continue
            excerpt = content[start : name_offset + _DESCRIPTION_TAIL_BYTES]
            # The description ends at the first byte that is not text.
            return re.split(rb"[^\n -~]", excerpt)[0].decode()
    raise ValueError(f"Compiling for an {name} needs the CUDA plugin of jax 0.12 or newer: install the `cuda` extra.")


def _cuda_plugins() -> list[Path]:
    package = importlib.util.find_spec("jax_plugins")
    if package is None:
        return []
    plugins: list[Path] = []
    for folder in package.submodule_search_locations or []:
        plugins.extend(Path(folder).glob("xla_cuda*/xla_cuda_plugin.so"))
    return plugins
