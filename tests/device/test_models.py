"""Small random models on the device, against transformers on the CPU."""

import functools
import json

import jax
import numpy as np
import pytest
import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from benchmarks.gpu_report.sizes import WIDE_MODELS
from intarsia import LoRARequest
from tests.conftest import VISION
from tests.support import tiny_drafters as drafters
from tests.support.device import REHEARSES_TPU, attention_or_skip, slow
from tests.support.own_code import assert_own_code_matches_a_plain_loop
from tests.support.reference import Reference, assert_complete, assert_draws_stay_within_top_k_and_top_p, greedy
from tests.support.shapes import SHAPES
from tests.support.speculation import ngram_drafts
from tests.support.tiny import VOCAB, randomised, save_tokenizer
from tests.support.tiny_hooks import HOOKS
from tests.support.tiny_vision import PLACEHOLDERS, VisionReference, picture

IDS = np.random.default_rng(0).integers(0, 256, 70).tolist()
# Dense, with experts, and recurrent.
FAMILIES = ["llama", "mixtral", "qwen3.5"]


@pytest.fixture(scope="module")
def any_folder_of(folder_of, tmp_path_factory):
    """Gives a family's tiny model, or two layers that have the heads, states and experts of a real shape."""

    @functools.cache
    def save(name):
        if name not in WIDE_MODELS:
            return folder_of(name)
        stored = json.loads((SHAPES / name / "config.json").read_text())
        config = transformers.AutoConfig.for_model(**stored | WIDE_MODELS[name] | {"max_position_embeddings": 128})
        folder = tmp_path_factory.mktemp("wide")
        torch.manual_seed(0)
        randomised(transformers.AutoModelForCausalLM.from_config(config)).bfloat16().save_pretrained(folder)
        save_tokenizer(folder)
        return folder

    return save


@pytest.mark.parametrize("family", [*FAMILIES, slow("gpt-oss"), slow("nemotron-h")])
def test_float32_matches_transformers(start_checked, reference_of, family):
    """The prompts differ in length, so that steps mix decodes with chunks."""
    reference = reference_of(family)
    rows = reference.random_rows(61)
    outputs = start_checked(family).generate([IDS[:5], IDS, {"prompt_embeds": rows}], greedy(12), use_tqdm=False)
    for output, fed in zip(outputs, [reference.embed(IDS[:5]), reference.embed(IDS), rows], strict=True):
        reference.assert_same(output, fed, count=12)


@pytest.mark.parametrize("parallel", ["expert", slow("tensor")])
def test_two_devices_match_transformers(start_checked, reference_of, parallel):
    if not REHEARSES_TPU and (jax.default_backend() != "tpu" or jax.local_device_count() < 2):
        pytest.skip("it needs two TPU devices")
    llm = start_checked("qwen3.5-moe", tensor_parallel_size=2, enable_expert_parallel=parallel == "expert")
    reference = reference_of("qwen3.5-moe")
    for output, ids in zip(llm.generate([IDS[:5], IDS], greedy(), use_tqdm=False), [IDS[:5], IDS], strict=True):
        reference.assert_same(output, reference.embed(ids))


@pytest.mark.slow
def test_drafts_change_no_token(start_checked, reference_of):
    """A draft follows any token that has come before."""
    llm = start_checked("llama", speculative_config=ngram_drafts(4))
    reference = reference_of("llama")
    [output] = llm.generate(IDS, greedy(40), use_tqdm=False)
    reference.assert_same(output, reference.embed(IDS), count=40)
    assert llm._service.statistics()["draft_tokens"] > 0


@pytest.mark.parametrize(("family", "kind"), [("qwen3.5", drafters.Mtp), slow("llama", drafters.DFlash)])
def test_a_drafter_changes_no_token(start_checked, folder_of, tmp_path, family, kind):
    drafter = kind(folder_of(family), tmp_path)
    always = {"num_speculative_tokens_per_batch_size": [[1, 4, 3]]}
    llm = start_checked(drafter.target_folder, speculative_config=drafter.config | always)
    params = greedy(30, logprobs=None, allowed_token_ids=[4, 5])
    for ids, output in zip([IDS, IDS[:5]], llm.generate([IDS, IDS[:5]], params, use_tqdm=False), strict=True):
        tokens = output.outputs[0].token_ids
        assert (
            tokens == (4 + drafter.target.logits(drafter.target.embed(ids + tokens[:-1]))[-30:, 4:6].argmax(1)).tolist()
        )
    counts = llm._service.statistics()
    assert 0 < counts["accepted_draft_tokens"] < counts["draft_tokens"]


