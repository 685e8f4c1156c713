"""Says what this machine has, and measures its roofline."""

import os
import platform
import sys

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu_report import tables
from benchmarks.gpu_report.run import Results, Run
from benchmarks.gpu_report.stages import MACHINE
from intarsia import __version__
from intarsia.commands.doctor import PACKAGES, installed_versions
from intarsia.compile_cache.source import source_digest
from intarsia.ops.accelerators import gpu_driver
from intarsia.ops.roofline import Roofline
from intarsia.serving.device.cpu_fallback import warn_of_cpu_fallback


def describe(run: Run, results: Results) -> None:
    device = jax.devices()[0]
    facts = {
        "device": f"{device.device_kind} ({device.platform}), the first of {jax.device_count()}",
        "compute capability": getattr(device, "compute_capability", None),
        "NVIDIA driver": gpu_driver(),
        "host": f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}",
        "Intarsia": f"{__version__}, source {source_digest()[:12]}",
        "packages": installed_versions([*PACKAGES, "torch"]),
        "XLA_FLAGS": os.environ.get("XLA_FLAGS"),
    }
    for fact, value in facts.items():
        if value:
            results.add(tables.MACHINE, {"fact": fact, "value": value})
    if device.platform != "gpu" and not run.is_small:
        warn_of_cpu_fallback(device.platform)
        sys.exit("JAX has no GPU here. With --small, the report runs on the CPU.")

    roofline = Roofline.measure(run.sizes.matrix, np.dtype(jnp.float32 if run.is_small else jnp.bfloat16))
    results.add(tables.ROOFLINE, {"GB/s": roofline.bandwidth / 1e9, "TFLOP/s": roofline.rate / 1e12})


def percent_of_roofline(run: Run, flops: float, moved_bytes: float, seconds: float) -> float:
    """All stages use the one roofline that `describe` saved, so that their figures can be compared."""
    [roofline] = [result for result in run.results(MACHINE.name) if result["table"] == tables.ROOFLINE]
    least_seconds = max(flops / 1e12 / roofline["TFLOP/s"], moved_bytes / 1e9 / roofline["GB/s"])
    return 100 * least_seconds / seconds
