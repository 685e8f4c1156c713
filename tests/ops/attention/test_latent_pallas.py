"""Latent attention on the Pallas kernels, interpreted, against dense attention in float64."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from intarsia.ops.attention import gpu_plan
from intarsia.ops.attention.contract import NO_WINDOW, AttentionCall, RaggedBatch
from intarsia.ops.attention.xla import XlaAttention
from intarsia.ops.checks.attention_check import AttentionShape, largest_error
from tests.ops.attention.test_attention import check_steps, dense
from tests.support.backends import GPU_BACKENDS, checking_interpreter, make_attention

PALLAS = [*GPU_BACKENDS, "pallas-tpu"]
DEEPSEEK_HALF = 288


@pytest.fixture(autouse=True)
def few_splits(monkeypatch):
    """Idle splits are slow to interpret, and each group of heads has its own."""
    monkeypatch.setattr(gpu_plan, "_SPLITS_PER_STEP", 4)


def check_latent_steps(backend, heads, half, **options):
    check_steps(backend, heads, 1, half, tokens=24, steps=3, capacity=96, is_latent=True, **options)


@pytest.mark.parametrize(("name", "heads"), [("pallas-triton", 40), ("pallas-mosaic", 20), ("pallas-tpu", 20)])
def test_deepseeks_width_with_heads_that_fill_no_tile(capfd, name, heads):
    """Each GPU kernel cuts its heads into two groups."""
    check_latent_steps(make_attention(name, 32, "bfloat16"), heads, DEEPSEEK_HALF, dtype="bfloat16")
    assert capfd.readouterr().out == ""  # Mosaic's interpreter prints the races that it finds.


@pytest.mark.slow
@pytest.mark.parametrize("name", PALLAS)
def test_an_odd_width_on_an_fp8_cache_with_a_soft_cap_and_sinks(name):
    check_latent_steps(make_attention(name, 32, "float8_e4m3fn"), 3, 35, soft_cap=2.0, sinks=np.float32([-1, 0, 3]))


@pytest.mark.slow
def test_tpu_blocks_shorter_than_a_tile_of_the_cache_have_no_race_and_stay_in_bounds(capfd):
    check_latent_steps(make_attention("pallas-tpu", 32, interpreter=checking_interpreter()), 128, 13)
    assert capfd.readouterr().out == ""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "heads"), [("pallas-triton", 128), ("pallas-mosaic", 32), ("pallas-tpu", 128)])
def test_many_heads_at_a_context_of_several_splits(name, heads):
    """A decode and a token with a draft have long contexts, and a short prefill shares the step."""
    backend = make_attention(name, 64, "float32")
    random = np.random.default_rng(0)
    lengths, counts = np.int32([530, 257, 7]), np.int32([1, 2, 7])
    pages = 9
    latents = random.normal(size=(3, pages * 64, 1, 2 * DEEPSEEK_HALF)).astype(np.float32)

    spec = backend.cache_spec(1, 3 * pages, 1, DEEPSEEK_HALF)
    padding = spec.size // (3 * pages * 64 * 2) - DEEPSEEK_HALF
    cache = np.pad(latents.reshape(3, -1, 2, DEEPSEEK_HALF), [(0, 0), (0, 0), (0, 0), (0, padding)])
    cache[np.arange(pages * 64) >= (lengths - counts)[:, None]] = np.nan

    seqs = np.arange(3).repeat(counts)
    positions = np.concatenate([np.arange(end - count, end) for end, count in zip(lengths, counts, strict=True)])
    table = np.arange(3 * pages, dtype=np.int32).reshape(3, pages)
    batch = RaggedBatch(table, lengths, np.int32([0, *counts.cumsum()]), np.int32(positions))
    q = random.normal(size=(len(seqs), heads, 2 * DEEPSEEK_HALF)).astype(np.float32)
    k, v = np.split(latents[seqs, positions], 2, axis=2)
    call = AttentionCall(batch, 1 / 24, None, q, k, v, np.int32(0), np.int32(NO_WINDOW))

    out = np.asarray(jax.jit(backend.attend)(call, cache.reshape(spec.shape))[0])
    for seq, length in enumerate(lengths):
        own = seqs == seq
        context = latents[seq, :length]
        expected = dense(q[own], context, context, positions[own], NO_WINDOW, call.scale, None, None)
        np.testing.assert_allclose(out[own], expected, 0, 2e-5, equal_nan=False)


@pytest.mark.parametrize(("name", "width"), [("pallas-triton", 576), ("pallas-mosaic", 576), ("pallas-tpu", 640)])
def test_the_cache_holds_a_latent_once_in_the_fewest_tiles(name, width):
    assert make_attention(name, 16).cache_spec(1, 1, 1, DEEPSEEK_HALF).size == 16 * width


@pytest.mark.slow
@pytest.mark.parametrize(("name", "head_dim"), [("pallas-mosaic", 80), ("pallas-tpu", 160)])
def test_an_ordinary_key_and_value_that_share_a_tile_as_a_latents_halves_do(name, head_dim):
    check_steps(make_attention(name), 4, 1, head_dim, tokens=24, steps=3, capacity=96)


class WrongForLatents(XlaAttention):
    def attend(self, call, cache):
        if call.is_latent:
            call = replace(call, k=call.v, v=call.k)
        return super().attend(call, cache)


@pytest.mark.parametrize("is_latent", [True, False])
def test_the_start_up_check_tries_latents_if_the_shape_has_them(is_latent):
    kernel = WrongForLatents(16, np.dtype("float32"), on_cpu=True)
    shape = AttentionShape(3, 1, 8, np.dtype("float32"), is_latent=is_latent)
    error = jax.jit(partial(largest_error, kernel, shape))()
    assert (error > shape.tolerance(kernel)) == is_latent
