"""Builds the CPU kernels for a wheel, once for each common instruction set, and finds the best of those for this host.

Usage: python -m intarsia.ops.cpu.prebuilt FOLDER JAXLIB [INSTRUCTION_SET ...]

JAXLIB is a folder in which the oldest supported jaxlib is installed, since kernels that are built on a jaxlib's headers
work with later ones, but stop an older one from starting.
"""

import platform
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from intarsia.ops import host, host_limits
from intarsia.ops.cpu.compiler import FOLDER, UNITS, compile_unit, source_digest

PREBUILT = FOLDER / "prebuilt_units"
_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_VNNI = (*_AVX512, "avx512_vnni")
_BFLOAT16 = (*_VNNI, "avx512_bf16")
# For each machine, the best comes first. The features have the names that Linux gives them.
INSTRUCTION_SETS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "amx": (*_BFLOAT16, "amx_tile", "amx_int8", "amx_bf16"),
        "avx512-bf16": _BFLOAT16,
        "avx512-vnni": _VNNI,
        "avx512": _AVX512,
        "avx2-vnni": (*_AVX2, "avx_vnni"),
        "avx2": _AVX2,
    },
    "aarch64": {"neon-dotprod": ("asimddp",), "neon": ()},
}
_IRREGULAR_FLAGS = {"avx_vnni": "-mavxvnni", "asimddp": "-march=armv8.2-a+dotprod"}


def best_for(processor: str, machine: str) -> str | None:
    """Names the best instruction set of a processor, as `host.processor` describes it."""
    features = set(re.findall(r"\w+", processor))
    return next((name for name, needs in INSTRUCTION_SETS.get(machine, {}).items() if features >= set(needs)), None)


def find() -> Path | None:
    """Returns the folder of the wheel's units for this host, unless there is none or the source has been edited."""
    name = best_for(host.processor(), platform.machine())
    folder = PREBUILT / f"{name}-{source_digest()}"
    return folder if folder.is_dir() else None


def build(into: Path, headers: Path, names: list[str]) -> None:
    instruction_sets = INSTRUCTION_SETS.get(platform.machine(), {})
    if not instruction_sets or set(names) - set(instruction_sets):
        raise SystemExit(f"The instruction sets for {platform.machine()} are: {', '.join(instruction_sets) or 'none'}.")
    with ThreadPoolExecutor(host_limits.thread_count()) as pool:
        builds = []
        for name in names or instruction_sets:
            folder = into / f"{name}-{source_digest()}"
            folder.mkdir(parents=True)
            flags = " ".join(map(_flag_for, instruction_sets[name])) + " -s"  # That last one strips the symbols.
            builds += [pool.submit(compile_unit, unit, flags, headers, folder / f"{unit.name}.so") for unit in UNITS]
    for one in builds:
        one.result()


def _flag_for(feature: str) -> str:
    return _IRREGULAR_FLAGS.get(feature) or "-m" + feature.replace("avx512_", "avx512").replace("_", "-")


if __name__ == "__main__":
    build(Path(sys.argv[1]), Path(sys.argv[2], "jaxlib/include"), sys.argv[3:])
