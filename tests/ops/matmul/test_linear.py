import jax
import numpy as np
import pytest

from intarsia.ops.matmul.formats import quantize_int8
from intarsia.ops.matmul.kernel import XlaMatmul
from intarsia.ops.matmul.linear import at_layer, linear, take_rows
from tests.support.backends import AVX2, BACKENDS, WITH_EMULATED_DOTS, make_matmul, stacked

NATIVE = ["cpu", AVX2]
EACH_WITH_INT8 = [
    *((name, dtype) for name in BACKENDS for dtype in ("bfloat16", "float16", "int8")),
    pytest.param(*WITH_EMULATED_DOTS.values, "int8", marks=WITH_EMULATED_DOTS.marks),
]


@jax.jit
def project(x, matrix, live):
    return linear(x, at_layer(matrix, np.int32(1)), live=live)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def has_byte_dots(kernel):
    """With them, a panel's depth is padded to four."""
    return kernel.library.panel_bytes(np.dtype("int8"), 1)[0] == 4 * kernel.library.panel_width


@pytest.mark.parametrize(("name", "dtype"), [*EACH_WITH_INT8, *((name, "float32") for name in BACKENDS)])
def test_matches_float64_for_every_count_of_live_tokens(name, dtype):
    x = normal(200, 77, seed=1)
    matrix, values = stacked(make_matmul(name), normal(2, 203, 77), dtype)
    for live in [*range(14), 132, 133, 200]:
        np.testing.assert_allclose(project(x, matrix, np.int32(live))[:live], x[:live] @ values[1].T, 0, 3e-5)


@pytest.mark.parametrize("outputs", [33, 1100])
@pytest.mark.parametrize("name", NATIVE)
def test_panels_that_are_read_side_by_side_land_in_their_own_columns(name, outputs):
    x = normal(16, 132, seed=1)  # Lines whose length is a multiple of four are read where they lie.
    matrix, values = stacked(make_matmul(name), normal(2, outputs, 132), "bfloat16")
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


@pytest.mark.parametrize("name", [*NATIVE, WITH_EMULATED_DOTS])
def test_int8_rounds_its_input_by_at_most_half_a_step(name):
    x = normal(20, 77, seed=1) * np.logspace(-20, 20, 20, dtype=np.float32)[:, None]
    x[3] = 0
    matrix, values = stacked(make_matmul(name), normal(2, 203, 77), "int8", may_round=True)
    half_step = np.abs(x).max(1, keepdims=True) / 32767 / 2
    if has_byte_dots(make_matmul(name)):
        half_step = np.abs(x).mean(1, keepdims=True) / 32 / 2
    for live in (4, 20):
        error = np.abs(project(x, matrix, np.int32(live)) - x @ values[1].T)
        assert (error <= half_step * np.abs(values[1]).sum(1))[:live].all()


@pytest.mark.parametrize("inputs", [7, 576, 3101])
@pytest.mark.parametrize("name", ["cpu", WITH_EMULATED_DOTS])
def test_inputs_that_do_not_fit_a_byte_keep_their_value(name, inputs):
    kernel = make_matmul(name)
    if not has_byte_dots(kernel):
        pytest.skip("this processor does not round inputs to bytes")
    # Each token's integers have a mean magnitude of 32, so its scale is 1. Some tokens have large outliers.
    random = np.random.default_rng(1)
    shares = [random.dirichlet(np.full(inputs, evenness)) for evenness in np.geomspace(30, 0.01, 40)]
    magnitudes = np.stack([random.multinomial(32 * inputs, one) for one in shares])
    x = (magnitudes * random.choice([-1, 1], magnitudes.shape)).astype(np.float32)
    assert 127 < np.abs(x).max() < 32640

    matrix, values = stacked(kernel, normal(2, 130, inputs), "int8", may_round=True)
    expected = x[::-1] @ values[1].T
    for live in [*range(1, 9), 40]:
        error = np.abs(project(x[::-1], matrix, np.int32(live)) - expected)
        assert (error <= 2e-7 * np.abs(x[::-1]) @ np.abs(values[1].T))[:live].all()


@pytest.mark.parametrize("name", [*NATIVE, WITH_EMULATED_DOTS])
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
@pytest.mark.parametrize(("name", "dtype"), [case for case in EACH_WITH_INT8 if "xla" not in case])
def test_a_tokens_result_does_not_depend_on_its_batch(name, dtype, may_round):
    inputs = 3101  # several chunks, and an odd end
    matrix, _ = stacked(make_matmul(name), normal(2, 130, inputs), dtype, may_round)
    x = normal(150, inputs, seed=1)
    together = project(x, matrix, np.int32(150))
    for live in [*range(1, 10), 16, 17, 33]:
        np.testing.assert_array_equal(project(x[57:90], matrix, np.int32(live))[:live], together[57 : 57 + live])


@pytest.mark.parametrize(("name", "dtype"), EACH_WITH_INT8)
def test_rows_come_back_out_of_a_packed_matrix(name, dtype):
    ids = np.array([0, 69, 64, 31])
    weights = normal(70, 9)
    weight_format = make_matmul(name).format(np.dtype(dtype))
    rows = jax.jit(take_rows)(weight_format.leaf(weight_format.pack(weights), weights.shape), ids)
    integers, scales = quantize_int8(weights)
    expected = integers * scales[:, None] if dtype == "int8" else weights.astype(dtype)
    assert rows.dtype == expected.dtype
    np.testing.assert_array_equal(rows, expected[ids])
