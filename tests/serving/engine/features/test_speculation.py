import numpy as np
import pytest

from intarsia import SamplingParams
from intarsia.compile_cache import events
from intarsia.serving.config.speculative import SpeculativeConfig
from intarsia.serving.engine.features.spec_decode.ngram import History
from intarsia.serving.engine.request.prompt import Prompt
from tests.support.reference import greedy

NGRAM = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


@pytest.fixture(scope="module")
def speculating(start):
    return start(speculative_config=NGRAM, num_gpu_blocks_override=18)


def test_a_draft_follows_the_longest_match_and_stops_at_rows():
    ids = np.array([2, 8, 1, 2, 3, 4, 0, 0, 5, 256, 0, 9])
    proposer = History(SpeculativeConfig.of(NGRAM), Prompt(ids, ~np.isin(np.arange(12), [6, 7])))
    assert proposer.propose([2], 9) == [8, 1, 2, 3, 4]
    assert proposer.propose([2, 1, 2], 9) == [3, 4]
    assert proposer.propose([2, 1, 2, 5], 2) == [256, 0]
    assert proposer.propose([2, 1, 2, 5, 65536], 9) == []


def test_greedy_output_is_transformers_across_rows_preemption_and_the_prefix_cache(speculating, reference):
    before, prompts = events.compilations(), []
    for seed in range(6):
        start = [[seed], reference.random_rows(5, seed)]
        prompts.append([*start, reference.generate(reference.rows(*start), 8)])
    for _ in range(2):  # the second time, each prompt holds its earlier output, and so finds its pages
        outputs = speculating.generate([{"prompt_parts": parts} for parts in prompts], greedy(25))
        for parts, output in zip(prompts, outputs, strict=True):
            reference.assert_same(output, reference.rows(*parts), count=25)
            parts.append(output.outputs[0].token_ids)
    counts = speculating._service.statistics()
    assert (
        events.compilations() == before
        and counts["preemptions"] > 0
        and 0 < counts["accepted_draft_tokens"] < counts["draft_tokens"]
    )


@pytest.mark.parametrize(
    "more",
    [{}, {"stop_token_ids": [3], "logit_bias": {3: -3}}, {"latent_steps": 2}, {"frequency_penalty": 0.1}],
    ids=str,
)
def test_seeded_samples_are_the_very_same(speculating, llm, reference, more):
    params = SamplingParams(n=4, seed=1, temperature=2, max_tokens=40, allowed_token_ids=[1, 2, 3], logprobs=0, **more)
    prompt, before = (
        {"prompt_parts": [reference.random_rows(6), [1, 2, 1]]},
        speculating._service.statistics()["accepted_draft_tokens"],
    )
    ours, plain = (engine.generate(prompt, params)[0].outputs for engine in (speculating, llm))
    assert len(ours) == 4
    for choice in ours:
        assert (choice.finish_reason, choice.stop_reason) == ("stop", 3) or len(choice.token_ids) == 40
        assert choice.cumulative_logprob < 0
    assert [choice.token_ids for choice in ours] == [choice.token_ids for choice in plain]
    assert [choice.cumulative_logprob for choice in ours] == pytest.approx(
        [c.cumulative_logprob for c in plain], abs=1e-2
    )
    assert speculating._service.statistics()["accepted_draft_tokens"] > before


def test_pages_that_drafts_filled_serve_later_prompts(speculating, reference):
    [first] = speculating.generate(
        [1, 2], SamplingParams(seed=0, temperature=2, max_tokens=40, allowed_token_ids=[1, 2])
    )
    [second] = speculating.generate(ids := [1, 2, *first.outputs[0].token_ids], greedy(2))
    assert second.num_cached_tokens >= 36
    reference.assert_same(second, reference.embed(ids), count=2)


@pytest.mark.parametrize(
    ("config", "message"),
    [({"method": "eagle"}, "'eagle' is not supported"), ({"method": "ngram"}, "needs num_speculative_tokens")],
)
def test_refusals(start, config, message):
    with pytest.raises(ValueError, match=message):
        start(speculative_config=config)
