"""The native kernels against float64, at sizes that are no whole vectors."""

import jax
import numpy as np
import pytest
import scipy.special

from intarsia.ops import registry
from intarsia.ops.experts.contract import Pairs, Routing
from intarsia.ops.tokenwise.xla import exact_gelu
from tests.support.backends import BACKENDS, make_attention

RANDOM = np.random.default_rng(0)


@pytest.fixture(params=BACKENDS)
def kernel(request):
    return registry.choose_tokenwise(make_attention(request.param))


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def test_norms_and_totals(kernel):
    x = normal(300, 3, 37)
    scale = normal(37)
    wide = x.astype(np.float64)
    unit = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 0.1)
    np.testing.assert_allclose(kernel.rms_norm(x, 0.1), unit, 1e-6)
    np.testing.assert_allclose(kernel.rms_norm(x, 0.1, scale), unit * scale, 1e-6)
    np.testing.assert_allclose(kernel.total(x), wide.sum(-1, keepdims=True), 0, 1e-5)


def test_combining_experts_reads_no_padding(kernel):
    routing = Routing(RANDOM.integers(0, 6, (9, 3)), normal(9, 3))
    pairs = Pairs.of(routing, experts=5, live=7)
    is_live = (routing.experts < 5) & (np.arange(9) < 7)[:, None]
    results = np.where(is_live[..., None], normal(9, 3, 37), np.nan)
    y = np.empty((27, 37), np.float32)
    y[np.asarray(pairs.place)] = results
    expected = np.nansum(results.astype(np.float64) * routing.weights[..., None], 1)
    np.testing.assert_allclose(kernel.combine(pairs, y, routing.weights), expected, 0, 1e-6)


@pytest.mark.parametrize("size", [1, 7, 256, 1003])
def test_argmax_takes_the_first_of_equals(kernel, size):
    scores = RANDOM.integers(-300, 0, (40, size)).astype(np.float32)
    scores[0] = -np.inf
    scores[1, -1] = 1
    np.testing.assert_array_equal(kernel.argmax(scores), scores.argmax(1))
    assert 0 <= kernel.argmax(np.full((1, size), np.nan, np.float32))[0] < size


def test_a_rope_over_part_of_each_head(kernel):
    x = normal(5, 3, 50)
    angles = normal(5, 19)
    turned = (x[..., :19] + 1j * x[..., 19:38]) * np.exp(1j * angles)[:, None]
    expected = np.concatenate([turned.real, turned.imag, x[..., 38:]], -1)
    np.testing.assert_allclose(kernel.rotate(x, np.stack([np.cos(angles), np.sin(angles)])), expected, 0, 2e-6)


@pytest.mark.parametrize(
    ("function", "share"),
    [
        (jax.nn.silu, scipy.special.expit),
        (jax.nn.gelu, lambda x: (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2),
        (exact_gelu, scipy.special.ndtr),
    ],
    ids=["silu", "tanh gelu", "gelu"],
)
def test_activations_from_tiny_to_huge(kernel, function, share):
    gate = np.float32([[0, np.nan, *np.logspace(-8, 12, 100), *-np.logspace(-8, 12, 100)]])
    up = normal(*gate.shape)
    expected = gate * share(gate.astype(np.float64))
    np.testing.assert_allclose(kernel.activate(function, gate), expected, 1e-6, 1e-6)
    np.testing.assert_allclose(kernel.activate_and_mul(function, np.hstack([gate, up])), expected * up, 1e-6, 2e-6)
