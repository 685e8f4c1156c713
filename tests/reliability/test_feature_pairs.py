"""Random mixes of every feature in a cramped engine, each request against its run alone in a plain one.

Other tests tie each feature to transformers. This one shows that the features do not disturb each other.
"""

import itertools
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from intarsia import LoRARequest, SamplingParams, StructuredOutputsParams
from intarsia.compile_cache import events
from intarsia.serving.engine.scheduler import Scheduler
from intarsia.serving.engine.speculation.speculator import Speculator
from tests.support.reference import TOLERANCE, assert_complete
from tests.support.tiny import HIDDEN
from tests.support.tiny_encoder import SIGNAL, signal_part
from tests.support.tiny_vision import picture

DOCS = Path(__file__).parents[2] / "docs/reliability.md"
OF_REQUESTS = "rows", "images", "own encoders", "soft prompts", "LoRA", "latent steps", "hidden states"
OF_REQUESTS += "prompt logprobs", "structured output", "n"
FEATURES = *OF_REQUESTS, "prefix cache", "preemption", "speculation", "int8", "tensor parallelism"
ROUNDS, AT_ONCE = 8, 16
DRAFTING = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}}
INT8 = {"quantization": "int8", "tensor_parallel_size": 2}  # the plain engine too, since each shard has its own scales
# Family, what the cramped engine has, and what the plain one has. Gemma's images attend both ways, Qwen's have 3 axes.
ENGINES = [
    ("gemma3", INT8 | DRAFTING | {"num_gpu_blocks_override": 15}, INT8),  # its windows give pages back
    ("qwen", {"tensor_parallel_size": 2, "num_gpu_blocks_override": 22}, {}),
]


def save_adapter(model_folder, folder, seed):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, target_modules=r".*language_model.*\.(q|v|o|up|down)_proj")
    model = peft.get_peft_model(transformers.AutoModelForImageTextToText.from_pretrained(model_folder), config)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = torch.normal(0, 0.1, parameter.shape)
    model.save_pretrained(folder)
    return folder


def draw_request(draw, openings):
    """Its features, prompt, parameters and adapter."""
    has = {feature for feature in OF_REQUESTS if draw.random() < 0.45}
    parts = {
        "rows": draw.normal(0, 0.2, (draw.integers(1, 12), HIDDEN)),
        "images": picture(*draw.integers(8, 24, 2), seed=draw.integers(3)),
        "own encoders": signal_part(draw.normal(size=(draw.integers(1, 5), 3))),
        "soft prompts": {"type": "soft_prompt", "name": "soft"},
    }
    names = [name for name in draw.permutation(list(parts)) if name in has]
    body = [part for name in names for part in (parts[name], draw.integers(64, 68, draw.integers(0, 4)).tolist())]
    # A shared beginning gives cache hits. One of rows does even where the text after it must be scored.
    opening = openings["rows" in has]
    params = SamplingParams(
        max_tokens=int(draw.integers(4, 22)),
        n=2 if "n" in has else 1,
        temperature=float("n" in has),
        seed=int(draw.integers(2**31)),
        logprobs=2,
        allowed_token_ids=list(range(64, 68)),  # few, so that draft tokens are often right
        latent_steps=int(draw.integers(1, 4)) * ("latent steps" in has),
        prompt_logprobs=1 if "prompt logprobs" in has else None,
        return_hidden_states=str(draw.choice(["all", "last", "last", "mean"])) if "hidden states" in has else None,
        structured_outputs=StructuredOutputsParams(regex="(ab|cd?)+") if "structured output" in has else None,
    )
    lora = LoRARequest(str(draw.choice(["a", "b", "c"]))) if "LoRA" in has else None
    return has, {"prompt_parts": [opening, *body, [64, 65]]}, params, lora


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
        if params.prompt_logprobs:
            ids = output.prompt_token_ids
            assert_same_logprobs(ids, output.prompt_logprobs, alone.prompt_logprobs, params.prompt_logprobs)
        if params.return_hidden_states:
            assert sample.hidden_states.size >= HIDDEN
            np.testing.assert_allclose(sample.hidden_states, expected.hidden_states, 0, TOLERANCE, strict=True)


@pytest.fixture
def happened(monkeypatch):
    """By a request's seed: what the scheduler really did to it."""
    seen = {}
    preempt = Scheduler._preempt
    roll_back = Speculator.roll_back

    def note(request, feature):
        seen.setdefault(request.params.seed, set()).add(feature)

    def note_preemption(scheduler, request):
        note(request, "preemption")
        preempt(scheduler, request)

    def note_drafts(speculator, plan):
        for chunk in plan.chunks:
            if chunk.draft_tokens:
                note(chunk.request, "speculation")
        roll_back(speculator, plan)

    monkeypatch.setattr(Scheduler, "_preempt", note_preemption)
    monkeypatch.setattr(Speculator, "roll_back", note_drafts)
    return seen


@pytest.mark.slow
@pytest.mark.long
def test_every_pair_of_features(start, vision_folder_of, happened, tmp_path):
    draw, together, beside = np.random.default_rng(int(os.environ.get("SEED", 0))), Counter(), Counter()
    openings = list(range(10, 19)), draw.normal(0, 0.2, (9, HIDDEN))
    for family, of_cramped, of_plain in ENGINES:
        folder = vision_folder_of(family)
        shared = {
            "encoders": [replace(SIGNAL, buckets=SIGNAL.buckets[:1], batch_sizes=(2,))],
            "soft_prompts": {"soft": draw.normal(0, 0.2, (5, HIDDEN))},
            "enable_lora": True,
            "max_loras": 2,
            "lora_modules": {name: save_adapter(folder, tmp_path / family / name, ord(name)) for name in "abc"},
            "max_model_len": 84,
            "encoder_cache_bytes": 16 * HIDDEN * 4,
        }
        cramped = start(folder, all_buckets=True, **shared | of_cramped)
        plain = start(folder, enable_prefix_caching=False, async_scheduling=False, **shared | of_plain)
        always = {"tensor parallelism"} | ({"int8"} if "quantization" in of_cramped else set())
        compiled = events.compilations()
        for _ in range(ROUNDS):
            requests = [draw_request(draw, openings) for _ in range(AT_ONCE)]
            _, prompts, params, loras = map(list, zip(*requests, strict=True))
            outputs = cramped.generate(prompts, params, lora_request=loras, use_tqdm=False)
            for output, (has, *request) in zip(outputs, requests, strict=True):
                assert_as_alone(output, plain, *request)
                has |= always | happened.get(request[1].seed, set())
                has |= {"prefix cache"} if output.num_cached_tokens else set()
                together.update(itertools.product(has, has))
                beside.update(itertools.product(has, ["speculation"] * ("speculative_config" in of_cramped)))
        assert events.compilations() == compiled
        assert [cramped._service.statistics()[name] for name in ("cache_usage", "row_bytes")] == [0, 0]

    def mark(row, column):
        return "✓" if together[row, column] else "○" if beside[row, column] + beside[column, row] else "✗"

    lines = ["| | " + " | ".join(map(str, range(1, len(FEATURES)))) + " |", "|---" * len(FEATURES) + "|"]
    for number, row in enumerate(FEATURES):
        marks = [mark(row, column) for column in FEATURES[:number]] + [""] * (len(FEATURES) - 1 - number)
        lines.append(f"| {number + 1} {row} |" + "".join(f" {one} |".replace("  ", " ") for one in marks))
    table = "\n".join(lines)
    assert "✗" not in table and table in DOCS.read_text(), f"docs/reliability.md should hold:\n{table}"
    print("The rarest pairs:", together.most_common()[:-9:-2])
