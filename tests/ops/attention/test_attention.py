"""Each back end against dense attention in float64, over seeded ragged steps, with NaN wherever it must not look."""

from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from intarsia.ops import registry
from intarsia.ops.attention import gpu_plan
from intarsia.ops.attention.contract import NO_WINDOW, AttentionCall, RaggedBatch
from tests.support.backends import AVX2, BACKENDS, GPU_BACKENDS, HAS_TRITON, checking_interpreter, make_attention

SEQS = 5


@pytest.fixture
def few_splits(name, monkeypatch):
    """Mosaic's interpreter is slow to start even an idle program, and short decodes leave most splits idle."""
    if name == "pallas-mosaic":
        monkeypatch.setattr(gpu_plan, "_SPLITS_PER_STEP", 8)


def dense(q, k, v, last_visible, window, scale, soft_cap, sinks):
    k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q.astype(np.float64), k) * scale
    scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
    keys, positions = np.arange(len(k)), np.arange(len(k) - len(q), len(k))[:, None]
    weights = np.where((keys <= last_visible[:, None]) & (keys > positions - window), np.exp(scores), 0)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(np.float64(sinks))[:, None, None])
    return np.einsum("hqk,khd->qhd", weights / total, v)


def check_steps(
    backend,
    heads,
    kv_heads,
    dim,
    soft_cap=None,
    dtype="float32",
    tokens=150,
    steps=12,
    capacity=400,
    sinks=None,
    is_latent=False,
):
    width = 2 * dim if is_latent else dim
    random, pages = np.random.default_rng(heads * dim), -(-capacity // backend.page_size)
    spec = backend.cache_spec(2, SEQS * pages + 1, kv_heads, dim)
    cache = np.full(spec.shape, np.nan, backend.cache_dtype).view(spec.dtype)
    table = 1 + random.permutation(SEQS * pages).reshape(SEQS, pages).astype(np.int32)
    keys, values = random.normal(size=(2, SEQS, capacity, kv_heads, dim)).astype(backend.cache_dtype)
    lengths, attend = np.zeros(SEQS, np.int32), jax.jit(backend.attend)
    # In bfloat16 the weights, and the output or the queries, are each rounded, by up to 2^-8 of values that reach 4.
    tolerance = 2e-5 if dtype == "float32" and not backend.rounds_float32 else 2 * 4 * 2**-8

    for _ in range(steps):
        counts = np.minimum(random.choice([0, 1, 1, 3, 33, 90], SEQS), capacity - lengths)
        starts = np.append(0, np.minimum(np.cumsum(counts), tokens)).astype(np.int32)
        lengths = lengths + np.diff(starts)
        window = np.int32(random.choice([NO_WINDOW, NO_WINDOW, 1, 7, 130]))
        q = np.full((tokens, heads, width), np.nan, dtype)
        k, v = np.full((2, tokens, kv_heads, dim), np.nan, dtype)
        last_visible, expected = np.zeros(tokens, np.int32), np.zeros(q.shape)
        for seq, length in enumerate(lengths):
            own, first = slice(starts[seq], starts[seq + 1]), length - (starts[seq + 1] - starts[seq])
            q[own] = random.normal(size=q[own].shape)
            k[own], v[own] = keys[seq, first:length], values[seq, first:length]
            last_visible[own] = np.arange(first, length)
            if length - first > 20:  # a span that attends in both directions
                last_visible[own][2:-3] = length - 4
            context = keys[seq, :length], values[seq, :length]
            if is_latent:
                context = [np.concatenate(context, axis=2)] * 2
            expected[own] = dense(q[own], *context, last_visible[own], window, width**-0.5, soft_cap, sinks)
        # Entries past a sequence's end name no page at all.
        page_starts = np.arange(pages) * backend.page_size
        live_table = np.where(page_starts < lengths[:, None], table, 10**6).astype(np.int32)
        # Pages behind the window have been given away. Page 0, which stays NaN, stands for their new content.
        first_visible = lengths - np.diff(starts) - window + 1
        live_table[page_starts + backend.page_size <= first_visible[:, None]] = 0
        batch = RaggedBatch(live_table, lengths, starts, last_visible)
        out, cache = attend(AttentionCall(batch, width**-0.5, soft_cap, q, k, v, np.int32(1), window, sinks), cache)
        assert out.dtype == q.dtype
        np.testing.assert_allclose(np.asarray(out, np.float64), expected, 0, tolerance, equal_nan=False)

    stored = np.asarray(cache).view(backend.cache_dtype).astype(np.float32)
    written = ~np.isnan(stored) & (stored != 0)
    nonzero = sum(np.count_nonzero(x[seq, :length]) for x in (keys, values) for seq, length in enumerate(lengths))
    assert (written[0].sum(), written[1].sum()) == (0, nonzero)
    for seq, length in enumerate(lengths):
        unpacked = backend.unpack(np.asarray(cache)[1, table[seq]], kv_heads, dim)
        for held, given in zip(unpacked, (keys, values), strict=True):
            assert (held.reshape(-1, kv_heads, dim).view(backend.cache_dtype)[:length] == given[seq, :length]).all()


@pytest.mark.parametrize(
    ("page", "cache", "shape"),
    [
        (16, "float32", (9, 3, 64)),
        (5, "bfloat16", (4, 4, 20, 2.0)),
        (48, "float16", (8, 1, 96)),
        (1, "float32", (2, 1, 256)),
        (16, "float8_e4m3fn", (6, 2, 40)),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", BACKENDS)
def test_cpu_and_xla(name, page, cache, shape):
    check_steps(make_attention(name, page, cache), *shape)


@pytest.mark.parametrize(
    ("page", "cache", "heads", "half"), [(16, "bfloat16", 16, 288), (5, "bfloat16", 3, 13), (48, "float32", 4, 20)]
)
@pytest.mark.parametrize("name", BACKENDS)
def test_latent_attention_on_cpu_and_xla(name, page, cache, heads, half):
    check_steps(make_attention(name, page, cache), heads, 1, half, steps=8, is_latent=True)


@pytest.mark.parametrize(("page", "dim"), [(16, 64), (5, 20), (48, 96)])
def test_bfloat16_dot_products_over_several_blocks_of_keys(page, dim):
    check_steps(make_attention("cpu", page, "bfloat16"), 6, 2, dim, steps=40, capacity=900)


@pytest.mark.parametrize(("page", "cache", "window"), [(16, "bfloat16", NO_WINDOW), (7, "float16", 300)])
@pytest.mark.parametrize("name", ["cpu", AVX2])
def test_the_cpu_kernel_gives_the_same_bits_in_any_chunks(name, page, cache, window):
    backend = make_attention(name, page, cache)
    attend = jax.jit(backend.attend)
    length = 700
    table = np.arange(-(-length // page), dtype=np.int32)[None]
    q, k, v = np.split(np.random.default_rng(0).normal(size=(length, 10, 40)).astype(np.float32), [6, 8], axis=1)

    def in_chunks_of(size):
        spec = backend.cache_spec(1, table.size, 2, 40)
        pages = np.full(spec.shape, np.nan, backend.cache_dtype).view(spec.dtype)
        for own in np.arange(length, dtype=np.int32).reshape(-1, size):
            batch = RaggedBatch(table, own[-1:] + 1, np.int32([0, size]), own)
            call = AttentionCall(batch, 0.3, None, q[own], k[own], v[own], np.int32(0), np.int32(window))
            out, pages = attend(call, pages)
            yield out

    whole, *others = (np.concatenate(list(in_chunks_of(size))) for size in (length, 1, 5, 100))
    assert np.isfinite(whole).all()
    for other in others:
        np.testing.assert_array_equal(other, whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "dtype", "shape", "options"),
    [
        (16, "float32", (9, 3, 64), {"block_queries": 32, "block_keys": 32}),
        (64, "bfloat16", (8, 2, 128, 2.0), {}),
        (48, "float32", (5, 5, 96, 2.0), {}),
        (32, "bfloat16", (2, 1, 256), {"block_queries": 16, "block_keys": 64}),
        (16, "float32", (7, 1, 20), {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["pallas-tpu", *GPU_BACKENDS])
@pytest.mark.usefixtures("few_splits")
def test_pallas_interpreted(name, page, dtype, shape, options):
    check_steps(make_attention(name, page, dtype, **options), *shape, dtype=dtype)


@pytest.mark.parametrize("name", ["pallas-tpu", *GPU_BACKENDS, "xla"])
@pytest.mark.usefixtures("few_splits")
def test_a_step_of_one_token(name):
    check_steps(make_attention(name), 4, 2, 64, tokens=1, steps=40)


@pytest.mark.parametrize("name", ["cpu", "xla", *GPU_BACKENDS, "pallas-tpu"])
@pytest.mark.usefixtures("few_splits")
def test_sinks(name):
    sinks = np.array([-90, 0, 2, 5, 7, 200], np.float32)
    long_decodes = {"steps": 50, "capacity": 1200} if name == "cpu" else {"steps": 4, "tokens": 40}
    check_steps(make_attention(name), 6, 2, 64, sinks=sinks, **long_decodes)


def checked_tpu(dma):
    return make_attention("pallas-tpu", block_queries=32, block_keys=32, interpreter=checking_interpreter(dma))


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "dma", "sinks"), [(64, "on_wait", np.float32([0, 1, 2, 3])), (128, "eager", None)])
def test_the_tpu_kernels_have_no_race_and_stay_in_bounds(capfd, dim, dma, sinks):
    check_steps(checked_tpu(dma), 4, 1, dim, tokens=70, steps=4, capacity=80, sinks=sinks)
    assert capfd.readouterr().out == ""


@pytest.mark.slow
def test_the_race_check_reports_a_kernel_that_does_not_wait_for_its_copies(capfd, monkeypatch):
    make_copy = pltpu.make_async_copy

    def never_awaited(*refs):
        return SimpleNamespace(start=make_copy(*refs).start, wait=lambda: None)

    monkeypatch.setattr(pltpu, "make_async_copy", never_awaited)
    # An eager copy arrives at once, so the output is still right and only the check can tell.
    try:
        check_steps(checked_tpu("eager"), 4, 1, 128, tokens=16, steps=1, capacity=80)
    except jax.errors.JaxRuntimeError as error:  # newer versions of jax stop at the first race
        pltpu.reset_tpu_interpret_mode_state()
        assert "RACE DETECTED" in str(error)
    else:
        report = capfd.readouterr().out
        assert "RACE DETECTED" in report and "non-zero count" in report


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("pallas-tpu", {"page_size": 8}, "block_size"),
        ("pallas-tpu", {"block_keys": 24}, "attention_block_keys"),
        ("pallas-triton", {"block_keys": 48}, "attention_block_keys"),
        ("pallas-mosaic", {"block_keys": 48}, "attention_block_keys"),
        ("cpu", {"block_queries": 8}, "attention_block_queries"),
        ("pallas-tpu", {"platform": "gpu"}, "cannot run on a gpu"),
    ],
)
def test_sizes_that_cannot_work_are_refused(name, options, named):
    with pytest.raises(ValueError, match=named):
        make_attention(name, **options)


@pytest.mark.parametrize(
    ("version", "asked", "page", "chosen"),
    [
        ((0, 12, 2), "auto", 16, "pallas-mosaic"),
        ((0, 12, 2), "pallas-gpu", 16, "pallas-mosaic"),
        ((0, 12, 2), "pallas-gpu", 4, "xla"),  # Triton took pages of any size
        ((0, 12, 2), "pallas-mosaic", 4, "block_size to be a multiple of 8"),
        ((0, 12, 2), "pallas-triton", 16, "needs a jax below 0.12.2"),
        ((0, 10, 2), "pallas-mosaic", 16, "needs jax 0.11.2 or newer"),
        pytest.param(
            (0, 12, 1), "pallas-gpu", 16, "pallas-triton", marks=pytest.mark.skipif(not HAS_TRITON, reason="no Triton")
        ),
    ],
    ids=str,
)
def test_a_gpu_gets_triton_where_jax_has_it_and_else_mosaic(monkeypatch, caplog, version, asked, page, chosen):
    choose = partial(registry.choose_attention, asked, "gpu", 8192, page, cache_dtype=np.dtype("float32"))
    monkeypatch.setattr(jax, "__version_info__", version)
    if " " in chosen:
        with pytest.raises(ValueError, match=chosen):
            choose()
    else:
        assert choose().name == chosen
    assert ("SLOWER" in caplog.text) == (chosen == "xla")


@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_a_decode_of_many_splits_beside_a_short_one(name):
    backend, random = make_attention(name, page_size=64), np.random.default_rng(0)
    lengths = np.int32([2400, 3])  # 19 splits, which is more than merge at once, and one
    keys, values = random.normal(size=(2, 2, 38 * 64, 1, 64)).astype(np.float32)
    q = random.normal(size=(2, 2, 64)).astype(np.float32)
    spec = backend.cache_spec(1, 2 * 38, 1, 64)
    cache = np.stack([keys, values], 2).reshape(spec.shape)
    batch = RaggedBatch(np.arange(2 * 38, dtype=np.int32).reshape(2, 38), lengths, np.int32([0, 1, 2]), lengths - 1)
    new = keys[[0, 1], lengths - 1], values[[0, 1], lengths - 1]
    out, _ = jax.jit(backend.attend)(AttentionCall(batch, 0.5, None, q, *new, np.int32(0), np.int32(NO_WINDOW)), cache)
    for seq, length in enumerate(lengths):
        context = keys[seq, :length], values[seq, :length]
        expected = dense(q[seq, None], *context, lengths[seq, None] - 1, NO_WINDOW, 0.5, None, None)
        np.testing.assert_allclose(out[seq, None], expected, 0, 2e-5)


@pytest.mark.parametrize(
    ("heads", "window"), [(3, NO_WINDOW), pytest.param(8, 257, marks=pytest.mark.slow)], ids=["full", "window"]
)
@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_drafts_whose_keys_are_split(capfd, name, heads, window):
    """The first chunk crosses into a new split, of which its first token sees nothing. With the window, its second
    token sees nothing of the first block. A decode, a prefill and a chunk at a short context share the step."""
    backend, random = make_attention(name, page_size=64, block_keys=128), np.random.default_rng(0)
    lengths, counts = np.int32([518, 300, 40, 20, 270]), np.int32([7, 1, 30, 3, 2])
    starts = np.append(0, counts.cumsum()).astype(np.int32)
    keys, values = random.normal(size=(2, 5, 9 * 64, 1, 64)).astype(np.float32)
    seqs = np.arange(5).repeat(counts)
    positions = np.concatenate([np.arange(end - count, end) for end, count in zip(lengths, counts, strict=True)])
    cache = np.stack([keys, values], 2)
    cache[np.arange(9 * 64) >= (lengths - counts)[:, None]] = np.nan
    cache = cache.reshape(backend.cache_spec(1, 5 * 9, 1, 64).shape)
    batch = RaggedBatch(np.arange(5 * 9, dtype=np.int32).reshape(5, 9), lengths, starts, np.int32(positions))
    q = random.normal(size=(len(seqs), heads, 64)).astype(np.float32)
    new = keys[seqs, positions], values[seqs, positions]
    call = AttentionCall(batch, 0.2, None, q, *new, np.int32(0), np.int32(window))

    is_split = jax.jit(backend.plan, static_argnums=2)(batch, call.window, call.head_shape).is_split
    assert is_split[starts[:-1]].tolist() == [True, True, False, False, True]
    out, _ = jax.jit(backend.attend)(call, cache)
    for seq, length in enumerate(lengths):
        own = slice(starts[seq], starts[seq + 1])
        expected = dense(q[own], keys[seq, :length], values[seq, :length], positions[own], window, 0.2, None, None)
        np.testing.assert_allclose(out[own], expected, 0, 2e-5, equal_nan=False)
    assert capfd.readouterr().out == ""  # Mosaic's interpreter prints the races that it finds


@pytest.mark.parametrize("page", [16, 5])
def test_long_decodes_whose_keys_the_cpu_kernel_shares_out(page):
    check_steps(make_attention("cpu", page, "float16"), 4, 2, 24, steps=90, capacity=1700)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [*GPU_BACKENDS, "pallas-tpu"])
@pytest.mark.usefixtures("few_splits")
def test_pallas_kernels_on_an_fp8_cache(name, dtype):
    check_steps(make_attention(name, 32, "float8_e4m3fn"), 4, 2, 64, dtype=dtype, tokens=40, steps=3, capacity=100)


@pytest.mark.parametrize("name", [*BACKENDS, "pallas-triton", "pallas-tpu"])
def test_an_fp8_cache_rounds_to_the_nearest_and_saturates(name):
    """A token that sees only itself gets its own value back."""
    backend = make_attention(name, 32, "float8_e4m3fn")
    finite = np.arange(127, dtype=np.uint8).view(backend.cache_dtype).astype(np.float32)
    ties = (finite[1:] + finite[:-1]) / 2
    v = np.concatenate([finite, -ties, ties * 1.001, [460, 1e9, -1e9, 1e-9, -448]]).astype(np.float32).reshape(1, 6, 64)
    spec = backend.cache_spec(1, 1, 6, 64)
    batch = RaggedBatch(np.int32([[0]]), np.int32([1]), np.int32([0, 1]), np.int32([0]))
    call = AttentionCall(batch, 1.0, None, 0 * v, v, v, np.int32(0), np.int32(NO_WINDOW))
    out, _ = jax.jit(backend.attend)(call, np.zeros(spec.shape, spec.dtype))
    np.testing.assert_array_equal(out, v.clip(-448, 448).astype(backend.cache_dtype).astype(np.float32))
