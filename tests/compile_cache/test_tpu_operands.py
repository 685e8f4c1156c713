"""What a TPU's kernels are given, at real models' sizes.

XLA may store an array whose last two axes fill no whole tiles in another order, and then copies it for every call.
"""

import math
import re
from itertools import product

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from intarsia.compile_cache.programs import Program
from intarsia.model.config.hf_config import read_config
from intarsia.model.loading.loader import weight_specs
from intarsia.model.params import Role, params_in, valid_shard_counts
from intarsia.model.sharding import AXIS
from intarsia.model.stack import Loop
from intarsia.ops.attention.contract import AttentionCall
from intarsia.ops.checks import attention_check, experts_check, recurrent_check, scaled_check
from intarsia.ops.checks.attention_check import AttentionShape
from intarsia.ops.experts import tpu_scaled
from intarsia.ops.tpu_layout import VECTOR_MEMORY_BYTES
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.worker.buffers import recurrent_specs
from intarsia.serving.worker.sizing import size_in_bytes
from intarsia.serving.worker.startup.expert_parallel import with_experts_sharded
from intarsia.serving.worker.startup.selection import choose_model
from tests.compile_cache.test_lowering import TPUS, lowered, slow
from tests.support.backends import make_attention
from tests.support.shapes import QUANTIZED, SHAPES, first_layers

V5E, V6E, TPU7X = TPUS
MODELS = [
    "experts-1b-a400m",
    "gemma-4-26b-a4b",
    "glm-4.5-air",
    "gpt-oss-20b",
    "mixtral-8x7b",
    "nemotron-3-nano-30b-a3b",
    "qwen3-30b-a3b",
    "qwen3-next-80b-a3b",
    "qwen3.5-0.8b",
    "qwen3.5-35b-a3b",
]
ITEMSIZES = {"f32": 4, "i32": 4, "bf16": 2, "i8": 1, "f8E4M3FN": 1}


def fills_whole_tiles(shape, itemsize):
    return shape[-1] % 128 == 0 and shape[-2] * itemsize % 32 == 0


def kernel_operands(text):
    """By each kernel's name, the shape and the itemsize of every operand that it is ever given."""
    operands = {}
    for line in text.splitlines():
        if "custom_call @tpu_custom_call" in line:
            name = re.search(r'kernel_name = "(\w+)"', line)[1]
            for *shape, dtype in (one.split("x") for one in re.findall(r"tensor<(\w+)>", line.rsplit(" : (", 1)[1])):
                operands.setdefault(name, []).append((tuple(map(int, shape)), ITEMSIZES[dtype]))
    return operands


def lowered_layers(chip, model, shards=1, scheme=None, bucket=16, **options):
    overrides = first_layers(model, 6) | ({"quantization_config": QUANTIZED[scheme]} if scheme else {})
    return lowered(f"backbone_{bucket}", chip, model, overrides, shards, **options)


@pytest.mark.parametrize(
    ("chip", "model", "shards", "options"),
    [
        slow(V6E, "nemotron-3-nano-30b-a3b", 1, {}),
        slow(V5E, "nemotron-3-nano-30b-a3b", 8, {"enable_expert_parallel": False}),
        slow(V6E, "gemma-4-26b-a4b", 4, {}),
        slow(V5E, "gemma-4-26b-a4b", 8, {"enable_expert_parallel": False, "quantization": "int8"}),
        slow(V5E, "qwen3.5-35b-a3b", 8, {"enable_expert_parallel": False}),
        slow(TPU7X, "qwen3-30b-a3b", 4, {"enable_expert_parallel": False, "scheme": "fp8"}),
        slow(V6E, "qwen3-30b-a3b", 4, {"scheme": "awq"}),
        slow(V5E, "gpt-oss-20b", 8, {"enable_expert_parallel": False, "scheme": "mxfp4"}),
        slow(TPU7X, "gpt-oss-20b", 1, {}),
    ],
    ids=str,
)
def test_every_large_operand_in_a_backbone_fills_whole_tiles(chip, model, shards, options):
    text, _ = lowered_layers(chip, model, shards, **options)
    operands = [one for own in kernel_operands(text).values() for one in own]
    # Stacks, pools and caches have more than two axes. A step's own arrays are small, and are written for the kernel.
    large = [(shape, size) for shape, size in operands if len(shape) > 2 and math.prod(shape) * size >= 2**19]
    assert len({shape for shape, _ in large}) >= 3  # the cache and both stacks of experts
    assert [shape for shape, size in large if not fills_whole_tiles(shape, size)] == []


def chosen(model, shards, scheme=None, **options):
    overrides = {"quantization_config": QUANTIZED[scheme]} if scheme else {}
    options = EngineConfig("model", max_model_len=8192, tensor_parallel_size=shards, **options)
    spec = with_experts_sharded(options, read_config(SHAPES / model, overrides)[1], "tpu")
    return choose_model(options, spec, None, "tpu")


