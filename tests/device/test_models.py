"""Tiny random models on the device, against transformers on the CPU."""

import jax
import numpy as np
import pytest

from intarsia import LoRARequest
from tests.conftest import VISION
from tests.support.device import attention_or_skip, slow
from tests.support.reference import Reference, assert_complete, assert_draws_stay_within_top_k_and_top_p, greedy
from tests.support.tiny import VOCAB
from tests.support.tiny_vision import PLACEHOLDERS, VisionReference, picture

IDS = np.random.default_rng(0).integers(0, 256, 70).tolist()
# Dense, with experts, and recurrent.
FAMILIES = ["llama", "mixtral", "qwen3.5"]


@pytest.mark.parametrize("family", [*FAMILIES, slow("gpt-oss"), slow("nemotron-h")])
def test_float32_matches_transformers(start_checked, reference_of, family):
    """The prompts differ in length, so that steps mix decodes with chunks."""
    reference = reference_of(family)
    rows = reference.random_rows(61)
    outputs = start_checked(family).generate([IDS[:5], IDS, {"prompt_embeds": rows}], greedy(12), use_tqdm=False)
    for output, fed in zip(outputs, [reference.embed(IDS[:5]), reference.embed(IDS), rows], strict=True):
        reference.assert_same(output, fed, count=12)


@pytest.mark.parametrize("family", ["llava", slow("gemma3")])
def test_a_picture_matches_transformers(start_checked, vision_folder_of, family):
    folder = vision_folder_of(family)
    text = f"See {PLACEHOLDERS.get(family, '<image>')} now"
    images = [picture(50, 23)]
    prompt = {"prompt": text, "multi_modal_data": {"image": images}}
    [output] = start_checked(folder, **VISION).generate(prompt, greedy(6), use_tqdm=False)
    VisionReference(folder).assert_same(output, text, images, count=6)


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
    ("family", "backend"), [*(slow(family, "auto") for family in FAMILIES), slow("llama", "pallas-mosaic")]
)
def test_bfloat16_is_about_as_near_float32_as_transformers_is(
    start_checked, folder_of, reference_of, record_property, family, backend
):
    if backend != "auto":
        if jax.default_backend() != "gpu":
            pytest.skip("it needs a GPU")
        attention_or_skip(backend, "bfloat16")
    llm = start_checked(family, dtype="bfloat16", max_logprobs=-1, attention_backend=backend)
    [output] = llm.generate(IDS, greedy(40, logprobs=-1), use_tqdm=False)
    [choice] = output.outputs
    assert_complete(choice, 40)
    ours = np.array([[found[token].logprob for token in range(VOCAB)] for found in choice.logprobs])

    reference = reference_of(family)
    rows = reference.embed(IDS + choice.token_ids[:-1])
    exact = reference.logprobs(rows)[-40:]

    def distance(logprobs):
        """The median KL divergence, since rounding may send a few tokens to another expert."""
        return float(np.median((np.exp(exact) * (exact - logprobs[-40:])).sum(1)))

    # Both round to 16 bits, in different places. The divergence goes with the square of the error, so this allows
    # twice transformers' error.
    allowed = 4 * distance(Reference(folder_of(family), "bfloat16").logprobs(rows))
    record_property("error", distance(ours))
    record_property("allowed", allowed)
    # A wrong key among every few must not pass for rounding.
    spoiled = rows.copy()
    spoiled[::8] *= -1
    assert distance(ours) < allowed < distance(reference.logprobs(spoiled))
