"""Compiles kernels.cc on first use, for this processor and this jaxlib, and registers it with JAX."""

import ctypes
import functools
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import jax
import jaxlib.version
import numpy as np
from filelock import FileLock

from intarsia.ops import host, host_limits
from intarsia.ops.dtypes import cpu_type_code
from intarsia.ops.quantization import QuantizedBlock

logger = logging.getLogger(__name__)

SOURCE = Path(__file__).with_name("kernels.cc")
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-pthread", "-w")
_TOKENWISE_KERNELS = ("total", "argmax", "rms_norm", "rotate", "activate", "add_lora")
_KERNELS = ("matmul", "scaled_matmul", "take", "attention", "recurrence", "convolution", "reserve", *_TOKENWISE_KERNELS)
_COMPILERS = ("c++", "g++", "clang++")
_ERROR_TAIL_CHARS = 300


@dataclass(frozen=True)
class Library:
    key: str  # This is a digest of the source, the flags, jaxlib and the processor.
    lanes: int  # A vector has this many floats.
    panel_width: int  # A panel of a packed matrix has this many outputs.
    has_bfloat16_dots: bool

    def target(self, kernel: str) -> str:
        """Returns the name under which `jax.ffi` knows the kernel."""
        return f"intarsia_{kernel}_{self.key}"

    def panel_bytes(self, dtype: np.dtype, inputs: int) -> tuple[int, int]:
        """Returns the bytes of one panel, and of its side array."""
        sizes = (ctypes.c_int64 * 2)()
        _handles[self.key].intarsia_panel_bytes(int(cpu_type_code(dtype)), ctypes.c_int64(inputs), sizes)
        return sizes[0], sizes[1]

    def pack(self, matrix: np.ndarray, panels: np.ndarray, sides: np.ndarray) -> None:
        """Packs a matrix into its panels and their side arrays. All three must be contiguous."""
        shape = map(ctypes.c_int64, matrix.shape)
        type_code = int(cpu_type_code(matrix.dtype))
        _handles[self.key].intarsia_pack(type_code, matrix.ctypes, *shape, panels.ctypes, sides.ctypes)

    def unpack(self, dtype: np.dtype, panels: np.ndarray, sides: np.ndarray, matrix: np.ndarray) -> None:
        """Fills a float32 matrix. All three are contiguous."""
        shape = map(ctypes.c_int64, matrix.shape)
        _handles[self.key].intarsia_unpack(
            int(cpu_type_code(dtype)), panels.ctypes, sides.ctypes, *shape, matrix.ctypes
        )

    def pack_scaled(self, block: QuantizedBlock, panels: np.ndarray) -> None:
        scheme = block.scheme
        type_codes = int(cpu_type_code(scheme.element)), int(cpu_type_code(scheme.scale_dtype))
        sizes = map(ctypes.c_int64, (*block.shape, scheme.group_size))
        arrays = block.codes, block.scales, block.zero_points, block.output_scales
        pointers = [None if array is None else np.ascontiguousarray(array).ctypes for array in arrays]
        _handles[self.key].intarsia_pack_scaled(*type_codes, *sizes, *pointers, panels.ctypes)


# The loaded libraries are here, by key. A `Library` does not hold its own, since it is pickled with the programs that
# use it.
_handles: dict[str, ctypes.CDLL] = {}


@functools.cache
def load_library(architecture: str | None = None) -> Library | None:
    """Loads the kernels, and builds them first if they are not cached. Returns None if they cannot be built.

    They are built for this processor, unless `architecture` is a compiler flag such as `-march=haswell`.
    """
    architecture = architecture or _native_architecture()
    headers = sorted(SOURCE.parent.glob("*.h"))
    code = [path.read_bytes() for path in (SOURCE, *headers)]
    key = host.digest(code, FLAGS, architecture, jaxlib.version.__version__, host.processor())
    name = f"kernels-{key}.so"
    try:
        with _one_builder(name):
            handle = _open_cached(name) or _build(name, architecture)
    except OSError as error:
        logger.warning("The native CPU kernels are unavailable, so the slower XLA back end is used: %s", error)
        return None
    _handles[key] = handle
    handle.intarsia_start(host_limits.thread_count())
    has_bfloat16_dots = bool(handle.intarsia_has_bfloat16_dots())
    library = Library(key, handle.intarsia_lanes(), handle.intarsia_panel_width(), has_bfloat16_dots)
    for kernel in _KERNELS:
        capsule = jax.ffi.pycapsule(handle[f"intarsia_{kernel}"])
        jax.ffi.register_ffi_target(library.target(kernel), capsule, platform="cpu")
    return library


def _native_architecture() -> str:
    return "-march=native" if "x86_64" in host.processor() else "-mcpu=native"


@contextmanager
def _one_builder(name: str) -> Iterator[None]:
    """Makes processes that start together wait for one build. If the cache takes no lock, each builds its own."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            host.cache_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(host.cache_dir() / f".{name}.lock"))
        yield


def _open_cached(name: str) -> ctypes.CDLL | None:
    try:
        if not host.read_entry(name):
            return None
        return ctypes.CDLL(str(host.cache_dir() / name))
    except OSError as error:
        logger.warning("Rebuilding the CPU kernels: %s", error)
        return None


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


def _build(name: str, architecture: str) -> ctypes.CDLL:
    compiler = _find_compiler()
    logger.info("Building the CPU kernels with %s", compiler[0])
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, name)
        options = [*FLAGS, architecture, "-shared", "-fPIC", "-I", jax.ffi.include_dir()]
        run = subprocess.run([*compiler, *options, SOURCE, "-o", built], capture_output=True, text=True)
        if run.returncode:
            raise OSError(f"{compiler[0]} failed: {_first_error(run.stderr)}")
        try:
            host.write_entry(name, built.read_bytes())
            # Load the cached copy if possible, since the temporary folder may be mounted noexec.
            return ctypes.CDLL(str(host.cache_dir() / name))
        except OSError as error:
            logger.warning("The CPU kernels cannot be cached, so each start builds them: %s", error)
            return ctypes.CDLL(str(built))
