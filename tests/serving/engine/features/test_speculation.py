"""Speculation changes no output. `test_drafters.py` shows that the drafts are what they should be."""

import itertools
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import peft
import pytest
import safetensors.numpy
import scipy.stats

from intarsia import LoRARequest, SamplingParams, StructuredOutputsParams
from intarsia.compile_cache import events
from intarsia.serving.config.speculative import SpeculativeConfig
from intarsia.serving.engine.features.spec_decode.ngram import History
from intarsia.serving.engine.features.spec_decode.speculator import Speculator
from intarsia.serving.engine.request.prompt import Prompt
from tests.support import tiny
from tests.support.adapted import save_adapter
from tests.support.plain_loop import PlainLoop
from tests.support.reference import assert_complete, greedy
from tests.support.speculation import ngram_drafts
from tests.support.tiny_hooks import BEND, CLAMP

NGRAM = ngram_drafts(5, prompt_lookup_max=3)
LEAN = replace(BEND, name="lean", function=lambda weights, x, at: BEND.function(weights, x, at)[0])


@pytest.fixture(scope="module")
def draft_folder(tmp_path_factory):
    """It is the target with some noise, and so is right about half the time."""
    folder = tiny.save_model("llama", tmp_path_factory.mktemp("draft"))
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    random = np.random.default_rng(0)
    noisy = {name: one * random.normal(1, 0.08, one.shape).astype(np.float32) for name, one in weights.items()}
    safetensors.numpy.save_file(noisy, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def drafting(start, draft_folder):
    """A full batch gets no drafts, so that the draft model also skips steps."""
    config = {"model": draft_folder, "num_speculative_tokens_per_batch_size": [[1, 2, 4], [3, 3, 2], [4, 4, 0]]}
    options = {"enable_lora": True, "max_lora_rank": 2, "hooks": [LEAN, CLAMP]}
    return start(speculative_config=config, num_gpu_blocks_override=18, **options)


@pytest.fixture(scope="module", params=["draft_model", "ngram"])
def speculating(request, start):
    if request.param == "ngram":
        return start(speculative_config=NGRAM, num_gpu_blocks_override=18)
    return request.getfixturevalue("drafting")


@contextmanager
def some_drafts_right_and_some_wrong(llm):
    before = llm._service.statistics()
    yield
    accepted, drafted = (
        llm._service.statistics()[name] - before[name] for name in ("accepted_draft_tokens", "draft_tokens")
    )
    assert 0 < accepted < drafted


def test_an_ngram_draft_follows_the_longest_match_and_stops_at_rows():
    ids = np.array([2, 8, 1, 2, 3, 4, 0, 0, 5, 256, 0, 9])
    history = History(SpeculativeConfig.of(NGRAM), Prompt(ids, ~np.isin(np.arange(12), [6, 7])))
    assert history.propose([2], 9) == [8, 1, 2, 3, 4]
    assert history.propose([2, 1, 2], 9) == [3, 4]
    assert history.propose([2, 1, 2, 5], 2) == [256, 0]
    assert history.propose([2, 1, 2, 5, 65536], 9) == []


def test_greedy_output_is_transformers_across_rows_preemption_and_the_prefix_cache(speculating, reference):
    compilations = events.compilations()
    prompts = []
    for seed in range(6):
        start = [[seed], reference.random_rows(5, seed)]
        prompts.append([*start, reference.generate(reference.rows(*start), 8)])
    with some_drafts_right_and_some_wrong(speculating):
        for _ in range(2):  # the second time, each prompt holds its earlier output, and so finds its pages
            outputs = speculating.generate([{"prompt_parts": parts} for parts in prompts], greedy(25))
            for parts, output in zip(prompts, outputs, strict=True):
                reference.assert_same(output, reference.rows(*parts), count=25)
                parts.append(output.outputs[0].token_ids)
    assert events.compilations() == compilations and speculating._service.statistics()["preemptions"] > 0


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"stop_token_ids": [65], "logit_bias": {65: -5}},
        {"latent_steps": 2},
        {"frequency_penalty": 0.1, "presence_penalty": 0.5, "repetition_penalty": 1.2},
        {"stop_token_ids": [65], "min_tokens": 20, "bad_words": ["aaa"]},
        {"structured_outputs": StructuredOutputsParams(regex="(ab|ac|cc?b)+")},
    ],
    ids=lambda more: " ".join(more),
)
def test_seeded_samples_and_their_logprobs_are_the_same_bits(speculating, llm, reference, more):
    params = SamplingParams(
        n=3, seed=1, temperature=2, max_tokens=40, allowed_token_ids=[64, 65, 66], logprobs=2, **more
    )
    prompt = {"prompt_parts": [reference.random_rows(6), [64, 65, 64]]}
    with some_drafts_right_and_some_wrong(speculating):
        ours, plain = (engine.generate(prompt, params)[0].outputs for engine in (speculating, llm))
    for choice in ours:
        assert (choice.finish_reason, choice.stop_reason) == ("stop", 65) or len(choice.token_ids) == 40
    assert [(one.token_ids, one.logprobs) for one in ours] == [(one.token_ids, one.logprobs) for one in plain]


