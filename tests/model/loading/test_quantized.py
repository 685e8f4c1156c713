"""Quantized checkpoints against transformers, on the same weights as the format's own library widens them."""

import functools
import json
import logging
import shutil
from pathlib import Path

import jax
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

from intarsia import LoRARequest, load_differentiable
from intarsia.cli import main
from intarsia.model.config.hf_config import read_config
from intarsia.model.config.schemes import without_schemes
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.model.loading.tensor_reader import read_whole
from intarsia.model.params import params_in
from intarsia.serving.worker.sizing import size_in_bytes
from tests.conftest import VISION
from tests.support import quantized
from tests.support.adapted import save_adapter
from tests.support.backends import skip_if_this_jax_lacks
from tests.support.reference import TOLERANCE, Reference, assert_logprobs, first_logprobs, greedy
from tests.support.tiny import quick_and_slow
from tests.support.tiny_vision import VisionReference, picture

FIXTURES = Path(__file__).parents[2] / "fixtures/quantized"
FIXTURE_SCHEMES = {
    "awq": {"int4"},
    "gptq": {"int4"},
    "gptq-act-order": {"int4"},
    "modelopt-by-block": {"FP8"},
    "modelopt-by-tensor": {"FP8"},
    "modelopt-mixed": {"FP8", "NVFP4"},
    "modelopt-nvfp4": {"NVFP4"},
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return functools.cache(lambda family: quantized.save_wide_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="module")
def int4(wide, tmp_path_factory):
    return quantized.compress(wide("llama"), tmp_path_factory.mktemp("int4"), "int4 with zero points")


def assert_matches(llm, reference):
    parts = [[4, 5, 6], reference.random_rows(18), [7]]
    [output] = llm.generate({"prompt_parts": parts}, greedy(4))
    reference.assert_same(output, reference.rows(*parts), count=4)


def held_in(llm):
    return {scheme.name for scheme in llm._service.model.schemes}


@pytest.mark.parametrize("shards", quick_and_slow([2], [1]))
@pytest.mark.parametrize("name", quick_and_slow(sorted(quantized.COMPRESSED.keys() - {"NVFP4"}), ["NVFP4"]))
def test_compressed_tensors(start, wide, tmp_path, name, shards):
    """The head too, which two shards split unevenly."""
    source = quantized.save_wide_model("llama", tmp_path / "source", vocab_size=299, num_hidden_layers=1)
    packed, widened = quantized.compress(source, tmp_path, name, quantized.PROJECTIONS + "|lm_head.weight")
    llm = start(packed, tensor_parallel_size=shards, quantization="compressed-tensors")
    assert held_in(llm) == {name.split()[0]} and llm._service.model.spec.head.scheme
    assert_matches(llm, Reference(widened))


@pytest.mark.parametrize("backend", quick_and_slow(["xla"], ["pallas-triton", "pallas-tpu"]))
def test_other_back_ends_with_experts_and_shards(start, wide, tmp_path, backend):
    skip_if_this_jax_lacks(backend)
    packed, widened = quantized.compress(wide("qwen3-moe"), tmp_path, "int4 with zero points")
    assert_matches(start(packed, attention_backend=backend, block_size=16, tensor_parallel_size=2), Reference(widened))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "has_whole_experts"), [("cpu", False), ("xla", True), ("pallas-triton", False), ("pallas-tpu", True)]
)
def test_nvfp4_experts_each_have_their_own_global_scales(start, wide, tmp_path, backend, has_whole_experts):
    skip_if_this_jax_lacks(backend)
    packed, widened = quantized.compress(wide("qwen3-moe"), tmp_path, "NVFP4")
    options = {"attention_backend": backend, "enable_expert_parallel": has_whole_experts}
    llm = start(packed, tensor_parallel_size=2, block_size=16, **options)
    experts = [param for param in params_in(llm._service.model.spec.params()) if param.experts > 1]
    assert {param.scheme().name for param in experts} == {"NVFP4"}
    assert_matches(llm, Reference(widened))


@pytest.mark.slow
def test_nvfp4_is_updated_from_a_folder_with_other_global_scales(start, wide, tmp_path):
    tensors = safetensors.torch.load_file(wide("llama") / "model.safetensors")
    halved = quantized.rewrite(wide("llama"), tmp_path / "halved", {name: one / 2 for name, one in tensors.items()})
    llm = start(quantized.compress(halved, tmp_path / "old", "NVFP4")[0])
    packed, widened = quantized.compress(wide("llama"), tmp_path / "new", "NVFP4")
    llm.update_weights(packed)
    assert_matches(llm, Reference(widened))


