"""LoRA on experts, in each form that peft saves, against peft."""

import json
import shutil

import numpy as np
import peft
import pytest
import transformers
from safetensors.numpy import load_file, save_file

from intarsia import InputError, LoRARequest, load_differentiable
from intarsia.compile_cache import events
from intarsia.compile_cache.targets import describe_target
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.worker import sizing
from intarsia.serving.worker.startup.bootstrap import set_up
from tests.support import quantized
from tests.support.adapted import on_fused_experts, save_adapter, with_expert_modules
from tests.support.reference import TOLERANCE, Reference, greedy
from tests.support.shapes import SHAPES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")
ROOM = {"enable_lora": True, "max_loras": 3, "max_lora_rank": 3, "max_lora_expert_rank": 3}
IDS = [4, 50, 6, 70, 8]
MLP = ["gate_proj", "up_proj", "down_proj"]
FUSED = {
    "both": on_fused_experts(),
    "gate and up alone": on_fused_experts("gate_up_proj", target_modules=[]),
    "down alone": on_fused_experts("down_proj", use_rslora=True),
    "patterns": on_fused_experts(rank_pattern={"gate_up_proj": 5}, alpha_pattern={"experts.down_proj": 9}),
    "one layer": on_fused_experts(target_parameters=["1.mlp.experts.down_proj", "2.mlp.experts.gate_up_proj"]),
    "router": on_fused_experts(target_parameters=["gate.weight"], alpha_pattern={"gate.weight": 11}),
    "all linear": peft.LoraConfig(r=3, target_modules="all-linear"),  # peft doubles the rank of gate_up_proj.
    "none on experts": peft.LoraConfig(r=2, target_modules=["q_proj"]),
}
APART = {
    "modules": peft.LoraConfig(r=3, lora_alpha=5, target_modules=MLP),
    "DoRA": peft.LoraConfig(r=2, target_modules=MLP, use_dora=True),
    "some experts": peft.LoraConfig(r=2, target_modules=r".*experts\.[1-4]\.up_proj"),
}


def request_for(folder):
    return LoRARequest(folder.name, 1, str(folder))


def save_all(base, folder, fused, apart):
    references = {None: Reference(base)}
    for seed, (name, config) in enumerate((fused | apart).items()):
        reference = with_expert_modules(base) if name in apart else None
        references[request_for(folder / name)] = save_adapter(base, folder / name, config, seed, reference=reference)
    return references


def assert_each_matches(llm, references):
    """Compares each adapter with peft, in one call with the others and the base model."""
    base = references[None]
    rows = base.rows(IDS, base.random_rows(2))
    before = events.compilations()
    outputs = llm.generate([{"prompt_embeds": rows}] * len(references), greedy(3), lora_request=list(references))
    assert events.compilations() == before
    for (request, reference), output in zip(references.items(), outputs, strict=True):
        reference.assert_same(output, rows, count=3)
        assert request is None or np.abs(reference.logprobs(rows) - base.logprobs(rows)).max() > 10 * TOLERANCE


def rewritten(source, folder, change=lambda tensors: tensors, **options):
    shutil.copytree(source, folder)
    save_file(change(load_file(folder / "adapter_model.safetensors")), folder / "adapter_model.safetensors")
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | options))
    return request_for(folder)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tmp_path_factory.mktemp("on_experts")


@pytest.fixture(scope="module")
def references(folder_of, saved):
    return save_all(folder_of("qwen3-moe"), saved, FUSED, APART)


@pytest.fixture(scope="module")
def roomy(start):
    return start("qwen3-moe", **ROOM)


def test_every_form_in_one_batch(roomy, references):
    assert_each_matches(roomy, references)


@pytest.mark.slow
def test_whole_experts_on_the_xla_back_end(start, references):
    options = {"attention_backend": "xla", "tensor_parallel_size": 2, "enable_expert_parallel": True}
    assert_each_matches(start("qwen3-moe", **ROOM, **options), references)


def test_an_adapter_in_memory(roomy, references, saved):
    reference = references[request_for(saved / "both")]
    roomy.load_lora_adapter("live", reference.model)
    assert_each_matches(roomy, {None: references[None], LoRARequest("live"): reference})


