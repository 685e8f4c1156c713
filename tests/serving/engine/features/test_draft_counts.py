"""The number of drafts, on made-up steps whose times and acceptance are known."""

import numpy as np
import pytest

from intarsia.serving.engine.features.spec_decode.draft_counts import DraftCounts

MOST = 7


def tokens_per_second(counts, batch_size, acceptance, cost_of_a_draft, steps=400, noise=0.1):
    """A step without drafts takes a second."""
    random = np.random.default_rng(0)
    slots = range(batch_size)
    tokens = seconds = 0
    for _ in range(steps):
        count = counts.choose(slots, batch_size, MOST)
        for slot in slots:
            accepted = int((random.random(count) < acceptance).cumprod().sum())
            tokens += 1 + accepted
            if count:
                counts.note_acceptance(slot, count, accepted)
        seconds += 1 + cost_of_a_draft * count
        counts.note_time(batch_size, count, (1 + cost_of_a_draft * count) * random.lognormal(0, noise))
    return tokens / batch_size / seconds


def best_rate(acceptance, cost_of_a_draft):
    counts = np.arange(MOST + 1)
    return ((acceptance**counts).cumsum() / (1 + cost_of_a_draft * counts)).max()


@pytest.mark.parametrize("batch_size", [1, 6])
@pytest.mark.parametrize("cost_of_a_draft", [0.02, 0.15, 0.4, 0.9])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.9])
def test_it_comes_near_the_best_count_and_loses_under_5_percent_to_none(batch_size, acceptance, cost_of_a_draft):
    rate = tokens_per_second(DraftCounts(8), batch_size, acceptance, cost_of_a_draft, steps=1000)
    assert rate > max(0.95, 0.9 * best_rate(acceptance, cost_of_a_draft))


def test_it_follows_a_change_of_the_batch_and_of_the_acceptance():
    counts = DraftCounts(8)
    for batch_size, acceptance, cost in [(1, 0.8, 0.1), (8, 0.8, 0.9), (1, 0, 0.1), (1, 0.8, 0.1)]:
        tokens_per_second(counts, batch_size, acceptance, cost)
        assert tokens_per_second(counts, batch_size, acceptance, cost) > 0.9 * best_rate(acceptance, cost)


def test_a_drafter_with_an_unlucky_start_goes_on_drafting():
    counts = DraftCounts(8)
    seconds = {0: 0.067, 1: 0.110, 2: 0.119}
    for count, accepted in [(2, 1), (2, 0), (1, 0), (1, 1)]:
        counts.note_acceptance(0, count, accepted)
        counts.note_time(1, count, seconds[count])

    chosen = []
    for _ in range(40):
        chosen.append(counts.choose([0], 1, 2))
        counts.note_time(1, chosen[-1], seconds[chosen[-1]])
    assert chosen.count(2) > 30
