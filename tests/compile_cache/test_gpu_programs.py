"""What a GPU would do in a step, read from the programs that XLA compiles for it. Nothing here runs on one.

Without a GPU, XLA cannot time its matmuls, and so may choose other kernels for them than it would with one.
"""

import re

import numpy as np
import pytest

from benchmarks.gpu_report.shapes import Shape
from intarsia.compile_cache.programs import Program
from intarsia.compile_cache.targets import open_target
from intarsia.model.loading.loader import weight_specs
from intarsia.model.params import params_in
from intarsia.ops import sampling
from intarsia.ops.checks import attention_check, experts_check, scaled_check
from intarsia.ops.checks.attention_check import AttentionShape
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.worker import sizing
from intarsia.serving.worker.catalog import describe
from intarsia.serving.worker.startup.bootstrap import set_up
from tests.support.backends import GPU_BACKENDS
from tests.support.compiled import Hlo, bytes_moved, launches
from tests.support.shapes import QUANTIZED, SHAPES, WITH_OTHER_KERNELS, first_layers

pytestmark = pytest.mark.every_target

LLAMA = "llama-3.1-8b"
CHIPS = ["A100", "H100", "B200"]
on_h100 = pytest.mark.parametrize("chip", ["H100"])  # as a parameter, since `-k` gives each chip a process


def set_up_for(chip, model=LLAMA, layers=None, scheme=None, **options):
    overrides = first_layers(model, layers) if layers else {}
    overrides |= {"quantization_config": QUANTIZED[scheme]} if scheme else {}
    config = EngineConfig(str(SHAPES / model), max_model_len=8192, hf_overrides=overrides, **options)
    return set_up(config, open_target(chip))


@pytest.fixture
def build(tmp_path_factory):
    def build(setup, name):
        """The compiled program, and what it launches."""
        [program] = [one for one in describe(setup.model, setup.limits) if one.name == name]
        dump = tmp_path_factory.mktemp(name)
        compiled = program.lower(setup.mesh).compile(program.gpu_options | {"xla_dump_to": str(dump)})
        return compiled, launches(dump)

    return build


def layer_bytes(setup):
    return sizing.size_in_bytes(setup.model.weight_specs()["layers"])


def pallas_calls(compiled, name):
    hlo = Hlo(compiled)
    return [one for one in hlo.computations[hlo.entry].values() if one.is_pallas and name in one.text]


def assert_one_graph(launched):
    assert [one.text for one in launched if not one.is_in_graph] == []
    assert [one.kind for one in launched].count("kCommandBuffer") == 1


@on_h100
@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_one_streams_decode_moves_its_weights_and_little_else(build, chip, backend, quantization):
    setup = set_up_for(chip, attention_backend=backend, quantization=quantization)
    compiled, launched = build(setup, "backbone_1")
    assert 1 <= bytes_moved(compiled) / layer_bytes(setup) <= 1.05
    assert_one_graph(launched)
    assert pallas_calls(compiled, "attention_decode") and not pallas_calls(compiled, "attention_prefill")


@on_h100
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_sixteen_streams_add_only_their_activations(build, chip, quantization):
    """Activations do not shrink with the weights, so int8 is held to the same excess in bytes as 16 bits."""
    setup = set_up_for(chip, quantization=quantization)
    excess = bytes_moved(build(setup, "backbone_16")[0]) - layer_bytes(setup)
    assert 0 <= excess <= 0.05 * layer_bytes(set_up_for(chip))


@on_h100
@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_only_the_grouped_matmul_reads_experts(build, chip, backend, quantization):
    """That it reads only the chosen ones is shown in tests/ops/experts/test_experts.py, where the others hold NaN."""
    setup = set_up_for(chip, "qwen3-30b-a3b", layers=8, attention_backend=backend, quantization=quantization)
    experts = [param for param in params_in(setup.model.spec.layers.params()) if param.experts > 1]
    all_experts = sum(param.size(1) for param in experts) * (1 if quantization else 2)
    chosen_experts = all_experts * 8 / 128
    needed = layer_bytes(setup) - all_experts + chosen_experts
    compiled, _ = build(setup, "backbone_1")
    assert (bytes_moved(compiled) + chosen_experts) / needed <= 1.05
    assert len(pallas_calls(compiled, "grouped_matmul")) == len(experts)


