"""Random mixes of every feature in a cramped engine, each request against its run alone in a plain one.

Other tests tie each feature to transformers. This one shows that the features do not disturb each other.
"""

import itertools
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from intarsia import BeamSearchParams, Encoder, LoRARequest, SamplingParams, StreamingInput, StructuredOutputsParams
from intarsia.compile_cache import events
from intarsia.serving.engine.features.spec_decode.speculator import Speculator
from intarsia.serving.engine.sched.policy import Policy
from tests.support.reference import TOLERANCE, assert_complete, greedy
from tests.support.serving import answers_of, wait_until_nothing_is_held
from tests.support.speculation import ngram_drafts
from tests.support.tiny import HIDDEN
from tests.support.tiny_audio import clip
from tests.support.tiny_encoder import SIGNAL, signal_part
from tests.support.tiny_hooks import BEND, CLAMP, THINK, assert_same_records
from tests.support.tiny_vision import picture

DOCS = Path(__file__).parents[2] / "CONTRIBUTING.md"
OF_REQUESTS = "rows", "images", "audio", "own encoders", "soft prompts", "latent parts", "positions", "LoRA", "steering"
OF_REQUESTS += "latent steps", "soft steps", "hidden states", "attention", "prompt logprobs", "structured output"
OF_REQUESTS += "`n`", "priority", "hooks", "KV prefixes", "sessions"
OF_ENGINES = "int8", "tensor parallelism", "experts and recurrent state"
FEATURES = *OF_REQUESTS, "prefix cache", "preemption", "speculation", *OF_ENGINES
NEVER_TOGETHER = [
    ("speculation", "hidden states"),
    ("speculation", "KV prefixes"),
    ("KV prefixes", "experts and recurrent state"),
    ("sessions", "priority"),
]
EARS = Encoder(name="ears", module=lambda samples: np.resize(samples, (3, HIDDEN)), takes="audio", on_host=True)
ROUNDS, AT_ONCE = 10, 16
DRAFTING = {"speculative_config": ngram_drafts(3)}
INT8 = {"quantization": "int8", "tensor_parallel_size": 2}  # the plain engine too, since each shard has its own scales
# Each family has its cramped engine's pages. Gemma's images attend both ways, and its windows give pages back.
# Qwen's images have 3 axes.
PAGES = {"gemma3": 17, "qwen3.5-moe": 25}


def save_adapter(model_folder, folder, seed):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, target_modules=r".*language_model.*\.(q|v|o|up|down)_proj")
    model = peft.get_peft_model(transformers.AutoModelForImageTextToText.from_pretrained(model_folder), config)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = torch.normal(0, 0.1, parameter.shape)
    model.save_pretrained(folder)
    return folder


def draw_request(draw, openings, limits):
    """Its features, prompt, parameters and adapter."""
    has = {feature for feature in OF_REQUESTS if draw.random() < 0.45}
    has -= {"KV prefixes"} if limits.prefix_refusal else set()
    has -= {"priority"} if {"sessions", "priority"} <= has and draw.random() < 0.5 else set()
    has -= {"sessions"} if "priority" in has else set()
    attending_layer = int(np.flatnonzero(limits.heads_by_layer)[-1])
    parts = {
        "rows": draw.normal(0, 0.2, (draw.integers(1, 12), HIDDEN)),
        "images": picture(*draw.integers(8, 24, 2), seed=draw.integers(3)),
        "own encoders": signal_part(draw.normal(size=(draw.integers(1, 5), 3))),
        "soft prompts": {"type": "soft_prompt", "name": "soft"},
        "audio": {"type": "input_audio", "input_audio": clip(0.02, seed=draw.integers(3))},
        "latent parts": {"type": "latent", "steps": 2},
        "positions": {"type": "prompt_embeds", "data": openings[1][:2], "position_ids": draw.integers(30, size=2)},
    }
    names = [name for name in draw.permutation(list(parts)) if name in has]
    body = [part for name in names for part in (parts[name], draw.integers(64, 68, draw.integers(0, 3)).tolist())]
    # A shared beginning gives cache hits. One of rows does even where the text after it must be scored.
    opening = [openings["rows" in has]]
    if "KV prefixes" in has:
        layers, kv_heads, head_dim = limits.prefix_shape
        keys, values = np.resize(openings[1], (2, layers, kv_heads, 6, head_dim))
        opening.insert(0, {"type": "kv_prefix", "keys": keys, "values": values})
    where = draw.choice([{"positions": [-2, -1]}, {"start": "generated", "mode": "project"}, {"norm_match": True}])
    hooks = draw.choice([{"clamp": 2}, {"think": None}, {"bend": {"start": 5}, "think": 0.1}])
    params = SamplingParams(
        max_tokens=int(draw.integers(4, 22)),
        n=2 if "`n`" in has else 1,
        temperature=float("`n`" in has),
        seed=int(draw.integers(2**31)),
        logprobs=2,
        allowed_token_ids=list(range(64, 68)),  # few, so that draft tokens are often right
        latent_steps=int(draw.integers(1, 4)) * ("latent steps" in has),
        soft_steps=2 * ("soft steps" in has),
        steering=[{"layer": 1, "rows": openings[1][0]} | where] if "steering" in has else None,
        hooks=hooks if "hooks" in has else None,
        return_attention=attending_layer if "attention" in has else None,
        prompt_logprobs=1 if "prompt logprobs" in has else None,
        return_hidden_states=str(draw.choice(["all", "last", "last", "mean"])) if "hidden states" in has else None,
        structured_outputs=StructuredOutputsParams(regex="(ab|cd?)+") if "structured output" in has else None,
    )
    lora = LoRARequest(str(draw.choice(["a", "b", "c"]))) if "LoRA" in has else None
    return has, {"prompt_parts": [*opening, *body, [64, 65]]}, params, lora


