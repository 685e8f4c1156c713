"""Tests new weights, adapters and soft prompts in a running engine, and pauses."""

import asyncio
import json
import shutil
import tracemalloc

import jax
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

from intarsia import Encoder, InputError, LoRARequest, load_differentiable
from intarsia.compile_cache import events
from intarsia.serving.worker import offload
from tests.conftest import VISION
from tests.support import quantized, tiny
from tests.support.adapted import save_adapter, trained
from tests.support.reference import TOLERANCE, Reference, assert_logprobs, first_logprobs, greedy
from tests.support.serving import as_async, slowed, wait_for
from tests.support.tiny_encoder import KERNEL, SIGNAL, signal_part
from tests.support.tiny_vision import VisionReference, picture

IDS = list(range(5, 15))
K_PROJ = "model.layers.1.self_attn.k_proj.weight"
NORM = "model.norm.weight"


def retrained(folder, seed=1):
    torch.manual_seed(seed)
    reference = Reference(folder)
    tiny.randomised(reference.model)
    return reference


def assert_serves(llm, reference, **how):
    [output] = llm.generate(IDS, greedy(), **how)
    reference.assert_same(output, reference.embed(IDS))
    return output


@pytest.fixture(scope="module")
def running(start):
    host = Encoder(name="host", module=torch.nn.Linear(3, tiny.HIDDEN), on_host=True)
    return start(enable_lora=True, max_lora_rank=4, encoders=[SIGNAL, host])


@pytest.fixture
def engine(running, folder_of):
    running.update_weights(folder_of("llama"))
    return running


@pytest.mark.parametrize(
    "family", tiny.quick_and_slow(["qwen3.5-moe"], ["gpt2", "gpt-oss", "nemotron-h", "qwen3-next"])
)
def test_from_a_state_dict_a_folder_and_a_differentiable_tree(start, folder_of, reference_of, tmp_path, family):
    llm = start(family, num_gpu_blocks_override=20, max_model_len=64)
    new = retrained(folder_of(family))
    new.model.save_pretrained(tmp_path)
    _, tree = load_differentiable(tmp_path)
    assert_serves(llm, reference_of(family))
    before = events.compilations()
    for source, reference in ((new.model.state_dict(), new), (folder_of(family), reference_of(family)), (tree, new)):
        llm.update_weights(source)
        assert assert_serves(llm, reference).num_cached_tokens == 0
    assert events.compilations() == before


@pytest.mark.parametrize(
    "options",
    tiny.quick_and_slow(
        [{"dtype": "mixed"}],
        [
            {"quantization": "int8", "dtype": "mixed"},
            {"attention_backend": "xla", "dtype": "mixed", "tensor_parallel_size": 4},
        ],
    ),
)
def test_one_tensor_of_a_fused_weight_gives_the_bits_of_a_fresh_start(start, folder_of, tmp_path, options):
    weights = safetensors.torch.load_file(folder_of("llama") / "model.safetensors")
    changes = {K_PROJ: weights[K_PROJ].flip(0).bfloat16(), "model.layers.2.mlp.up_proj.weight": torch.ones(80, 48) / 16}
    shutil.copytree(folder_of("llama"), tmp_path, dirs_exist_ok=True)
    safetensors.torch.save_file(weights | changes, tmp_path / "model.safetensors")
    llm = start(**options)
    old = first_logprobs(llm.generate(IDS, greedy())[0])
    llm.update_weights(iter(changes.items()))
    updated, fresh = (first_logprobs(one.generate(IDS, greedy())[0]) for one in (llm, start(tmp_path, **options)))
    np.testing.assert_allclose(updated, fresh, 0, 1e-5)
    assert np.abs(updated - old).max() > 2 * TOLERANCE


def test_as_on_an_accelerator_the_old_arrays_are_freed(engine, folder_of, monkeypatch):
    monkeypatch.setattr(offload, "is_in_host_memory", lambda device: False)
    old = jax.tree.leaves(engine._service.engine.core.device.resident.backbone_weights)
    new = retrained(folder_of("llama"))
    before = events.compilations()
    engine.update_weights(new.model.named_parameters())
    assert all(array.is_deleted() for array in old)
    assert_serves(engine, new)
    assert events.compilations() == before


