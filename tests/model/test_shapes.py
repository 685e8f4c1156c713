"""The real sizes in configs/shapes, which also keep the checks of `make test-hub` in use."""

import pytest

from intarsia.model.config.hf_config import read_config
from intarsia.model.params import params_in
from tests.support.same_model import assert_same_model
from tests.support.shapes import SHAPES
from tests.support.tiny import quick_and_slow

# Billions of weights, as their makers state them.
PUBLISHED = {
    "deepseek-v2-lite": 15.7,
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
QUICK = ["gemma-4-e2b", "gpt-oss-20b", "qwen2.5-vl-3b", "qwen3.5-0.8b"]
SLOW = sorted({folder.name for folder in SHAPES.iterdir()} - set(QUICK))


@pytest.mark.parametrize("shape", quick_and_slow(QUICK, SLOW))
def test_the_shapes_and_ropes_are_transformers(shape):
    assert_same_model(read_config(SHAPES / shape, {})[1], SHAPES / shape)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 64}, "has the shape"),
        ({"num_hidden_layers": 29}, "model.layers.29"),
        ({"tie_word_embeddings": False}, "lack the tensor lm_head"),
        ({"rope_theta": 99_000.0}, "frequencies"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 1.0, "attention_factor": 1.01}}, "attention factor"),
    ],
)
def test_the_comparison_notices_another_model(change, message):
    _, spec = read_config(SHAPES / "smollm2-135m", change)
    with pytest.raises((AssertionError, ValueError), match=message):
        assert_same_model(spec, SHAPES / "smollm2-135m")


@pytest.mark.parametrize("shape", PUBLISHED)
def test_the_size_is_the_published_one(shape):
    _, spec = read_config(SHAPES / shape, {})
    assert sum(param.size() for param in params_in(spec.params())) / 1e9 == pytest.approx(PUBLISHED[shape], rel=0.02)