@pytest.mark.parametrize("family", quick_and_slow(["qwen3.5-moe"], ["mixtral", "gemma4-moe", "ministral3"]))
def test_qwens_fp8(start, wide, tmp_path, family):
    """Qwen3.5 leaves two of the four matrices that we fuse in 16 bits. Gemma 4 has all experts in one tensor."""
    is_fused = family == "gemma4-moe"
    modules = quantized.PROJECTIONS + r"|.*experts\.\w+_proj"
    packed, widened = quantized.save_block_fp8(wide(family), tmp_path, modules, fused_experts=is_fused)
    llm = start(packed, tensor_parallel_size=2)
    experts = [param for param in jax.tree.leaves(llm._service.model.spec.params()) if param.experts > 1]
    assert held_in(llm) == {"FP8"} and all(param.scheme() for param in experts)
    assert_matches(llm, Reference(widened))


@pytest.mark.parametrize("shards", quick_and_slow([4], [1]))
def test_gpt_oss(start, wide, tmp_path, shards):
    """Four shards split each group of 32."""
    folder = quantized.save_gpt_oss_mxfp4(wide("gpt-oss"), tmp_path / "mxfp4")
    reference = Reference(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))
    reference.model.float()
    llm = start(folder, tensor_parallel_size=shards)
    assert held_in(llm) == {"MXFP4"}
    assert llm._service.model.spec.layers.layers == read_config(folder, {})[1].layers.layers
    assert_matches(llm, reference)

    logits, weights = load_differentiable(folder)
    rows = reference.random_rows(5)
    found = logits(weights, np.zeros(5, np.int32), rows, np.zeros(5, bool))
    np.testing.assert_allclose(found, reference.logits(rows), 0, TOLERANCE)


@pytest.mark.parametrize("shards", quick_and_slow([2], [1]))
@pytest.mark.parametrize(
    "name", quick_and_slow(sorted(FIXTURE_SCHEMES.keys() - {"modelopt-nvfp4"}), ["modelopt-nvfp4"])
)
def test_files_from_autoawq_gptqmodel_and_modelopt(start, name, shards):
    expected = np.load(FIXTURES / name / "expected.npz")
    llm = start(FIXTURES / name, tensor_parallel_size=shards, skip_tokenizer_init=True)
    assert held_in(llm) == FIXTURE_SCHEMES[name]
    [output] = llm.generate(expected["ids"].tolist(), greedy(1, prompt_logprobs=5, detokenize=False))
    for found, row in zip(output.prompt_logprobs[1:], expected["logprobs"], strict=False):
        assert_logprobs(found, row)


def test_modules_that_stay_in_16_bits_in_some_layers(start, wide, tmp_path):
    modules = r".*layers\.[02].*(q|v|down)_proj\.weight|.*layers\.2.*up_proj.weight|.*embed_tokens.weight"
    packed, widened = quantized.compress(wide("llama"), tmp_path, "FP8 by channel", modules)
    assert_matches(start(packed), Reference(widened))


def test_experts_that_are_quantized_unalike_are_widened(start, wide, tmp_path, caplog):
    packed, widened = quantized.compress(wide("qwen3-moe"), tmp_path, "int4", r".*experts\.([0-3]\..*|\d\.up_proj.*)")
    with caplog.at_level(logging.WARNING):
        assert_matches(start(packed), Reference(widened))
    assert "gate_proj.weight is not quantized alike" in caplog.text and "up_proj" not in caplog.text


def assert_same_weights(packed, widened):
    """Compares every tensor of the language model as it is read, and returns the kinds of those that are quantized."""
    _, spec = read_config(packed, {})
    ours, theirs = (Checkpoint(str(folder)).tensor_reader(folder, spec.quantization) for folder in (packed, widened))
    tensors = dict(named for param in params_in(without_schemes(spec).params()) for named in param.named_tensors())
    for name, tensor in tensors.items():
        np.testing.assert_allclose(read_whole(ours, name, tensor), read_whole(theirs, name, tensor), rtol=1e-6)
    return {scheme.name for scheme in map(ours.scheme_of, tensors) if scheme}


