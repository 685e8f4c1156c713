"""Whole experts on each device, against transformers; when they are chosen; and a layer's collectives."""

import functools
import re

import jax
import peft
import pytest
import safetensors.torch
import torch
import transformers
from jax.sharding import AbstractMesh

from intarsia import LoRARequest, load_differentiable
from intarsia.cli import main, parse_arguments
from intarsia.model.config.hf_config import read_config
from intarsia.model.params import params_in
from intarsia.model.sharding import AXIS
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.worker import offload, sizing
from intarsia.serving.worker.catalog import describe
from intarsia.serving.worker.startup.expert_parallel import with_experts_sharded
from intarsia.serving.worker.startup.selection import check_shards, choose_model
from tests.support import quantized, tiny
from tests.support.adapted import save_adapter
from tests.support.backends import skip_if_this_jax_lacks
from tests.support.reference import Reference, greedy
from tests.support.shapes import QUANTIZED, SHAPES

_DELTA_NET = {"num_experts": 8, "linear_num_key_heads": 4}
# What each tiny model needs for four shards.
FAMILIES = {
    "gpt-oss": {"num_local_experts": 8},
    "mixtral": {},  # which leaves one expert to a shard
    "qwen3-moe": {"num_local_experts": 8},
    "qwen3.5-moe": _DELTA_NET,
    "qwen3-next": _DELTA_NET,
    "glm4-moe": {"n_routed_experts": 12},
    "nemotron-h": {"n_routed_experts": 12, "n_groups": 4},
    "gemma4-moe": {"num_experts": 8},
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        return quantized.save_wide_model(family, tmp_path_factory.mktemp(family), **FAMILIES[family])

    return save


@pytest.fixture(scope="module")
def start_whole(start):
    def start_whole(folder, shards=2, **options):
        llm = start(folder, tensor_parallel_size=shards, enable_expert_parallel=True, **options)
        assert llm._service.model.spec.has_whole_experts
        return llm

    return start_whole


def assert_matches(llm, reference, **how):
    """A decode of two tokens leaves some shards with no pair at all."""
    prompts = [[[4, 5, 6], reference.random_rows(18), [7]], [[9]]]
    outputs = llm.generate([{"prompt_parts": parts} for parts in prompts], greedy(3), **how)
    for parts, output in zip(prompts, outputs, strict=True):
        reference.assert_same(output, reference.rows(*parts), count=3)


def assert_sizing_knows_each_shard(llm):
    model = llm._service.model
    held = jax.tree.leaves(llm._service.engine.core.device.resident.backbone_weights)
    assert [one.addressable_data(0).shape for one in held] == [
        one.shape for one in jax.tree.leaves(model.weight_specs())
    ]
    experts = [param for param in params_in(model.spec.params()) if param.experts > 1]
    assert experts and all(param.size(model.shards) * model.shards == param.size() for param in experts)


@pytest.mark.parametrize("family", [slow(family) for family in FAMILIES])
@pytest.mark.parametrize(("shards", "backend"), [(2, "xla"), (4, "cpu")])
def test_each_family(start_whole, saved, family, shards, backend):
    llm = start_whole(saved(family), shards, attention_backend=backend)
    assert_sizing_knows_each_shard(llm)
    assert_matches(llm, Reference(saved(family)))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["pallas-triton", "pallas-tpu"])
@pytest.mark.parametrize(("family", "shards"), [("gpt-oss", 2), ("mixtral", 4)])
def test_the_accelerators_kernels_interpreted(start_whole, saved, backend, family, shards):
    skip_if_this_jax_lacks(backend)
    options = {"attention_backend": backend, "block_size": 16, "unroll_layers": backend == "pallas-triton"}
    llm = start_whole(saved(family), shards, max_model_len=32, **options)
    assert llm._service.model.experts.name == backend
    assert_matches(llm, Reference(saved(family)))


def test_experts_with_biases_before_and_after_updates(start_whole, saved, tmp_path, monkeypatch):
    """gpt-oss stores all of a layer's experts in one tensor."""
    llm = start_whole(saved("gpt-oss"))
    assert_sizing_knows_each_shard(llm)
    old, new = Reference(saved("gpt-oss")), Reference(saved("gpt-oss"))
    assert_matches(llm, old)
    torch.manual_seed(1)
    tiny.randomised(new.model).save_pretrained(tmp_path)
    llm.update_weights(new.model.state_dict())
    assert_matches(llm, new)
    monkeypatch.setattr(offload, "is_in_host_memory", lambda device: False)
    for source, reference in [(saved("gpt-oss"), old), (load_differentiable(tmp_path)[1], new)]:
        llm.update_weights(source)
        assert_matches(llm, reference)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "pallas-tpu"])
