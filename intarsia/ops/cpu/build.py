"""Compiles kernels.cc on first use, for this processor and this jaxlib, and registers it with JAX."""

import ctypes
import functools
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import jax
import jaxlib.version

from intarsia.ops import host

logger = logging.getLogger(__name__)

SOURCE = Path(__file__).with_name("kernels.cc")
FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-w")


@dataclass(frozen=True)
class Library:
    key: str
    lanes: int
    panel_width: int

    def target(self, kernel: str) -> str:
        return f"intarsia_{kernel}_{self.key}"


@functools.cache
def load_library(architecture: str | None = None) -> Library | None:
    """The kernels, for this processor unless given a flag such as `-march=haswell`. None if they cannot be built."""
    architecture = architecture or ("-march=native" if "x86_64" in host.processor() else "-mcpu=native")
    code = [path.read_bytes() for path in (SOURCE, *sorted(SOURCE.parent.glob("*.h")))]
    key = host.digest(code, FLAGS, architecture, jaxlib.version.__version__, host.processor())
    try:
        handle = _open_cached(f"kernels-{key}.so") or _build(f"kernels-{key}.so", architecture)
    except OSError as error:
        logger.warning("The native CPU kernels are unavailable, so the slower XLA back end is used: %s", error)
        return None
    library = Library(key, handle.intarsia_lanes(), handle.intarsia_panel_width())
    for kernel in ("matmul", "attention", "reserve"):
        capsule = jax.ffi.pycapsule(handle[f"intarsia_{kernel}"])
        jax.ffi.register_ffi_target(library.target(kernel), capsule, platform="cpu")
    return library


def _open_cached(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(host.cache_dir() / name)) if host.read_entry(name) else None
    except OSError as error:
        logger.warning("Rebuilding the CPU kernels: %s", error)
        return None


def _build(name: str, architecture: str) -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CXX", "")) or list(filter(shutil.which, ("c++", "g++", "clang++")))[:1]
    if not compiler:
        raise OSError("no C++ compiler was found; install g++ or clang++, or set CXX")
    logger.info("Building the CPU kernels with %s", compiler[0])
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, name)
        options = [*FLAGS, architecture, "-shared", "-fPIC", "-I", jax.ffi.include_dir()]
        run = subprocess.run([*compiler, *options, SOURCE, "-o", built], capture_output=True, text=True)
        if run.returncode:
            errors = [line for line in run.stderr.splitlines() if "error" in line]
            raise OSError(f"{compiler[0]} failed: {errors[0] if errors else run.stderr[-300:]}")
        try:
            host.write_entry(name, built.read_bytes())
            # The cached copy comes first, since the temporary folder may be mounted noexec.
            return ctypes.CDLL(str(host.cache_dir() / name))
        except OSError as error:
            logger.warning("The CPU kernels cannot be cached, so each start builds them: %s", error)
            return ctypes.CDLL(str(built))