def through_a_session(llm, prompt, params, lora):
    """The output comes from one of two forks, after the other has been fed."""
    with llm.session(prompt, lora_request=lora, steering=params.steering, hooks=params.hooks) as session:
        session.select([0, 0])
        session.feed([64, None])
        session.select([1])
        [output] = session.generate(replace(params, steering=None, hooks=None))
    return output


def run_together(llm, requests):
    """Returns the outputs of the requests, and what a beam search and a stream beside them get."""
    in_batch = [request for request in requests if "sessions" not in request[0]]
    features, prompts, params, loras = map(list, zip(*in_batch, strict=True))
    priorities = [-1 * ("priority" in has) for has in features]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        beside = pool.submit(beams_and_a_stream, llm, requests[0][1], requests[0][3])
        sessions = ["sessions" in has and pool.submit(through_a_session, llm, *rest) for has, *rest in requests]
        batch = iter(llm.generate(prompts, params, lora_request=loras, priority=priorities, use_tqdm=False))
    return [session.result() if session else next(batch) for session in sessions], list(beside.result())


def assert_same_logprobs(ids, mixed, alone, top):
    """At each position, `mixed` lists that of `ids` and the `top` likeliest. `alone` lists more, as ties may swap."""
    assert mixed[-1]
    for token, ours, theirs in zip(ids, mixed, alone, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is None:  # a row, or the first position
            continue
        assert token in ours and len(ours) in (top, top + 1)
        found = [entry.logprob for entry in ours.values()]
        np.testing.assert_allclose(found, [theirs[listed].logprob for listed in ours], 0, TOLERANCE)
        likeliest = sorted(entry.logprob for entry in theirs.values())[-top:]
        np.testing.assert_allclose(sorted(found)[-top:], likeliest, 0, TOLERANCE)


def assert_as_alone(output, plain, prompt, params, lora):
    assert [sample.index for sample in output.outputs] == list(range(params.n))
    assert (output.prompt_logprobs is None) == (params.prompt_logprobs is None)
    longer_lists = {"logprobs": 5, "prompt_logprobs": 5 if params.prompt_logprobs else None}
    for sample in output.outputs:
        single = replace(params, n=1, seed=params.seed + sample.index, **longer_lists)
        [alone] = plain.generate(prompt, single, lora_request=lora, use_tqdm=False)
        [expected] = alone.outputs
        assert_complete(sample, params.max_tokens)
        assert (output.prompt_token_ids, sample.token_ids) == (alone.prompt_token_ids, expected.token_ids)
        assert_same_logprobs(sample.token_ids, sample.logprobs, expected.logprobs, params.logprobs)
        assert_same_records(sample.hooks, expected.hooks or {}, TOLERANCE)
        if params.prompt_logprobs:
            ids = output.prompt_token_ids
            assert_same_logprobs(ids, output.prompt_logprobs, alone.prompt_logprobs, params.prompt_logprobs)
        if params.return_hidden_states:
            assert sample.hidden_states.size >= HIDDEN
            np.testing.assert_allclose(sample.hidden_states, expected.hidden_states, 0, TOLERANCE, strict=True)
        if params.return_attention is not None:
            np.testing.assert_allclose(sample.attention, expected.attention, 0, TOLERANCE, strict=True)


def beams_and_a_stream(llm, prompt, lora):
    """The tokens and logprobs that these get. Neither takes all of a request's options."""
    [searched] = llm.beam_search(prompt, BeamSearchParams(2, 5, ignore_eos=True), lora_request=lora)
    parts = prompt["prompt_parts"]
    pieces = [StreamingInput({"prompt_parts": piece}) for piece in (parts[:-1], parts[-1:])]
    [streamed] = answers_of(llm, pieces, greedy(3))[-1].outputs
    found = [(one.tokens, one.cum_logprob) for one in searched.sequences]
    return zip(*found, (streamed.token_ids, streamed.cumulative_logprob), strict=True)


@pytest.fixture
def happened(monkeypatch):
    """By a request's seed: what the scheduler really did to it."""
    seen = {}
    victim = Policy.victim
    move_back = Speculator._move_back

    def note(request, feature):
        seen.setdefault(request.params.seed, set()).add(feature)

    def note_preemption(policy, candidates):
        request = victim(policy, candidates)
        note(request, "preemption")
        return request

    def note_drafts(speculator, slot, rejected):
        note(speculator.subscribers[slot], "speculation")
        move_back(speculator, slot, rejected)

    monkeypatch.setattr(Policy, "victim", note_preemption)
    monkeypatch.setattr(Speculator, "_move_back", note_drafts)
    return seen


@pytest.mark.slow
@pytest.mark.long
def test_every_pair_of_features(start, vision_folder_of, happened, tmp_path):
    draw, together = np.random.default_rng(int(os.environ.get("SEED", 0))), Counter()
    openings = list(range(10, 19)), draw.normal(0, 0.2, (9, HIDDEN))
    for family, pages in PAGES.items():
        folder = vision_folder_of(family)
        shared = INT8 | {
            "hooks": [BEND, CLAMP, THINK],
            "encoders": [replace(SIGNAL, buckets=SIGNAL.buckets[:1], batch_sizes=(2,)), EARS],
            "soft_prompts": {"soft": draw.normal(0, 0.2, (5, HIDDEN))},
            "enable_lora": True,
            "max_loras": 2,
            "lora_modules": {name: save_adapter(folder, tmp_path / family / name, ord(name)) for name in "abc"},
            "max_model_len": 96,
            "scheduling_policy": "priority",
            "encoder_cache_bytes": 16 * HIDDEN * 4,
        }
        cramped = start(folder, all_buckets=True, num_gpu_blocks_override=pages, **shared | DRAFTING)
        plain = start(folder, enable_prefix_caching=False, async_scheduling=False, **shared)
        limits = cramped._service.limits
        always = set(OF_ENGINES) - (set() if limits.has_state else {"experts and recurrent state"})
        compiled = events.compilations()
        for _ in range(ROUNDS):
            requests = [draw_request(draw, openings, limits) for _ in range(AT_ONCE)]
            # Neighbours that begin alike find each other's pages, even in so small a cache.
            requests.sort(key=lambda request: ("rows" in request[0], request[3] is None, "priority" in request[0]))
            outputs, beside = run_together(cramped, requests)
            tokens, logprobs = beams_and_a_stream(plain, requests[0][1], requests[0][3])
            assert beside == [tokens, pytest.approx(logprobs, abs=TOLERANCE)]
            for output, (has, *request) in zip(outputs, requests, strict=True):
                assert_as_alone(output, plain, *request)
                has |= always | happened.get(request[1].seed, set())
                has |= {"prefix cache"} if output.num_cached_tokens else set()
                together.update(itertools.product(has, has))
        assert events.compilations() == compiled
        wait_until_nothing_is_held(cramped)

    apart = {frozenset(pair) for pair in itertools.combinations(FEATURES, 2) if not together[pair]}
    assert apart == set(map(frozenset, NEVER_TOGETHER))
    assert [feature for feature in FEATURES if feature not in DOCS.read_text()] == []
    print("The rarest pairs:", together.most_common()[:-9:-2])