def test_one_experts_tensor_is_updated_on_its_own_shard(start_whole, saved, backend):
    llm = start_whole(saved("qwen3-moe"), attention_backend=backend, block_size=16, max_model_len=32)
    reference = Reference(saved("qwen3-moe"))
    gate_up = reference.model.model.layers[2].mlp.experts.gate_up_proj
    for expert in (1, 5, 6):
        up = gate_up[expert].chunk(2)[1].mul_(-2)
        llm.update_weights({f"model.layers.2.mlp.experts.{expert}.up_proj.weight": up})
    with pytest.raises(AssertionError):
        assert_matches(llm, Reference(saved("qwen3-moe")))
    assert_matches(llm, reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"),
    [("int4 with zero points", "xla"), ("MXFP4", "cpu"), ("FP8 by channel", "pallas-triton"), ("int4", "pallas-tpu")],
)
def test_quantized_experts_converted_and_updated(start_whole, saved, tmp_path, name, backend):
    skip_if_this_jax_lacks(backend)
    packed, widened = quantized.compress(saved("qwen3-moe"), tmp_path, name)
    main(["convert", str(packed), str(tmp_path / "converted")])
    llm = start_whole(tmp_path / "converted", attention_backend=backend, block_size=16, max_model_len=32)
    assert_sizing_knows_each_shard(llm)
    assert_matches(llm, Reference(widened))

    other = quantized.save_wide_model("qwen3-moe", tmp_path / "other", **FAMILIES["qwen3-moe"])
    torch.manual_seed(1)
    tiny.randomised(Reference(other).model).save_pretrained(other)
    packed, widened = quantized.compress(other, tmp_path / "new", name)
    llm.update_weights(packed)
    assert_matches(llm, Reference(widened))


@pytest.mark.slow
def test_gpt_oss_keeps_its_groups_of_32_by_default(start, saved, tmp_path):
    folder = quantized.save_gpt_oss_mxfp4(saved("gpt-oss"), tmp_path / "mxfp4")
    reference = Reference(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))
    reference.model.float()
    llm = start(folder, tensor_parallel_size=4)
    assert [scheme.group_size for scheme in llm._service.model.schemes] == [32]
    assert_matches(llm, reference)


@pytest.mark.slow
def test_experts_in_activation_order(start_whole, saved, tmp_path):
    """Each input moves to a random group, and so takes that group's scale."""
    packed, widened = quantized.compress(saved("qwen3-moe"), tmp_path, "int4", r".*experts.*")
    tensors, plain = (safetensors.torch.load_file(folder / "model.safetensors") for folder in (packed, widened))
    for name in [name for name in plain if ".experts." in name]:
        scales = tensors[f"{name}_scale"].float()
        in_order = torch.arange(plain[name].shape[1]) // 32
        shuffled = tensors[f"{name}_g_idx"] = in_order[torch.randperm(len(in_order))].int()
        plain[name] = plain[name] / scales[:, in_order] * scales[:, shuffled]
    llm = start_whole(quantized.rewrite(packed, tmp_path / "shuffled", tensors))
    assert all(scheme.is_reordered for scheme in llm._service.model.schemes) and llm._service.model.schemes
    assert_matches(llm, Reference(quantized.rewrite(widened, tmp_path / "plain", plain)))


@pytest.mark.slow
def test_int8_as_it_loads(start_whole, saved):
    """The dense layers' int8 depends on the split, so their weights are made exact in it."""
    reference = Reference(saved("mixtral"))
    for name, weight in reference.model.named_parameters():
        if weight.ndim > 1 and not name.endswith("gate.weight"):
            step = weight.abs().amax(-1, keepdim=True) / 127
            weight.copy_((weight / step).round() * step)
            if "o_proj" in name:  # each shard's inputs then have the same largest value
                weight[:, :: weight.shape[1] // 2] = 127 * step
    llm = start_whole(saved("mixtral"), quantization="int8", attention_backend="xla")
    llm.update_weights(reference.model.state_dict())
    assert_matches(llm, reference)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["nemotron-h", "qwen3.5-moe", "gemma4-moe"])
def test_dora_on_what_shares_the_experts_all_reduce(start_whole, saved, tmp_path, family):
    reference = Reference(saved(family))
    modules = r".*(shared_experts?\.\w+_proj|latent_proj|shared_expert_gate|mlp\.\w+_proj|q_proj)"
    targets = [name for name, _ in reference.model.named_modules() if re.fullmatch(modules, name)]
    adapted = save_adapter(saved(family), tmp_path, peft.LoraConfig(r=2, target_modules=targets, use_dora=True))
    llm = start_whole(saved(family), enable_lora=True, max_lora_rank=2)
    assert_matches(llm, adapted, lora_request=LoRARequest(family, 1, str(tmp_path)))
    assert_matches(llm, reference)


