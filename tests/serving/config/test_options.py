from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from intarsia.model.config.hf_config import read_config
from intarsia.ops import host, registry
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.worker.startup.selection import choose_model

LLAMA = Path(__file__).parents[3] / "configs/shapes/llama-3.1-8b"
SPEC = read_config(LLAMA, {})[1]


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
        ({"torch_dtype": "float32"}, "Is dtype meant"),
        ({"dtype": "int8"}, "dtype 'int8'"),
        ({"block_size": 0}, "block_size"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization"),
        ({"hf_overrides": "a"}, "hf_overrides"),
    ],
)
def test_other_options_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        EngineConfig.from_arguments(model="m", **options)


@pytest.mark.parametrize(
    ("name", "accepted", "refused", "expected"),
    [
        ("enable_lora", [True, 0, 1, np.True_], ["false", 2, 1.0], "True or False"),
        ("max_loras", [2], [True, 2.0, "2"], "an integer"),
        ("gpu_memory_utilization", [1, 0.5, np.float32(0.5), np.int64(1)], [True, np.True_, "0.5"], "a number"),
        ("hf_token", ["secret", True], [b"secret", 2], "a string"),
        ("allowed_media_domains", [["a"], ("a",)], ["a", [1], {"a"}], "a list of strings"),
    ],
)
def test_values_are_checked_and_never_converted(name, accepted, refused, expected):
    for value in accepted:
        assert getattr(EngineConfig("m", **{name: value}), name) is value
    for value in refused:
        with pytest.raises(ValueError, match=f"{name} must be {expected}"):
            EngineConfig("m", **{name: value})
