from pathlib import Path

import jax.numpy as jnp
import pytest
import torch

from intarsia.compile_cache.targets import GIB
from intarsia.model.loading.hf_config import read_config
from intarsia.ops import host, registry
from intarsia.serving.config import EngineConfig
from intarsia.serving.device import sizing, startup
from intarsia.serving.device.choosing import choose_model

LLAMA = Path(__file__).parents[2] / "configs/shapes/llama-3.1-8b"
SPEC = read_config(LLAMA, {})[1]
KV_BYTES_PER_POSITION = 2 * 32 * 8 * 128 * 2


def limits_for(platform, memory=None, **options):
    config = EngineConfig.from_arguments(model=LLAMA, **options)
    return sizing.choose_limits(config, choose_model(config, SPEC, None, platform), memory)


def test_an_accelerators_cache_takes_what_the_weights_leave():
    limits = limits_for("gpu", 72 * GIB)
    left = 72 * GIB - 2 * 8.03e9
    assert left - 4 * GIB < limits.pages * limits.page_size * KV_BYTES_PER_POSITION < left - GIB
    assert (limits.max_model_len, limits.slots, limits.token_budget) == (131072, 256, 2048)
    assert len(limits.token_buckets.sizes) + len(limits.sampler_buckets.sizes) <= 21


def test_a_model_that_does_not_fit_is_told_so():
    with pytest.raises(ValueError, match=r"weights take 15\.0 GiB of the 14\.0 GiB"):
        limits_for("tpu", 14 * GIB)


@pytest.mark.parametrize(("platform", "memory"), [("cpu", None), ("gpu", 72 * GIB)])
@pytest.mark.parametrize("option", ["kv_cache_memory_bytes", "num_gpu_blocks_override"])
def test_a_cache_larger_than_the_memory_is_refused_before_anything_loads(platform, memory, option):
    with pytest.raises(ValueError, match=f"KV cache would take .* {option}"):
        limits_for(platform, memory, **{option: 2**50})


def test_memory_that_runs_out_all_the_same_names_the_options(start, monkeypatch):
    monkeypatch.setattr(startup, "JaxDevice", lambda *_: jnp.zeros(2**50).block_until_ready())
    with pytest.raises(ValueError, match=r"too little memory for the KV cache\. Lower kv_cache_memory_bytes"):
        start()


def test_the_default_context_shrinks_to_the_cache_but_a_chosen_one_does_not(caplog):
    assert limits_for("cpu").max_model_len == 2 * GIB // KV_BYTES_PER_POSITION
    assert "max_model_len is 16384" in caplog.text
    assert limits_for("cpu", max_model_len=32768).pages == 2048
    with pytest.raises(ValueError, match="holds 320 positions, too few for one request of max_model_len 1000"):
        limits_for("cpu", max_model_len=1000, block_size=32, num_gpu_blocks_override=10)
    with pytest.raises(ValueError, match="above the 131072 positions"):
        limits_for("cpu", max_model_len=200_000)


def test_sizes_follow_their_options():
    limits = limits_for("cpu", max_num_batched_tokens=20, kv_cache_memory_bytes=GIB, block_size=32)
    assert (limits.slots, limits.token_buckets.sizes, limits.pages) == (20, (1, 4, 16, 20), 256)


@pytest.mark.parametrize(
    ("dtype", "stored", "platform", "expected"),
    [
        ("auto", "float32", "cpu", ("bfloat16", "bfloat16" if "avx512_bf16" in host.processor() else "float16")),
        ("mixed", "bfloat16", "cpu", ("bfloat16", "float16")),
        ("auto", "float16", "cpu", ("float16", "float16")),
        ("auto", "float16", "tpu", ("bfloat16", "bfloat16")),
        (torch.bfloat16, "float16", "cpu", ("bfloat16", "bfloat16")),
        (jnp.float32, "bfloat16", "gpu", ("float32", "float32")),
    ],
)
def test_types_of_weights_and_cache(dtype, stored, platform, expected):
    model = choose_model(EngineConfig.from_arguments(model="m", dtype=dtype), SPEC, stored, platform)
    assert (model.weight_dtype.name, model.attention.cache_dtype.name) == expected
    assert model.may_round == (dtype in ("auto", torch.bfloat16))


def test_mixed_is_refused_on_an_accelerator():
    with pytest.raises(ValueError, match="dtype mixed is for CPUs"):
        choose_model(EngineConfig("m", dtype="mixed"), SPEC, None, "tpu")


def test_auto_is_the_platforms_own_back_end_and_xla_the_fallback(monkeypatch):
    def chosen(platform):
        return choose_model(EngineConfig("m"), SPEC, None, platform).attention.name

    assert [chosen(platform) for platform in ("cpu", "gpu", "tpu")] == ["cpu", "pallas-triton", "pallas-tpu"]
    monkeypatch.setattr(registry, "load_library", lambda: None)
    assert chosen("cpu") == "xla"


def test_harmless_vllm_options_are_accepted_with_one_line(caplog):
    caplog.set_level("INFO")
    options = EngineConfig.from_arguments(model="m", enforce_eager=True, tensor_parallel_size=1, quantization=None)
    assert options == EngineConfig("m")
    assert caplog.messages == ["enforce_eager is accepted and has no effect."]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "gguf"}, "quantization 'gguf' is not supported"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"max_model_length": 5}, "Is max_model_len meant"),
        ({"dtype": "int8"}, "dtype 'int8'"),
        ({"block_size": 0}, "block_size"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization"),
        ({"hf_overrides": "a"}, "hf_overrides"),
    ],
)
def test_other_options_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        EngineConfig.from_arguments(model="m", **options)
