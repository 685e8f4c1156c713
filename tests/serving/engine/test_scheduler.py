"""The host side of the engine against a fake device, over seeded random traffic."""

import gc
import random
import weakref
from collections import Counter

import numpy as np
import pytest

from intarsia import SamplingParams
from intarsia.serving.engine.loop import Engine
from intarsia.serving.engine.prompt import PageKeys, Prompt, Span
from intarsia.serving.engine.request import Request
from intarsia.serving.engine.rules import TokenRules
from tests.support.fake_device import POISON, VOCAB, FakeDevice, checksum, expected_tokens, fed_values, make_limits


def make_prompt(values, salt=None):
    """Values from 1000 up are rows; a run of them is one span."""
    values, spans = np.array(values), []
    edges = np.flatnonzero(np.diff(values >= 1000, prepend=False, append=False)).reshape(-1, 2)
    for start, end in edges.tolist():
        spans.append(Span(start, np.repeat(values[start:end, None] - 1000, 2, 1).astype(np.float32)))
    return Prompt(np.where(values < 1000, values, 0).astype(np.int32), values < 1000, tuple(spans), cache_salt=salt)


def make_request(limits, values, max_tokens=4, stop_ids=(), cached=True, salt=None, **params):
    prompt = make_prompt(values, salt)
    keys = PageKeys.of(prompt, limits.page_size) if cached else None
    params = SamplingParams(**params)
    return Request(prompt, params, TokenRules(params, VOCAB, stop_ids), max_tokens, page_keys=keys)


def run(engine, *requests):
    for request in requests:
        engine.add(request)
    while engine.has_work:
        engine.step()
    return requests


def assert_pages_conserved(scheduler):
    pool = scheduler.pool
    held = Counter(page for slot in scheduler.running.values() for page in scheduler.pages_of(slot))
    assert sorted([*held, *pool._free, *pool._idle]) == list(range(pool.size))
    assert pool._users == [held[page] for page in range(pool.size)]
    assert {page: key for key, page in pool._page_of.items()} == pool._key_of


def random_traffic(seed):
    draw = random.Random(seed)
    limits = make_limits(
        budget=draw.choice([1, 2, 5, 16, 64]),
        slots=draw.choice([1, 3, 8]),
        page_size=(page_size := draw.choice([1, 3, 4, 16])),
        pages=draw.choice([32, 48, 400]) // page_size,
    )
    engine = Engine(limits, FakeDevice(limits), run_ahead=draw.random() < 0.8)
    stems = [draw.choices([0, 1, 2, 1000, 1001], k=limits.max_model_len) for _ in range(3)]
    sent, rows, arrivals = [], [], 30
    for _ in range(20_000):
        while arrivals and draw.random() < 0.3:
            arrivals -= 1
            values = draw.choice(stems)[: draw.randrange(1, limits.max_model_len)]
            if sent and draw.random() < 0.3:  # a next turn, which may hit pages of generated tokens
                earlier, fed = draw.choice(sent)
                values = (fed + earlier.output_ids + [1])[: limits.max_model_len - 1]
            if draw.random() < 0.1:
                values[draw.randrange(len(values))] = POISON
            count, stop_ids = draw.randint(1, limits.max_model_len - len(values)), draw.choice([(), (), (3,)])
            request = make_request(
                limits, values, count, stop_ids, draw.random() < 0.9, prompt_logprobs=draw.choice([None, None, 0])
            )
            rows += [weakref.ref(span.rows) for span in request.prompt.spans]
            sent.append((request, fed_values(request.prompt)))
            engine.add(request)
        if sent and draw.random() < 0.03:
            engine.abort(draw.choice(sent)[0])
        if not arrivals and not engine.has_work:
            return engine, sent, rows
        engine.step()
        assert_pages_conserved(engine.scheduler)
    raise AssertionError("requests never finished")


