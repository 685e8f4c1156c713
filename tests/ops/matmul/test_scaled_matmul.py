"""Each back end's matmul on quantized weights, against float64."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from intarsia.ops import registry
from intarsia.ops.checks import scaled_check
from intarsia.ops.dtypes import FP4, FP8, widened
from intarsia.ops.experts.contract import Pairs, Routing, grouped_linear
from intarsia.ops.experts.xla import XlaExperts
from intarsia.ops.matmul.linear import at_layer, linear
from intarsia.ops.quantization import QuantizedBlock
from tests.support.backends import AVX2, GPU_BACKENDS, WITH_EMULATED_DOTS, make_attention, make_matmul
from tests.support.scaled import SCHEMES, VALUES, assert_close, format_of, normal, stack_of


@jax.jit
def project(x, matrix, live):
    return linear(x, at_layer(matrix, np.int32(1)), live=live)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", ["xla", "cpu", AVX2])
def test_every_count_of_live_tokens(name, scheme):
    _, matrix, values = stack_of(name, SCHEMES[scheme], 2, 203, 1600)  # which is unpacked in several chunks
    x = normal(70, 1600)
    for live in [*range(1, 9), 70]:
        assert_close(project(x, matrix, np.int32(live))[:live], x[:live] @ values[1].T)


@pytest.mark.parametrize("group_size", [2, 24, 1200])
@pytest.mark.parametrize("name", ["cpu", "pallas-triton"])
def test_groups_of_unusual_sizes(name, group_size):
    _, matrix, values = stack_of(name, replace(SCHEMES["int4 with zero points"], group_size=group_size), 2, 9, 1200)
    x = normal(7, 1200)
    assert_close(project(x, matrix, np.int32(7)), x @ values[1].T)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", ["cpu", *GPU_BACKENDS, "pallas-tpu"])
def test_experts_and_a_dense_layer(name, scheme):
    outputs = 128 if name == "pallas-mosaic" else 139  # Mosaic leaves odd sizes to XLA
    kernel, stack, values = stack_of(name, SCHEMES[scheme], 6, outputs, 128)

    @jax.jit
    def run(x, stack, routing):
        pairs = Pairs.of(routing, 3, np.int32(18))
        return pairs.combine(grouped_linear(kernel, x[pairs.token], stack, np.int32(3), pairs), routing.weights)

    x = normal(20, 128)
    assert_close(project(x[:1], stack, np.int32(1)), x[:1] @ values[1].T)
    x[18:] = x[3] = np.nan  # padding, and one request that has overflowed
    chosen = np.stack([np.zeros(20, np.int32), np.arange(20, dtype=np.int32) % 2 + 1], 1)
    expected = np.einsum("tkoi,ti->to", values[3 + chosen], x)
    expected[18:] = 0
    assert_close(run(x, stack, Routing(chosen, np.ones((20, 2), np.float32))), expected)


@pytest.mark.parametrize("scheme", ["int4 with zero points", "MXFP4", "NVFP4"])
def test_four_bits_round_their_input_to_16_bits(scheme):
    _, matrix, values = stack_of("cpu", SCHEMES[scheme], 2, 75, 128, may_round=True)
    x = normal(20, 128) * np.logspace(-20, 20, 20, dtype=np.float32)[:, None]
    half_step = np.abs(x).max(1, keepdims=True) / 32767 / 2
    for live in (2, 20):
        error = np.abs(project(x, matrix, np.int32(live)) - x @ values[1].T)
        assert (error <= half_step * np.abs(values[1]).sum(1))[:live].all()


@pytest.mark.parametrize("may_round", [False, True])
@pytest.mark.parametrize("name", ["cpu", WITH_EMULATED_DOTS])
def test_every_fp8_code_has_its_exact_value_in_every_place(name, may_round):
    scheme = SCHEMES["FP8"]
    codes = np.resize(np.flatnonzero(np.isfinite(VALUES[FP8])), (254, 64)).astype(np.uint8)
    weight_format = format_of(name, scheme, may_round)
    arrays = weight_format.pack(QuantizedBlock(scheme, codes, np.ones((254, 1), np.float32), None))
    matrix = weight_format.leaf([np.stack([one, one]) for one in arrays], codes.shape)
    for live in (1, 64):
        out = project(np.eye(64, dtype=np.float32), matrix, np.int32(live))
        np.testing.assert_array_equal(out[:live], VALUES[FP8][codes].T[:live])


@pytest.mark.parametrize("may_round", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_tokens_result_does_not_depend_on_its_batch(scheme, may_round):
    _, matrix, _ = stack_of("cpu", SCHEMES[scheme], 2, 70, 1600, may_round)
    x = normal(70, 1600)
    together = project(x, matrix, np.int32(70))
    for live in range(1, 9):
        np.testing.assert_array_equal(project(x[57:65], matrix, np.int32(live))[:live], together[57 : 57 + live])


@pytest.mark.parametrize("name", ["xla", "cpu", AVX2, *GPU_BACKENDS, "pallas-tpu"])
def test_nvfp4s_weights_are_exact_with_every_code_and_scale(name):
    """Each token picks out one weight. In bfloat16, a global scale that came before the product would round it."""
    scheme = SCHEMES["NVFP4"]
    codes = np.tile(np.arange(16, dtype=np.uint8), (64, 4))
    scales = np.resize(np.flatnonzero(np.isfinite(VALUES[FP8])), (64, 4)).astype(np.uint8)
    global_scales = normal(64)
    weight_format = format_of(name, scheme)
    arrays = weight_format.pack(QuantizedBlock(scheme, codes, scales.view(FP8), None, global_scales))
    x = np.eye(64, dtype="float32" if name in ("cpu", AVX2) else "bfloat16")
    ours = jax.jit(linear, static_argnames="dtype")(x, weight_format.leaf(arrays, codes.shape), dtype="float32")
    expected = VALUES[FP4][codes] * VALUES[FP8][scales].repeat(16, axis=1) * global_scales[:, None]
    np.testing.assert_array_equal(ours, expected.T.astype(np.float32))


@pytest.mark.parametrize(("group_size", "inputs"), [(48, 192), (16, 96)])
def test_mosaic_joins_narrow_groups_into_blocks(group_size, inputs):
    """A group of 48 lies across two blocks, and 96 inputs take blocks of 32."""
    scheme = replace(SCHEMES["int4 with zero points"], group_size=group_size)
    kernel, matrix, values = stack_of("pallas-mosaic", scheme, 2, 64, inputs)
    assert kernel.takes(matrix, np.dtype("float32"))
    x = normal(3, inputs)
    assert_close(project(x, matrix, np.int32(3)), x @ values[1].T)


@pytest.mark.parametrize("element", [FP8, FP4])
def test_a_chip_without_fp8_gets_every_finite_value(element):
    codes = np.flatnonzero(np.isfinite(VALUES[element])).astype(np.uint8)
    np.testing.assert_array_equal(widened(jax.numpy.asarray(codes), element, has_fp8=False), VALUES[element][codes])


class WrongMatrix(XlaExperts):
    def multiply(self, x, stack, first, group_sizes):
        return super().multiply(x, stack, 0 * first, group_sizes)


largest_error = jax.jit(scaled_check.largest_error, static_argnums=(0, 1, 2))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_the_start_up_check_passes_a_right_kernel(name, scheme):
    kernel = registry.choose_experts(make_attention(name))
    assert largest_error(kernel, np.dtype("bfloat16"), SCHEMES[scheme]) <= scaled_check.TOLERANCE


def test_the_start_up_check_fails_a_wrong_kernel():
    assert largest_error(WrongMatrix(), np.dtype("bfloat16"), SCHEMES["int4"]) > 0.1


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("name", ["xla", "cpu", AVX2])
def test_fp8s_subnormal_codes_count(name, tokens):
    """A checkpoint that was cast with no scale has many. Enough outputs give every thread some."""
    scheme = SCHEMES["FP8"]
    codes = np.random.default_rng(0).choice(np.r_[0:8, 128:136].astype(np.uint8), (1024, 64))
    weight_format = make_matmul(name).scaled_format(scheme, may_round=True)
    arrays = weight_format.pack(QuantizedBlock(scheme, codes, np.ones((1024, 1), np.float32), None))
    x = normal(tokens, 64).astype("bfloat16").astype(np.float32)  # No processor rounds these any further.
    assert_close(jax.jit(linear)(x, weight_format.leaf(arrays, codes.shape)), x @ VALUES[FP8][codes].T)