@on_h100
@pytest.mark.parametrize(
    ("model", "scheme"),
    [
        *((LLAMA, scheme) for scheme in ("fp8", "awq", "gptq", "nvfp4")),
        *(("qwen3-30b-a3b", scheme) for scheme in ("fp8", "nvfp4")),
        ("gpt-oss-20b", "mxfp4"),
    ],
)
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_only_its_own_kernel_reads_a_quantized_matrix(build, chip, backend, model, scheme):
    """So nothing widens or copies one."""
    setup = set_up_for(chip, model, layers=2, scheme=scheme, attention_backend=backend)
    params = params_in(setup.model.spec.layers.params())
    packed = [param for param in params if param.scheme()]
    packed_bytes = [sizing.size_in_bytes(weight_specs(param, setup.model.formats)) for param in packed]
    code_bytes = sum(param.size() * param.scheme().bits / 8 for param in packed)
    if scheme == "nvfp4":  # The format itself has a byte for every 16 codes, and we add a float for each output.
        assert sum(packed_bytes) == sum(param.size() * (9 / 16 + 4 / param.shape()[1]) for param in packed)
    else:
        assert sum(packed_bytes) <= 1.07 * code_bytes
    compiled, launched = build(setup, "backbone_1")
    assert len(pallas_calls(compiled, "scaled_matmul")) == len(packed)
    plain_bytes = layer_bytes(setup) - sum(packed_bytes)
    chosen_bytes = sum(size * param.top_k / param.experts for param, size in zip(packed, packed_bytes, strict=True))
    assert (bytes_moved(compiled) + chosen_bytes) / (plain_bytes + chosen_bytes) <= 1.05
    assert_one_graph(launched)

    compiled, _ = build(setup, "backbone_256")
    hlo = Hlo(compiled)
    instructions = hlo.computations[hlo.entry]
    codes = {name for name, one in instructions.items() if re.search(r"= u8\[", one.text) and one.size > 2**20}
    readers = [one for one in instructions.values() if codes & set(one.operands)]
    assert len(readers) >= len(packed) and all(one.is_pallas or one.opcode == "bitcast" for one in readers)


@on_h100
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_an_fp8_cache_has_twice_the_pages_and_is_not_copied(build, chip, backend):
    wide, narrow = (
        set_up_for(chip, layers=2, attention_backend=backend, kv_cache_dtype=dtype, kv_cache_memory_bytes=2**32)
        for dtype in ("auto", "fp8")
    )
    assert narrow.limits.pages == 2 * wide.limits.pages
    assert bytes_moved(build(narrow, "backbone_1")[0]) / layer_bytes(narrow) <= 1.05


@on_h100
def test_no_fusion_is_tuned_on_a_copy_of_the_cache(build, capfd, chip):
    """XLA compiles what it tunes as a program of its own, and logs this for each program that holds the cache."""
    build(set_up_for(chip, layers=2), "backbone_1")
    assert capfd.readouterr().err.count("exceeds the base limit") == 1


@on_h100
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (LLAMA, {"enable_lora": True, "max_loras": 4}),
        (LLAMA, {"enable_lora": True, "attention_backend": "pallas-mosaic"}),
        (LLAMA, {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}),
        *((model, {"enable_lora": True}) for model in WITH_OTHER_KERNELS),
        (LLAMA, {"enable_lora": True, "max_lora_weight_bytes": 2**31}),
        ("deepseek-v2-lite", {"enable_lora": True}),
        ("deepseek-v2-lite", {"attention_backend": "pallas-mosaic"}),
        ("gpt-oss-20b", {"attention_backend": "pallas-mosaic"}),
        ("qwen3.5-35b-a3b", {"attention_backend": "pallas-mosaic"}),
    ],
    ids=str,
)
def test_a_backbone_is_one_cuda_graph(build, chip, model, options):
    assert_one_graph(build(set_up_for(chip, model, layers=6, **options), "backbone_256")[1])


