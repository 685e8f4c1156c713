"""What is particular to KV prefixes. `test_inside.py` mixes them with the other features."""

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch

from intarsia import InputError, LoRARequest
from intarsia.compile_cache import events
from tests.support.adapted import save_adapter
from tests.support.plain_loop import PlainLoop, as_cache
from tests.support.reference import TOLERANCE, assert_greedy, greedy

IDS = np.random.default_rng(1).integers(0, 256, 40).tolist()
HALF = np.ones((3, 2, 5, 12), np.float32)
PART = {"type": "kv_prefix", "keys": HALF, "values": HALF}


def cache_after(reference, rows):
    cache = as_cache([], [])
    reference.model(inputs_embeds=torch.tensor(rows)[None], cache=cache)
    return [layer.keys for layer in cache.layers], [layer.values for layer in cache.layers]


def assert_holds(part, reference, rows):
    for name, expected in zip(("keys", "values"), cache_after(reference, rows), strict=True):
        np.testing.assert_allclose(part[name], torch.cat(expected).numpy(), 0, TOLERANCE, strict=True)


def check_there_and_back(llm, reference):
    """The lengths end within a page and at its end, and are below and above one step's."""
    prompts = [[IDS[:5], reference.random_rows(length - 5)] for length in (6, 16, 35)]
    compilations = events.compilations()
    prefixes = llm.encode_prefix([{"prompt_parts": parts} for parts in prompts])
    outputs = llm.generate([{"prompt_parts": [prefix, IDS[:3]]} for prefix in prefixes], greedy(12))
    assert events.compilations() == compilations
    for parts, prefix, output in zip(prompts, prefixes, outputs, strict=True):
        assert_holds(prefix, reference, reference.rows(*parts))
        reference.assert_same(output, reference.rows(*parts, IDS[:3]), 12)


def test_an_encoded_prefix_is_transformers_cache_and_stands_for_its_prompt(hooked, reference):
    preemptions = hooked._service.statistics()["preemptions"]
    check_there_and_back(hooked, reference)
    assert hooked._service.statistics()["preemptions"] > preemptions


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {}),
        ("gpt2", {}),
        ("gpt-oss", {"tensor_parallel_size": 2}),
        ("llama", {"tensor_parallel_size": 4, "attention_backend": "xla"}),
        ("qwen3", {"attention_backend": "pallas-triton", "block_size": 16, "max_model_len": 64}),
        ("qwen3", {"attention_backend": "pallas-tpu", "block_size": 16, "max_model_len": 64}),
    ],
)
def test_windows_shards_and_each_layout_of_the_cache(start, reference_of, family, options):
    check_there_and_back(start(family, **options), reference_of(family))


@pytest.mark.slow
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_a_narrow_cache_gives_back_what_it_gave(start, kv_cache_dtype):
    llm = start(dtype="bfloat16", kv_cache_dtype=kv_cache_dtype)
    [prefix] = llm.encode_prefix(IDS[:10])
    whole, joined = llm.generate([IDS[:13], {"prompt_parts": [prefix, IDS[10:13]]}], greedy())
    assert whole.outputs[0].logprobs == joined.outputs[0].logprobs


def test_it_is_cached_by_content_and_named_by_uuid(llm, reference):
    keys, values = cache_after(reference, reference.embed(IDS[:18]))
    part = {"type": "kv_prefix", "keys": keys, "values": values, "uuid": "a" * 32}
    changed = part | {"values": [*values[:2], values[2] + 1], "uuid": None}

    def ask(part, **more):
        [output] = llm.generate({"prompt_parts": [part, IDS[18:23]]} | more, greedy())
        return output

    assert [ask(one).num_cached_tokens for one in (part, part, changed)] == [0, 20, 0]
    assert llm.draw({"prompt_parts": [part, IDS[18:23]]}).cached == 20
    llm.reset_prefix_cache()
    named = {"type": "kv_prefix", "uuid": "a" * 32}
    reference.assert_same(ask(named), reference.embed(IDS[:23]))
    with pytest.raises(InputError, match="uuid"):
        ask(named, cache_salt="another's")


