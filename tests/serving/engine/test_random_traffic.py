"""The host side of the engine against a fake device, over seeded random traffic that mixes every feature."""

import random
import weakref
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import pytest

from intarsia.serving.config.speculative import SpeculativeConfig
from intarsia.serving.engine.core import EngineCore
from intarsia.serving.engine.features.masks import TokenMasks
from intarsia.serving.engine.features.sessions import OnlyFed
from intarsia.serving.engine.request.hidden_states import HiddenStateCollector
from intarsia.serving.engine.request.logprobs import unpack
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.request.spans.latent import LatentRows
from intarsia.serving.engine.request.status import MOVES, RequestStatus
from tests.support.fake_device import POISON, ROW, FakeDevice, as_row, make_limits
from tests.support.fake_requests import (
    ENCODER_JOBS,
    Bidirectional,
    OnHost,
    Prefix,
    Tiles,
    as_fed,
    as_piece,
    as_search,
    beam_search,
    length_of,
    make_request,
    prefilled,
)
from tests.support.speculation import ngram_drafts

WINDOWS = [(None,), (None,), (5,), (1, None), (None, 8, 8), (3, 13)]
NGRAM = ngram_drafts(3, prompt_lookup_max=2)
DRAFTER = {"method": "mtp", "num_speculative_tokens_per_batch_size": [[1, 1, 5], [2, 3, 2], [4, 4, 0], [5, 8, 1]]}
RARE_NGRAM = ngram_drafts(3, prompt_lookup_min=2)  # The engine runs ahead between its drafts.
SPECULATIONS = [None, None, *map(SpeculativeConfig.of, [NGRAM, RARE_NGRAM, DRAFTER, DRAFTER])]
REQUESTS = 30
# Random traffic may miss these, which need a stream's piece or an outdated adapter. request/test_status.py makes them.
RARE_MOVES = {
    (RequestStatus.SUBMITTED, RequestStatus.FINISHED),
    (RequestStatus.PAUSED, RequestStatus.RUNNING),
    (RequestStatus.PAUSED, RequestStatus.WAITING_FOR_INPUT),
    (RequestStatus.WAITING_FOR_INPUT, RequestStatus.WAITING_FOR_INPUT),
    (RequestStatus.WAITING_FOR_INPUT, RequestStatus.RUNNING),
}
STEERINGS = [None] * 6 + [{None: 1}, {None: 2, 5: 3}, {2: 1, 9: 2, 20: 3}, {2: 1, 10: 2}]


class Sent(NamedTuple):
    request: Request
    parts: list
    adapter_number: int
    steering: dict | None
    beams: list
    forks: int  # This many pieces may go on from it.
    heirs: list  # These have.


def draw_limits(draw):
    limits = make_limits(
        budget=draw.choice([1, 2, 5, 16, 64]),
        slots=draw.choice([1, 3, 8]),
        page_size=draw.choice([1, 3, 4, 16]),
        max_model_len=draw.choice([32, 48, 64]),
        kv_windows=draw.choice(WINDOWS),
        speculation=draw.choice(SPECULATIONS),
        draft_block=draw.choice([1, 1, 7]),
        encoder_rows=draw.choice([9, 30]),
        encoder_budget=draw.choice([1, 8]),
        has_state=draw.random() < 0.5,
        state_snapshots=draw.choice([0, 1, 4, 40, 40]),
        adapter_slots=draw.choice([1, 2]),
        steering_rows=draw.choice([3, 20]),
    )
    # Often the smallest pool that start-up would accept.
    return replace(limits, pages=limits.pages_to_hold(limits.max_model_len) * draw.choice([1, 1, 2, 8]))


def draw_stem(draw, limits):
    """Prompts are beginnings of a few stems, so that they share pages."""
    tiles = [Tiles([20]), Tiles([30, 20]), Tiles([40, 50, 60])]
    bidirectional = Bidirectional([ROW + 2, ROW + 3, ROW + 4][: limits.token_budget])
    latents = [LatentRows(1), LatentRows(5), LatentRows(2, top_k=3)]
    parts = [0, 1, 2, ROW, ROW + 1, *tiles, OnHost([ROW + 5, ROW + 6]), bidirectional, *latents]
    weights = [8, 8, 8, 6, 6, 1, 1, 1, 2, 0 if limits.has_state else 2, *[draw.choice([0, 1])] * 3]
    return [1, *draw.choices(parts, weights, k=limits.max_model_len)]


