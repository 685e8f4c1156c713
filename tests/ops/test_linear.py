import jax
import numpy as np
import pytest

from intarsia.ops import host
from intarsia.ops.matmul.linear import at_layer, linear, take_rows
from tests.support.backends import BACKENDS, make_matmul


def stacked(kernel, weights, may_round=False):
    packed = np.stack([kernel.pack(layer) for layer in weights])
    spec = kernel.packed_spec(*weights.shape[1:], weights.dtype)
    assert (packed.shape[1:], packed.dtype) == (spec.shape, spec.dtype)
    return kernel.matrix(packed, weights.shape[1:], weights.dtype, may_round)


@jax.jit
def project(x, matrix, live):
    return linear(x, at_layer(matrix, np.int32(1)), live=live)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int8"])
@pytest.mark.parametrize("name", BACKENDS)
def test_matches_float64_for_every_count_of_live_rows(name, dtype):
    random = np.random.default_rng(0)
    weights = random.normal(size=(2, 203, 77)).astype(dtype)
    x = random.normal(size=(200, 77)).astype(np.float32)
    matrix, expected = stacked(make_matmul(name), weights), x @ weights[1].astype(np.float64).T
    for live in [*range(14), 96, 97, 200]:
        np.testing.assert_allclose(project(x, matrix, np.int32(live))[:live], expected[:live], 0, 3e-5)


def test_a_product_that_may_round_is_exact_on_its_rounded_input():
    random = np.random.default_rng(0)
    weights, x = random.normal(size=(2, 203, 77)).astype("bfloat16"), random.normal(size=(200, 77)).astype(np.float32)
    fed = x.astype("bfloat16") if "avx512_bf16" in host.processor() else x
    expected, matrix = (
        fed.astype(np.float64) @ weights[1].astype(np.float64).T,
        stacked(make_matmul("cpu"), weights, True),
    )
    for live in [*range(8), 200]:
        np.testing.assert_allclose(project(x, matrix, np.int32(live))[:live], expected[:live], 0, 3e-5)


@pytest.mark.parametrize(("dtype", "may_round"), [("bfloat16", False), ("bfloat16", True), ("float16", False)])
@pytest.mark.parametrize("outputs", [130, 4100, 4200])  # a single row takes the panels of a wide matrix in pairs
def test_a_rows_result_does_not_depend_on_its_batch(outputs, dtype, may_round):
    random = np.random.default_rng(0)
    matrix = stacked(make_matmul("cpu"), random.normal(size=(2, outputs, 300)).astype(dtype), may_round)
    x = random.normal(size=(100, 300)).astype(np.float32)
    np.testing.assert_array_equal(project(x, matrix, np.int32(100))[57], project(x[57:58], matrix, np.int32(1))[0])


@pytest.mark.parametrize("name", BACKENDS)
def test_rows_come_back_out_of_a_packed_matrix(name):
    kernel, ids = make_matmul(name), np.array([0, 69, 64, 31])
    weights = np.random.default_rng(0).normal(size=(70, 9)).astype("bfloat16")
    matrix = kernel.matrix(kernel.pack(weights), weights.shape, weights.dtype)
    np.testing.assert_array_equal(jax.jit(take_rows)(matrix, ids), weights[ids])