@pytest.mark.parametrize(
    "first_seed", [0, 20, 40, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(60, 200, 20))]
)
def test_random_traffic_gives_each_request_its_solo_result(first_seed):
    preemptions = hits = 0
    for seed in range(first_seed, first_seed + 20):
        engine, sent, rows = random_traffic(seed)
        for request, fed in sent:
            expected = expected_tokens(fed, request.max_tokens, request.rules.stop_ids)
            if request.finish_reason == "abort":
                assert request.output_ids == expected[: len(request.output_ids)]
                continue
            if POISON in fed:
                assert (request.finish_reason, request.output_ids) == ("error", [])
                continue
            assert request.output_ids == expected, seed
            assert request.finish_reason == ("stop" if expected[-1] in request.rules.stop_ids else "length")
            if request.params.prompt_logprobs is not None:
                scores = {at: found[fed[at]].logprob for at, found in request.prompt_logprobs.items()}
                assert scores == {at: checksum(fed[:at]) for at in range(1, len(fed)) if fed[at] < VOCAB}
        assert engine.scheduler.pool.available == engine.scheduler.pool.size
        assert engine.counters.row_bytes == 0
        assert not any(held() is not None for held in rows)
        preemptions, hits = preemptions + engine.scheduler.preemptions, hits + engine.counters.cached_tokens
    assert preemptions > 0 and hits > 0


@pytest.fixture
def limits():
    return make_limits()


@pytest.fixture
def device(limits):
    return FakeDevice(limits)


@pytest.fixture
def engine(limits, device):
    return Engine(limits, device)


def test_the_next_backbone_is_launched_before_a_token_is_read(limits, device, engine):
    request = make_request(limits, [1, 2], max_tokens=3)
    request.streams, request.notify = (
        True,
        lambda: seen.append((len(request.output_ids), device.calls.count("forward"))),
    )
    seen = []
    run(engine, request)
    assert seen == [(1, 2), (2, 3), (3, 3)]


def test_decodes_go_on_while_a_long_prompt_is_prefilled(limits, engine):
    short, long = make_request(limits, [1], max_tokens=20), make_request(limits, [2] * 60)
    engine.add(short)
    engine.step()
    engine.add(long)
    for steps in range(1, 5):
        engine.step()
        assert (len(short.output_ids), long.output_ids) == (steps, [])


def test_samples_of_one_prompt_prefill_it_once(limits, device, engine):
    run(engine, *(make_request(limits, [1, 1000] * 20 + [2], max_tokens=1) for _ in range(4)))
    assert device.computed == 41 + 3


@pytest.mark.parametrize(
    ("values", "options", "cached"),
    [
        ([1000, 1001] * 4 + [1, 2] * 4 + [5], {}, 16),
        ([1000, 1001] * 4 + [1, 2] * 4, {}, 12),  # never the last position
        ([1000, 1001] * 3 + [1000, 1002] + [1, 2] * 4, {}, 4),
        ([0, 0] * 4 + [1, 2] * 4, {}, 0),  # the filler ids of rows are not those rows
        ([1000, 1001] * 4 + [1, 2] * 4, {"salt": "other"}, 0),
        ([1000, 1001] * 4 + [1, 2] * 4, {"prompt_logprobs": 0}, 4),  # the last row predicts the first id
    ],
)
def test_how_much_of_a_prompt_hits_the_cache(limits, engine, values, options, cached):
    run(engine, make_request(limits, [1000, 1001] * 4 + [1, 2] * 4))
    assert run(engine, make_request(limits, values, **options))[0].cached_tokens == cached


def test_a_next_turn_hits_the_pages_of_generated_tokens(limits, engine):
    [first] = run(engine, make_request(limits, [1, 1000, 1001], max_tokens=10))
    assert run(engine, make_request(limits, [1, 1000, 1001, *first.output_ids]))[0].cached_tokens == 12


def test_keys_do_not_depend_on_how_rows_are_cut_into_spans():
    whole = make_prompt([1, *range(1000, 1009)])
    [span] = whole.spans
    cut = Prompt(whole.ids, whole.has_id, (Span(1, span.rows[:2]), Span(3, span.rows[2:])))
    assert PageKeys.of(cut, 4).keys == PageKeys.of(whole, 4).keys != []


def test_rows_shared_by_samples_count_once_and_go_with_the_last(limits, engine):
    prompt = make_prompt([1000] * 5)
    requests, held = [Request(prompt, SamplingParams(), None, 4) for _ in range(2)], weakref.ref(prompt.spans[0].rows)
    del prompt
    for request in requests:
        engine.add(request)
    engine.abort(requests[0])
    assert engine.counters.row_bytes == 5 * 2 * 4
    engine.abort(requests[1])
    gc.collect()
    assert (engine.counters.row_bytes, held()) == (0, None)
