"""How much of a prompt hits the prefix cache on a model with recurrent state. Pages have 4 positions."""

import pytest

from intarsia.serving.config.speculative import SpeculativeConfig
from intarsia.serving.engine.core import EngineCore
from tests.support.fake_device import POISON, FakeDevice, make_limits
from tests.support.fake_requests import make_request, prefilled, run
from tests.support.speculation import ngram_drafts

TEXT = [1, 2, 3, 4, 5, 6, 0] * 6
ROWS = list(range(1010, 1040))
NGRAM = SpeculativeConfig.of(ngram_drafts(4))
DRAFTER = SpeculativeConfig.of({"method": "mtp", "num_speculative_tokens_per_batch_size": [[1, 8, 6]]})


class Served:
    def __init__(self, **options):
        options = {"budget": 64, "pages": 400, "max_model_len": 200, "state_snapshots": 8} | options
        self.limits = make_limits(has_state=True, **options)
        self.device = FakeDevice(self.limits)
        self.engine = EngineCore(self.limits, self.device)

    def generate(self, *prompts, max_tokens=2, stop_ids=()):
        requests = run(self.engine, *(make_request(self.limits, one, max_tokens, stop_ids) for one in prompts))
        for parts, request in zip(prompts, requests, strict=True):
            assert request.output_ids == prefilled(parts, has_state=True).generate(max_tokens, stop_ids)
        return requests

    def hit(self, parts):
        return self.generate(parts)[0].cached_tokens


def test_a_repeat_hits_all_but_the_tail_and_a_snapshot_costs_no_step():
    served = Served()
    assert served.hit(TEXT) == 0
    assert served.device.calls.count("forward") == 2
    assert served.hit(TEXT) == 36


@pytest.mark.parametrize("speculation", [None, NGRAM, DRAFTER])
def test_a_next_turn_hits_the_generated_pages(speculation):
    served = Served(speculation=speculation, state_snapshots=3)
    [first] = served.generate(TEXT, max_tokens=100)
    # The steps after a last draft take no snapshot until it has been read.
    assert 140 - 4 * bool(speculation) <= served.hit([*TEXT, *first.output_ids, 1, 2]) <= 140
    assert (served.engine.stats().figures["accepted_draft_tokens"] > 0) == bool(speculation)


def test_a_next_turn_without_the_thinking_hits_the_prompt():
    served = Served(state_snapshots=3)
    served.generate([*TEXT[:38], 6, 6, 6], max_tokens=100)
    assert served.hit([*TEXT[:38], 5, 5, 5, 5, 5]) == 36


def test_a_step_that_ran_past_a_stop_publishes_nothing():
    text = [*TEXT[:-1], 3]
    tokens = prefilled(text, has_state=True).generate(2)
    assert tokens[0] != tokens[1]
    served = Served()
    served.generate(text, max_tokens=50, stop_ids=tokens[1:])  # the step that feeds the stop ends a page
    assert served.hit([*text, *tokens, 1]) == 36


def test_another_question_about_the_same_rows_hits_them():
    served = Served()
    served.hit([1, 2, *ROWS, *TEXT[:20]])
    assert served.hit([1, 2, *ROWS, 6, 6, 6]) == 32


def test_a_shared_text_hits_once_two_prompts_have_shown_where_it_ends():
    served = Served()
    assert [served.hit([*TEXT, *[token] * 20]) for token in (2, 3, 4)] == [0, 0, 40]


def test_prompts_that_arrive_together_compute_what_they_share_at_most_twice():
    served = Served(slots=8)
    requests = served.generate(*([*TEXT, *[token] * 20] for token in range(2, 7)))
    assert [request.cached_tokens for request in requests] == [0, 0, 40, 40, 40]
    assert [request.cached_tokens for request in served.generate(*[ROWS] * 3)] == [0, 28, 28]


def test_the_least_recently_used_snapshot_goes_first():
    """The repeat of `a` takes the third snapshot. Then `c` evicts that of `b`, and not the older one of `a`."""
    served = Served(state_snapshots=3)
    a, b, c = ([token] * 13 for token in range(3))
    assert [served.hit(parts) for parts in (a, b, a, c, a, b)] == [0, 0, 8, 0, 12, 0]


def test_a_chunk_that_is_not_finite_leaves_no_snapshot():
    served = Served()
    [failed] = run(served.engine, make_request(served.limits, [*TEXT, POISON]))
    assert failed.finish_reason == "error"
    assert served.hit([*TEXT, 1]) == 0
