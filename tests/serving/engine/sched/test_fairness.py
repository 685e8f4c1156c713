"""Who goes first, and that no request keeps the others waiting. On the fake device."""

import threading

import pytest

from intarsia.serving.engine.core import EngineCore
from intarsia.serving.engine.features.masks import Grammar
from intarsia.serving.engine.request.spans.latent import LatentRows
from tests.support.fake_device import VOCAB, FakeDevice, make_limits
from tests.support.fake_requests import Tiles, as_piece, as_search, beam_search, make_request, prefilled, run


def engine_of(limits):
    return EngineCore(limits, FakeDevice(limits))


def order_of_ends(engine, requests):
    ended = []
    for place, request in enumerate(requests):
        request.notify = lambda place=place: ended.append(place)
    run(engine, *requests)
    return ended


def test_a_lower_priority_comes_first_and_equal_ones_keep_their_order():
    limits = make_limits(slots=1)
    requests = [make_request(limits, [1, 2], priority=priority) for priority in (0, 5, -1, 0, -1)]
    assert order_of_ends(engine_of(limits), requests) == [2, 4, 0, 3, 1]


def test_the_last_priority_is_preempted_even_if_it_is_older():
    limits = make_limits(pages=8, max_model_len=28)
    engine = engine_of(limits)
    older, urgent = (make_request(limits, [at], max_tokens=24, priority=-at) for at in (0, 1))
    engine.add(older)
    engine.step()
    engine.add(urgent)
    while not urgent.finish_reason:
        engine.step()
    assert engine.manager.counts["preemptions"] == 1 and not older.finish_reason
    run(engine)
    assert older.output_ids == prefilled([0]).generate(24)


def test_a_short_prompt_passes_long_ones():
    limits = make_limits(pages=64)
    engine = engine_of(limits)
    long = [make_request(limits, [at] * 60, max_tokens=1) for at in range(6)]
    for request in long:
        engine.add(request)
    engine.step()
    engine.add(short := make_request(limits, [6, 5], max_tokens=1))
    engine.step()
    engine.step()
    assert short.output_ids == prefilled([6, 5]).generate(1) and not any(one.output_ids for one in long)


def test_endless_short_prompts_do_not_starve_a_long_one():
    limits = make_limits(pages=64)
    engine = engine_of(limits)
    engine.add(long := make_request(limits, [1] * 60, max_tokens=1))
    for _ in range(8):
        for _ in range(4):
            engine.add(make_request(limits, [2, 3], max_tokens=1))
        engine.step()
    assert long.output_ids == prefilled([1] * 60).generate(1)


def test_others_pass_a_request_that_waits_for_an_adapters_slot_but_cannot_keep_it_waiting():
    limits = make_limits(adapter_slots=1)
    first = make_request(limits, [1], max_tokens=20, adapter_number=1)
    blocked = make_request(limits, [1], adapter_number=2)
    plain = make_request(limits, [1])
    as_first = make_request(limits, [1], max_tokens=40, adapter_number=1)
    assert order_of_ends(engine_of(limits), [first, blocked, plain, as_first]) == [2, 0, 1, 3]
    assert blocked.output_ids == prefilled([1], adapter_number=2).generate(4)


def test_requests_that_wait_for_an_adapters_slot_go_by_priority():
    limits = make_limits(adapter_slots=1)
    engine = engine_of(limits)
    others = [make_request(limits, [1], adapter_number=1 + at % 2, priority=9) for at in range(10)]
    for request in others:
        engine.add(request)
    engine.step()
    engine.add(urgent := make_request(limits, [1], adapter_number=3, priority=-5))
    while not urgent.finish_reason:
        engine.step()
    assert sum(bool(request.finish_reason) for request in others) == 1


class GatedGrammar(Grammar):
    def __init__(self):
        self.gate = threading.Event()

    def token_mask(self, output_ids):
        assert self.gate.wait(60)


