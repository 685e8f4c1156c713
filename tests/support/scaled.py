"""Random quantized matrices in each back end's format, and the values that they stand for."""

from dataclasses import replace

import numpy as np

from intarsia.ops import registry
from intarsia.ops.checks import scaled_check
from intarsia.ops.dtypes import FP4, FP8, INT4, POWER_OF_TWO
from intarsia.ops.quantization import Scheme
from tests.support.backends import AVX2, EMULATED, make_attention, make_matmul

SCHEMES = {
    "FP8": Scheme(FP8, 64, np.dtype("float32")),
    "int4": Scheme(INT4, 32, np.dtype("bfloat16")),
    "int4 with zero points": Scheme(INT4, 64, np.dtype("float16"), has_zero_points=True),
    "MXFP4": Scheme(FP4, 32, POWER_OF_TWO),
    "NVFP4": Scheme(FP4, 16, FP8, has_output_scales=True),
}
VALUES = {
    FP8: np.arange(256, dtype=np.uint8).view(FP8).astype(np.float64),
    INT4: np.arange(16.0),
    FP4: np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]),
}


def format_of(name, scheme, may_round=False):
    if name == EMULATED:
        return make_matmul(name).scaled_format(scheme, may_round)
    experts = registry.choose_experts(make_attention(name))
    matmul = registry.with_scaled_kernel(make_matmul(name if name in ("cpu", AVX2) else "xla"), experts)
    return matmul.scaled_format(scheme, may_round)


def stack_of(name, scheme, matrices, outputs, inputs, may_round=False):
    """The back end's grouped kernel, the leaf, and the values that it stands for."""
    experts = registry.choose_experts(make_attention(name))
    weight_format = format_of(name, scheme, may_round)
    random = np.random.default_rng(0)
    blocks = []
    values = []
    for _ in range(matrices):
        block = scaled_check.random_block(random, scheme, outputs, inputs)
        scales = (block.scales.astype(np.float32) * random.uniform(1, 1.9, block.scales.shape)).astype(
            scheme.scale_dtype
        )
        blocks.append(replace(block, scales=scales))
        zero_points = (
            block.zero_points if scheme.has_zero_points else np.full(scales.shape, 8 * (scheme.element == INT4))
        )
        group = np.arange(inputs) // scheme.group_size
        weights = (VALUES[scheme.element][block.codes] - zero_points[:, group]) * scales.astype(np.float64)[:, group]
        values.append(weights * block.output_scales[:, None] if scheme.has_output_scales else weights)
    arrays = [np.stack(one) for one in zip(*map(weight_format.pack, blocks), strict=True)]
    specs = weight_format.specs((outputs, inputs))
    assert [(one.shape[1:], one.dtype) for one in arrays] == [(one.shape, one.dtype) for one in specs]
    return experts, weight_format.leaf(arrays, (outputs, inputs)), np.stack(values)


def normal(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, 0, 3e-6 * np.nanmax(np.abs(expected)), equal_nan=True)
