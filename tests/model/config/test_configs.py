"""Configs and `hf_overrides`, against what transformers makes of the same values in a config.json."""

import json
import math

import pytest
import transformers

from intarsia.model.blocks.attention import Attention
from intarsia.model.blocks.mamba2 import Mamba2
from intarsia.model.config.hf_config import read_config
from tests.support import tiny, tiny_vision
from tests.support.same_model import assert_same_model

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}


def saved(folder, config, **changes):
    written = json.loads(config.to_json_string()) | changes
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(written))
    return folder


def test_an_infinity_as_transformers_5_writes_it(tmp_path):
    transformers.NemotronHConfig(hybrid_override_pattern="M*").save_pretrained(tmp_path)
    assert "__float__" in (tmp_path / "config.json").read_text()
    [mamba] = read_config(tmp_path, {})[1].layers.find(Mamba2)
    assert mamba.time_step_limits == (0, math.inf)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3-next", "glm4-moe", "gpt-oss", "ministral3", "llama"])
@pytest.mark.parametrize(
    "override", [{"rope_parameters": YARN}, {"rope_scaling": {"type": "yarn", "factor": 8.0}}], ids=["5", "4"]
)
def test_a_rope_override_keeps_the_keys_that_it_does_not_name(tmp_path, family, override):
    config = tiny.CONFIGS[family]()
    _, spec = read_config(saved(tmp_path / "plain", config), override)
    [given] = override.values()
    edited = saved(tmp_path / "edited", config, rope_parameters=config.rope_parameters | given | {"rope_type": "yarn"})
    assert_same_model(spec, edited)
    assert spec == read_config(edited, {})[1]


def test_rope_values_beside_the_dict_reach_it(tmp_path):
    config = tiny.CONFIGS["qwen3.5"]()
    values = {"rope_theta": 7.0, "partial_rotary_factor": 0.5}
    _, spec = read_config(saved(tmp_path / "plain", config), values)
    assert_same_model(spec, saved(tmp_path / "edited", config, rope_parameters=config.rope_parameters | values))


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_an_original_length_beside_the_rope_wins(tmp_path, family):
    folder = saved(tmp_path, tiny.CONFIGS[family](), original_max_position_embeddings=16)
    assert_same_model(read_config(folder, {})[1], folder)


def test_an_architecture_that_fsdp_has_renamed(tmp_path):
    folder = saved(tmp_path, tiny.CONFIGS["llama"](), architectures=["FSDPLlamaForCausalLM"])
    assert_same_model(read_config(folder, {})[1], folder)


@pytest.mark.parametrize("family", ["qwen", "qwen3-vl", "gemma4"])
def test_a_rope_override_in_a_model_with_images(tmp_path, family):
    config, _ = tiny_vision.FAMILIES[family]()
    given = {"sliding_attention": YARN} if family == "gemma4" else YARN
    _, spec = read_config(saved(tmp_path / "plain", config), {"text_config": {"rope_parameters": given}})
    rope = config.text_config.rope_parameters
    rope.get("sliding_attention", rope).update(YARN)
    assert_same_model(spec, saved(tmp_path / "edited", config))


@pytest.mark.parametrize(
    ("family", "rope", "message"),
    [
        ("gpt2", YARN, "a gpt2 model has none"),
        ("qwen3", {"rope_type": "llama3", "factor": 2.0}, "not valid.*low_freq_factor"),
    ],
)
def test_a_rope_override_that_cannot_hold_is_refused(tmp_path, family, rope, message):
    with pytest.raises(ValueError, match=message):
        read_config(saved(tmp_path, tiny.CONFIGS[family]()), {"rope_parameters": rope})


@pytest.mark.parametrize("stored", ["n_layer", "num_hidden_layers"])
@pytest.mark.parametrize("given", ["n_layer", "num_hidden_layers"])
def test_an_override_wins_under_either_name_of_a_field(tmp_path, stored, given):
    saved(tmp_path, tiny.CONFIGS["gpt2"](), **{stored: 3}, dtype="float16")
    hf_config, spec = read_config(tmp_path, {given: 2, "torch_dtype": "bfloat16"})
    assert (len(spec.layers.layers), str(hf_config.dtype)) == (2, "torch.bfloat16")


def test_a_file_for_this_version_of_transformers_is_followed(tmp_path):
    config = tiny.CONFIGS["llama"]()
    saved(tmp_path, config, configuration_files=["config.5.0.0.json"])
    config.intermediate_size = 7
    config.to_json_file(tmp_path / "config.5.0.0.json")
    assert_same_model(read_config(tmp_path, {})[1], tmp_path)


def test_mistral_obeys_layer_types_only_where_transformers_does(tmp_path):
    def windows(folder):
        return [layer.find(Attention)[0].window for layer in read_config(folder, {})[1].layers.layers]

    mixed = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
    alone = saved(tmp_path / "alone", tiny.CONFIGS["mistral"](), **mixed)
    assert transformers.AutoConfig.from_pretrained(alone).model_type == "ministral"
    assert windows(alone) == [9, None, 9]
    text_config = json.loads((alone / "config.json").read_text())
    nested = saved(tmp_path / "nested", transformers.Mistral3Config(), text_config=text_config)
    assert transformers.AutoConfig.from_pretrained(nested).text_config.model_type == "mistral"
    assert windows(nested) == [9, 9, 9]


def test_the_flat_config_that_qwen2_vl_was_published_with(tmp_path):
    tower = {"depth": 2, "embed_dim": 32, "num_heads": 2, "hidden_size": tiny.HIDDEN, "in_chans": 3}
    rope = {"rope_theta": 50.0, "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 3]}}
    names = {"model_type": "qwen2_vl", "architectures": ["Qwen2VLForConditionalGeneration"]}
    config = tiny.SHAPE | rope | names | {"vision_config": tower, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_model(read_config(tmp_path, {})[1], tmp_path)


def test_idefics_runs_the_language_model_that_its_config_names(tmp_path):
    config, _ = tiny_vision.FAMILIES["idefics3"]()
    folder = saved(tmp_path, config, text_config=tiny.CONFIGS["qwen3"]().to_dict())
    assert_same_model(read_config(folder, {})[1], folder)
    with pytest.raises(ValueError, match="idefics3 on granite is not supported"):
        read_config(saved(tmp_path, config, text_config=tiny.CONFIGS["granite"]().to_dict()), {})
