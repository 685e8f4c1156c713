import jax
import numpy as np
import pytest

from intarsia.model.sharding import make_mesh
from intarsia.ops import host, registry
from intarsia.ops.cpu import CpuBackend
from intarsia.ops.cpu.build import load_library

BACKENDS = ["xla", "cpu", "cpu built for AVX2"]


def make_backend(name, page_size=16, dtype="float32", platform="cpu", **fields):
    if name != "cpu built for AVX2":
        backend = registry.make_backend(name, platform, 8192, page_size, cache_dtype=np.dtype(dtype), **fields)
        assert backend.name == name
        return backend
    if "avx2" not in host.processor():
        pytest.skip("this processor has no AVX2")
    return CpuBackend(page_size, np.dtype(dtype), on_cpu=True, library=load_library("-march=haswell"))


def cpu_mesh(size=1):
    return make_mesh(jax.devices()[:size])