def expert_params(model):
    return [one for one in params_in(model.spec.params()) if one.role is Role.MATRIX and one.experts > 1]


def pools_and_caches(model):
    pools = [pools.matrices for pools in recurrent_specs(model, entries=3).values()]
    return pools, [model.attention.cache_spec(1, 1, *shape) for shape in model.cache_layout.depths]


@pytest.mark.parametrize("shards", [4, 8])
@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "qwen3.5-35b-a3b", "gemma-4-26b-a4b", "nemotron-3-nano-30b-a3b"])
def test_with_default_options_experts_and_state_fill_whole_tiles_with_no_padding(name, shards):
    model = chosen(name, shards)
    stacks = [weight_specs(param, model.formats, shards) for param in expert_params(model)]
    assert stacks and all(model.experts.takes(stack, model.activation_dtype) for stack in stacks)
    for array in jax.tree.leaves([stacks, pools_and_caches(model)]):
        assert fills_whole_tiles(array.shape, array.dtype.itemsize), array
    assert size_in_bytes(stacks) == 2 * sum(param.size(shards) for param in expert_params(model))


@pytest.mark.parametrize(
    ("name", "options", "bits"),
    [
        ("gpt-oss-20b", {"scheme": "mxfp4"}, 4),
        ("qwen3-30b-a3b", {"scheme": "awq"}, 4),
        ("qwen3-30b-a3b", {"scheme": "fp8"}, 8),
        ("qwen3-30b-a3b", {"quantization": "int8"}, 8),
    ],
    ids=str,
)
def test_quantized_experts_are_held_packed(name, options, bits):
    model = chosen(name, 4, **options)
    stacks = [weight_specs(param, model.formats, 4) for param in expert_params(model)]
    assert all(model.experts.takes(stack, model.activation_dtype) for stack in stacks)
    weights = sum(param.size(4) for param in expert_params(model))
    assert bits <= 8 * size_in_bytes(stacks) / weights < bits + 0.6  # Scales and padding take the rest.


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_stack_and_pool_fills_whole_tiles_however_it_is_sharded(name):
    spec = chosen(name, 1).spec
    has_experts = any(param.experts > 1 for param in params_in(spec.params()))
    counts = {1, 4, 8} & set(valid_shard_counts(spec.params()))
    assert counts >= {1, 4}
    for shards, is_whole, scheme in product(counts, {False, has_experts}, [None, "fp8", "awq", "mxfp4"]):
        model = chosen(name, shards, scheme, enable_expert_parallel=is_whole)
        params = params_in(model.spec.params())
        stacks = [one for one in params if one.scheme() or (one.role is Role.MATRIX and one.experts > 1)]
        leaves = [weight_specs(param, model.formats, shards) for param in stacks]
        taken = [leaf for leaf in leaves if model.experts.takes(leaf, model.activation_dtype)]
        assert len(taken) == len(leaves) or scheme  # slices may cut a group of codes too small
        for array in jax.tree.leaves([taken, pools_and_caches(model)]):
            assert fills_whole_tiles(array.shape, array.dtype.itemsize), (shards, is_whole, scheme, array)


@pytest.mark.parametrize(
    ("model", "shards"), [("gemma-4-26b-a4b", 1), ("nemotron-3-nano-30b-a3b", 4), ("qwen3-30b-a3b", 8)]
)
def test_where_one_axis_fills_the_lanes_nothing_is_padded(model, shards):
    model = chosen(model, shards, enable_expert_parallel=False)
    stacks = expert_params(model)
    held = jax.tree.leaves(weight_specs(stacks, model.formats, shards))
    assert [array.size for array in held] == [param.size(shards) for param in stacks]
    for state, pools in recurrent_specs(model, entries=1).items():
        assert pools.matrices.size // pools.matrices.shape[0] == state.heads // shards * state.key_dim * state.value_dim


def test_work_is_planned_for_one_layers_experts():
    text, _ = lowered_layers(V6E, "qwen3-30b-a3b")
    assert "tensor<768x1536x2048xbf16>" in text  # the stack of 6 layers
    lists = [shape[0] for own in kernel_operands(text).values() for shape, _ in own if len(shape) == 1]
    assert max(lists) < 2 * 128


def assert_only_the_stacks_loops(text, chosen):
    """Each body and the final norm add two: the check for a request that reaches in, and the turns of steering."""

    def loops(steps):
        return sum(1 + loops(step.steps) if isinstance(step, Loop) else 2 for step in steps)

    assert text.count("stablehlo.while") == loops(chosen.spec.layers.plan) + 2


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("gpt-oss-20b", {"scheme": "mxfp4"}),
        slow("qwen3-30b-a3b", {"scheme": "fp8", "bucket": 2048}),
        slow("qwen3-30b-a3b", {"scheme": "gptq"}),
        slow("qwen3-30b-a3b", {"quantization": "int8"}),
        slow("llama-3.1-8b", {"scheme": "awq", "bucket": 2048}),
    ],
    ids=str,
)
def test_quantized_weights_go_to_a_kernel_and_to_no_loop(model, options):
    text, chosen = lowered_layers(V5E, model, **options)
    given = {shape for shape, _ in kernel_operands(text)["scaled_matmul"]}
    matrices = [one for one in params_in(chosen.spec.layers.params()) if one.scheme()] or expert_params(chosen)
    for param in matrices:  # The kernel gets each stack's codes as they are held, with all layers.
        codes = max(jax.tree.leaves(weight_specs(param, chosen.formats, 1)), key=size_in_bytes)
        assert codes.shape in given
    assert_only_the_stacks_loops(text, chosen)


