"""Gets each unit of the CPU kernels from the wheel, the cache or the compiler, and registers it with JAX."""

import ctypes
import logging
import os
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import jax
import jaxlib.version
from filelock import FileLock

from intarsia.ops import host, host_limits
from intarsia.ops.cpu.compiler import BASE, KERNELS_BY_FILE, UNITS, Unit, compile_unit, source_digest

logger = logging.getLogger(__name__)


class Units:
    """Holds the units for one architecture, which share one pool of threads. Any thread may ask for one."""

    def __init__(self, architecture: str, prebuilt: Path | None) -> None:
        self.key = host.digest(
            source_digest(), architecture, bool(prebuilt), jaxlib.version.__version__, host.processor()
        )
        self._architecture = architecture
        self._prebuilt = prebuilt
        self._builders = ThreadPoolExecutor(host_limits.thread_count(), "intarsia-build")
        self._lock = threading.Lock()
        self._loading: dict[Unit, Future[ctypes.CDLL]] = {}
        self._kernel_threads: int | None = None  # This is the address of their pool.

    def start(self, unit: Unit) -> Future[ctypes.CDLL]:
        """Begins to load a unit in the background, unless that has been done."""
        with self._lock:
            if unit not in self._loading:
                self._loading[unit] = self._builders.submit(self._load, unit)
            return self._loading[unit]

    def get(self, unit: Unit) -> ctypes.CDLL:
        """Waits for a unit. Raises OSError if it cannot be built."""
        try:
            return self.start(unit).result()
        except OSError as error:
            if unit == BASE:
                raise
            raise OSError(
                f"The CPU kernel {unit.name} cannot be built: {error}. The slower attention_backend xla needs none."
            ) from None

    def load_those_at_hand(self) -> None:
        """Registers all that need no compiler, since a program from the cache may call any of them."""
        at_hand = [unit for unit in UNITS if self._prebuilt or _is_cached(self._entry(unit))]
        for loading in list(map(self.start, at_hand)):
            loading.exception()  # Whoever needs one that has failed will hear why.

    def target(self, kernel: str, unit: Unit) -> str:
        return f"intarsia_{kernel}_{unit.name}_{self.key}"

    def _load(self, unit: Unit) -> ctypes.CDLL:
        handle = self._open_prebuilt(unit)
        if handle is None:
            name = self._entry(unit)
            with _one_builder(name):
                handle = _open_cached(name) or self._build(unit, name)
        handle.intarsia_start.restype = ctypes.c_void_p
        with self._lock:
            pool = ctypes.c_void_p(self._kernel_threads)
            self._kernel_threads = handle.intarsia_start(pool, host_limits.thread_count())
            for kernel in KERNELS_BY_FILE[unit.file]:
                capsule = jax.ffi.pycapsule(handle[f"intarsia_{kernel}"])
                jax.ffi.register_ffi_target(self.target(kernel, unit), capsule, platform="cpu")
        return handle

    def _entry(self, unit: Unit) -> str:
        return f"kernels-{unit.name}-{self.key}.so"

    def _open_prebuilt(self, unit: Unit) -> ctypes.CDLL | None:
        try:
            return ctypes.CDLL(str(self._prebuilt / f"{unit.name}.so")) if self._prebuilt else None
        except OSError as error:
            logger.warning("The wheel's CPU kernels do not load here, so they are built anew: %s", error)
            self._prebuilt = None
            return None

    def _build(self, unit: Unit, name: str) -> ctypes.CDLL:
        logger.info("Building the CPU kernel %s", unit.name)
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, name)
            compile_unit(unit, self._architecture, jax.ffi.include_dir(), built)
            try:
                host.write_entry(name, built.read_bytes())
                # Load the cached copy if possible, since the temporary folder may be mounted noexec.
                return ctypes.CDLL(str(host.cache_dir() / name))
            except OSError as error:
                logger.warning("The CPU kernel %s cannot be cached, so each start builds it: %s", unit.name, error)
                return ctypes.CDLL(str(built))


def _is_cached(name: str) -> bool:
    return os.path.isfile(host.cache_dir() / name)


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
        logger.warning("Rebuilding a CPU kernel: %s", error)
        return None
