"""The programs that a GPU gets, run on the CPU: unrolled layers, and LoRA and sampling with no loop."""

from dataclasses import replace

import jax
import numpy as np
import peft
import pytest

from intarsia import LoRARequest
from intarsia.model.config.hf_config import read_config
from intarsia.model.loading import loader
from intarsia.model.loading.dummy import DummyReader
from intarsia.model.loading.weight_formats import Formats
from intarsia.ops.matmul.kernel import XlaMatmul
from intarsia.serving.worker.startup import bootstrap
from tests.support.adapted import on_fused_experts, save_adapter
from tests.support.backends import cpu_mesh
from tests.support.own_code import assert_own_code_matches_a_plain_loop
from tests.support.reference import assert_draws_stay_within_top_k_and_top_p, greedy
from tests.support.tiny import quick_and_slow
from tests.support.tiny_hooks import HOOKS

IDS = np.random.default_rng(2).integers(0, 256, 30).tolist()


@pytest.fixture
def start_as_gpu(start, monkeypatch):
    """Only the kernels stay the CPU's."""
    choose = bootstrap.choose_model
    monkeypatch.setattr(bootstrap, "choose_model", lambda *given: replace(choose(*given), platform="gpu"))
    return lambda family, **options: start(family, unroll_layers=True, num_gpu_blocks_override=64, **options)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3.5-moe", "gemma4-shared"])
def test_unrolled_layers_that_differ_or_share_state(start_as_gpu, reference_of, family):
    llm, reference = start_as_gpu(family), reference_of(family)
    prompts = [[IDS[:9], reference.random_rows(12)], [IDS[:2]]]
    outputs = llm.generate([{"prompt_parts": parts} for parts in prompts], greedy())
    for parts, output in zip(prompts, outputs, strict=True):
        reference.assert_same(output, reference.rows(*parts))


@pytest.mark.slow
def test_hooks_steering_a_kv_prefix_and_a_session(start_as_gpu, reference):
    assert_own_code_matches_a_plain_loop(start_as_gpu("llama", hooks=HOOKS), reference)


@pytest.mark.parametrize("shards", quick_and_slow([2], [1]))
def test_adapters_and_draws_beside_the_base_model(start_as_gpu, folder_of, reference, tmp_path, shards):
    llm = start_as_gpu("llama", enable_lora=True, max_loras=2, max_lora_rank=4, tensor_parallel_size=shards)
    references = [reference]
    adapters = [None]
    for rank, modules in [(4, "all-linear"), (2, ["k_proj", "down_proj"])]:
        config = peft.LoraConfig(r=rank, target_modules=modules)
        references.append(save_adapter(folder_of("llama"), tmp_path / str(rank), config))
        adapters.append(LoRARequest(str(rank), rank, str(tmp_path / str(rank))))
    outputs = llm.generate([IDS] * 3, greedy(), lora_request=adapters)
    for own, output in zip(references, outputs, strict=True):
        own.assert_same(output, reference.embed(IDS))
    assert_draws_stay_within_top_k_and_top_p(llm, reference, IDS[:5])


@pytest.mark.slow
def test_an_adapter_on_experts_beside_the_base_model(start_as_gpu, folder_of, reference_of, tmp_path):
    references = [reference_of("mixtral"), save_adapter(folder_of("mixtral"), tmp_path, on_fused_experts())]
    options = {"attention_backend": "xla", "tensor_parallel_size": 2, "enable_expert_parallel": False}
    llm = start_as_gpu("mixtral", enable_lora=True, lora_modules={"tuned": tmp_path}, **options)
    outputs = llm.generate([IDS] * 2, greedy(), lora_request=[None, LoRARequest("tuned")])
    for own, output in zip(references, outputs, strict=True):
        own.assert_same(output, own.embed(IDS))


@pytest.mark.parametrize("is_int8", [False, True])
def test_dummy_matrices_are_made_on_the_device(folder_of, monkeypatch, is_int8):
    params = read_config(folder_of("llama"), {})[1].params()
    formats = Formats(XlaMatmul(on_cpu=False), np.dtype("bfloat16"), int8=is_int8)
    from_host = loader.load_weights(params, DummyReader(params), formats, cpu_mesh(2))
    read_names = []

    class Watched(DummyReader):
        def __call__(self, name, shape, index):
            read_names.append(name)
            return super().__call__(name, shape, index)

    monkeypatch.setattr(loader, "_is_accelerator", lambda _: True)
    weights = loader.load_weights(params, Watched(params), formats, cpu_mesh(2))
    assert read_names and all("norm" in name for name in read_names)
    assert jax.tree.map(jax.typeof, weights) == jax.tree.map(jax.typeof, from_host)
    values, *scales = (np.float32(array) for array in jax.tree.leaves(weights["layers"][0]["mlp"]["down"].weight))
    assert (values * scales[0].mean() if scales else values).std() == pytest.approx(0.02, rel=0.05)