@pytest.mark.slow
def test_a_large_embedding_is_written_in_blocks_and_in_place(start, tmp_path):
    config = transformers.LlamaConfig(**tiny.SHAPE | {"vocab_size": 100_000}, tie_word_embeddings=True)
    tiny.randomised(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    llm = start(tmp_path, skip_tokenizer_init=True, tensor_parallel_size=2)
    new = retrained(tmp_path)
    tracemalloc.start()
    llm.update_weights(new.model.state_dict())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < new.model.lm_head.weight.nbytes * 2 / 3
    ids = [99_999, 8191, 8192, 50_000, 58_192]
    new.assert_same(llm.generate(ids, greedy())[0], new.embed(ids))
    with pytest.raises(InputError, match="ties lm_head.weight"):
        llm.update_weights(new.model.state_dict() | {"lm_head.weight": torch.zeros(100_000, 48)})


@pytest.mark.slow
def test_a_quantized_model_takes_a_folder_of_its_own_kind(start, tmp_path):
    source = quantized.save_wide_model("llama", tmp_path / "source", num_hidden_layers=1)
    retrained(source).model.save_pretrained(shutil.copytree(source, tmp_path / "other"))
    old, _ = quantized.compress(source, tmp_path / "old", "int4 with zero points")
    packed, widened = quantized.compress(tmp_path / "other", tmp_path / "new", "int4 with zero points")
    llm = start(old)
    with pytest.raises(InputError, match="only from a folder that is quantized"):
        llm.update_weights(Reference(widened).model.state_dict())
    llm.update_weights(packed)
    assert_serves(llm, Reference(widened))


@pytest.mark.slow
def test_a_tower_is_updated_and_its_rows_are_encoded_again(start, vision_folder_of):
    llm = start(vision_folder_of("llava"), **VISION)
    reference = VisionReference(vision_folder_of("llava"))
    prompt = {"prompt": "<image>Hi", "multi_modal_data": {"image": picture(30, 20)}}
    llm.generate(prompt, greedy(1))
    tiny.randomised(reference.model)
    llm.update_weights(reference.model.state_dict())
    [output] = llm.generate(prompt, greedy(1))
    expected = reference.logprobs(reference.inputs("<image>Hi", [picture(30, 20)]), [])[-1]
    np.testing.assert_allclose(first_logprobs(output), np.sort(expected)[::-1][:5], 0, TOLERANCE)


def test_running_requests_finish_on_the_old_weights(engine, folder_of, reference):
    new = retrained(folder_of("llama"))

    async def run():
        llm = as_async(engine)

        async def last_of(outputs):
            return [output async for output in outputs][-1]

        early = llm.generate(IDS, greedy(20))
        await anext(early)
        update = asyncio.create_task(llm.update_weights(new.model.state_dict()))
        await asyncio.to_thread(wait_for, lambda: engine._service.engine.core.reasons_to_hold)
        return await asyncio.gather(last_of(early), last_of(llm.generate(IDS, greedy())), update)

    with slowed(engine):
        early, late, _ = asyncio.run(run())
    reference.assert_same(early, reference.embed(IDS), count=20)
    new.assert_same(late, new.embed(IDS))


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_pauses(engine, reference, mode):
    async def run():
        llm = as_async(engine)
        early = llm.generate(IDS, greedy(20))
        await anext(early)
        await llm.pause_generation(mode=mode)
        tokens = engine._service.statistics()["generated_tokens"]
        late = asyncio.ensure_future(anext(llm.generate(IDS, greedy(1))))
        await llm.update_weights({NORM: reference.model.state_dict()[NORM]})  # This does not end the pause.
        await asyncio.sleep(0.1)
        assert await llm.is_paused() and not late.done() and engine._service.statistics()["generated_tokens"] == tokens
        await llm.resume_generation()
        return [output async for output in early][-1], await late

    with slowed(engine):
        early, late = asyncio.run(run())
    reference.assert_same(late, reference.embed(IDS), count=1)
    if mode == "abort":
        assert early.outputs[0].finish_reason == "abort"
    else:
        reference.assert_same(early, reference.embed(IDS), count=20)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({K_PROJ: np.zeros((3, 3))}, r"has the shape \(3, 3\)"),
        ({NORM: np.full(48, np.nan)}, "model.norm.weight has NaN"),
        ({NORM: np.full(48, 1e300)}, "too large for float32"),
        ({NORM: np.ones(48, int)}, "is int64"),
        ({NORM: "text"}, "must be a NumPy, JAX or torch array"),
        ({"model.layers.9.mlp.up_proj.weight": np.zeros((80, 48))}, "has no tensor model.layers.9"),
    ],
)
def test_a_bad_update_is_refused_whole(engine, reference, bad, message):
    with pytest.raises(InputError, match=message):
        engine.update_weights({"model.embed_tokens.weight": np.zeros((tiny.VOCAB, 48))} | bad)
    assert_serves(engine, reference)


