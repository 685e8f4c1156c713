"""What the serving programs take, what they donate, and that serving needs no others."""

import os
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from intarsia import SamplingParams
from intarsia.compile_cache import events
from intarsia.compile_cache.programs import Program
from intarsia.model.config.hf_config import read_config
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.worker import sizing
from intarsia.serving.worker.buffers import buffer_specs
from intarsia.serving.worker.catalog import describe
from intarsia.serving.worker.startup.banner import describe_cache
from intarsia.serving.worker.startup.selection import choose_model
from tests.support.backends import cpu_mesh
from tests.support.families import use_family
from tests.support.irregular import irregular
from tests.support.reference import assert_complete, greedy
from tests.support.shapes import QUANTIZED

SNAPSHOT = Path(__file__).with_name("programs.txt")
SHAPES = Path(__file__).parents[2] / "configs/shapes"


def programs_of(folder, platform="cpu", overrides=None, **options):
    options = EngineConfig("model", **options)
    model = choose_model(options, read_config(folder, overrides or {})[1], None, platform)
    limits = sizing.choose_limits(options, model, None)
    return describe(model, limits), buffer_specs(model, limits)


def test_inputs_match_the_reviewed_snapshot(folder_of):
    """To accept a change: run with UPDATE_SNAPSHOT=1, and read the diff."""
    small = {"max_num_batched_tokens": 32, "max_num_seqs": 6, "num_gpu_blocks_override": 10, "attention_backend": "xla"}
    lines, weights = [], None
    for program in programs_of(folder_of("gemma3"), "tpu", **small)[0]:
        lines.append(program.name)
        inputs = jax.tree.leaves_with_path(program.lower(cpu_mesh()).args_info[0])
        for path, leaf in inputs:
            where = jax.tree_util.keystr(path)
            lines.append(f"  {where} {leaf.dtype}{list(leaf.shape)}{' donated' * leaf.donated}")
        own = [line for line in lines[-len(inputs) :] if line.startswith("  [0]")]
        if program.name.startswith("backbone"):
            if own == weights:
                lines[-len(inputs) : len(lines) - len(inputs) + len(own)] = ["  [0] the same weights"]
            weights = own
    if os.environ.get("UPDATE_SNAPSHOT"):
        SNAPSHOT.write_text("\n".join(lines) + "\n")
    assert lines == SNAPSHOT.read_text().splitlines()


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_state_is_updated_in_place_and_weights_are_not_copied(folder_of, backend):
    larger = {"num_hidden_layers": 64, "vocab_size": 8000, "intermediate_size": 512}
    options = {"max_num_batched_tokens": 512, "max_num_seqs": 512, "num_gpu_blocks_override": 400}
    programs, specs = programs_of(folder_of("llama"), overrides=larger, attention_backend=backend, **options)
    by_name = {program.name: program for program in programs}
    states = {"backbone_4": specs.backbone, "set_pages": specs.backbone, "set_options": specs.sampler}
    states |= {"sampler_1": specs.sampler, "sampler_16": specs.sampler}
    memory = {name: by_name[name].compile(cpu_mesh()).memory_analysis() for name in states}
    for name, state in states.items():
        assert memory[name].alias_size_in_bytes == sizing.size_in_bytes(state), name
        assert memory[name].temp_size_in_bytes < sizing.size_in_bytes(state) / 10, name
    forking = by_name["fork"].compile(cpu_mesh()).memory_analysis()
    assert forking.alias_size_in_bytes == sizing.size_in_bytes(specs.backbone)
    assert sizing.size_in_bytes(specs.backbone.caches) > 100 * forking.temp_size_in_bytes
    weights = by_name["backbone_4"].arguments[0]
    assert memory["backbone_4"].temp_size_in_bytes < sizing.size_in_bytes(weights) / 4


@pytest.mark.parametrize(
    ("model", "scheme"), [("llama-3.1-8b", "fp8"), ("llama-3.1-8b", "gptq"), ("gpt-oss-20b", "mxfp4")]
)
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_no_quantized_matrix_is_widened_whole(backend, model, scheme):
    """The smallest matrix of either model, Llama's k_proj, would take 8 MiB in 16 bits."""
    everything = {"quantization_config": QUANTIZED[scheme] | {"modules_to_not_convert": []}}
    options = {"max_num_batched_tokens": 4, "max_model_len": 64, "attention_backend": backend}
    programs, _ = programs_of(SHAPES / model, overrides=everything, **options)
    [backbone] = [program for program in programs if program.name == "backbone_4"]
    assert backbone.compile(cpu_mesh()).memory_analysis().temp_size_in_bytes < 8 * 2**20


@pytest.mark.parametrize("backend", ["cpu", "xla", "pallas-tpu"])
def test_an_fp8_cache_takes_half_the_memory(backend):
    options = {"max_model_len": 64, "num_gpu_blocks_override": 9, "attention_backend": backend}
    wide, narrow = (programs_of(SHAPES / "qwen3-0.6b", kv_cache_dtype=dtype, **options)[1] for dtype in ("auto", "fp8"))
    assert sizing.size_in_bytes(wide.backbone.caches) == 2 * sizing.size_in_bytes(narrow.backbone.caches)


