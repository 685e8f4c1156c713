"""Lists the units of the CPU kernels, and compiles one. A unit is a file of `units/`, for one type of element."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from intarsia.ops import host
from intarsia.ops.dtypes import FP4, FP8, INT4, cpu_type_code

FOLDER = Path(__file__).parent
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-pthread", "-w")
KERNELS_BY_FILE = {
    "tokenwise": ("total", "argmax", "rms_norm", "rotate", "activate", "combine", "add_lora", "reserve"),
    "matmul": ("matmul", "take"),
    "scaled_matmul": ("scaled_matmul",),
    "attention": ("attention",),
    "recurrent": ("recurrence", "convolution"),
}
_FILE_OF_KERNEL = {kernel: file for file, kernels in KERNELS_BY_FILE.items() for kernel in kernels}
_FLOATS = tuple(map(np.dtype, ("float32", "float16", "bfloat16")))
_TYPES_BY_FILE = {
    "matmul": (*_FLOATS, np.dtype("int8")),
    "scaled_matmul": (FP8, INT4, FP4),
    "attention": (*_FLOATS, FP8),
}
_COMPILERS = ("c++", "g++", "clang++")
_ERROR_TAIL_CHARS = 300


class Unit(NamedTuple):
    file: str
    dtype: np.dtype | None = None

    @classmethod
    def of(cls, kernel: str, dtype: np.dtype | None = None) -> "Unit":
        return cls(_FILE_OF_KERNEL[kernel], dtype)

    @property
    def name(self) -> str:
        return self.file if self.dtype is None else f"{self.file}_{self.dtype.name}"


BASE = Unit("tokenwise")  # Every model needs this one, which also says how the others lay their arrays out.
UNITS = tuple(Unit(file, dtype) for file in KERNELS_BY_FILE for dtype in _TYPES_BY_FILE.get(file, [None]))


def source_digest() -> str:
    paths = sorted([*FOLDER.glob("*.h"), *FOLDER.glob("units/*.h"), *FOLDER.glob("units/*.cc")])
    return host.digest([path.read_bytes() for path in paths], FLAGS)


def compile_unit(unit: Unit, architecture: str, headers: str | Path, target: Path) -> None:
    """Writes a shared library, or raises OSError. `architecture` has compiler flags, and `headers` are jaxlib's."""
    compiler = _find_compiler()
    of_type = [] if unit.dtype is None else [f"-DTYPE={cpu_type_code(unit.dtype)}"]
    options = [*FLAGS, *architecture.split(), *of_type, "-shared", "-fPIC", "-I", str(headers)]
    source = FOLDER / "units" / f"{unit.file}.cc"
    run = subprocess.run([*compiler, *options, source, "-o", target], capture_output=True, text=True)
    if run.returncode:
        raise OSError(f"{compiler[0]} failed: {_first_error(run.stderr)}")


def _find_compiler() -> list[str]:
    if command := shlex.split(os.environ.get("CXX", "")):
        return command
    for program in _COMPILERS:
        if shutil.which(program):
            return [program]
    raise OSError("no C++ compiler was found; install g++ or clang++, or set CXX")


def _first_error(compiler_output: str) -> str:
    for line in compiler_output.splitlines():
        if "error" in line:
            return line
    return compiler_output[-_ERROR_TAIL_CHARS:]
