"""The language model of a multimodal checkpoint, and the two ways in which experts are stored."""

import jax
import numpy as np
import pytest
import safetensors
import torch
import transformers

from intarsia import load_differentiable
from tests.support.tiny import CONFIGS, HIDDEN, SHAPE, quick_and_slow, randomised, save_model

IDS = np.random.default_rng(0).integers(20, 256, 20)
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": HIDDEN}


def gemma4_unified():
    layer_types = ["sliding_attention", "sliding_attention", "full_attention"]
    heads = {"head_dim": 16, "global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    shape = SHAPE | {"pad_token_id": 0}
    text = transformers.Gemma4UnifiedTextConfig(**shape, **heads, layer_types=layer_types, sliding_window=7)
    return transformers.Gemma4UnifiedConfig(text_config=text)


WRAPPED = {
    "qwen3.5": lambda: transformers.Qwen3_5Config(text_config=CONFIGS["qwen3.5"](), vision_config=QWEN_TOWER),
    "qwen3.5-moe": lambda: transformers.Qwen3_5MoeConfig(
        text_config=CONFIGS["qwen3.5-moe"](), vision_config=QWEN_TOWER, tie_word_embeddings=True
    ),
    "gemma4": lambda: transformers.Gemma4Config(
        text_config=CONFIGS["gemma4-shared"](), vision_config=TOWER | {"num_key_value_heads": 2, "head_dim": 8}
    ),
    "gemma4-unified": gemma4_unified,
    "mistral3": lambda: transformers.Mistral3Config(text_config=CONFIGS["ministral3"](), vision_config=dict(TOWER)),
}


def assert_same_logits(folder, model):
    logits, weights = load_differentiable(folder)
    ours = jax.jit(logits)(weights, IDS, np.zeros((len(IDS), HIDDEN)), np.ones(len(IDS), bool))
    expected = model.eval().requires_grad_(False)(torch.tensor(IDS)[None], use_cache=False).logits[0]
    np.testing.assert_allclose(ours, expected, 0, 1e-3)


@pytest.mark.parametrize("family", quick_and_slow(["mistral3"], ["qwen3.5", "qwen3.5-moe", "gemma4", "gemma4-unified"]))
def test_the_text_half_matches_transformers(tmp_path, family):
    torch.manual_seed(0)
    model = randomised(transformers.AutoModelForImageTextToText.from_config(WRAPPED[family]()))
    model.save_pretrained(tmp_path)
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("family", quick_and_slow(["mixtral"], ["qwen3.5-moe", "nemotron-h"]))
def test_experts_load_apart_or_in_one_tensor(tmp_path, reference_of, family, is_fused):
    save_model(family, tmp_path, save_original_format=not is_fused)
    with safetensors.safe_open(tmp_path / "model.safetensors", "np") as file:
        assert any(".experts.0." in name for name in file.keys()) != is_fused  # noqa: SIM118
    assert_same_logits(tmp_path, reference_of(family).model)