def test_bad_folders_and_sources(engine, folder_of, reference, tmp_path):
    shutil.copytree(folder_of("llama"), tmp_path, dirs_exist_ok=True)
    weights = retrained(tmp_path).model.state_dict()
    del weights[NORM]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")

    def refused(source, message):
        with pytest.raises(InputError, match=message):
            engine.update_weights(source)

    refused(tmp_path, "lack the tensor model.norm.weight")
    (tmp_path / "model.safetensors").write_bytes(b"cut off")
    refused(tmp_path, "damaged")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    refused(tmp_path, "describes another model")
    refused(tmp_path / "missing", "is not a folder")
    refused({}, "holds no tensor")
    refused(5, "must be a folder, or a mapping")
    refused(trained(Reference(folder_of("llama")).model, peft.LoraConfig(r=2)), "PeftModel to load_lora_adapter")
    refused({"layers": {0: np.zeros(1)}}, "not one that load_differentiable gives")
    assert_serves(engine, reference)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "base_model.model.", "module._orig_mod."])
def test_the_names_of_a_wrapped_model_are_taken(engine, folder_of, prefix):
    new = retrained(folder_of("llama"))
    engine.update_weights({prefix + name: tensor for name, tensor in new.model.state_dict().items()})
    assert_serves(engine, new)


def test_a_torch_model_is_a_source(engine, folder_of):
    new = retrained(folder_of("llama"))
    engine.update_weights(torch.nn.DataParallel(new.model))
    assert_serves(engine, new)


def test_encoders(engine, reference, tmp_path):
    data = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)

    def assert_encodes(name, rows):
        reference.assert_same(engine.generate({"prompt_parts": [signal_part(data, name)]}, greedy())[0], rows)

    assert_encodes("signal", data @ KERNEL)
    engine.update_weights(-KERNEL.astype(np.float64), encoder="signal")
    assert_encodes("signal", data @ -KERNEL)

    safetensors.torch.save_file({"bias": torch.ones(48)}, tmp_path / "model.safetensors")
    engine.update_weights({"module.weight": KERNEL.T, "bias": np.zeros(48)}, encoder="host")
    assert_encodes("host", data @ KERNEL)
    engine.update_weights(tmp_path, encoder="host")
    assert_encodes("host", data @ KERNEL + 1)

    for source, name, message in [
        (KERNEL.T, "signal", "has the shape"),
        ({"kernel": KERNEL}, "signal", "a whole tree"),
        (KERNEL * np.inf, "signal", "NaN"),
        ({"weight": KERNEL.T * 2, "bias": np.full(48, np.nan)}, "host", "NaN"),
        ({"other": KERNEL}, "host", "has no tensor other"),
        (KERNEL, "nobody", "these are: signal, host"),
    ]:
        with pytest.raises(InputError, match=message):
            engine.update_weights(source, encoder=name)
    assert_encodes("signal", data @ -KERNEL)
    assert_encodes("host", data @ KERNEL + 1)

    # These rows are made before the update, and used after it.
    stream = engine.stream({"prompt_parts": [signal_part(2 * data, "host")]}, greedy())
    engine.update_weights(lambda frames: frames @ KERNEL / 4, encoder="host")
    reference.assert_same(list(stream)[-1], data @ KERNEL / 2)


def test_adapters_from_memory(engine, folder_of):
    config = peft.LoraConfig(r=2, target_modules="all-linear")
    tuned = Reference(folder_of("llama"))
    tuned.model = trained(tuned.model, config)
    engine.load_lora_adapter("mine", tuned.model)
    assert_serves(engine, tuned, lora_request=LoRARequest("mine"))

    factors = {name: tensor.mul_(-2) for name, tensor in tuned.model.named_parameters() if "lora_B" in name}
    factors |= {name: tensor for name, tensor in tuned.model.named_parameters() if "lora_A" in name}
    with pytest.raises(InputError, match="already been loaded"):
        engine.load_lora_adapter("mine", factors, config=config)
    with pytest.raises(InputError, match="need a config"):
        engine.load_lora_adapter("mine", factors, load_inplace=True)
    engine.load_lora_adapter("mine", factors, config=config, load_inplace=True)
    assert_serves(engine, tuned, lora_request=LoRARequest("mine"))

    engine.unload_lora_adapter("mine")
    with pytest.raises(InputError, match="not among lora_modules"):
        engine.generate(IDS, lora_request=LoRARequest("mine"))


