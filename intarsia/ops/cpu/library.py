"""Gives the rest of the package the native CPU kernels. Each is built when a model first needs it."""

import ctypes
import functools
import logging
from dataclasses import dataclass

import numpy as np

from intarsia.ops import host
from intarsia.ops.cpu import prebuilt
from intarsia.ops.cpu.compiler import BASE, Unit
from intarsia.ops.cpu.loading import Units
from intarsia.ops.dtypes import cpu_type_code
from intarsia.ops.quantization import QuantizedBlock

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Library:
    key: str  # This is a digest of the source, the flags, jaxlib and the processor.
    lanes: int  # A vector has this many floats.
    panel_width: int  # A panel of a packed matrix has this many outputs.
    has_bfloat16_dots: bool

    def target(self, kernel: str, dtype: np.dtype | None = None) -> str:
        """Returns the name under which `jax.ffi` knows the kernel for this type, once that has been built."""
        unit = Unit.of(kernel, dtype)
        self._handle(unit)
        return _units[self.key].target(kernel, unit)

    def build_ahead(self, kernel: str, dtype: np.dtype | None = None) -> None:
        """Begins to build a kernel that will be needed, and does not wait."""
        _units[self.key].start(Unit.of(kernel, dtype))

    def panel_bytes(self, dtype: np.dtype, inputs: int) -> tuple[int, int]:
        """Returns the bytes of one panel, and of its side array."""
        sizes = (ctypes.c_int64 * 2)()
        self._handle(BASE).intarsia_panel_bytes(int(cpu_type_code(dtype)), ctypes.c_int64(inputs), sizes)
        return sizes[0], sizes[1]

    def pack(self, matrix: np.ndarray, panels: np.ndarray, sides: np.ndarray) -> None:
        """Packs a matrix into its panels and their side arrays. All three must be contiguous."""
        shape = map(ctypes.c_int64, matrix.shape)
        self._handle(Unit.of("matmul", matrix.dtype)).intarsia_pack(matrix.ctypes, *shape, panels.ctypes, sides.ctypes)

    def unpack(self, dtype: np.dtype, panels: np.ndarray, sides: np.ndarray, matrix: np.ndarray) -> None:
        """Fills a float32 matrix. All three are contiguous."""
        shape = map(ctypes.c_int64, matrix.shape)
        self._handle(Unit.of("matmul", dtype)).intarsia_unpack(panels.ctypes, sides.ctypes, *shape, matrix.ctypes)

    def pack_scaled(self, block: QuantizedBlock, panels: np.ndarray) -> None:
        scheme = block.scheme
        scale_type = int(cpu_type_code(scheme.scale_dtype))
        sizes = map(ctypes.c_int64, (*block.shape, scheme.group_size))
        arrays = block.codes, block.scales, block.zero_points, block.output_scales
        pointers = [None if array is None else np.ascontiguousarray(array).ctypes for array in arrays]
        handle = self._handle(Unit.of("scaled_matmul", scheme.element))
        handle.intarsia_pack_scaled(scale_type, *sizes, *pointers, panels.ctypes)

    def _handle(self, unit: Unit) -> ctypes.CDLL:
        return _units[self.key].get(unit)


# The units are here, by key. A `Library` does not hold its own, since it is pickled with the programs that use it.
_units: dict[str, Units] = {}


def start_loading() -> None:
    """Begins to get the kernels that every model needs, so that the caller can do other work meanwhile."""
    _units_for(None).start(BASE)


@functools.cache
def load_library(architecture: str | None = None) -> Library | None:
    """Returns the kernels, or None if they cannot be built.

    They are for this processor, unless `architecture` is a compiler flag such as `-march=haswell`.
    """
    units = _units_for(architecture)
    try:
        base = units.get(BASE)
    except OSError as error:
        logger.warning("The native CPU kernels are unavailable, so the slower XLA back end is used: %s", error)
        return None
    units.load_those_at_hand()
    _units[units.key] = units
    has_bfloat16_dots = bool(base.intarsia_has_bfloat16_dots())
    return Library(units.key, base.intarsia_lanes(), base.intarsia_panel_width(), has_bfloat16_dots)


@functools.cache
def _units_for(architecture: str | None) -> Units:
    if architecture:
        return Units(architecture, prebuilt=None)
    return Units("-march=native" if "x86_64" in host.processor() else "-mcpu=native", prebuilt.find())
