"""Each kernel against its reference, within the start-up check's tolerance. A CPU interprets those of a GPU."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from intarsia.model.quantization import read_quantization
from intarsia.ops.attention import check as attention_check
from intarsia.ops.attention.check import AttentionShape
from intarsia.ops.dtypes import FP8
from intarsia.ops.experts import check as experts_check
from intarsia.ops.experts import scaled_check
from intarsia.ops.recurrent import check as recurrent_check
from intarsia.ops.registry import choose_experts, choose_recurrent, has_scaled_kernel
from tests.support.device import attention_or_skip, slow
from tests.support.shapes import QUANTIZED

ON_CPU = jax.default_backend() == "cpu"
BACKENDS = {
    "cpu": [slow("cpu"), "pallas-triton", slow("pallas-mosaic")],
    "gpu": ["pallas-triton", "pallas-mosaic"],
    "tpu": ["pallas-tpu"],
}
# Query heads, KV heads, head size, and what else the model's attention has.
SHAPES = {
    "llama": (32, 8, 128, {}),
    "smollm": (9, 3, 64, {}),
    "phi": (4, 4, 96, {}),
    "gemma2": (4, 2, 256, {"soft_cap": 50.0}),
    "gpt-oss": (16, 2, 64, {"has_sinks": True}),
}
# Key size, value size, and whether it has the delta rule.
RECURRENCES = {"delta-net": (128, 128, True), "mamba2": (128, 64, False)}


@pytest.fixture(scope="module", params=BACKENDS[jax.default_backend()])
def backend(request):
    """Its scope keeps each back end's tests together: after a bad address, a process cannot use the GPU again."""
    return request.param


@pytest.fixture
def assert_within(record_property):
    def assert_within(tolerance, largest_error, kernel, *arguments):
        is_interpreted = ON_CPU and kernel.name.startswith("pallas")
        record_property("back end", f"{kernel.name}, interpreted" if is_interpreted else kernel.name)
        error = float(jax.jit(partial(largest_error, kernel, *arguments))())
        record_property("error", error)
        record_property("allowed", tolerance)
        assert error <= tolerance

    return assert_within


def attention_shape(model, backend, dtype):
    heads, kv_heads, head_dim, more = SHAPES[model]
    activation_dtype = "float32" if backend == "cpu" else dtype
    return AttentionShape(heads, kv_heads, head_dim, np.dtype(activation_dtype), **more)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "dtype"),
    [*((model, "bfloat16") for model in SHAPES), ("llama", "float16"), ("llama", "float32"), ("gemma2", "float32")],
)
def test_attention(backend, assert_within, model, dtype):
    shape = attention_shape(model, backend, dtype)
    kernel = attention_or_skip(backend, dtype)
    assert_within(shape.tolerance(kernel), attention_check.largest_error, kernel, shape)


# Past 4 GiB, an offset in 16-bit elements no longer fits a signed 32-bit integer. An interpreter has no such limit.
@pytest.mark.parametrize(("model", "mib"), [("smollm", 4) if ON_CPU else ("llama", 5120)], ids=str)
def test_attention_at_the_end_of_a_cache_of_this_many_mib(backend, assert_within, model, mib):
    kernel = attention_or_skip(backend, "bfloat16")
    shape = attention_shape(model, backend, "bfloat16")
    assert_within(shape.tolerance(kernel), attention_check.largest_error, kernel, shape, mib * 2**20)


@pytest.mark.parametrize("dtype", ["bfloat16", slow("float32")])
def test_grouped_matmul(backend, assert_within, dtype):
    if backend == "cpu":
        pytest.skip("its experts use the matmul kernel")
    kernel = choose_experts(attention_or_skip(backend, dtype))
    assert kernel.name == backend
    assert_within(experts_check.TOLERANCE, experts_check.largest_error, kernel, np.dtype(dtype))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fp8", "awq", "mxfp4"])
def test_quantized_matmul(backend, assert_within, method):
    kernel = choose_experts(attention_or_skip(backend, "bfloat16"))
    if not has_scaled_kernel(kernel):
        pytest.skip("only a GPU has a kernel for it")
    scheme = read_quantization({"quantization_config": QUANTIZED[method]}).expected
    assert_within(scaled_check.TOLERANCE, scaled_check.largest_error, kernel, np.dtype("bfloat16"), scheme)


@pytest.mark.slow
def test_attention_on_an_fp8_cache(backend, assert_within):
    shape = attention_shape("llama", backend, "bfloat16")
    kernel = replace(attention_or_skip(backend, "bfloat16"), cache_dtype=FP8)
    assert_within(shape.tolerance(kernel), attention_check.largest_error, kernel, shape)


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [slow("delta-net", "bfloat16"), slow("delta-net", "float32"), ("mamba2", "bfloat16"), slow("mamba2", "float32")],
)
def test_recurrence(backend, assert_within, layer, dtype):
    if backend == "pallas-mosaic":
        pytest.skip("it has no recurrent kernel")
    kernel = choose_recurrent(attention_or_skip(backend, dtype), is_exact=dtype == "float32")
    assert kernel.name == backend
    tolerance = recurrent_check.tolerance(np.dtype(dtype))
    assert_within(tolerance, recurrent_check.largest_error, kernel, *RECURRENCES[layer])