@pytest.mark.slow
def test_an_irregular_pattern_at_real_sizes_copies_no_weights_and_no_cache(monkeypatch):
    use_family(monkeypatch, "llama", irregular)
    programs, specs = programs_of(SHAPES / "llama-3.1-8b")
    [backbone] = (program for program in programs if program.name == "backbone_16")
    memory = backbone.compile(cpu_mesh()).memory_analysis()
    assert memory.alias_size_in_bytes == sizing.size_in_bytes(specs.backbone)
    smallest_matrix = 4096 * 2048 * 2
    assert memory.temp_size_in_bytes < smallest_matrix


def decode_temporaries(shape, overrides=None, state_gib=8, **options):
    options |= {"max_model_len": 4096, "max_num_seqs": 4, "state_cache_bytes": state_gib * 2**30}
    programs, specs = programs_of(SHAPES / shape, overrides=overrides, **options)
    [backbone] = (program for program in programs if program.name == "backbone_4")
    memory = backbone.compile(cpu_mesh()).memory_analysis()
    assert memory.alias_size_in_bytes == sizing.size_in_bytes(specs.backbone)
    [fork] = (program for program in programs if program.name == "fork")
    assert fork.compile(cpu_mesh()).memory_analysis().temp_size_in_bytes < state_gib * 2**30 / 20
    return memory.temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["qwen3.5-35b-a3b", "nemotron-3-nano-30b-a3b", "gemma-4-26b-a4b"])
def test_real_sizes_copy_no_experts_and_no_recurrent_state(shape):
    # A layer's smaller stack of experts has over 480 MiB in all three, and a layer's states over 250.
    assert decode_temporaries(shape, attention_backend="cpu") < 200 * 2**20


@pytest.mark.slow
def test_xlas_temporaries_do_not_grow_with_the_experts_or_the_recurrent_state():
    """They are large anyway, since XLA on a CPU widens each dense matrix to float32."""
    real = decode_temporaries("qwen3.5-35b-a3b", attention_backend="xla")
    halved = decode_temporaries("qwen3.5-35b-a3b", {"num_experts": 128}, state_gib=4, attention_backend="xla")
    assert real - halved < 4 * 2**20  # the router's own matrix


def test_the_report_shows_what_sliding_windows_save():
    options = EngineConfig("model", max_model_len=131072)
    model = choose_model(options, read_config(SHAPES / "gemma-3-27b", {})[1], None, "tpu")
    report = describe_cache(model, sizing.choose_limits(options, model, 80 * 2**30))
    held, unfreed = map(float, re.findall(r"([\d.]+) GiB", report))
    layer_gib = 131072 * 2 * 16 * 128 * 2 / 2**30
    least = 10 * layer_gib + 52 * layer_gib * 1024 / 131072
    assert unfreed == 62 * layer_gib and least < held < 1.15 * least


def test_the_cache_stays_at_one_address(llm):
    device = llm._service.engine.core.device
    [before] = (cache.unsafe_buffer_pointer() for cache in device.resident.backbone.caches.values())
    first, second = llm.generate([[1] * 30, [1] * 31], greedy(3))
    assert_complete(first.outputs[0], 3)
    assert_complete(second.outputs[0], 3)
    assert [cache.unsafe_buffer_pointer() for cache in device.resident.backbone.caches.values()] == [before]


def test_mixed_traffic_with_every_option_compiles_nothing(llm, reference):
    options = [
        {"temperature": 0},
        {"top_p": 0.5, "top_k": 5, "min_p": 0.1, "seed": 2**63, "n": 3},
        {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 2},
        {"logprobs": 20, "prompt_logprobs": 3},
        {"logprob_token_ids": [1, 2]},
        {"logit_bias": {1: 1}, "allowed_token_ids": [1, 2, 3]},
        {"bad_words": ["ab"], "min_tokens": 3, "stop": "zz", "stop_token_ids": [4]},
    ]
    rows, before = reference.random_rows(50), events.compilations()
    prompts = [
        {"prompt_parts": [[2] * (size % 5), rows[:size].astype(dtype), "text"[: size % 4]]}
        for size in (1, 2, 5, 17, 50)
        for dtype in (np.float16, np.float64)
    ]
    for batch in (["a"], prompts[:1], prompts[:3], prompts):
        outputs = llm.generate(batch * len(options), [SamplingParams(**option) for option in options for _ in batch])
        assert len(outputs) == len(batch) * len(options)
        assert {choice.finish_reason for output in outputs for choice in output.outputs} <= {"stop", "length"}
    assert events.compilations() == before
    jax.numpy.ones(12345).sum()  # the counter does see an eager operation
    assert events.compilations() > before


def test_a_scaled_sum_of_broadcast_products_is_right(fully_optimised):
    """jax 0.10 gets it wrong on a CPU by default, and a user's hook or encoder may well have one."""
    random = np.random.default_rng(0)
    arrays = random.standard_normal((6000, 128), np.float32), random.standard_normal((12, 6000, 128), np.float32)

    def scores(queries, keys):
        return (queries * keys).sum(-1) / 50

    specs = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)
    compiled = Program("scores", scores, (), specs).compile(cpu_mesh())
    np.testing.assert_allclose(compiled(*arrays), scores(*arrays), atol=1e-5)
