from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from intarsia.model.sharding import make_mesh
from intarsia.ops import host, registry
from intarsia.ops.attention.cpu import CpuAttention
from intarsia.ops.cpu.library import load_library
from intarsia.ops.matmul.cpu import CpuMatmul
from intarsia.ops.matmul.formats import quantize_int8

AVX2 = "cpu built for AVX2"
EMULATED = "cpu built for AVX2, with emulated dot products"
WITH_EMULATED_DOTS = pytest.param(EMULATED, marks=pytest.mark.slow)
BACKENDS = ["xla", "cpu", AVX2]
GPU_BACKENDS = ["pallas-triton", "pallas-mosaic"]
HAS_TRITON = jax.__version_info__ < (0, 12, 2)
HAS_MOSAIC = jax.__version_info__ >= (0, 11, 2)
EVERY_BACKEND = {"xla", "cpu", "pallas-tpu", *GPU_BACKENDS}
BACKENDS_OF_THIS_JAX = EVERY_BACKEND - {
    name for name, is_there in zip(GPU_BACKENDS, (HAS_TRITON, HAS_MOSAIC), strict=True) if not is_there
}


def make_attention(name, page_size=16, dtype="float32", platform="cpu", **fields):
    if name == AVX2:
        return CpuAttention(page_size, np.dtype(dtype), on_cpu=True, library=avx2_library())
    skip_if_this_jax_lacks(name)
    kernel = registry.choose_attention(name, platform, 8192, page_size, cache_dtype=np.dtype(dtype), **fields)
    assert kernel.name == name
    return kernel


def skip_if_this_jax_lacks(name):
    if name == "pallas-triton" and not HAS_TRITON:
        pytest.skip("this jax has no Triton")
    if name == "pallas-mosaic" and not HAS_MOSAIC:
        pytest.skip("this jax has too old a Mosaic GPU; `make test-newest` runs this")


def checking_interpreter(dma="on_wait"):
    """For TPU kernels. It raises on a read out of bounds, and prints races and DMAs that nobody waited for."""
    return pltpu.InterpretParams(detect_races=True, dma_execution_mode=dma)


def make_matmul(name):
    if name == AVX2:
        return CpuMatmul(avx2_library())
    if name == EMULATED:
        return CpuMatmul(avx2_library(f" -include {Path(__file__).parents[1] / 'ops/cpu/emulated_dots.h'}"))
    kernel = registry.choose_matmul(name, "cpu")
    assert kernel.name == name
    return kernel


def stacked(kernel, weights, dtype, may_round=False, of_experts=False):
    """The leaf for a stack of matrices, and the values that it stands for."""
    choose_format = kernel.expert_format if of_experts else kernel.format
    weight_format = choose_format(np.dtype(dtype), may_round)
    arrays = [np.stack(one) for one in zip(*map(weight_format.pack, weights), strict=True)]
    specs = weight_format.specs(weights.shape[1:])
    assert [(one.shape[1:], one.dtype) for one in arrays] == [(one.shape, one.dtype) for one in specs]
    if dtype == "int8":
        values = np.stack([integers * scales[:, None] for integers, scales in map(quantize_int8, weights)])
    else:
        values = weights.astype(dtype)
    return weight_format.leaf(arrays, weights.shape[1:]), values.astype(np.float64)


def avx2_library(flags=""):
    if "avx2" not in host.processor():
        pytest.skip("this processor has no AVX2")
    return load_library("-march=haswell" + flags)


def cpu_mesh(size=1):
    return make_mesh(jax.devices()[:size])