def test_a_prefix_grows_and_is_encoded_past_a_hit(llm, reference):
    llm.generate(IDS[:20], greedy(1))
    [first] = llm.encode_prefix(IDS[:9])
    [longer] = llm.encode_prefix({"prompt_parts": [first, IDS[9:20]]})
    assert_holds(longer, reference, reference.embed(IDS[:20]))


@pytest.mark.parametrize("has_projection", [False, True])
def test_pefts_prefix_tuning(llm, folder_of, tmp_path, has_projection):
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=6, prefix_projection=has_projection)
    tuned = save_adapter(folder_of("llama"), tmp_path, config)
    llm.load_soft_prompt("tuned", tmp_path)
    [output] = llm.generate({"prompt_parts": [{"type": "soft_prompt", "name": "tuned"}, IDS[:4]]}, greedy())
    llm.unload_soft_prompt("tuned")
    ids = torch.tensor([IDS[:4] + output.outputs[0].token_ids[:-1]])
    logits = tuned.model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
    assert_greedy(output.outputs[0], logits[0, -8:].log_softmax(-1).numpy())


def test_a_saved_prefix_leads_a_chat(llm, reference, tmp_path):
    [prefix] = llm.encode_prefix(IDS[:7])
    safetensors.numpy.save_file({name: prefix[name] for name in ("keys", "values")}, tmp_path / "saved.safetensors")
    llm.load_soft_prompt("saved", tmp_path / "saved.safetensors")
    question = {"type": "text", "text": "Why?"}
    [plain] = llm.chat([{"role": "user", "content": [question]}], greedy(1))
    for part in (prefix, {"type": "soft_prompt", "name": "saved"}):
        [output] = llm.chat([{"role": "user", "content": [part, question]}], greedy())
        reference.assert_same(output, reference.embed(IDS[:7] + plain.prompt_token_ids))
        [output] = llm.generate({"prompt_parts": [part, "Why?"]}, greedy(1))
        assert len(output.prompt_token_ids) == 7 + 4  # It gets no second BOS.
    llm.unload_soft_prompt("saved")


@pytest.mark.slow
def test_with_an_adapter(start, folder_of, tmp_path):
    adapted = save_adapter(folder_of("llama"), tmp_path, peft.LoraConfig(r=2, target_modules="all-linear"))
    llm = start(enable_lora=True, max_lora_rank=2)
    lora = LoRARequest("mine", 1, str(tmp_path))
    [prefix] = llm.encode_prefix(IDS[:11], lora_request=lora)
    assert_holds(prefix, adapted, adapted.embed(IDS[:11]))
    [output] = llm.generate({"prompt_parts": [prefix, IDS[:2]]}, greedy(), lora_request=lora)
    PlainLoop(adapted).feed(prefix, IDS[:2]).assert_generates(output.outputs[0], 8)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([[1], PART, [1]], "must be the prompt's first part"),
        ([PART], "needs a token or a row after it"),
        ([PART, {"type": "latent", "steps": 1}], "needs a token or a row after it"),
        ([PART | {"values": None}, [1]], "needs 'values'"),
        ([PART | {"values": HALF[:, :, 1:]}, [1]], "keys for 5 positions, and values for 4"),
        ([PART | {"keys": HALF.swapaxes(1, 2)}, [1]], r"expected floats of \(3, 2, T, 12\)"),
        ([PART | {"keys": HALF * np.nan}, [1]], "NaN"),
        ([PART | dict.fromkeys(["keys", "values"], np.ones((3, 2, 128, 12))), [1]], "128"),
    ],
)
def test_bad_parts(llm, parts, message):
    with pytest.raises(InputError, match=message):
        llm.generate({"prompt_parts": parts})


def test_a_recurrent_model_refuses_one_by_its_layer(cramped_of):
    llm = cramped_of("qwen3.5-moe")
    for call in (
        lambda: llm.generate({"prompt_parts": [PART, [1]]}),
        lambda: llm.encode_prefix([1, 2]),
        lambda: llm.load_soft_prompt("mine", PART),
    ):
        with pytest.raises(InputError, match="its layer 0 is recurrent"):
            call()
