"""Each kernel against its reference, within the start-up check's tolerance. A CPU interprets an accelerator's.

Attention's case has decodes, a token with drafts and prefills. The matmuls' have a decode and two prefills.
"""

import numpy as np
import pytest

from intarsia.model.quantization import read_quantization
from intarsia.ops.checks import attention_check, experts_check, recurrent_check, scaled_check
from intarsia.ops.dtypes import FP8
from intarsia.ops.registry import choose_experts, choose_recurrent, has_scaled_kernel
from tests.support.device import HEADS, attention_or_skip, attention_shape, kernel_backends, slow
from tests.support.shapes import QUANTIZED

# Key size, value size, and whether it has the delta rule.
RECURRENCES = {
    "delta-net": (128, 128, True),
    "mamba2": (128, 64, False),
    "mamba2 with heads of 80": (128, 80, False),
    "mamba2 with states of 256": (256, 64, False),
}


@pytest.fixture(scope="module", params=kernel_backends())
def backend(request):
    """Its scope puts all tests of the default back end first."""
    return request.param


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        ("smollm", "bfloat16"),
        *(slow(model, "bfloat16") for model in HEADS if model != "smollm"),
        slow("llama", "float16"),
        slow("llama", "float32"),
        slow("gemma2", "float32"),
    ],
)
def test_attention(backend, assert_within, model, dtype):
    if (backend, dtype) == ("pallas-tpu", "float16"):
        pytest.skip("a TPU's kernels cannot load float16")
    shape = attention_shape(model, backend, dtype)
    kernel = attention_or_skip(backend, dtype)
    assert_within(shape.tolerance(kernel), attention_check.largest_error, kernel, shape)


@pytest.mark.slow
def test_attention_on_an_fp8_cache(backend, assert_within):
    shape = attention_shape("llama", backend, "bfloat16")
    kernel = attention_or_skip(backend, FP8)
    assert_within(shape.tolerance(kernel), attention_check.largest_error, kernel, shape)


@pytest.mark.parametrize("weights", ["bfloat16", slow("float32"), slow("int8")])
def test_grouped_matmul(backend, assert_within, weights):
    if backend == "cpu":
        pytest.skip("its experts use the matmul kernel")
    is_int8 = weights == "int8"
    dtype = np.dtype("bfloat16" if is_int8 else weights)
    kernel = choose_experts(attention_or_skip(backend, dtype))
    assert kernel.name != "xla"
    assert_within(experts_check.TOLERANCE, experts_check.largest_error, kernel, dtype, is_int8)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fp8", "awq", "mxfp4", "nvfp4"])
def test_quantized_decode_and_prefill(backend, assert_within, method):
    kernel = choose_experts(attention_or_skip(backend, "bfloat16"))
    if not has_scaled_kernel(kernel):
        pytest.skip("this back end has no kernel for it")
    scheme = read_quantization({"quantization_config": QUANTIZED[method]}).expected
    assert_within(scaled_check.TOLERANCE, scaled_check.largest_error, kernel, np.dtype("bfloat16"), scheme)


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        ("mamba2", "bfloat16"),
        *(slow(layer, "bfloat16") for layer in RECURRENCES if layer != "mamba2"),
        slow("delta-net", "float32"),
        slow("mamba2", "float32"),
    ],
)
def test_recurrence(backend, assert_within, layer, dtype):
    kernel = choose_recurrent(attention_or_skip(backend, dtype), is_exact=dtype == "float32")
    assert kernel.name == backend
    tolerance = recurrent_check.tolerance(np.dtype(dtype))
    assert_within(tolerance, recurrent_check.largest_error, kernel, *RECURRENCES[layer])