@pytest.mark.slow
def test_a_recurrent_prefill_has_no_loop():
    text, chosen = lowered_layers(V5E, "qwen3.5-0.8b", bucket=2048)
    assert "recurrent_prefill" in kernel_operands(text)
    assert_only_the_stacks_loops(text, chosen)


def lowered_check(chip, largest_error, *case):
    mesh = AbstractMesh((1,), (AXIS,), abstract_device=AbstractDevice(chip, 1, "tpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        return Program("check", largest_error, case, ()).lower(mesh, "tpu").as_text()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "scheme"), [("qwen3.5-35b-a3b", "awq"), ("nemotron-3-nano-30b-a3b", "fp8")])
def test_the_start_up_checks_lower_with_their_kernels(name, scheme):
    model = chosen(name, 1, scheme)
    dtype = model.activation_dtype
    [state] = model.cache_layout.recurrent_depths
    head = state.key_dim, state.value_dim, state.has_delta_rule
    assert kernel_operands(lowered_check(V5E, experts_check.largest_error, model.experts, dtype))
    scaled = lowered_check(V5E, scaled_check.largest_error, model.experts, dtype, model.schemes[0])
    assert kernel_operands(scaled).keys() == {"scaled_matmul"}
    recurrent = lowered_check(V5E, recurrent_check.largest_error, model.recurrent, *head)
    assert kernel_operands(recurrent).keys() == {"recurrent_decode", "recurrent_prefill"}


@pytest.mark.parametrize(
    ("chip", "heads", "cache"), [(V6E, 128, "bfloat16"), slow(V5E, 20, "bfloat16"), slow(TPU7X, 128, "float8_e4m3fn")]
)
def test_latent_attention_lowers_at_deepseeks_width_in_whole_tiles(chip, heads, cache):
    kernel = make_attention("pallas-tpu", 64, cache, platform="tpu")
    shape = AttentionShape(heads, 1, 288, np.dtype("bfloat16"), is_latent=True)
    operands = kernel_operands(lowered_check(chip, attention_check.largest_error, kernel, shape))
    assert operands.keys() == {"write_pages", "ragged_paged_attention"}
    for own in operands.values():
        floats = [(shape, itemsize) for shape, itemsize in own if itemsize < 4]
        assert {shape[-1] for shape, _ in floats} == {640}
        assert all(fills_whole_tiles(*operand) for operand in floats)


@pytest.mark.parametrize(("dtype", "cache"), [("bfloat16", "float8_e4m3fn"), ("float32", "float32")])
@pytest.mark.parametrize("heads", [16, 20, 40, 64, 128])
def test_latent_attentions_buffers_fit_in_vmem(heads, dtype, cache):
    kernel = make_attention("pallas-tpu", 64, cache, platform="tpu")
    q = jax.ShapeDtypeStruct((2048, heads, 576), dtype)
    half = jax.ShapeDtypeStruct((2048, 1, 288), dtype)
    tokens, keys = kernel.block_sizes(AttentionCall(None, 1.0, None, q, half, half, None, None))
    queries = tokens * heads
    copied = 2 * queries * 640 * q.dtype.itemsize + keys * 640 * kernel.cache_dtype.itemsize + queries * 128 * 4
    softmax = queries * (640 + 2 * 128) * 4
    temporaries = 3 * queries * (keys + 640) * 4 + 2 * keys * 640 * 4
    assert queries % 16 == 0 and 2 * copied + softmax + temporaries <= VECTOR_MEMORY_BYTES


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("inputs", [128, 2944, 14336, 28672])
def test_the_quantized_kernels_buffers_fit_in_vmem(inputs, dtype):
    dtype = np.dtype(dtype)
    packed_bytes = inputs + inputs // 8  # FP8 in groups of 32
    for pairs, outputs in product([1, 100, 8192], [128, 2944, 128256]):
        tile, block = tpu_scaled.block_sizes(pairs, 1, inputs, outputs, packed_bytes, dtype)
        copied = tile * inputs * dtype.itemsize + block * packed_bytes + tile * block * 4
        widened = inputs * block * dtype.itemsize
        assert tile % 16 == block % 128 == 0 and 2 * copied + 2 * widened <= VECTOR_MEMORY_BYTES
