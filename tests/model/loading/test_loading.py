import json
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
import safetensors.torch
import torch

from intarsia import SamplingParams
from intarsia.model.blocks.rope import Rope
from intarsia.model.config.hf_config import read_config
from intarsia.model.loading import loader
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.model.loading.weight_formats import Formats
from intarsia.model.params import params_in
from intarsia.serving.worker.sizing import size_in_bytes
from tests.support import tiny
from tests.support.backends import cpu_mesh, make_matmul
from tests.support.reference import greedy

IDS = list(range(20, 50))
CONFIGS = Path(__file__).parents[3] / "configs"


@pytest.fixture
def copy(folder_of, tmp_path):
    return shutil.copytree(folder_of("llama"), tmp_path / "model")


def edit_json(path, drop=(), **changes):
    content = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(content | changes))


def ropes_of(folder, overrides):
    """By layer."""
    return [layer.find(Rope)[0] for layer in read_config(folder, overrides)[1].layers.layers]


def test_sharded_weights_with_a_config_as_transformers_4_wrote_it(start, reference, tmp_path):
    tiny.save_model("llama", tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    older = {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **tiny.LLAMA3_ROPE}, "torch_dtype": "float32"}
    edit_json(tmp_path / "config.json", drop=("rope_parameters", "dtype", "head_dim"), **older)
    reference.assert_same(start(tmp_path).generate(IDS, greedy())[0], reference.embed(IDS))


def test_gemma_3_as_transformers_4_wrote_it(folder_of, tmp_path):
    shutil.copy(folder_of("gemma3") / "config.json", tmp_path)
    older = {"rope_theta": 2000.0, "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    dropped = "rope_parameters", "layer_types", "_sliding_window_pattern"
    edit_json(tmp_path / "config.json", drop=dropped, sliding_window_pattern=2, **older)
    assert read_config(tmp_path, {})[1] == read_config(folder_of("gemma3"), {})[1]
    usual = ropes_of(folder_of("gemma3"), {})
    for folder in (tmp_path, folder_of("gemma3")):
        sliding, full, _ = ropes_of(folder, {"rope_parameters": {"factor": 16.0}})
        assert (sliding, full) == (usual[0], replace(usual[1], factor=16))
        sliding, full, _ = ropes_of(folder, {"rope_parameters": {"sliding_attention": {"rope_theta": 9.0}}})
        assert (sliding, full) == (replace(usual[0], rope_theta=9), usual[1])


def test_rope_overrides_in_the_older_spelling_take_effect(folder_of):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    spec = read_config(folder_of("qwen3"), {"rope_scaling": yarn})[1]
    [rope] = spec.layers.find(Rope)
    assert (rope.rope_type, rope.rope_theta, spec.max_positions) == ("yarn", 10000, 512)
    rope = ropes_of(folder_of("llama"), {"rope_theta": 7.0})[0]
    assert (rope.rope_type, rope.rope_theta) == ("llama3", 7)
    rope = ropes_of(folder_of("llama"), {"rope_parameters": yarn})[0]
    assert (rope.rope_type, rope.rope_theta) == ("yarn", 500)
    rope = ropes_of(folder_of("llama"), {"rope_scaling": {"factor": 16.0}})[0]
    assert (rope.rope_type, rope.factor) == ("llama3", 16)
    for wrong, message in ((4, "must be a dict"), ({"factor": 2.0}, "needs a rope_type")):
        with pytest.raises(ValueError, match=message):
            read_config(folder_of("qwen3"), {"rope_scaling": wrong})


@pytest.mark.parametrize("family", ["gemma3", "qwen"])
@pytest.mark.parametrize("nest", [lambda fields: fields, lambda fields: {"text_config": fields}])
def test_an_override_reaches_a_nested_config_and_changes_nothing_else(vision_folder_of, family, nest):
    folder, linear = vision_folder_of(family), {"rope_type": "linear", "factor": 2.0}
    usual = read_config(folder, {})[1]
    assert read_config(folder, nest({"max_position_embeddings": 9999}))[1] == replace(usual, max_positions=9999)
    rope = {"rope_parameters": {"full_attention": linear}} if family == "gemma3" else {"rope_scaling": linear}
    assert ropes_of(folder, nest(rope))[1] == replace(ropes_of(folder, {})[1], **linear)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["BloomForCausalLM"]}, "BloomForCausalLM"),
        ({"architectures": None, "model_type": "mamba"}, "model_type 'mamba'"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "lack the tensor score.weight"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config names hqq"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "mish"),
        ({"is_causal": False}, "is_causal"),
        ({"intermediate_size": 81}, r"down_proj.weight has the shape \(48, 80\); the config says \(48, 81\)"),
        ({"num_hidden_layers": 4}, "lack the tensor model.layers.3"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(start, copy, changes, named):
    edit_json(copy / "config.json", **changes)
    with pytest.raises(ValueError, match=named):
        start(copy)


@pytest.mark.parametrize("where", [lambda fields: fields, lambda fields: {"text_config": fields}])
def test_another_scheme_is_refused_in_a_model_with_images(vision_folder_of, where):
    with pytest.raises(ValueError, match="quantization_config"):
        read_config(vision_folder_of("llava"), where({"quantization_config": {"quant_method": "hqq"}}))


def test_gemma_that_is_bidirectional_is_refused(folder_of):
    with pytest.raises(ValueError, match="use_bidirectional_attention"):
        read_config(folder_of("gemma3"), {"use_bidirectional_attention": True})


def test_linear_rope_scaling_extends_the_context_except_on_gemma_3(folder_of):
    linear = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    assert read_config(folder_of("llama"), linear)[1].max_positions == 4 * 128
    assert read_config(folder_of("gemma3"), linear)[1].max_positions == 128


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", b"version https://git-lfs", "model.safetensors is damaged"),
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "config.json is not valid JSON"),
        ("tokenizer.json", None, "has no tokenizer"),
        ("tokenizer.json", b"[]", "tokenizer .* cannot be loaded"),
    ],
)
def test_missing_and_damaged_files_are_named(start, copy, file, content, message):
    (copy / file).unlink() if content is None else (copy / file).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        start(copy)


