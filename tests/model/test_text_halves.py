"""The language model of a checkpoint that has a tower, and the ways in which experts are stored."""

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from intarsia import load_differentiable
from intarsia.model.loading.checkpoint import Checkpoint
from tests.support.tiny import CONFIGS, HIDDEN, quick_and_slow, randomised, save_model

IDS = np.random.default_rng(0).integers(20, 256, 20)
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def assert_same_logits(folder, model):
    logits, weights = load_differentiable(folder)
    ours = jax.jit(logits)(weights, IDS, np.zeros((len(IDS), HIDDEN)), np.ones(len(IDS), bool))
    expected = model.eval().requires_grad_(False)(torch.tensor(IDS)[None], use_cache=False).logits[0]
    np.testing.assert_allclose(ours, expected, 0, 1e-3)


def test_the_text_half_matches_transformers(tmp_path):
    torch.manual_seed(0)
    config = transformers.Mistral3Config(text_config=CONFIGS["ministral3"](), vision_config=dict(TOWER))
    model = randomised(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path)
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("family", quick_and_slow(["mixtral"], ["qwen3.5-moe", "nemotron-h"]))
def test_experts_load_apart_or_in_one_tensor(tmp_path, reference_of, family, is_fused):
    save_model(family, tmp_path, save_original_format=not is_fused)
    with safetensors.safe_open(tmp_path / "model.safetensors", "np") as file:
        assert any(".experts.0." in name for name in file.keys()) != is_fused  # noqa: SIM118
    assert_same_logits(tmp_path, reference_of(family).model)


@pytest.mark.parametrize("has_inputs_first", [False, True])
def test_the_fused_experts_of_qwen3_vl_load_with_either_axis_first(vision_folder_of, tmp_path, has_inputs_first):
    model = transformers.AutoModelForImageTextToText.from_pretrained(vision_folder_of("qwen3-vl-moe"))
    model.config.save_pretrained(tmp_path)
    fused = {name: tensor for name, tensor in model.state_dict().items() if ".layers.1.mlp.experts." in name}
    stored = {name: tensor.mT.contiguous() if has_inputs_first else tensor for name, tensor in fused.items()}
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    read = Checkpoint(str(tmp_path)).tensor_reader(tmp_path)
    experts = model.model.language_model.layers[1].mlp.experts.requires_grad_(False)
    gate, up = experts.gate_up_proj[4].chunk(2)
    for module, expected in (("gate", gate), ("up", up), ("down", experts.down_proj[4])):
        block = read(f"model.layers.1.mlp.experts.4.{module}_proj.weight", expected.shape, (slice(2, 9), slice(1, 5)))
        np.testing.assert_array_equal(block, expected[2:9, 1:5])
