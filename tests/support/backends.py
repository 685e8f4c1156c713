import numpy as np
import pytest

from intarsia.ops import host
from intarsia.ops.cpu import CpuBackend
from intarsia.ops.cpu.build import load_library
from intarsia.ops.xla import XlaBackend

BACKENDS = ["xla", "cpu", "cpu built for AVX2"]


def make_backend(name, page_size=16, dtype="float32"):
    if name == "xla":
        return XlaBackend(page_size, np.dtype(dtype), on_cpu=True)
    if name != "cpu" and "avx2" not in host.processor():
        pytest.skip("this processor has no AVX2")
    library = load_library() if name == "cpu" else load_library("-march=haswell")
    assert library is not None
    return CpuBackend(page_size, np.dtype(dtype), library)