def test_a_request_may_have_its_files_read_again(engine, folder_of, tmp_path):
    for seed in (0, 1):
        tuned = save_adapter(folder_of("llama"), tmp_path, peft.LoraConfig(r=2), seed)
        assert_serves(engine, tuned, lora_request=LoRARequest("again", 1, str(tmp_path), load_inplace=True))
    assert_serves(engine, tuned, lora_request=LoRARequest("again", 1, str(tmp_path)))


@pytest.mark.parametrize("use_dora", [False, True])
def test_adapters_follow_the_model_or_are_refused(engine, folder_of, tmp_path, use_dora):
    save_adapter(folder_of("llama"), tmp_path / "adapter", peft.LoraConfig(r=2, use_dora=use_dora))
    request = LoRARequest("kept", 1, str(tmp_path / "adapter"))
    engine.generate(IDS, greedy(1), lora_request=request)
    new = retrained(folder_of("llama"))
    new.model.save_pretrained(tmp_path / "model")
    engine.update_weights(new.model.state_dict())
    new.model = peft.PeftModel.from_pretrained(new.model, tmp_path / "adapter").requires_grad_(False)
    if use_dora:
        with pytest.raises(InputError, match="was updated from memory"):
            engine.generate(IDS, lora_request=request)
        engine.update_weights(tmp_path / "model")
    assert_serves(engine, new, lora_request=request)


def test_soft_prompts(engine, reference):
    prompt = {"prompt_parts": [{"type": "soft_prompt", "name": "mine"}]}
    for seed in (0, 1):
        engine.load_soft_prompt("mine", rows := reference.random_rows(9, seed), load_inplace=True)
        reference.assert_same(engine.generate(prompt, greedy())[0], rows)
    with pytest.raises(InputError, match="already been loaded"):
        engine.load_soft_prompt("mine", rows)
    with pytest.raises(InputError, match="rows.pt, and there is no such file"):
        engine.load_soft_prompt("other", "rows.pt")
    engine.unload_soft_prompt("mine")
    with pytest.raises(InputError, match="names no soft_prompt"):
        engine.generate(prompt)


def test_processed_logprobs_are_those_that_tokens_are_drawn_from(start, reference):
    llm = start(logprobs_mode="processed_logprobs")
    logits = reference.logits(reference.embed(IDS))
    options = {"temperature": 0.5, "top_k": 3, "logit_bias": {7: 20}, "prompt_logprobs": 0}
    [output] = llm.generate(IDS, greedy(1, **options))
    best = (logits[-1] + 20 * (torch.arange(tiny.VOCAB) == 7)).topk(3)
    found = output.outputs[0].logprobs[0]
    expected = (best.values / 0.5).log_softmax(0)
    np.testing.assert_allclose([found[token].logprob for token in best.indices.tolist()], expected, 0, TOLERANCE)
    assert [entry.logprob for entry in found.values()].count(-np.inf) == 2
    assert_logprobs(output.prompt_logprobs[3], logits[2].log_softmax(0).numpy())


@pytest.mark.parametrize("is_cancelled", [True, False])
def test_an_update_that_waits_never_serves_what_its_trainer_does_meanwhile(engine, folder_of, reference, is_cancelled):
    state = retrained(folder_of("llama")).model.state_dict()
    served = as_async(engine)

    async def main():
        long = served.generate(IDS, greedy(200), "long")
        await anext(long)
        update = asyncio.create_task(served.update_weights(state))
        await asyncio.to_thread(wait_for, lambda: engine._service.engine.core.reasons_to_hold)
        if is_cancelled:
            update.cancel()
            await asyncio.wait([update])
        else:
            state[NORM].fill_(np.nan)
        await long.aclose()
        with pytest.raises(asyncio.CancelledError if is_cancelled else InputError):
            await update

    with slowed(engine):
        asyncio.run(main())
    assert_serves(engine, reference)


def test_an_update_that_mostly_rounds_away_is_reported(start, folder_of, caplog):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of("llama"))
    llm = start(dtype="bfloat16")
    warned = []
    for factor in (1.00001, 1.1, 1.00001):
        caplog.clear()
        with torch.no_grad():
            for weight in model.parameters():
                weight *= factor
        llm.update_weights(model.named_parameters())
        warned.append("round away in bfloat16" in caplog.text)
    assert warned == [True, False, True]