@pytest.mark.parametrize("name", ["int4", "int4 with zero points", "MXFP4", "FP8 by channel"])
def test_compressed_experts_that_are_stored_in_one_tensor(wide, tmp_path, name):
    packed, widened = quantized.compress(wide("qwen3-moe"), tmp_path, name, r".*experts.*")
    apart = safetensors.torch.load_file(packed / "model.safetensors")
    fused = {key: tensor for key, tensor in apart.items() if ".experts." not in key}
    for key in apart:
        experts, is_first, ending = key.partition(".0.down_proj.weight")
        if is_first and ending != "_shape":
            gate, up, down = (
                torch.stack([apart[f"{experts}.{number}.{module}_proj.weight{ending}"] for number in range(6)])
                for module in ("gate", "up", "down")
            )
            fused |= {f"{experts}.gate_up_proj{ending}": torch.cat([gate, up], 1), f"{experts}.down_proj{ending}": down}
    assert assert_same_weights(quantized.rewrite(packed, tmp_path / "fused", fused), widened) == {name.split()[0]}


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
        {"quant_algo": "FP8", "producer": {"name": "modelopt"}},
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "FP8"}}},
    ],
)
def test_other_spellings_of_fp8(wide, tmp_path, config):
    packed, widened = quantized.compress(wide("llama"), tmp_path, "FP8 by channel")
    tensors = safetensors.torch.load_file(packed / "model.safetensors")
    assert assert_same_weights(quantized.rewrite(packed, tmp_path / "spelt", tensors, config), widened) == {"FP8"}


@pytest.mark.parametrize(("method", "file"), [("awq", "quant_config.json"), ("gptq", "quantize_config.json")])
def test_other_spellings_of_awq_and_gptq(tmp_path, method, file):
    _, usual = read_config(FIXTURES / method, {})
    config = json.loads((FIXTURES / method / "config.json").read_text())
    written = config.pop("quantization_config")
    marlin = {"quantization_config": written | {"quant_method": f"{method}_marlin"}}
    assert read_config(FIXTURES / method, marlin)[1] == usual
    del written["quant_method"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / file).write_text(json.dumps(written))
    assert read_config(tmp_path, {})[1] == usual
    (tmp_path / file).write_text(json.dumps(written | {"bits": 8}))
    assert read_config(tmp_path, {})[1].quantization is None


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}, "kv_cache_scheme": {}},
        {"quant_method": "compressed-tensors", "sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}},
        {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"},
    ],
)
def test_a_checkpoint_whose_weights_are_plain(wide, tmp_path, config):
    tensors = safetensors.torch.load_file(wide("llama") / "model.safetensors")
    tensors["model.layers.0.self_attn.k_scale"] = torch.tensor([0.02])
    folder = quantized.rewrite(wide("llama"), tmp_path / "model", tensors, config)
    assert assert_same_weights(folder, wide("llama")) == set()
    assert read_config(folder, {})[1].params() == read_config(wide("llama"), {})[1].params()


def test_a_model_with_images(start, vision_folder_of, tmp_path):
    packed, widened = quantized.compress(vision_folder_of("llava"), tmp_path, "FP8 by tensor")
    llm = start(packed, **VISION)
    image = picture(20, 30)
    [output] = llm.generate({"prompt": "<image>?", "multi_modal_data": {"image": image}}, greedy(3))
    VisionReference(widened).assert_same(output, "<image>?", [image], count=3)


def test_dora_on_a_quantized_model(start, int4, tmp_path):
    packed, widened = int4
    reference = save_adapter(widened, tmp_path, peft.LoraConfig(r=2, target_modules="all-linear", use_dora=True))
    llm = start(packed, enable_lora=True, max_lora_rank=2, max_loras=1)
    [output] = llm.generate([4, 5, 6], greedy(4), lora_request=LoRARequest("dora", 1, str(tmp_path)))
    reference.assert_same(output, reference.embed([4, 5, 6]), count=4)


def test_the_weights_take_the_memory_of_their_files(start, int4):
    """Zero points take a byte each, and not half of one."""
    packed, _ = int4
    stored = safetensors.torch.load_file(packed / "model.safetensors")
    of_layers = sum(tensor.nbytes for name, tensor in stored.items() if "layers" in name)
    for backend in ("cpu", "xla"):
        llm = start(packed, attention_backend=backend)
        weights = llm._service.engine.core.device.resident.backbone_weights
        assert size_in_bytes(weights["layers"]) <= 1.03 * of_layers