@pytest.mark.parametrize("has_state", [False, True])
def test_a_request_whose_mask_is_late_sits_out_and_the_others_go_on(has_state):
    limits = make_limits(has_state=has_state)
    engine = engine_of(limits)
    late = make_request(limits, [1, 2], max_tokens=6, min_tokens=6, stop_ids=[VOCAB - 1])
    grammar = late.features[Grammar] = GatedGrammar()
    late.constraints.has_costly_mask = True
    other = make_request(limits, [3], max_tokens=10)
    engine.add(late)
    engine.add(other)
    for _ in range(11):
        engine.step()
    assert (len(other.output_ids), late.output_ids) == (10, [])
    grammar.gate.set()
    run(engine)
    assert late.output_ids == prefilled([1, 2], has_state=has_state).generate(6, [VOCAB - 1])


def test_one_step_admits_only_so_many_pages_worth_of_cached_prompts():
    limits = make_limits(budget=1024, slots=256, page_size=1, pages=2048, max_model_len=1024)
    engine = engine_of(limits)
    run(engine, make_request(limits, [1] * 1000, max_tokens=1))
    for _ in range(100):
        engine.add(make_request(limits, [1] * 1000, max_tokens=2))
    engine.step()
    assert 1 < len(engine.manager.running) < 10


@pytest.mark.parametrize("is_behind_a_search", [False, True])
def test_a_search_that_lacks_slots_keeps_nobody_from_the_free_ones(is_behind_a_search):
    limits = make_limits(slots=4, pages=64)
    engine = engine_of(limits)
    long = [make_request(limits, [1, 2], max_tokens=40)]
    if is_behind_a_search:
        long = as_search(long[0], 2)
    search = as_search(make_request(limits, [3, 4], max_tokens=2), 4)
    short = make_request(limits, [5], max_tokens=1)
    for request in [*long, *search, short]:
        engine.add(request)
    for _ in range(12):
        engine.step()
    assert short.finish_reason and not long[0].finish_reason
    run(engine)
    assert [one.output_ids for one in search] == beam_search(prefilled([3, 4]), 4, 2, (), 2)


def test_of_prefills_that_block_each_other_the_last_priority_gives_way():
    limits = make_limits(slots=2, pages=8, max_model_len=32)
    engine = engine_of(limits)
    # A stream's piece skips admission. These two take latent steps, and then each lacks the pages that the other has.
    firsts = run(engine, *(as_piece(make_request(limits, [at] * 3, max_tokens=1)) for at in (1, 2)))
    parts = [[at] * 3 + [LatentRows(9)] + [at] * 12 for at in (1, 2)]
    pieces = [as_piece(make_request(limits, parts[at], max_tokens=1, priority=-at), firsts[at]) for at in (0, 1)]
    assert order_of_ends(engine, pieces) == [1, 0]
    assert engine.manager.counts["preemptions"] == 1
    assert [piece.output_ids for piece in pieces] == [prefilled(one).generate(1) for one in parts]


def test_a_short_prompt_that_holds_the_encoder_cache_is_not_kept_waiting_by_the_long_one_that_it_passed():
    limits = make_limits(budget=32, pages=400, max_model_len=256, encoder_rows=9, encoder_budget=1)
    engine = engine_of(limits)
    long = make_request(limits, [1] * 70 + [Tiles([40, 50, 60]), 1], max_tokens=2)
    short = make_request(limits, [1, Tiles([30, 20])], max_tokens=2)
    for request in (make_request(limits, [2], max_tokens=200), long, short):
        engine.add(request)
        engine.step()
    for _ in range(12):
        engine.step()
    assert (long.finish_reason, short.finish_reason) == ("length", "length")


def test_an_abort_that_comes_before_its_request_does_nothing():
    limits = make_limits()
    engine = engine_of(limits)
    engine.abort(request := make_request(limits, [1]))
    run(engine, request)
    assert request.output_ids == prefilled([1]).generate(4) and not engine.manager.unfinished