@on_h100
@pytest.mark.parametrize("method", ["eagle3", "mtp"])
def test_a_round_of_speculation_waits_for_no_host_and_reads_the_weights_once(build, chip, method):
    """The engine launches these programs one after another, and reads nothing in between."""
    config = {"method": method, "num_speculative_tokens": 3}
    if method == "eagle3":
        setup = set_up_for(chip, speculative_config=config | {"model": Shape.of(SHAPES / LLAMA).eagle_head()})
    else:
        setup = set_up_for(chip, "qwen3-next-80b-a3b", layers=8, speculative_config=config)
    moved = {}
    for name in ("draft_1", "backbone_16", "sampler_16", "settle_1"):
        compiled, launched = build(setup, name)
        assert [one.text for one in launched if not one.is_in_graph] == []
        moved[name] = bytes_moved(compiled)
    assert moved["settle_1"] < 2**20 + 4 * sizing.state_bytes(setup.model)
    if method == "eagle3":
        drafter_bytes = sizing.size_in_bytes(setup.model.drafter_specs())
        assert 1 <= moved["backbone_16"] / layer_bytes(setup) <= 1.07
        assert moved["draft_1"] <= 1.05 * drafter_bytes


@on_h100
@pytest.mark.parametrize("entries", [16, 256])
def test_a_sampler_is_one_cuda_graph_and_truncates_in_twenty_passes(build, monkeypatch, chip, entries):
    """Sampling options are its arguments, so this one program has them all."""
    setup = set_up_for(chip)
    compiled, launched = build(setup, f"sampler_{entries}")
    assert_one_graph(launched)
    monkeypatch.setattr(sampling, "_threshold_where", lambda wanted, find, keeps_all: wanted / np.float32(9))
    without_truncation, _ = build(setup, f"sampler_{entries}")
    logit_bytes = entries * setup.limits.vocab_size * 4
    assert 16 <= (bytes_moved(compiled) - bytes_moved(without_truncation)) / logit_bytes <= 20


@on_h100
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_attention_plans_once_and_splits_decodes_in_the_largest_bucket(build, chip, backend):
    compiled, _ = build(set_up_for(chip, layers=4, attention_backend=backend), "backbone_2048")
    hlo = Hlo(compiled)
    instructions = hlo.computations[hlo.entry]

    def integer_arrays(call):
        """Its plan. The layer's index is an array of one number."""
        operands = (instructions[name] for name in call.operands)
        return frozenset(one.name for one in operands if " = s32[" in one.text and one.size > 4)

    for kind in ("decode", "prefill"):
        calls = pallas_calls(compiled, f"attention_{kind}")
        [plan] = set(map(integer_arrays, calls))
        assert len(calls) == 4 and len(plan) > 9
        if kind == "decode":  # there is room for 64 splits, beside 256 decodes and 64 tiles of drafts
            assert any(instructions[name].size == 4 * (64 + 256 + 64 - 1) for name in plan)