@pytest.mark.parametrize("kind", ["int4", "fp8", "mxfp4", "gptq-act-order"])
def test_convert_keeps_them_packed(start, wide, int4, tmp_path, kind):
    source = {
        "int4": lambda: int4[0],
        "fp8": lambda: quantized.save_block_fp8(wide("qwen3-moe"), tmp_path)[0],
        "mxfp4": lambda: quantized.save_gpt_oss_mxfp4(wide("gpt-oss"), tmp_path / "source"),
        "gptq-act-order": lambda: FIXTURES / kind,
    }[kind]()
    main(["convert", str(source), str(tmp_path / "once")])
    main(["convert", str(tmp_path / "once"), str(tmp_path / "twice")])
    assert json.loads((tmp_path / "twice/intarsia.json").read_text())["format"] == 2
    ours, theirs = (start(folder, skip_tokenizer_init=True) for folder in (tmp_path / "twice", source))
    assert ours._service.model.spec == theirs._service.model.spec and held_in(ours)
    outputs = (llm.generate([4, 5, 6], greedy(1, detokenize=False))[0] for llm in (ours, theirs))
    np.testing.assert_array_equal(*map(first_logprobs, outputs))


def test_dummy_weights_follow_the_config(start, int4, tmp_path):
    shutil.copy(int4[0] / "config.json", tmp_path)
    llm = start(tmp_path, load_format="dummy")
    [output] = llm.generate([4, 5, 6], greedy(2, detokenize=False))
    assert held_in(llm) == {"int4"} and np.isfinite(first_logprobs(output)).all()


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "names bitsandbytes"),
        ({"quant_method": "gptq", "bits": 8}, "gptq with bits=8"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp": {"bits": 3}}}, "gptq with bits=3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "awq with version='GEMV'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "modelopt's NVFP4_AWQ"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "modelopt's NVFP4 with group_size=32"),
        ({"quant_algo": "NVFP4", "pre_quant_scale": True}, "modelopt's NVFP4 with pre_quant_scale=True"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "INT8"}}}, "modelopt's INT8"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt='e5m2'"),
        (compressed(num_bits=8, type="int", strategy="channel"), "int8 weights by channel"),
        ({"quant_method": "compressed-tensors", "quantization_config": compressed(num_bits=8)}, "int8 weights"),
        (compressed(num_bits=4, type="float", strategy="tensor_group", group_size=32), "NVFP4 with group_size=32"),
        (compressed(num_bits=4, type="float", strategy="group", group_size=16), "float4 weights by group"),
        (compressed(num_bits=4, strategy="group") | {"transform_config": {"a": 1}}, "transform_config"),
        (compressed(num_bits=8, type="float") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "quantization_config is not valid"),
    ],
)
def test_other_schemes_are_refused_before_the_weights_are_fetched(start, folder_of, monkeypatch, config, message):
    monkeypatch.delattr(Checkpoint, "tensor_reader")
    with pytest.raises(ValueError, match=message):
        start(hf_overrides={"quantization_config": config})


def test_the_option_must_agree_with_the_checkpoint(start, int4):
    with pytest.raises(ValueError, match="quantization is fp8, but the checkpoint is not quantized"):
        start(quantization="fp8")
    with pytest.raises(ValueError, match="quantization is awq, but the checkpoint's is compressed-tensors"):
        start(int4[0], quantization="awq")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, name: tensors.pop(f"{name}_scale"), "lack the tensor .*down_proj.weight_scale"),
        (lambda tensors, name: tensors.update({f"{name}_scale": torch.ones(5, 7)}), "down_proj lack the shapes"),
        (lambda tensors, name: tensors[name].view(torch.uint8)[3].fill_(255), "down_proj.weight holds NaN"),
        (lambda tensors, name: tensors.update({name: tensors[name][:, :64]}), "the config says"),
    ],
)
def test_damaged_tensors_are_named(start, wide, tmp_path, damage, message):
    packed, _ = quantized.compress(wide("llama"), tmp_path, "FP8 by channel")
    tensors = safetensors.torch.load_file(packed / "model.safetensors")
    damage(tensors, "model.layers.1.mlp.down_proj.weight")
    with pytest.raises(ValueError, match=message):
        start(quantized.rewrite(packed, tmp_path / "damaged", tensors))
