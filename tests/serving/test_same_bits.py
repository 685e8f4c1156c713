"""On the cpu back end, a request's logprobs are the same to the bit, whatever else the engine is doing."""

import numpy as np
import peft
import pytest
import transformers

from intarsia import LoRARequest, SamplingParams
from tests.support import quantized, tiny
from tests.support.adapted import on_fused_experts, save_adapter

pytestmark = [pytest.mark.usefixtures("fully_optimised"), pytest.mark.long]

# Room for the longest request, which has two blocks of keys, and not for all of them.
LIMITS = {"block_size": 16, "num_gpu_blocks_override": 21, "max_model_len": 320}
ALL_BUCKETS = {"all_buckets": True, "max_num_batched_tokens": 64, "max_num_seqs": 6}
OVERRIDES = {"max_position_embeddings": 320}
LENGTHS = [250, 3, 70, 33, 18, 47]


def prompts():
    random = np.random.default_rng(0)
    parts = [
        [random.integers(0, 256, length).tolist(), random.normal(size=(2, tiny.HIDDEN)).astype(np.float32)]
        for length in LENGTHS
    ]
    return [{"prompt_parts": one} for one in parts]


def bits_of(output):
    """Of every position that has logprobs. Equal floats are equal bits."""
    positions = [*(output.prompt_logprobs or ()), *output.outputs[0].logprobs]
    return [one and {token: entry.logprob for token, entry in one.items()} for one in positions]


def check(start, family, adapter=None, **options):
    options |= LIMITS | {"hf_overrides": OVERRIDES}
    llm = start(family, **ALL_BUCKETS, **options)
    sampled = SamplingParams(max_tokens=40, ignore_eos=True, seed=1, top_p=0.95, logprobs=5, detokenize=False)
    scored = SamplingParams(max_tokens=1, prompt_logprobs=5, logprobs=5, temperature=0, detokenize=False)

    def run(engine, some, params):
        return engine.generate(some, params, lora_request=adapter, use_tqdm=False)

    alone = [run(llm, prompt, sampled)[0] for prompt in prompts()]
    expected = list(map(bits_of, alone))

    from_cache = [run(llm, prompt, sampled)[0] for prompt in prompts()[::-1]][::-1]
    assert any(output.num_cached_tokens for output in from_cache)
    assert list(map(bits_of, from_cache)) == expected

    llm.reset_prefix_cache()
    assert list(map(bits_of, run(llm, prompts(), sampled))) == expected
    assert llm._service.statistics()["preemptions"]

    # What a trainer does: it scores the samples as prompts. They are then in chunks, where they had been decodes.
    replays = [
        {"prompt_parts": [*prompt["prompt_parts"], output.outputs[0].token_ids]}
        for prompt, output in zip(prompts(), alone, strict=True)
    ]
    replayed = list(map(bits_of, run(llm, replays, scored)))
    assert [one[-41:-1] for one in replayed] == expected

    in_other_chunks = start(family, max_num_batched_tokens=7, **options)
    assert list(map(bits_of, run(in_other_chunks, replays, scored))) == replayed


def test_by_default(start):
    check(start, "llama", dtype="auto")


# Rounding to 16 bits hides most differences in the last place, which `mixed` shows.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3-moe", {"dtype": "auto", "quantization": "int8"}),
        ("qwen3.5-moe", {"dtype": "mixed"}),
        ("deepseek_v3", {"dtype": "mixed"}),
    ],
    ids=["experts in int8", "experts and recurrent state", "latent attention"],
)
def test_other_kinds_of_model(start, family, options):
    check(start, family, **options)


@pytest.mark.slow
def test_a_recurrent_head_that_is_no_whole_number_of_vectors(start, folder_of, tmp_path):
    config = transformers.AutoConfig.from_pretrained(folder_of("qwen3.5"), linear_value_head_dim=22)
    tiny.randomised(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    tiny.save_tokenizer(tmp_path)
    check(start, tmp_path, dtype="mixed")


@pytest.mark.slow
def test_with_an_adapter(start, folder_of, tmp_path):
    save_adapter(folder_of("llama"), tmp_path, peft.LoraConfig(r=3, target_modules="all-linear", use_dora=True))
    check(start, "llama", LoRARequest("tuned", 1, str(tmp_path)), dtype="mixed", enable_lora=True)


@pytest.mark.slow
def test_with_an_adapter_on_experts(start, folder_of, tmp_path):
    save_adapter(folder_of("qwen3-moe"), tmp_path, on_fused_experts())
    check(start, "qwen3-moe", LoRARequest("tuned"), dtype="mixed", enable_lora=True, lora_modules={"tuned": tmp_path})


@pytest.mark.slow
def test_with_quantized_weights_and_cache(start, folder_of, tmp_path):
    packed, _ = quantized.compress(folder_of("llama"), tmp_path, "int4 with zero points", arguments={"group_size": 16})
    check(start, packed, dtype="auto", kv_cache_dtype="fp8")
