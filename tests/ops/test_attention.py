"""Each back end against dense attention in float64, with NaN wherever it must not look."""

from functools import partial

import jax
import numpy as np
import pytest

from intarsia.ops.backend import NO_WINDOW, RaggedBatch
from tests.support.backends import BACKENDS, make_backend

PAGES, TOKENS, SEQS = 700, 160, 5
CASES = {
    "plain": {"heads": 9, "kv_heads": 3, "dim": 64, "page": 16},
    "odd sizes": {"heads": 4, "kv_heads": 4, "dim": 20, "page": 5, "soft_cap": 2.0, "dtype": "bfloat16"},
    "wide": {"heads": 8, "kv_heads": 1, "dim": 96, "page": 48, "dtype": "float16"},
    "page of one": {"heads": 2, "kv_heads": 1, "dim": 256, "page": 1},
}


def dense(q, k, v, last_visible, window, scale, soft_cap):
    k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) * scale
    scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
    keys, positions = np.arange(len(k)), np.arange(len(k) - len(q), len(k))[:, None]
    weights = np.where((keys <= last_visible[:, None]) & (keys > positions - window), np.exp(scores), 0)
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


def check_steps(backend, heads, kv_heads, dim, soft_cap, seed):
    random, page = np.random.default_rng(seed), backend.page_size
    spec = backend.cache_spec(2, PAGES, kv_heads, dim)
    cache = np.full(spec.shape, np.nan, backend.cache_dtype).view(spec.dtype)
    capacity = min(PAGES // SEQS * page, 400)
    table = random.permutation(PAGES).reshape(SEQS, -1).astype(np.int32)
    keys, values = random.normal(size=(2, SEQS, capacity, kv_heads, dim)).astype(backend.cache_dtype).astype(np.float32)
    lengths = np.zeros(SEQS, np.int32)
    attend = jax.jit(partial(backend.attend, scale=dim**-0.5, soft_cap=soft_cap))

    for _ in range(12):
        counts = np.minimum(random.choice([0, 1, 1, 3, 33, 90], SEQS), capacity - lengths)
        starts = np.append(0, np.minimum(np.cumsum(counts), TOKENS)).astype(np.int32)
        lengths = lengths + np.diff(starts)
        window = np.int32(random.choice([NO_WINDOW, NO_WINDOW, 1, 7, 130]))
        q = np.full((TOKENS, heads, dim), np.nan, np.float32)
        k, v = np.full((2, TOKENS, kv_heads, dim), np.nan, np.float32)
        last_visible, expected = np.zeros(TOKENS, np.int32), np.zeros(q.shape)
        for seq, length in enumerate(lengths):
            own, first = slice(starts[seq], starts[seq + 1]), length - (starts[seq + 1] - starts[seq])
            q[own], k[own], v[own] = (
                random.normal(size=q[own].shape),
                keys[seq, first:length],
                values[seq, first:length],
            )
            last_visible[own] = np.arange(first, length)
            if length - first > 20:  # a span that attends in both directions
                last_visible[own][2:-3] = length - 4
            context = keys[seq, :length], values[seq, :length]
            expected[own] = dense(q[own], *context, last_visible[own], window, dim**-0.5, soft_cap)
        out, cache = attend(
            q, k, v, cache, np.int32(1), window, batch=RaggedBatch(table, lengths, starts, last_visible)
        )
        np.testing.assert_allclose(out, expected, 0, 2e-5, equal_nan=False)

    written = ~np.isnan(np.asarray(cache).view(backend.cache_dtype).astype(np.float32))
    assert (written[0].sum(), written[1].sum()) == (0, lengths.sum() * 2 * kv_heads * dim)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", BACKENDS)
def test_matches_dense_attention(name, case):
    shape = {"soft_cap": None, "dtype": "float32"} | CASES[case]
    backend = make_backend(name, shape.pop("page"), shape.pop("dtype"))
    check_steps(backend, **shape, seed=len(case))
