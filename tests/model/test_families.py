import numpy as np
import pytest

from tests.support.reference import Reference, assert_matches, greedy
from tests.support.tiny import CONFIGS, VOCAB, quick_and_slow

IDS = np.random.default_rng(0).integers(0, 256, 70).tolist()
SLOW = ["ministral3", "mixtral", "qwen3-moe", "glm4-moe", "qwen3.5", "qwen3.5-moe", "qwen3-next", "gemma4-moe"]


@pytest.mark.parametrize("family", quick_and_slow([family for family in CONFIGS if family not in SLOW], SLOW))
def test_matches_transformers_through_ids_and_rows(start, reference_of, family):
    assert_matches(start(family), reference_of(family))


def test_the_xla_back_end_matches_too(start, reference_of):
    assert_matches(start("gemma2", attention_backend="xla"), reference_of("gemma2"))


@pytest.mark.parametrize(("family", "options"), [("gemma3", {}), ("llama", {"attention_backend": "xla"})])
def test_sixteen_bits_stay_closer_to_float32_than_transformers_bfloat16(
    start, folder_of, reference_of, family, options
):
    llm = start(family, dtype="auto", max_logprobs=-1, **options)
    narrow = Reference(folder_of(family), "bfloat16")
    rows = narrow.embed(IDS)
    changed = rows.copy()
    changed[40] *= -1
    prompts = [IDS, *({"prompt_embeds": given, "prompt_token_ids": IDS} for given in (rows, changed))]
    from_ids, from_rows, from_changed = (
        np.array([[found[token].logprob for token in range(VOCAB)] for found in output.prompt_logprobs[1:]])
        for output in llm.generate(prompts, greedy(1, prompt_logprobs=-1), use_tqdm=False)
    )
    exact = reference_of(family).logprobs(rows)[:-1]

    def distance(logprobs):
        return (np.exp(exact) * (exact - logprobs)).sum(1).mean()

    np.testing.assert_array_equal(from_ids, from_rows)
    assert distance(from_rows) < distance(narrow.logprobs(rows)[:-1]) < distance(from_changed)