def test_pages_that_drafts_filled_serve_later_prompts(speculating, reference):
    params = SamplingParams(seed=0, temperature=2, max_tokens=40, allowed_token_ids=[1, 2])
    [first] = speculating.generate([1, 2], params)
    [second] = speculating.generate(ids := [1, 2, *first.outputs[0].token_ids], greedy(2))
    assert second.num_cached_tokens == 40
    reference.assert_same(second, reference.embed(ids), count=2)


def test_steps_run_ahead_of_the_drafts_that_the_host_has_read(drafting, reference, monkeypatch):
    move_back = Speculator._move_back
    launched_since = []

    def watched(speculator, slot, rejected):
        launched_since.append(sum(len(step.rounds) for step in speculator._unread.values()))
        move_back(speculator, slot, rejected)

    monkeypatch.setattr(Speculator, "_move_back", watched)
    reference.assert_same(drafting.generate([5, 6], greedy(40))[0], reference.embed([5, 6]), 40)
    assert launched_since[:5] == [1] * 5


def test_an_ngram_engine_runs_ahead_until_one_more_token_could_match():
    config = SpeculativeConfig.of(ngram_drafts(3, prompt_lookup_min=3))
    history = History(config, Prompt(np.array([1, 2, 3, 4]), np.ones(4, bool)))
    outputs = [9, 1, 2, 3, 7]
    assert [history.is_near_a_match(outputs[:count]) for count in range(1, 6)] == [False, False, True, True, False]


def test_with_an_adapter_steering_and_hooks(drafting, folder_of, reference, tmp_path):
    adapted = save_adapter(folder_of("llama"), tmp_path, peft.LoraConfig(r=2, target_modules=["v_proj"]))
    row = reference.random_rows(1)[0]
    steering = [{"layer": 1, "rows": row, "start": 14}, {"layer": 2, "rows": 3 * row, "positions": [9, 17]}]
    cases = [
        (adapted, {}, []),
        (reference, {"steering": steering}, []),
        (
            reference,
            {"hooks": {"lean": {"start": 21, "scale": 0.2}}},
            [replace(LEAN, args={"start": 21, "scale": 0.2})],
        ),
    ]
    for own, options, hooks in cases:
        lora = LoRARequest("mine", 1, str(tmp_path)) if own is adapted else None
        with some_drafts_right_and_some_wrong(drafting):
            [output] = drafting.generate([5, 6, 7], greedy(40, **options), lora_request=lora)
        PlainLoop(own, options.get("steering"), hooks=hooks).feed([5, 6, 7]).assert_generates(output.outputs[0], 40)


def test_a_session_hands_its_sequences_to_the_drafter(drafting, reference):
    with drafting.session([5, 6, 7]) as session, some_drafts_right_and_some_wrong(drafting):
        session.select([0, 0])
        session.feed([8, 9])
        for token, output in zip((8, 9), session.generate(greedy(20)), strict=True):
            reference.assert_same(output, reference.embed([5, 6, 7, token]), 20)


def test_a_drafter_draws_with_the_targets_own_noise(start, folder_of):
    """So the target as its own drafter is always right, even at a high temperature."""
    llm = start(speculative_config={"model": folder_of("llama"), "num_speculative_tokens_per_batch_size": [[1, 4, 3]]})
    [output] = llm.generate([5, 6], SamplingParams(n=2, temperature=1.5, top_p=0.9, max_tokens=30, ignore_eos=True))
    for choice in output.outputs:
        assert_complete(choice, 30)
    counts = llm._service.statistics()
    assert counts["accepted_draft_tokens"] == counts["draft_tokens"] == sum(counts["accepted_by_depth"]) > 30


@pytest.mark.slow
def test_samples_have_the_targets_distribution_and_a_wrong_rule_shows(drafting, reference, monkeypatch):
    allowed = [64, 65, 66]
    outputs = list(itertools.product(allowed, repeat=4))

    def chance_of(tokens):
        logits = reference.logits(reference.embed([5, 6, *tokens[:-1]]))[1:, allowed] / 2
        return logits.softmax(1)[range(4), np.subtract(tokens, 64)].prod().item()

    chances = np.array(list(map(chance_of, outputs)))

    def p_value(first_seed):
        counts = Counter()
        for seed in range(first_seed, first_seed + 1500, 2):  # Larger batches get fewer drafts.
            params = SamplingParams(n=2, seed=seed, temperature=2, max_tokens=4, allowed_token_ids=allowed)
            counts.update(tuple(one.token_ids) for one in drafting.generate([5, 6], params, use_tqdm=False)[0].outputs)
        found = np.array([counts[tokens] for tokens in outputs])
        is_common = 1500 * chances >= 5
        pooled = [[*own[is_common], own[~is_common].sum()] for own in (found, 1500 * chances / chances.sum())]
        return scipy.stats.chisquare(*pooled).pvalue

    with some_drafts_right_and_some_wrong(drafting):
        assert p_value(first_seed=0) > 0.001

    # The wrong rule judges each draft token against the target's likeliest token, and not against a draw.
    device = drafting._service.engine.core.device
    sample = device.sample

    def greedy_before_drafts(step):
        step.entries["temperature"][:-1][step.entries["depth"][1:] > 0] = 0
        return sample(step)

    monkeypatch.setattr(device, "sample", greedy_before_drafts)
    assert p_value(first_seed=1500) < 1e-9
