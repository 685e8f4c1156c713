"""Compares LoRA and soft prompts with peft."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.torch
import torch

from intarsia import InputError, LoRARequest
from intarsia.compile_cache import events
from intarsia.model.adapters import options
from tests.support.adapted import save_adapter
from tests.support.reference import TOLERANCE, assert_logprobs, first_logprobs, greedy
from tests.support.tiny import HIDDEN

CONFIGS = {
    "all": peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"),
    "usual": peft.LoraConfig(r=2, lora_alpha=9, use_rslora=True, layers_to_transform=[0, 2]),
    "patterns": peft.LoraConfig(
        r=3,
        target_modules=["k_proj", "up_proj", "down_proj"],
        rank_pattern={"up_proj": 1},
        alpha_pattern={"layers.1.mlp.down_proj": 30},
    ),
}


@pytest.fixture(scope="module")
def adapters(folder_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        LoRARequest(name, 1, str(folder / name)): save_adapter(folder_of("llama"), folder / name, config)
        for name, config in CONFIGS.items()
    }


@pytest.fixture(scope="module")
def adapted(start):
    return start(enable_lora=True, max_loras=2, max_lora_rank=4, num_gpu_blocks_override=18)


@pytest.mark.parametrize("shards", [1, 4])
def test_more_adapters_than_places_in_one_batch(start, adapted, adapters, reference, shards):
    options = {"max_loras": 2, "max_lora_rank": 4, "num_gpu_blocks_override": 18, "max_num_batched_tokens": 4}
    llm = adapted if shards == 1 else start(enable_lora=True, tensor_parallel_size=shards, **options)
    references, parts, before = (
        adapters | {None: reference},
        [[4, 5, 6], reference.random_rows(11)],
        events.compilations(),
    )
    asked = list(references) * 3
    outputs = llm.generate([{"prompt_parts": parts}] * len(asked), greedy(14), lora_request=asked)
    assert events.compilations() == before and llm._service.statistics()["preemptions"] > 0
    for lora, output in zip(asked, outputs, strict=True):
        references[lora].assert_same(output, reference.rows(*parts), count=14)
        assert output.lora_request == lora
    assert (
        min(np.abs(first_logprobs(output) - first_logprobs(outputs[3])).max() for output in outputs[:3]) > 2 * TOLERANCE
    )


def test_pages_are_shared_only_within_an_adapter(adapted, adapters):
    first, second, _ = adapters
    adapted.reset_prefix_cache()
    hits = [
        adapted.generate([7] * 9, greedy(1), lora_request=lora)[0].num_cached_tokens
        for lora in (first, None, second, first)
    ]
    assert hits == [0, 0, 0, 8]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"modules_to_save": ["mlp"]}, "mlp.down_proj.weight, which is not supported.*merge_and_unload"),
        ({"alora_invocation_tokens": [4], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens=.*merge_and_unload"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"r": 5}, "max_lora_rank is 4"),
    ],
)
def test_what_an_adapter_needs_and_we_lack_is_refused_by_name(adapted, folder_of, tmp_path, config, message):
    save_adapter(folder_of("llama"), tmp_path, peft.LoraConfig(**{"r": 2} | config))
    with pytest.raises(InputError, match=message):
        adapted.generate("a", lora_request=LoRARequest("mine", 1, str(tmp_path)))


def test_other_refusals(adapted, llm, adapters, folder_of, tmp_path):
    lora = next(iter(adapters))
    save_adapter(folder_of("qwen3"), tmp_path / "other", CONFIGS["usual"])
    path = shutil.copytree(lora.lora_path, tmp_path / "pissa") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"init_lora_weights": "pissa"}))
    for engine, request, message in (
        (llm, lora, "needs enable_lora"),
        (adapted, LoRARequest("absent"), "not among lora_modules"),
        (adapted, LoRARequest("other", 1, str(tmp_path / "other")), "this model's is"),
        (adapted, LoRARequest("pissa", 1, str(path.parent)), "init_lora_weights"),
    ):
        with pytest.raises(InputError, match=message):
            engine.generate("a", lora_request=request)


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_soft_prompt_that_is_given_as_an_adapter_is_sent_to_its_place(adapted, folder_of, tmp_path, kind):
    tuned = save_adapter(folder_of("llama"), tmp_path, kind(task_type="CAUSAL_LM", num_virtual_tokens=2))
    for source in (tmp_path, tuned.model):
        with pytest.raises(InputError, match=r"peft_type is P\w+_TUNING; .* give its folder to load_soft_prompt"):
            adapted.load_lora_adapter("soft", source)


def test_an_adapters_folder_in_the_wrong_place_gets_advice(start, adapters, folder_of):
    folder = next(iter(adapters)).lora_path
    with pytest.raises(InputError, match="second argument of LoRARequest is lora_int_id"):
        LoRARequest("mine", folder)
    with pytest.raises(ValueError, match=f"Give {folder_of('llama')} as the model, .* lora_modules"):
        start(Path(folder))


def test_a_texts_rows_under_an_adapter_act_as_the_text(adapted, folder_of, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["embed_tokens"])
    tuned = save_adapter(folder_of("llama"), tmp_path, config, save_embedding_layers=False)
    request, ids = LoRARequest("embedding", 1, str(tmp_path)), [4, 5, 6]
    rows = adapted.embed_tokens(ids, lora_request=request)
    np.testing.assert_allclose(rows, tuned.embed(ids), 0, 1e-6)
    assert np.abs(rows - adapted.embed_tokens(ids)).max() > TOLERANCE
    tuned.assert_same(adapted.generate(rows, greedy(), lora_request=request)[0], tuned.embed(ids))


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_each_option_of_peft_is_accepted_or_refused():
    names = {field.name for kind in (peft.LoraConfig, peft.TrainableTokensConfig) for field in dataclasses.fields(kind)}
    assert {name for name in names if not options.ACCEPTED.fullmatch(name)} == set(options.LACKING)


def test_notes_and_idle_options_in_a_config_are_ignored(adapted, adapters, tmp_path):
    lora, tuned = next(iter(adapters.items()))
    shutil.copytree(lora.lora_path, tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, trained_with="studio", is_final=True, bias="all", loftq_config={"loftq_bits": 4})
    [output] = adapted.generate([4, 5], greedy(), lora_request=LoRARequest("noted", 1, str(tmp_path)))
    tuned.assert_same(output, tuned.embed([4, 5]))

    edit_config(tmp_path, peft_version="9.0.0")
    with pytest.raises(InputError, match="is_final=True is unknown, and may be new in peft 9.0.0"):
        adapted.generate([4, 5], lora_request=LoRARequest("newer", 1, str(tmp_path)))


@pytest.mark.parametrize(
    "change", [{"target_modules": ["q_proj"]}, {"exclude_modules": r".*\.up_proj"}, {"layers_to_transform": 0}]
)
def test_tensors_that_the_config_leaves_out_are_refused(adapted, adapters, tmp_path, change):
    shutil.copytree(next(iter(adapters)).lora_path, tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, **change)
    with pytest.raises(InputError, match="a module that its config leaves out"):
        adapted.generate([4, 5], lora_request=LoRARequest("edited", 1, str(tmp_path)))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name,
        lambda name: name.replace(".default", ".sql"),
        lambda name: "module._orig_mod." + name.replace(".self_attn.", "._checkpoint_wrapped_module.self_attn."),
    ],
    ids=["default", "named", "wrapped"],
)
def test_a_whole_state_dict_under_its_live_names(adapted, folder_of, tmp_path, rename):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"], use_dora=True, modules_to_save=["lm_head"])
    tuned = save_adapter(folder_of("llama"), tmp_path, config)
    tensors = {rename(name): tensor.clone() for name, tensor in tuned.model.state_dict().items()}
    safetensors.torch.save_file(tensors, tmp_path / "adapter_model.safetensors")
    [output] = adapted.generate([4, 5], greedy(), lora_request=LoRARequest("live", 1, str(tmp_path)))
    tuned.assert_same(output, tuned.embed([4, 5]))

    tensors[rename("base_model.model.model.layers.1.self_attn.q_proj.base_layer.weight")] += 1
    with pytest.raises(InputError, match="q_proj.base_layer.weight, which is not supported"):
        adapted.load_lora_adapter("changed", tensors, config=config)


def test_two_adapters_in_one_file_are_refused(adapted):
    tensors = {f"model.layers.0.self_attn.q_proj.lora_A.{name}.weight": np.ones((2, HIDDEN)) for name in ("a", "b")}
    with pytest.raises(InputError, match="Save one adapter alone"):
        adapted.load_lora_adapter("both", tensors, config=peft.LoraConfig())


def test_soft_prompts(start, folder_of, reference, tmp_path):
    tuned = save_adapter(
        folder_of("llama"), tmp_path / "peft", peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=9)
    )
    torch.save(torch.tensor(rows := reference.random_rows(3)), tmp_path / "rows.pt")
    llm = start(soft_prompts={"tuned": tmp_path / "peft", "file": tmp_path / "rows.pt"}, enable_prompt_embeds=False)
    encode, (first, second) = (
        llm.get_tokenizer().encode,
        ({"type": "soft_prompt", "name": name} for name in ("tuned", "file")),
    )

    [plain] = llm.generate({"prompt_parts": [first, "Hi"]}, greedy(1))
    [chat] = llm.chat([{"role": "user", "content": ["Hi", first]}], greedy(1))
    for output, ids in ((plain, encode("Hi")), (chat, encode("user:Hi</s><s>"))):
        expected = tuned.model(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(0).numpy()
        assert_logprobs(output.outputs[0].logprobs[0], expected)
    assert chat.num_cached_tokens == 8
    [in_place] = llm.chat([{"role": "user", "content": [second]}], greedy())
    reference.assert_same(in_place, reference.rows(encode("user:"), rows, encode("</s><s>")[1:]))
    with pytest.raises(InputError, match="these are: tuned, file"):
        llm.generate({"prompt_parts": [{"type": "soft_prompt", "name": "other"}]})


def test_a_soft_prompt_that_does_not_fit_stops_the_start(start, adapters):
    for source, message in (
        (np.ones((2, HIDDEN + 1)), r"expected \(T, 48\)"),
        (next(iter(adapters)).lora_path, "peft_type LORA"),
    ):
        with pytest.raises(ValueError, match=f"The soft prompt 'mine' has .*{message}"):
            start(soft_prompts={"mine": source})