def draw_request(draw, limits, stems, earlier, tenants):
    parts = draw.choice(stems)[: draw.randrange(1, limits.max_model_len // 2)]
    adapter_number = draw.choice([0, 0, 0, 1, 2, 3])
    steering = draw.choice(STEERINGS)
    if not limits.has_state and draw.random() < 0.2:
        parts = [Prefix(range(draw.choice([40, 41]), draw.choice([43, 48, 61]))), *parts]
    if earlier and draw.random() < 0.3:  # a next turn, which may hit pages of generated tokens
        request, parts, adapter_number, steering, *_ = draw.choice(earlier)
        parts = [*parts, *request.output_ids, 1]
    latent_steps = draw.choice([0, 0, 0, 1, 6])
    while length_of(parts) + latent_steps >= limits.max_model_len:
        parts.pop()
    if draw.random() < 0.1:
        parts[draw.randrange(isinstance(parts[0], Prefix), len(parts))] = POISON
    request = make_request(
        limits,
        parts,
        max_tokens=draw.randint(1, limits.max_model_len - length_of(parts) - latent_steps),
        stop_ids=draw.choice([(), (), (3,)]),
        cached=draw.random() < 0.9,
        adapter_number=adapter_number,
        steering=steering,
        tenant=draw.choice(tenants),
        priority=draw.choice([0, 0, 0, -1, 1]),
        min_tokens=draw.choice([0, 0, 1]),  # for a mask, which the fake device ignores
        latent_steps=latent_steps,
        prompt_logprobs=draw.choice([None, None, None, 0]),
        return_hidden_states=draw.choice([None] * 6 + ["all", "last"]),
    )
    kind = draw.random()
    if kind < 0.2 and not request.params.return_hidden_states and not request.constraints.has_mask:
        beams = as_search(replace(request, max_tokens=min(request.max_tokens, 9)), draw.choice([1, 2, 3]))
        return Sent(beams[0], parts, adapter_number, steering, beams, 0, [])
    if kind < 0.4 and not latent_steps:
        request = as_piece(request, max_tokens=min(request.max_tokens, 5))
    elif kind < 0.55 and not latent_steps and request.params.prompt_logprobs is None:
        request = as_fed(as_piece(request), forks=draw.randint(1, 3))
    return Sent(request, parts, adapter_number, steering, [], request.retained.heirs if request.retained else 0, [])


def draw_piece(draw, limits, stems, sent):
    """The next of a stream or a session whose last has ended, if there is one with room."""
    streams = [one for one in sent if one.request.retained and one.request.finish_reason in ("stop", "length")]
    if not streams:
        return None
    earlier = draw.choice(streams[-draw.choice([1, REQUESTS]) :])  # The latest is the likeliest to have its slot.
    is_in_session = OnlyFed in earlier.request.features
    new_parts = draw.sample(draw.choice(stems), draw.choice([0, 0, 1, 1, 3]) if is_in_session else draw.randint(1, 5))
    parts = [*earlier.parts, *earlier.request.output_ids[:-1], *new_parts]
    if length_of(parts) + 3 > limits.max_model_len:
        return None
    options = {"adapter_number": earlier.adapter_number, "steering": earlier.steering, "tenant": earlier.request.tenant}
    request = make_request(limits, parts, 3, (3,), cached=earlier.request.page_keys is not None, **options)
    request = as_piece(request, earlier.request)
    if is_in_session and new_parts:
        request = as_fed(request, forks=draw.randint(1, 3))
    earlier.heirs.append(request)
    if len(earlier.heirs) == earlier.forks:
        earlier.request.retained = None  # so that it has no more
    return earlier._replace(request=request, parts=parts, forks=request.retained.heirs, heirs=[])


def disturb(draw, engine, sent):
    """What other threads do between two steps."""
    if sent and draw.random() < 0.03:
        engine.abort(draw.choice(sent).request)
    if draw.random() < 0.003:
        engine.manager.forget_results()
    if draw.random() < 0.003:
        engine.start_over()
    if draw.random() < 0.03:
        engine.hold("pause")
    elif draw.random() < 0.2:
        engine.let_go("pause")
    while ENCODER_JOBS and draw.random() < 0.5:
        future, rows = ENCODER_JOBS.pop(0)
        if draw.random() < 0.2:  # as when the encoder has been updated
            future.cancel()
        elif not future.cancelled():
            future.set_result(rows)


def random_traffic(seed):
    draw = random.Random(seed)
    limits = draw_limits(draw)
    engine = EngineCore(limits, FakeDevice(limits), run_ahead=draw.random() < 0.8)
    masks = engine.features.find(TokenMasks)
    masks._masks_of = lambda drafts: {one: [None] * 6 for one in drafts if draw.random() < 0.7}  # or late
    woken = []
    engine.manager.wake = lambda *arguments: woken.append(arguments)
    stems = [draw_stem(draw, limits) for _ in range(3)]
    tenants = draw.choice(["a", "ab", "aaabcd"])
    pace = draw.choice([0.3, 0.3, 0.05])  # With few requests at once, streams and sessions keep their slots.
    sent = []
    rows = []
    for _ in range(20_000):
        while len(sent) < REQUESTS and draw.random() < pace:
            piece = draw_piece(draw, limits, stems, sent) if draw.random() < 0.5 else None
            sent.append(piece or draw_request(draw, limits, stems, sent, tenants))
            rows += [weakref.ref(span.rows) for span in sent[-1].request.prompt.spans]
            for request in sent[-1].beams or [sent[-1].request]:
                engine.add(request)
            if draw.random() < 0.01:
                engine.abort(sent[-1].request)
        disturb(draw, engine, sent)
        while woken:
            engine.manager.resume(*woken.pop(0))
        if len(sent) == REQUESTS and not engine.manager.unfinished and not engine.has_work:
            for one in sent:
                engine.manager.release(one.request.retained)  # a stream's last piece gives its slot back
            ENCODER_JOBS.clear()
            return engine, sent, rows
        engine.step()
        assert_pages_conserved(engine.manager)
        assert_each_is_where_its_status_says(engine.manager)
    raise AssertionError(f"requests never finished with the seed {seed}")


def assert_each_is_where_its_status_says(manager):
    tenants = manager.policy._tenants.values()
    places = {
        RequestStatus.RUNNING: set(manager.running),
        RequestStatus.WAITING: {request for tenant in tenants for request in tenant.waiting._place_of},
        RequestStatus.WAITING_FOR_ROOM: {request for tenant in tenants for request in tenant.blocked._place_of},
        RequestStatus.WAITING_FOR_INPUT: manager.awaiting_input,
    }
    for request in set(manager.unfinished).union(*places.values()):
        assert request.status not in (RequestStatus.SUBMITTED, RequestStatus.FINISHED)
        assert all((request in place) == (request.status is status) for status, place in places.items())
    assert manager.policy.queued == len(places[RequestStatus.WAITING] | places[RequestStatus.WAITING_FOR_ROOM])
    assert sum(tenant.running for tenant in tenants) == len(manager.running)
    assert all(feature.subscribers.keys() <= set(manager.running.values()) for feature in manager.features)


def assert_pages_conserved(manager):
    pool = manager.cache.pool
    slots = [*manager.running.values(), *manager.retained.values()]
    assert sorted(slots + manager.slots._free) == list(range(manager.limits.slots))
    held = Counter(page for slot in slots for page in manager.cache.pages_of(slot))
    assert sorted([*held, *pool._free, *pool._idle]) == list(range(pool.size))
    assert pool._ref_counts == [held[page] for page in range(pool.size)]
    assert {page: key for key, page in pool._page_of.items()} == pool._key_of
    if states := manager.cache.states:
        held = Counter(snapshot for slot in slots for snapshot in states.held_by(slot))
        assert states.pool._ref_counts == [held[snapshot] for snapshot in range(states.pool.size)]


def assert_as_alone(sent, limits):
    request = sent.request
    if POISON in sent.parts:
        assert request.finish_reason in ("error", "abort") and request.output_ids == []
        return
    steps = request.params.latent_steps
    solo = prefilled(sent.parts, limits.kv_windows, sent.adapter_number, steps, limits.has_state, sent.steering)
    if sent.beams:
        found = beam_search(
            solo, len(sent.beams), request.max_tokens, request.constraints.stop_ids, request.sent_length
        )
        assert request.finish_reason == "abort" or [beam.output_ids for beam in sent.beams] == found
        return
    if fed := request.get(OnlyFed):
        assert request.output_ids == []
        assert request.finish_reason == "abort" or fed.hidden[0] == as_row(solo.hidden[-1])
        return
    expected = solo.generate(request.max_tokens, request.constraints.stop_ids)
    if request.finish_reason == "abort":
        assert request.output_ids == expected[: len(request.output_ids)]
        return
    assert request.output_ids == expected
    assert request.finish_reason == ("stop" if expected[-1] in request.constraints.stop_ids else "length")
    prompt = request.prompt
    start = solo.hidden.count(None)  # A KV prefix has no hidden states.
    if request.params.prompt_logprobs is not None:
        scores = {at: unpack(found).as_dict()[prompt.ids[at]].logprob for at, found in request.prompt_logprobs.items()}
        assert scores == {at: solo.hidden[at - 1] for at in range(start + 1, len(prompt)) if prompt.has_id[at]}
    if collector := request.get(HiddenStateCollector):
        hidden = solo.hidden[start:] if request.params.return_hidden_states == "all" else solo.hidden[-1:]
        assert collector.result(len(expected)).reshape(-1, 2)[:, 0].tolist() == list(map(as_row, hidden))


@pytest.fixture
def moves(monkeypatch):
    """Every change of a status, as a pair."""
    seen = set()
    move_to = Request.move_to

    def note(request, status):
        seen.add((request.status, status))
        move_to(request, status)

    monkeypatch.setattr(Request, "move_to", note)
    return seen


@pytest.mark.parametrize(
    "first_seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(60, 300, 60))]
)
def test_random_traffic_gives_each_request_its_solo_result(first_seed, moves):
    happened = Counter()
    for seed in range(first_seed, first_seed + 60):
        engine, sent, rows = random_traffic(seed)
        limits = engine.manager.limits
        for one in sent:
            assert_as_alone(one, limits)
        counts = engine.stats().figures
        assert counts["cache_usage"] == counts["row_bytes"] == 0
        assert not engine.manager.policy._tenants and not engine.features.active
        assert not any(held() is not None for held in rows)

        happened["preemptions"] += counts["preemptions"]
        happened["hits", any(limits.kv_windows), limits.has_state] += counts["cached_tokens"]
        happened["encoder calls"] += counts["encoder_calls"]
        if limits.speculation:
            kind = "ngram" if limits.speculation.method == "ngram" else limits.has_state
            happened["accepted drafts", kind] += counts["accepted_draft_tokens"]
        happened["rejected drafts"] += counts["draft_tokens"] - counts["accepted_draft_tokens"]
        happened["searches", limits.has_state] += sum(
            len(one.beams) > 1 and bool(one.request.output_ids) for one in sent
        )
        happened["pieces in their slots"] += sum(0 < one.request.start == one.request.cached_tokens for one in sent)
        happened["evicted streams"] += sum(one.request.start > (one.request.cached_tokens or 10**6) for one in sent)
        happened["KV prefixes", any(limits.kv_windows)] += sum(isinstance(one.parts[0], Prefix) for one in sent)
        happened["forks of sessions", limits.has_state] += sum(len(one.heirs) > 1 for one in sent)
        happened["draws with no prefill"] += sum(one.request.cached_tokens == len(one.request.prompt) for one in sent)
    assert len(+happened) == 19, happened
    never_made = {(old, new) for old, allowed in MOVES.items() for new in allowed} - moves
    assert never_made <= RARE_MOVES
