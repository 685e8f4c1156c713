"""The ways in which a GPU multiplies by a matrix at each count of tokens, interpreted and compared with float64."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Spec

from intarsia.ops import registry
from intarsia.ops.checks import experts_check, scaled_check
from intarsia.ops.experts.gpu_tiles import wants_large_tiles
from intarsia.ops.experts.xla import XlaExperts
from intarsia.ops.matmul import scaled
from intarsia.ops.matmul.linear import at_layer, linear
from intarsia.ops.matmul.output_scales import OutputScaledMatrix
from tests.support.backends import GPU_BACKENDS, make_attention
from tests.support.scaled import SCHEMES, assert_close, normal, stack_of

BFLOAT16 = np.dtype("bfloat16")


def project(x, matrix):
    """Traces anew at each call, since tests change the constants."""
    return jax.jit(lambda x, matrix: linear(x, at_layer(matrix, np.int32(1))))(x, matrix)


class NoKernel(XlaExperts):
    def multiply(self, x, stack, first, group_sizes):
        raise AssertionError("The matrix should have been widened.")


def with_fields(matrix, **fields):
    """Changes a `ScaledMatrix`, which for NVFP4 lies inside another."""
    if isinstance(matrix, OutputScaledMatrix):
        return replace(matrix, unscaled=replace(matrix.unscaled, **fields))
    return replace(matrix, **fields)


@pytest.mark.parametrize(
    ("scheme", "pieces"), [("FP8", 5), ("int4 with zero points", 3), ("int4", 1), ("MXFP4", 3), ("NVFP4", 1)]
)
def test_a_prefill_widens_a_matrix_piece_by_piece(monkeypatch, scheme, pieces):
    _, matrix, values = stack_of("xla", SCHEMES[scheme], 2, 603, 128)
    matrix = with_fields(matrix, kernel=NoKernel())
    if pieces > 1:
        monkeypatch.setattr(scaled, "MAX_WIDE_BYTES", 1)
    x = normal(scaled.MAX_KERNEL_TOKENS + 1, 128)
    assert str(jax.make_jaxpr(project)(x, matrix)).count("dot_general") == pieces
    assert_close(project(x, matrix), x @ values[1].T)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_one_token_needs_no_kernel_and_no_matmul(scheme):
    _, matrix, values = stack_of("xla", SCHEMES[scheme], 2, 139, 128)
    matrix = with_fields(matrix, on_cpu=False)
    x = normal(1, 128)
    assert "dot_general" not in str(jax.make_jaxpr(project)(x, matrix))
    assert_close(project(x, matrix), x @ values[1].T)


@pytest.mark.parametrize("sizes", [(131, 0, 150), (260,), (0, 0, 0)], ids=str)
@pytest.mark.parametrize("kind", ["FP8", pytest.param("int4 with zero points", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_large_tiles_of_quantized_experts(name, kind, sizes):
    """A shard of whole experts may have just one of them, and no pair for any."""
    outputs = 256 if name == "pallas-mosaic" else 139
    kernel, stack, values = stack_of(name, SCHEMES[kind], 4, outputs, 128)
    x = normal(300, 128).astype(BFLOAT16)
    assert wants_large_tiles(x, len(sizes))
    live = sum(sizes)
    x[live:] = np.nan
    ours = jax.jit(kernel.multiply)(x, stack, np.int32(1), np.array(sizes, np.int32))
    assert ours.shape == (300, outputs)
    if name == "pallas-mosaic":  # it scales the weights, and Triton the products
        values = values.astype(np.float32).astype(BFLOAT16).astype(np.float64)
    if live:
        assert_close(ours[:live], np.einsum("toi,ti->to", values[1 + np.repeat(range(len(sizes)), sizes)], x[:live]))


@pytest.mark.parametrize(
    ("scheme", "group_size", "outputs", "takers"),
    [
        (None, None, 64, GPU_BACKENDS),
        (None, None, 72, ["pallas-triton"]),
        ("FP8", 32, 96, GPU_BACKENDS),
        ("int4", 32, 96, ["pallas-triton"]),
        ("int4", 16, 128, GPU_BACKENDS),
        ("int4", 8, 128, []),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_a_kernel_says_which_stacks_it_leaves_to_xla(name, scheme, group_size, outputs, takers):
    kernel = registry.choose_experts(make_attention(name))
    stack = Spec((2, outputs, 64), BFLOAT16)
    if scheme:
        _, packed, _ = stack_of("xla", replace(SCHEMES[scheme], group_size=group_size), 2, outputs, 64)
        stack = jax.eval_shape(lambda: packed)
    program = jax.make_jaxpr(kernel.multiply)(Spec((16, 64), BFLOAT16), stack, 0, Spec((2,), np.int32))
    has_xlas_loop = any(step.primitive.name == "while" for step in program.eqns)
    assert kernel.takes(stack, BFLOAT16) == (name in takers) == (not has_xlas_loop)


@pytest.mark.parametrize("name", [*GPU_BACKENDS, "pallas-tpu"])
def test_every_kernel_takes_nvfp4_until_shards_divide_its_groups_too_finely(name):
    for group_size, is_taken in [(16, True), (4, False)]:
        kernel, stack, _ = stack_of(name, replace(SCHEMES["NVFP4"], group_size=group_size), 1, 64, 64)
        assert kernel.takes(stack, BFLOAT16) == is_taken


class WrongInLargeTiles(XlaExperts):
    def multiply(self, x, stack, first, group_sizes):
        return super().multiply(x, stack, first - wants_large_tiles(x, len(group_sizes)), group_sizes)


@pytest.mark.slow
def test_the_start_up_checks_reach_large_tiles():
    assert jax.jit(lambda: experts_check.largest_error(WrongInLargeTiles(), BFLOAT16))() > 1
    assert jax.jit(lambda: scaled_check.largest_error(WrongInLargeTiles(), BFLOAT16, SCHEMES["FP8"]))() > 0.1


@pytest.mark.slow
def test_the_start_up_check_reaches_the_widened_matrix(monkeypatch):
    def error():
        return jax.jit(lambda: scaled_check.largest_error(XlaExperts(), BFLOAT16, SCHEMES["int4"], False))()

    assert error() <= scaled_check.TOLERANCE
    right = scaled.ScaledMatrix._multiply_widened
    monkeypatch.setattr(scaled.ScaledMatrix, "_multiply_widened", lambda *arguments: right(*arguments)[:, ::-1])
    assert error() > 0.1


@pytest.mark.slow
def test_the_check_finds_its_experts_at_the_end_of_a_long_stack():
    assert (
        jax.jit(lambda: experts_check.largest_error(XlaExperts(), BFLOAT16, True, stack_bytes=2**22))()
        <= experts_check.TOLERANCE
    )