def test_an_older_peft_trained_the_transposes(roomy, references, saved, tmp_path):
    def swap(tensors, experts=6):
        for name in [name for name in tensors if "experts" in name and "lora_A" in name]:
            other = name.replace("lora_A", "lora_B")
            a, b = tensors[name], tensors[other]
            tensors[name] = b.reshape(len(b), -1, experts).T.reshape(len(a), -1).copy()
            tensors[other] = a.reshape(experts, -1, a.shape[1]).T.reshape(-1, len(a)).copy()
        return tensors

    older = rewritten(saved / "both", tmp_path / "older", swap, peft_version="0.18.1")
    assert_each_matches(roomy, {None: references[None], older: references[request_for(saved / "both")]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_parameters": ["experts.down_proj_bias"]}, "target_parameters has experts.down_proj_bias"),
        ({"target_parameters": "experts.down_proj"}, "must be a list of names"),
        ({"target_parameters": ["experts.gate_up_proj"]}, r"this model's gate_up_proj is \(6, 40, 48\)"),
        ({"target_parameters": ["experts.down_proj"]}, "experts.base_layer.lora_A.weight, which is not supported"),
        ({"target_parameters": None}, "experts, a module that its config leaves out"),
        ({"target_modules": []}, "q_proj, a module that its config leaves out"),
        ({"use_dora": True}, "both use_dora and target_parameters"),
    ],
)
def test_a_config_that_does_not_fit_its_tensors_is_refused(roomy, references, saved, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        roomy.generate(IDS, lora_request=rewritten(saved / "both", tmp_path / "changed", **options))


def test_too_high_a_rank_is_refused(roomy, folder_of, tmp_path):
    save_adapter(folder_of("qwen3-moe"), tmp_path, on_fused_experts("gate_up_proj", rank_pattern={"gate_up_proj": 7}))
    with pytest.raises(InputError, match="needs a max_lora_expert_rank of 4; the engine's is 3"):
        roomy.generate(IDS, lora_request=request_for(tmp_path))


def test_experts_have_room_only_if_it_is_asked_for(folder_of, references, saved):
    def planned(model, **options):
        return set_up(EngineConfig(str(model), enable_lora=True, **options), describe_target("H100-1"))

    for name, rank in [("none on experts", 0), ("both", 2), ("all linear", 3), ("modules", 3)]:
        setup = planned(folder_of("qwen3-moe"), lora_modules={name: saved / name})
        assert setup.limits.adapter_room.expert_rank == rank
    large = planned(SHAPES / "qwen3-30b-a3b")
    memory = sizing.plan_memory(large.model, large.limits)
    assert memory.adapters < 0.01 * memory.weights


@pytest.mark.slow
@pytest.mark.parametrize("name", ["both", "DoRA"])
def test_in_the_models_own_folder(folder_of, references, saved, tmp_path, name):
    for source in (folder_of("qwen3-moe"), saved / name):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    reference = references[request_for(saved / name)]
    rows = reference.embed(IDS)
    logits, weights = load_differentiable(tmp_path)
    found = logits(weights, np.array(IDS), rows, np.ones(len(IDS), bool))
    np.testing.assert_allclose(found, reference.logits(rows), 0, TOLERANCE)


@pytest.mark.slow
def test_mixtrals_names(start, folder_of, tmp_path):
    base, names = folder_of("mixtral"), ["w1", "w3", "w2"]
    config = peft.LoraConfig(r=2, target_modules=names)
    reference = save_adapter(base, tmp_path / "new", config, reference=with_expert_modules(base, names))

    def renamed(tensors):
        return {name.replace(".mlp.", ".block_sparse_moe."): tensor for name, tensor in tensors.items()}

    references = {None: Reference(base), rewritten(tmp_path / "new", tmp_path / "old", renamed): reference}
    assert_each_matches(start("mixtral", **ROOM, tensor_parallel_size=2), references)


@pytest.mark.slow
def test_gpt_oss_in_mxfp4(start, tmp_path):
    """Its down projection is square, as in the real model, and peft has always read it the same way."""
    source = quantized.save_wide_model("gpt-oss", tmp_path / "source", hidden_size=64, intermediate_size=64)
    packed = quantized.save_gpt_oss_mxfp4(source, tmp_path / "packed")
    base, reference = (
        Reference(packed, quantization_config=transformers.Mxfp4Config(dequantize=True)) for _ in range(2)
    )
    base.model.float()
    reference.model.float()
    save_adapter(packed, tmp_path / "both", FUSED["both"], reference=reference)
    older = rewritten(tmp_path / "both", tmp_path / "older", peft_version="0.18.1")
    references = {None: base, request_for(tmp_path / "both"): reference, older: reference}
    assert_each_matches(start(packed, **ROOM, tensor_parallel_size=2), references)

    shutil.copytree(tmp_path / "both", packed, dirs_exist_ok=True)
    [output] = start(packed).generate(IDS, greedy(3))
    reference.assert_same(output, reference.embed(IDS), count=3)


@pytest.mark.slow
def test_whole_experts_in_int4(start, tmp_path):
    source = quantized.save_wide_model("qwen3-moe", tmp_path / "source", hidden_size=128, moe_intermediate_size=64)
    packed, widened = quantized.compress(source, tmp_path, "int4")
    references = save_all(widened, tmp_path, {"both": FUSED["both"]}, {"DoRA": APART["DoRA"]})
    llm = start(packed, **ROOM, tensor_parallel_size=2, enable_expert_parallel=True)
    assert_each_matches(llm, references)
    # Here gate_up_proj is square, so its factors' shapes do not show which way an older peft had them.
    with pytest.raises(InputError, match=r"peft before 0\.19"):
        llm.generate(IDS, lora_request=rewritten(tmp_path / "both", tmp_path / "older", peft_version="0.18.1"))