def test_a_path_that_is_not_there_is_not_looked_up_on_the_hub(start, tmp_path):
    with pytest.raises(ValueError, match="is not a folder. Give"):
        start(tmp_path / "absent")


def test_dummy_weights_need_only_a_config(start, folder_of, tmp_path):
    shutil.copy(folder_of("llama") / "config.json", tmp_path)
    [choice] = start(tmp_path, load_format="dummy").generate(IDS, greedy())[0].outputs
    assert (len(choice.token_ids), choice.finish_reason, choice.text) == (8, "length", "")


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("smollm2-135m", 135),
        ("qwen3-0.6b", 596),
        ("llama-3.1-8b", 8030),
        ("gemma-2-9b", 9242),
        ("gemma-3-27b", 27009),
        ("llama-3.1-70b", 70554),
    ],
)
def test_shipped_shapes_have_the_published_sizes(name, millions):
    spec = read_config(CONFIGS / "shapes" / name, {})[1]
    assert round(sum(param.size() for param in params_in(spec.params())) / 1e6) == millions


def test_generation_config_gives_defaults_and_every_eos(start, copy, reference):
    tokens = reference.generate(reference.embed(IDS), 6)
    edit_json(copy / "generation_config.json", temperature=0.3, top_k=1, max_new_tokens=2, eos_token_id=[5, tokens[3]])
    llm = start(copy)
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.3, top_k=1, max_tokens=2)
    assert llm.generate(IDS)[0].outputs[0].token_ids == tokens[:2]
    [choice] = llm.generate(IDS, SamplingParams(temperature=0))[0].outputs
    assert (choice.token_ids, choice.finish_reason, choice.stop_reason) == (tokens[:4], "stop", None)
    assert llm.generate(IDS, greedy(6))[0].outputs[0].token_ids == tokens

    capped = start(copy, generation_config="vllm", override_generation_config={"max_new_tokens": 3})
    assert capped.get_default_sampling_params() == SamplingParams(max_tokens=3)
    assert capped.generate(IDS, greedy(6))[0].outputs[0].token_ids == tokens[:3]


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_loading_holds_no_second_copy(folder_of, tmp_path, file):
    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 20, "vocab_size": 40_000}
    params = read_config(folder_of("llama"), shape)[1].params()
    tensors = {
        name: torch.ones(tensor.shape, dtype=torch.bfloat16)
        for param in params_in(params)
        for name, tensor in param.named_tensors()
    }
    save = torch.save if file.endswith(".bin") else safetensors.torch.save_file
    save(tensors, tmp_path / file)
    shutil.copy(folder_of("llama") / "config.json", tmp_path)
    read = Checkpoint(str(tmp_path)).tensor_reader(tmp_path)
    formats = Formats(make_matmul("cpu"), np.dtype("bfloat16"))
    tracemalloc.start()
    weights = loader.load_weights(params, read, formats, cpu_mesh())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 0.25 * size_in_bytes(weights)  # of the blocks on their way; the weights' own pages are not traced


def test_jax_adopts_the_hosts_pages_and_zeros_take_no_memory():
    block = np.ones((1, 2**26), np.uint8)
    zeros = np.zeros_like(block)
    process = psutil.Process()
    before = process.memory_info().rss
    builder = loader.HostArrayBuilder(jax.ShapeDtypeStruct((4, block.size), block.dtype))
    for one in (zeros, block, zeros, zeros):
        builder.append(one)
    array = jax.device_put(builder.whole, may_alias=True).block_until_ready()
    assert process.memory_info().rss - before < 1.5 * block.size
    assert np.asarray(array)[:, -1].tolist() == [0, 1, 0, 0]


def test_the_accelerators_way_of_assembling_gives_the_same_array():
    whole = np.random.default_rng(0).normal(size=(10, 6)).astype("bfloat16")
    spec = jax.ShapeDtypeStruct(whole.shape, whole.dtype)
    for builder in (loader.HostArrayBuilder(spec), loader.DeviceArrayBuilder(spec, jax.devices()[0])):
        for block in np.split(whole, [4, 8]):
            builder.append(block)
        np.testing.assert_array_equal(builder.finish(), whole)
