import jax
import numpy as np
import pytest

from intarsia.ops.matmul.formats import quantize_int8
from intarsia.ops.matmul.kernel import XlaMatmul
from intarsia.ops.matmul.linear import at_layer, linear, take_rows
from tests.support.backends import AVX2, BACKENDS, make_matmul, stacked

NATIVE = ["cpu", AVX2]


@jax.jit
def project(x, matrix, live):
    return linear(x, at_layer(matrix, np.int32(1)), live=live)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int8"])
@pytest.mark.parametrize("name", BACKENDS)
def test_matches_float64_for_every_count_of_live_tokens(name, dtype):
    x = normal(200, 77, seed=1)
    matrix, values = stacked(make_matmul(name), normal(2, 203, 77), dtype)
    for live in [*range(14), 132, 133, 200]:
        np.testing.assert_allclose(project(x, matrix, np.int32(live))[:live], x[:live] @ values[1].T, 0, 3e-5)


@pytest.mark.parametrize("outputs", [33, 1100])
@pytest.mark.parametrize("name", NATIVE)
def test_panels_that_are_read_side_by_side_land_in_their_own_columns(name, outputs):
    x = normal(16, 130, seed=1)  # Lines of an even length are read where they lie.
    matrix, values = stacked(make_matmul(name), normal(2, outputs, 130), "bfloat16")
    for live in (1, 2, 4, 16):
        np.testing.assert_allclose(project(x, matrix, np.int32(live))[:live], x[:live] @ values[1].T, 0, 3e-5)


def test_without_a_fused_matmul_one_token_meets_int8_in_a_reduction():
    x = normal(1, 77, seed=1)
    matrix, values = stacked(XlaMatmul(on_cpu=False), normal(2, 203, 77), "int8")
    assert "dot_general" not in project.lower(x, matrix, np.int32(1)).as_text()
    np.testing.assert_allclose(project(x, matrix, np.int32(1)), x @ values[1].T, 0, 3e-5)


@pytest.mark.parametrize("inputs", [77, 2101])  # the second is unpacked in several chunks
def test_a_product_that_may_round_is_exact_on_its_rounded_input(inputs):
    kernel = make_matmul("cpu")
    x = normal(200, inputs, seed=1)
    matrix, values = stacked(kernel, normal(2, 203, inputs) * 77 / inputs, "bfloat16", may_round=True)
    expected = (x.astype("bfloat16") if kernel.has_bfloat16_dots else x).astype(np.float64) @ values[1].T
    for live in [*range(8), 200]:
        np.testing.assert_allclose(project(x, matrix, np.int32(live))[:live], expected[:live], 0, 3e-5)


@pytest.mark.parametrize("name", NATIVE)
def test_int8_rounds_its_input_to_16_bits(name):
    x = normal(20, 77, seed=1) * np.logspace(-20, 20, 20, dtype=np.float32)[:, None]
    x[3] = 0
    matrix, values = stacked(make_matmul(name), normal(2, 203, 77), "int8", may_round=True)
    half_step = np.abs(x).max(1, keepdims=True) / 32767 / 2
    for live in (4, 20):
        error = np.abs(project(x, matrix, np.int32(live)) - x @ values[1].T)
        assert (error <= half_step * np.abs(values[1]).sum(1))[:live].all()


@pytest.mark.parametrize("name", NATIVE)
def test_integer_sums_do_not_overflow_and_keep_what_is_not_finite(name):
    inputs = 20_000
    x = np.ones((6, inputs), np.float32)
    x[1] = -1
    x[2, 5] = np.nan
    x[3, -1] = np.inf
    matrix, _ = stacked(make_matmul(name), np.ones((2, 3, inputs), np.float32), "int8", may_round=True)
    out = np.asarray(project(x, matrix, np.int32(6)))
    np.testing.assert_allclose(out[[0, 1, 4], 0], [inputs, -inputs, inputs], 1e-3)
    assert not np.isfinite(out[2:4]).any()


@pytest.mark.parametrize("may_round", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])
@pytest.mark.parametrize("name", NATIVE)
def test_a_tokens_result_does_not_depend_on_its_batch(name, dtype, may_round):
    inputs = 3101  # several chunks, and an odd end
    matrix, _ = stacked(make_matmul(name), normal(2, 130, inputs), dtype, may_round)
    x = normal(150, inputs, seed=1)
    together = project(x, matrix, np.int32(150))
    for live in [*range(1, 10), 16, 17, 33]:
        np.testing.assert_array_equal(project(x[57:90], matrix, np.int32(live))[:live], together[57 : 57 + live])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])
@pytest.mark.parametrize("name", BACKENDS)
def test_rows_come_back_out_of_a_packed_matrix(name, dtype):
    ids = np.array([0, 69, 64, 31])
    weights = normal(70, 9)
    weight_format = make_matmul(name).format(np.dtype(dtype))
    rows = jax.jit(take_rows)(weight_format.leaf(weight_format.pack(weights), weights.shape), ids)
    integers, scales = quantize_int8(weights)
    expected = integers * scales[:, None] if dtype == "int8" else weights.astype(dtype)
    assert rows.dtype == expected.dtype
    np.testing.assert_array_equal(rows, expected[ids])