@on_h100
def test_tritons_kernels_have_two_buffers_for_keys_and_values(build, chip):
    _, launched = build(set_up_for(chip, layers=1, attention_backend="pallas-triton"), "backbone_256")
    block_bytes = 64 * 2 * 128 * 2
    for kind, queries in [("decode", 16), ("prefill", 128)]:
        [kernel] = [one for one in launched if f"attention_{kind}" in one.text]
        shared_bytes = int(re.search(r"(?:shared_memory: |shmem_bytes=)(\d+)", kernel.text)[1])
        assert shared_bytes >= 2 * block_bytes + queries * 128 * 2


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_dim", "more"),
    [
        ("bfloat16", 32, 8, 128, {}),
        ("bfloat16", 9, 3, 64, {"has_sinks": True}),
        ("bfloat16", 16, 2, 512, {}),
        ("float16", 4, 4, 96, {}),
        ("bfloat16", 4, 2, 256, {"soft_cap": 50.0}),
        ("float32", 4, 2, 256, {"soft_cap": 50.0}),
        ("float32", 8, 2, 64, {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", GPU_BACKENDS)
@pytest.mark.parametrize("chip", CHIPS)
def test_the_start_up_check_of_attention_compiles_with_one_large_cache(
    chip, backend, dtype, heads, kv_heads, head_dim, more
):
    setup = set_up_for(chip, layers=1, attention_backend=backend, dtype=dtype)
    shape = AttentionShape(heads, kv_heads, head_dim, np.dtype(dtype), **more)
    cache_bytes = 9 * 2**30
    check = Program("check", attention_check.largest_error, (setup.model.attention, shape, cache_bytes), ())
    compiled = check.compile(setup.mesh)
    assert backend.removeprefix("pallas-") in compiled.as_text()
    assert 0.99 < compiled.memory_analysis().temp_size_in_bytes / cache_bytes < 1.1


@pytest.mark.parametrize(("heads", "kv_cache_dtype"), [(128, "auto"), (20, "fp8")])
@pytest.mark.parametrize("backend", GPU_BACKENDS)
@pytest.mark.parametrize("chip", CHIPS)
def test_latent_attention_compiles_at_deepseeks_width_and_copies_no_cache(chip, backend, heads, kv_cache_dtype):
    setup = set_up_for(chip, layers=1, attention_backend=backend, kv_cache_dtype=kv_cache_dtype)
    shape = AttentionShape(heads, 1, 288, np.dtype("bfloat16"), is_latent=True)
    cache_bytes = 9 * 2**30
    check = Program("check", attention_check.largest_error, (setup.model.attention, shape, cache_bytes), ())
    compiled = check.compile(setup.mesh)
    assert backend.removeprefix("pallas-") in compiled.as_text()
    assert 0.99 < compiled.memory_analysis().temp_size_in_bytes / cache_bytes < 1.1


@pytest.mark.parametrize(("dtype", "is_int8"), [("bfloat16", False), ("bfloat16", True), ("float32", False)])
@pytest.mark.parametrize("backend", GPU_BACKENDS)
@pytest.mark.parametrize("chip", CHIPS)
def test_the_grouped_matmul_compiles(chip, backend, dtype, is_int8):
    setup = set_up_for(chip, layers=1, attention_backend=backend)
    check = Program("check", experts_check.largest_error, (setup.model.experts, np.dtype(dtype), is_int8), ())
    assert backend.removeprefix("pallas-") in check.compile(setup.mesh).as_text()


@pytest.mark.parametrize(("scheme", "dtype"), [*((name, "bfloat16") for name in QUANTIZED), ("awq", "float32")])
@pytest.mark.parametrize("backend", GPU_BACKENDS)
@pytest.mark.parametrize("chip", CHIPS)
def test_the_quantized_matmul_compiles(chip, backend, scheme, dtype):
    setup = set_up_for(chip, layers=1, scheme=scheme, attention_backend=backend)
    check = Program(
        "check", scaled_check.largest_error, (setup.model.experts, np.dtype(dtype), setup.model.schemes[0]), ()
    )
    assert "scaled_matmul" in check.compile(setup.mesh).as_text()


@pytest.mark.parametrize(
    ("dtype", "head_dim"), [("bfloat16", 128), ("bfloat16", 64), ("bfloat16", 512), ("float32", 128)]
)
@pytest.mark.parametrize("backend", GPU_BACKENDS)
@pytest.mark.parametrize("chip", CHIPS)
def test_attention_compiles_on_an_fp8_cache(chip, backend, dtype, head_dim):
    setup = set_up_for(chip, layers=1, attention_backend=backend, dtype=dtype, kv_cache_dtype="fp8")
    shape = AttentionShape(8, 2, head_dim, np.dtype(dtype))
    check = Program("check", attention_check.largest_error, (setup.model.attention, shape), ())
    assert backend.removeprefix("pallas-") in check.compile(setup.mesh).as_text()