def sharded(model, shards, platform, asked=None, scheme=None, **overrides):
    if scheme:
        overrides["quantization_config"] = QUANTIZED.get(scheme) or {"quant_method": scheme}
    options = EngineConfig(model, tensor_parallel_size=shards, enable_expert_parallel=asked)
    return with_experts_sharded(options, read_config(SHAPES / model, overrides)[1], platform)


@pytest.mark.parametrize(
    ("model", "shards", "platform", "how", "is_whole"),
    [
        ("qwen3-30b-a3b", 2, "tpu", {}, False),  # slices of 384
        ("qwen3-30b-a3b", 4, "tpu", {}, True),  # of 192
        ("qwen3-30b-a3b", 4, "tpu", {"asked": False}, False),
        ("qwen3-30b-a3b", 4, "tpu", {"num_experts": 126}, False),
        ("qwen3-30b-a3b", 4, "gpu", {}, False),
        ("qwen3-30b-a3b", 4, "gpu", {"asked": True}, True),
        ("qwen3-30b-a3b", 4, "gpu", {"moe_intermediate_size": 766}, True),
        ("qwen3-30b-a3b", 2, "gpu", {"scheme": "fp8"}, False),
        ("qwen3-30b-a3b", 4, "gpu", {"scheme": "fp8"}, True),
        ("qwen3-30b-a3b", 4, "gpu", {"scheme": "fbgemm_fp8"}, False),  # one scale for each output
        ("qwen3-30b-a3b", 2, "gpu", {"scheme": "gptq"}, True),  # in activation order
        ("qwen3-30b-a3b", 1, "tpu", {"asked": True}, False),
        ("gpt-oss-20b", 2, "gpu", {"scheme": "mxfp4"}, False),
        ("gpt-oss-20b", 4, "gpu", {"scheme": "mxfp4"}, True),
        ("llama-3.1-8b", 4, "tpu", {"asked": False}, False),
    ],
    ids=str,
)
def test_when_experts_are_whole(model, shards, platform, how, is_whole):
    spec = sharded(model, shards, platform, **how)
    assert spec.has_whole_experts == is_whole
    assert shards in check_shards(spec, shards)


@pytest.mark.parametrize(
    ("model", "shards", "how", "message"),
    [
        ("llama-3.1-8b", 1, {"asked": True}, "llama-3.1-8b has no experts"),
        ("mixtral-8x7b", 16, {"asked": True}, "divides the model's 8 experts, and 16 does not"),
        ("mixtral-8x7b", 4, {"asked": False, "intermediate_size": 30}, "does not divide the experts' width of 30"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(model, shards, how, message):
    with pytest.raises(ValueError, match=message):
        sharded(model, shards, "gpu", **how)


def test_only_sizes_that_divide_whole_experts_are_offered():
    assert check_shards(sharded("mixtral-8x7b", 2, "gpu", asked=True), 2) == [1, 2, 4, 8]


def test_the_flags():
    for flag, value in (("--enable-expert-parallel", True), ("--no-enable-expert-parallel", False)):
        arguments = parse_arguments(["serve", "model", flag])[1]
        assert EngineConfig.from_arguments(**arguments).enable_expert_parallel is value


@pytest.mark.parametrize(
    ("family", "asked"),
    [
        ("qwen3.5-moe", None),
        *(slow(family, None) for family in tiny.CONFIGS if family != "qwen3.5-moe"),
        *(slow(family, True) for family in FAMILIES),
    ],
)
def test_a_layer_has_two_all_reduces_and_no_other_collective(tmp_path, family, asked):
    written = tiny.CONFIGS[family]().to_dict() | FAMILIES.get(family, {})
    transformers.AutoConfig.for_model(**written).save_pretrained(tmp_path)
    options = EngineConfig("model", tensor_parallel_size=2, enable_expert_parallel=asked, attention_backend="xla")
    model = choose_model(options, with_experts_sharded(options, read_config(tmp_path, {})[1], "cpu"), None, "cpu")
    programs = describe(model, sizing.choose_limits(options, model, 2**30))
    backbone = next(program for program in programs if program.name.startswith("backbone"))
    text = backbone.lower(AbstractMesh((2,), (AXIS,)), "cpu").as_text()
    mixers = 1 if family in ("nemotron-h", "mamba2") else 2
    # The small Gemma 4 looks its ids up in a second table.
    expected = mixers * len(model.spec.layers.bodies) + 1 + (family == "gemma4-shared")
    collectives = re.findall(r"stablehlo\.(all_\w+|reduce_scatter|collective_\w+)", text)
    assert collectives == ["all_reduce"] * expected