@pytest.mark.parametrize("family", ["llava", slow("gemma3")])
def test_a_picture_matches_transformers(start_checked, vision_folder_of, monkeypatch, family):
    # A GPU's host may have transformers 5.17, which exports this class only beside torchvision, though it needs none.
    monkeypatch.setattr("transformers.AutoImageProcessor", AutoImageProcessor)
    folder = vision_folder_of(family)
    text = f"See {PLACEHOLDERS.get(family, '<image>')} now"
    images = [picture(50, 23)]
    prompt = {"prompt": text, "multi_modal_data": {"image": images}}
    [output] = start_checked(folder, **VISION).generate(prompt, greedy(6), use_tqdm=False)
    VisionReference(folder).assert_same(output, text, images, count=6)


def test_hooks_steering_a_kv_prefix_and_a_session_match_transformers(start_checked, reference):
    assert_own_code_matches_a_plain_loop(start_checked("llama", hooks=HOOKS), reference)


def test_draws_stay_within_top_k_and_top_p(start_checked, reference_of):
    assert_draws_stay_within_top_k_and_top_p(start_checked("llama"), reference_of("llama"), IDS[:5])


@pytest.mark.slow
def test_an_adapter_matches_peft_beside_the_base_model(start_checked, folder_of, reference_of, tmp_path):
    peft = pytest.importorskip("peft")
    from tests.support.adapted import save_adapter

    adapted = save_adapter(folder_of("llama"), tmp_path, peft.LoraConfig(r=8, target_modules="all-linear"))
    llm = start_checked("llama", enable_lora=True)
    adapters = [None, LoRARequest("tuned", 1, str(tmp_path))]
    outputs = llm.generate([IDS, IDS], greedy(), lora_request=adapters, use_tqdm=False)
    for output, reference in zip(outputs, [reference_of("llama"), adapted], strict=True):
        reference.assert_same(output, reference.embed(IDS))


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        *(slow(family, "auto") for family in (*WIDE_MODELS, *FAMILIES)),
        *(slow(family, "pallas-mosaic") for family in WIDE_MODELS),
    ],
)
def test_16_bits_are_about_as_near_float32_as_in_transformers(
    start_checked, any_folder_of, record_property, family, backend
):
    if backend != "auto":
        if jax.default_backend() != "gpu":
            pytest.skip("it needs a GPU")
        attention_or_skip(backend, "bfloat16")
    folder = any_folder_of(family)
    llm = start_checked(folder, dtype="auto", max_logprobs=-1, attention_backend=backend)
    [output] = llm.generate(IDS, greedy(40, logprobs=-1), use_tqdm=False)
    [choice] = output.outputs
    assert_complete(choice, 40)
    ours = np.array([[found[token].logprob for token in range(VOCAB)] for found in choice.logprobs])

    reference = Reference(folder)
    rows = reference.embed(IDS + choice.token_ids[:-1])
    exact = reference.logprobs(rows)[-40:]

    def distance(logprobs):
        """The median KL divergence, since rounding may send a few tokens to another expert."""
        return float(np.median((np.exp(exact) * (exact - logprobs[-40:])).sum(1)))

    # Both round to 16 bits, in different places. The divergence goes with the square of the error, so this allows
    # twice transformers' error.
    allowed = 4 * distance(Reference(folder, "bfloat16").logprobs(rows))
    record_property("error", distance(ours))
    record_property("allowed", allowed)
    # A wrong key among every few must not pass for rounding.
    spoiled = rows.copy()
    spoiled[::8] *= -1
    assert distance(ours) < allowed < distance(reference.logprobs(spoiled))
