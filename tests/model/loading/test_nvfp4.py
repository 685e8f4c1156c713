"""What NVFP4 checkpoints need beyond test_quantized.py: global scales, mixed precision, and their own errors."""

import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.torch
import torch

from intarsia import LoRARequest
from intarsia.cli import main
from intarsia.model.config.hf_config import as_stored, read_config
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.model.params import params_in
from intarsia.serving.worker.sizing import size_in_bytes
from tests.support import quantized
from tests.support.adapted import save_adapter
from tests.support.reference import assert_logprobs, first_logprobs, greedy
from tests.support.shapes import SHAPES

MODELOPT = Path(__file__).parents[2] / "fixtures/quantized/modelopt-nvfp4"
MIXED = MODELOPT.with_name("modelopt-mixed")
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvfp4")
    source = quantized.save_wide_model("llama", folder / "source", num_hidden_layers=1)
    return quantized.compress(source, folder, "NVFP4")


def reader_of(folder):
    _, spec = read_config(folder, {})
    return Checkpoint(str(folder)).tensor_reader(folder, spec.quantization)


def read_matrix(folder, module, shape):
    return reader_of(folder)(f"{module}.weight", shape, (slice(None), slice(None)))


@pytest.mark.slow
def test_an_adapter_on_top_and_the_memory_of_the_weights(start, llama, tmp_path):
    """The files have one global scale for each matrix, and the memory has a copy of it for each output."""
    packed, widened = llama
    reference = save_adapter(widened, tmp_path, peft.LoraConfig(r=2, target_modules="all-linear"))
    llm = start(packed, enable_lora=True, max_lora_rank=2, max_loras=1)
    [output] = llm.generate([4, 5, 6], greedy(4), lora_request=LoRARequest("lora", 1, str(tmp_path)))
    reference.assert_same(output, reference.embed([4, 5, 6]), count=4)

    stored = safetensors.torch.load_file(packed / "model.safetensors")
    of_layers = {name: one for name, one in stored.items() if "layers" in name and "global" not in name}
    outputs = sum(len(one) for name, one in of_layers.items() if name.endswith("packed"))
    planned = llm._service.model.weight_specs()["layers"]
    assert size_in_bytes(planned) == sum(one.nbytes for one in of_layers.values()) + 4 * outputs


@pytest.mark.slow
def test_convert_keeps_modelopts_files_packed(start, tmp_path):
    main(["convert", str(MIXED), str(tmp_path / "converted")])
    llm = start(tmp_path / "converted", skip_tokenizer_init=True, quantization="modelopt_fp4")
    assert llm._service.model.spec == read_config(MIXED, {})[1]
    expected = np.load(MIXED / "expected.npz")
    [output] = llm.generate(expected["ids"].tolist(), greedy(1, prompt_logprobs=5, detokenize=False))
    for found, row in zip(output.prompt_logprobs[1:], expected["logprobs"], strict=False):
        assert_logprobs(found, row)


@pytest.mark.slow
def test_dummy_weights_follow_a_mixed_config(start, tmp_path):
    shutil.copy(MIXED / "config.json", tmp_path)
    llm = start(tmp_path, load_format="dummy")
    [output] = llm.generate([4, 5, 6], greedy(2, detokenize=False))
    assert {scheme.name for scheme in llm._service.model.schemes} == {"FP8", "NVFP4"}
    assert np.isfinite(first_logprobs(output)).all() and np.ptp(first_logprobs(output)) > 0


@pytest.mark.parametrize("folder", [MODELOPT, MIXED], ids=lambda folder: folder.name)
def test_the_config_alone_tells_what_the_files_hold(folder):
    """Dummy weights and `intarsia compile` have nothing else."""
    _, spec = read_config(folder, {})
    assert as_stored(spec, reader_of(folder)) == spec
    assert bool(spec.head.scheme) == (folder == MIXED)


def test_quantized_layers_may_name_all_of_a_layers_experts_at_once():
    layers = {"model.language_model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    _, spec = read_config(SHAPES / "qwen3.5-35b-a3b", {"quantization_config": config})
    marked = {name for param in params_in(spec.params()) if param.scheme() for name, _ in param.named_tensors()}
    experts = (f"model.layers.1.mlp.experts.{number}" for number in range(256))
    assert marked == {f"{expert}.{module}_proj.weight" for expert in experts for module in ("gate", "up", "down")}


def test_fp8_by_channel_among_nvfp4_is_not_read_in_groups_of_16(tmp_path):
    """This matrix has as many outputs as it would have groups."""
    torch.manual_seed(0)
    codes = torch.randn(8, 128).to(torch.float8_e4m3fn)
    scales = torch.rand(8)
    tensors = {f"{DOWN}.weight": codes, f"{DOWN}.weight_scale": scales}
    folder = quantized.rewrite(MODELOPT, tmp_path / "model", tensors)
    np.testing.assert_array_equal(read_matrix(folder, DOWN, (8, 128)), codes.float() * scales[:, None])


def test_the_embedding_is_widened(tmp_path):
    source = quantized.save_wide_model("llama", tmp_path / "source", num_hidden_layers=1)
    packed, widened = quantized.compress(source, tmp_path, "NVFP4", r".*embed_tokens.weight")
    expected = safetensors.torch.load_file(widened / "model.safetensors")["model.embed_tokens.weight"]
    np.testing.assert_allclose(read_matrix(packed, "model.embed_tokens", tuple(expected.shape)), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("part", "damage", "message"),
    [
        ("weight_scale_2", None, "lack the tensor .*down_proj.weight_scale_2"),
        ("weight_scale_2", lambda _: torch.ones(2), "down_proj lack the shapes"),
        ("weight_scale_2", lambda _: torch.tensor(torch.nan), "down_proj.weight_scale_2 is nan"),
        ("weight_scale", lambda scales: scales[:, ::2], "down_proj lack the shapes"),
        ("weight_scale", lambda scales: scales.view(torch.uint8), "down_proj lack the shapes and types"),
        ("weight_scale", lambda scales: torch.full_like(scales, torch.nan), "down_proj.weight_scale holds NaN"),
    ],
)
def test_damaged_tensors_are_named(tmp_path, part, damage, message):
    tensors = safetensors.torch.load_file(MODELOPT / "model.safetensors")
    sound = tensors.pop(f"{DOWN}.{part}")
    if damage:
        tensors[f"{DOWN}.{part}"] = damage(sound)
    with pytest.raises(ValueError, match=message):
        read_matrix(quantized.rewrite(MODELOPT, tmp_path / "damaged", tensors), DOWN, (128, 128))


def test_a_global_scale_of_zero_cannot_divide(llama, tmp_path):
    packed, _ = llama
    tensors = safetensors.torch.load_file(packed / "model.safetensors")
    tensors[f"{DOWN}.weight_global_scale"].zero_()
    with pytest.raises(ValueError, match=r"down_proj\.weight_global_scale is 0\.0"):
        read_matrix(quantized.rewrite(packed, tmp_path / "damaged", tensors), DOWN, (64, 192))
