"""The real sizes in configs/shapes."""

from pathlib import Path

import pytest
import torch
import transformers

from intarsia.model.loading.hf_config import read_config
from intarsia.model.params import params_in

SHAPES = Path(__file__).parents[2] / "configs/shapes"
# Billions of weights, as their makers state them.
PUBLISHED = {
    "gemma-4-26b-a4b": 25.2,
    "gemma-4-e2b": 4.6,  # without the towers
    "glm-4.5-air": 106,
    "gpt-oss-20b": 20.9,
    "lfm2-1.2b": 1.17,
    "ministral-3-8b": 8.4,
    "mixtral-8x7b": 46.7,
    "nemotron-3-nano-30b-a3b": 31.6,
    "qwen3-30b-a3b": 30.5,
    "qwen3-next-80b-a3b": 80,
    "qwen3.5-0.8b": 0.75,  # without the tower
    "qwen3.5-35b-a3b": 35,
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", PUBLISHED)
def test_we_declare_every_weight_that_transformers_has(shape):
    hf_config, spec = read_config(SHAPES / shape, {})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(hf_config)
    stored = {id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()}  # a tied head counts once
    ours = sum(param.size() for param in params_in(spec.params()))
    assert ours == sum(tensor.numel() for tensor in stored.values())
    assert ours / 1e9 == pytest.approx(PUBLISHED[shape], rel=0.02)
