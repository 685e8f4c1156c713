from functools import partial

import jax
import numpy as np
import pytest
import torch
import transformers
from scipy.stats import chisquare

from intarsia.ops import sampling

sample = jax.jit(partial(sampling.sample, on_cpu=True))


def randomness(entries, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, index=None):
    values = (np.float32(temperature), np.int32(top_k), np.float32(top_p), np.float32(min_p))
    index = np.arange(entries) if index is None else index
    return sampling.Randomness(
        *(np.broadcast_to(v, entries) for v in values), np.full((entries, 2), 7, np.uint32), index
    )


def filtered(scores, top_k=0, top_p=1.0, min_p=0.0):
    scores = transformers.MinPLogitsWarper(min_p)(None, torch.tensor(scores, dtype=torch.float64)[None])
    scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return transformers.TopPLogitsWarper(top_p)(None, scores)[0]


@pytest.mark.parametrize("on_cpu", [True, False])
def test_each_entry_keeps_the_tokens_that_transformers_keeps(on_cpu):
    random = np.random.default_rng(0)
    scores = random.normal(0, 3, (200, 500)).astype(np.float32)
    scores[:, ::7] = -np.inf
    scores -= scores.max(1, keepdims=True)
    options = {
        "top_k": random.choice([0, 1, 5, 100, 499], 200),
        "top_p": random.choice([1, 1e-9, 0.3, 0.9, 0.99], 200),
        "min_p": random.choice([0, 0, 0.001, 0.1, 1], 200),
    }
    kept = np.isfinite(jax.jit(partial(sampling.truncate, on_cpu=on_cpu))(scores, randomness(200, **options)))
    for entry in range(200):
        expected = filtered(scores[entry], **{name: values[entry].item() for name, values in options.items()})
        np.testing.assert_array_equal(kept[entry], expected.isfinite())


@pytest.mark.parametrize("options", [{}, {"top_k": 40}, {"top_p": 0.6, "min_p": 0.02}])
def test_draws_follow_the_distribution(options):
    logits, draws = np.random.default_rng(1).normal(0, 0.6, 600).astype(np.float32), 40_000
    tokens = sample(np.tile(logits, (draws, 1)), randomness(draws, 0.8, **options))
    counts, chances = np.bincount(tokens, minlength=600), filtered(logits / 0.8, **options).softmax(0).numpy()
    assert counts[chances == 0].sum() == 0
    assert chisquare(counts[chances > 0], draws * chances[chances > 0]).pvalue > 1e-3


def test_greedy_entries_take_the_first_of_equals_among_random_entries():
    logits = np.tile(np.float32([0, 2, 2, 1]), (64, 1))
    tokens = np.asarray(sample(logits, randomness(64, np.tile([0, 1], 32), top_p=0.99)))
    assert set(tokens[::2]) == {1}
    assert len(set(tokens[1::2])) > 1


def test_greedy_entries_never_reach_the_top_p_search(monkeypatch):
    searches, search = [], sampling._last_rank

    def counted(*arguments):
        jax.debug.callback(lambda: searches.append(1))
        return search(*arguments)

    monkeypatch.setattr(sampling, "_last_rank", counted)
    sample, logits = jax.jit(lambda *arguments: sampling.sample(*arguments, True)), np.ones((2, 10), np.float32)
    for temperatures, top_ps, expected in [([0, 0], [0.5, 0.5], 0), ([0, 1], [0.5, 1], 0), ([0, 1], [1, 0.5], 1)]:
        sample(logits, randomness(2, temperatures, top_p=top_ps)).block_until_ready()
        jax.effects_barrier()
        assert len(searches) == expected


@pytest.mark.parametrize("top", [1, 20, 100])
def test_the_best_ids_come_in_order_and_ties_go_to_the_lower_id(top):
    logits = np.random.default_rng(2).normal(size=(4, 3001)).astype(np.float32)
    logits[1] = logits[1].round()
    logits[2, -top:] += 10  # all in the last blocks, of which one is padded
    logits[3, 5:] = -np.inf
    ids = np.zeros((4, 1), np.int32)
    _, best, _ = jax.jit(sampling.logprobs, static_argnums=3)(logits, ids[:, 0], ids, top)
    np.testing.assert_array_equal(best, np.argsort(-logits, 1, kind="stable")[:, :top])
