"""The real serving programs, lowered for chips whose compilers are not installed."""

import json

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from intarsia.model.config.hf_config import read_config
from intarsia.model.sharding import AXIS
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.worker import sizing
from intarsia.serving.worker.catalog import describe
from intarsia.serving.worker.startup.expert_parallel import with_experts_sharded
from intarsia.serving.worker.startup.selection import choose_model
from tests.support.backends import HAS_TRITON
from tests.support.shapes import QUANTIZED, SHAPES, WITH_OTHER_KERNELS, WITH_TOWERS, first_layers

TPUS = ["TPU v5 lite", "TPU v6 lite", "TPU7x"]
H100 = "NVIDIA H100 80GB HBM3"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def lowered(name, chip, model, overrides=None, shards=1, **options):
    """The program's StableHLO, and the model as it would be served."""
    platform, dialect = ("tpu", "tpu") if chip in TPUS else ("gpu", "cuda")
    options = EngineConfig("model", max_model_len=8192, tensor_parallel_size=shards, **options)
    spec = with_experts_sharded(options, read_config(SHAPES / model, overrides or {})[1], platform)
    chosen = choose_model(options, spec, None, platform)
    [program] = [one for one in describe(chosen, sizing.choose_limits(options, chosen, 90 * 2**30)) if one.name == name]
    mesh = AbstractMesh((shards,), (AXIS,), abstract_device=AbstractDevice(chip, 1, platform))
    with jax.sharding.use_abstract_mesh(mesh):
        return program.lower(mesh, dialect).as_text(), chosen


def assert_two_all_reduces_a_layer(text, chosen):
    expected = 1 + 2 * len(chosen.spec.layers.bodies) if chosen.shards > 1 else 0  # with the embedding's
    assert text.count("stablehlo.all_reduce") == expected


@pytest.mark.parametrize(
    ("chip", "model", "shards", "bucket"),
    [
        ("TPU v5 lite", "smollm2-135m", 1, 16),
        ("TPU v6 lite", "gemma-2-9b", 4, 2048),
        ("TPU7x", "llama-3.1-8b", 4, 256),
        *(
            slow(chip, model, 1, 256)
            for chip in TPUS
            for model in [*WITH_OTHER_KERNELS, "lfm2-1.2b", "deepseek-v2-lite"]
        ),
    ],
)
def test_a_tpus_backbone(chip, model, shards, bucket):
    text, chosen = lowered(f"backbone_{bucket}", chip, model, shards=shards)
    assert "tpu_custom_call" in text
    assert_two_all_reduces_a_layer(text, chosen)


@pytest.mark.parametrize("chip", [TPUS[0], *map(slow, TPUS[1:])])
@pytest.mark.parametrize(
    ("model", "scheme"),
    [
        ("gpt-oss-20b", "mxfp4"),
        slow("llama-3.1-8b", "gptq"),
        slow("qwen3-30b-a3b", "fp8"),
        slow("qwen3-30b-a3b", "nvfp4"),
    ],
)
def test_a_tpus_backbone_on_quantized_weights_and_an_fp8_cache(chip, model, scheme):
    overrides = {"quantization_config": QUANTIZED[scheme]}
    text, chosen = lowered("backbone_16", chip, model, overrides, shards=2, kv_cache_dtype="fp8")
    assert chosen.schemes and "tpu_custom_call" in text and "f8E4M3FN" in text


@pytest.mark.parametrize(
    ("model", "layers", "bucket", "options"),
    [
        ("smollm2-135m", 2, 1, {"enable_lora": True}),
        slow("qwen3-30b-a3b", 2, 16, {"enable_lora": True, "max_lora_expert_rank": 8}),
        ("gemma-2-9b", 2, 2048, {"shards": 2, "quantization": "int8"}),
        *(slow(model, 6, 16, {}) for model in WITH_OTHER_KERNELS),
    ],
    ids=str,
)
def test_a_gpus_backbone_has_no_loop_and_no_conditional(model, layers, bucket, options):
    text, chosen = lowered(f"backbone_{bucket}", H100, model, first_layers(model, layers), **options)
    assert ("triton" if HAS_TRITON else "mosaic_gpu") in text
    assert_two_all_reduces_a_layer(text, chosen)
    assert "stablehlo.while" not in text and "stablehlo.case" not in text


@pytest.mark.parametrize("chip", [TPUS[1], H100])
@pytest.mark.parametrize("model", [slow(model) for model in WITH_TOWERS])
def test_towers_at_their_real_widths(tmp_path, chip, model):
    config, program = WITH_TOWERS[model]
    (tmp_path / "config.json").write_text(json.dumps(config))
    text, _ = lowered(program, chip, tmp_path)
    assert any(kernel in text for kernel in ("tpu_custom_call", "triton", "mosaic_gpu"))


def test_a_gpus_sampler_has_no_loop():
    """A loop would keep the conditionals around it out of a CUDA graph, and the host would wait at each."""
    text, _ = lowered("sampler_16", H100, "smollm2-135m")
    assert "stablehlo.case" in text and "stablehlo.while" not in text
