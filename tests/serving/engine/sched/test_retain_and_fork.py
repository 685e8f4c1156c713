"""Retained state, of which streams and beams are made, and how far their steps run ahead. On the fake device."""

import pytest

from intarsia.serving.engine.core import EngineCore
from intarsia.serving.engine.request.spans.latent import LatentRows
from tests.support.fake_device import FakeDevice, make_limits
from tests.support.fake_requests import as_piece, as_search, beam_search, make_request, prefilled, run

PROMPT = [1, 2, 3, 4, 5, 6]
both_kinds_of_model = pytest.mark.parametrize("has_state", [False, True])


def engine_of(**sizes):
    limits = make_limits(slots=6, pages=128, **sizes)
    return EngineCore(limits, FakeDevice(limits)), limits


def stops_at_third_token(has_state):
    """Returns a prompt, and the stop token that ends it after two others."""
    for first in range(7):
        *before, last = prefilled([first, *PROMPT], has_state=has_state).generate(3)
        if last not in before:
            return [first, *PROMPT], last
    raise AssertionError("every prompt repeats itself")


@both_kinds_of_model
def test_each_heir_goes_on_from_its_parent_and_computes_only_what_is_its_own(has_state):
    engine, limits = engine_of(has_state=has_state)
    [parent] = run(engine, as_piece(make_request(limits, PROMPT, max_tokens=1, cached=False)))
    endings = [[1], [LatentRows(2)], [3, 4]]
    parent.retained.heirs = len(endings)
    heirs = [as_piece(make_request(limits, PROMPT + ending, max_tokens=1, cached=False), parent) for ending in endings]
    run(engine, *heirs)
    assert engine.device.computed == len(PROMPT) + 1 + 2 + 2
    assert [heir.output_ids for heir in heirs] == [
        prefilled(PROMPT + ending, has_state=has_state).generate(1) for ending in endings
    ]
    assert parent.retained not in engine.manager.retained
    for heir in heirs:
        engine.manager.release(heir.retained)
    assert engine.manager.cache.usage == 0


@both_kinds_of_model
@pytest.mark.parametrize("ending", [[5], [LatentRows(1)]], ids=["a token", "a latent step"])
def test_a_piece_that_stops_leaves_the_state_before_its_stop_token(has_state, ending):
    engine, limits = engine_of(has_state=has_state)
    prompt, stop = stops_at_third_token(has_state)
    [first] = run(engine, as_piece(make_request(limits, prompt, max_tokens=9, stop_ids=[stop], cached=False)))
    # Where no recurrent state would be spoilt, the step that ran ahead has fed the stop token.
    assert engine.device.computed == len(prompt) + 2 + (not has_state)

    parts = [*prompt, *first.output_ids[:-1], *ending]
    [second] = run(engine, as_piece(make_request(limits, parts, cached=False), first))
    assert second.output_ids == prefilled(parts, has_state=has_state).generate(4)
    needs_lost_hidden_state = not has_state and ending != [5]
    assert second.cached_tokens == (0 if needs_lost_hidden_state else len(prompt) + 2)


@both_kinds_of_model
@pytest.mark.parametrize("kind", ["stream", "search"])
def test_other_requests_run_ahead_beside_it(has_state, kind):
    engine, limits = engine_of(has_state=has_state)
    request = make_request(limits, PROMPT, max_tokens=12, stop_ids=[0])
    special = [as_piece(request)] if kind == "stream" else as_search(request, 3)
    plain = make_request(limits, [2], max_tokens=30)
    for one in [*special, plain]:
        engine.add(one)
    for launched in range(1, 31):
        engine.step()
        assert len(plain.output_ids) == launched - 1  # The newest step has not been read.
    run(engine)
    alone = prefilled(PROMPT, has_state=has_state)
    expected = [alone.generate(12, [0])] if kind == "stream" else beam_search(alone, 3, 12, [0], len(PROMPT))
    assert [one.output_ids for one in special] == expected


def test_retained_state_gives_way_to_a_request_that_needs_its_slot():
    limits = make_limits(slots=1)
    engine = EngineCore(limits, FakeDevice(limits))
    [first] = run(engine, as_piece(make_request(limits, PROMPT, max_tokens=1)))
    run(engine, make_request(limits, [3]))
    [second] = run(engine, as_piece(make_request(limits, [*PROMPT, 1]), first))
    assert (second.cached_tokens, second.output_ids) == (4, prefilled([*PROMPT, 1]).generate(4))
