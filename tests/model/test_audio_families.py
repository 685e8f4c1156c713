"""From samples to logprobs, against transformers."""

import json
import re
import shutil

import numpy as np
import pytest
import safetensors.torch

from intarsia import cli
from intarsia.compile_cache import events
from intarsia.model.config.hf_config import read_config
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.model.params import params_in
from tests.support.reference import TOLERANCE, first_logprobs, greedy
from tests.support.tiny import quick_and_slow
from tests.support.tiny_audio import GEMMAS, PLACEHOLDERS, RATE, assert_same, clip

QUICK = ["ultravox", "qwen2-audio", "qwen3-asr"]
# Odd counts of frames, a bucket's edge, a window's edge, and clips of several windows.
SECONDS = [0.051, 0.7305, 2.55, 2.99, 3.0, 4.321, 9.027]


def prompt_of(family, clips):
    mark = PLACEHOLDERS.get(family, "<|audio|>")
    return {"prompt": "Hear\n" + ", ".join([mark] * len(clips)) + " now", "multi_modal_data": {"audio": clips}}


def stored_tensors(folder):
    checkpoint = Checkpoint(str(folder))
    spec = read_config(folder, {}, checkpoint.links)[1]
    read = checkpoint.tensor_reader(folder)
    tensors = (pair for param in params_in([spec.params(), spec.audio.params()]) for pair in param.named_tensors())
    return spec, {name: read(name, tensor.stored_shape, (slice(None),)) for name, tensor in tensors}


def assert_same_model(folder, other):
    (spec, tensors), (other_spec, other_tensors) = stored_tensors(folder), stored_tensors(other)
    assert spec == other_spec
    assert any(name.startswith("audio_tower") for name in tensors)
    np.testing.assert_equal(other_tensors, tensors)


@pytest.mark.parametrize("family", quick_and_slow(QUICK, ["ultravox-post-norm", "ultravox-transformer", *GEMMAS]))
def test_clips_of_any_length_match_transformers_and_compile_nothing(audio_of, family):
    llm, reference = audio_of(family)
    clips = [clip(seconds, seed) for seed, seconds in enumerate(SECONDS)]
    groups = [[one] for one in clips] + [[clip(SECONDS[0], 9)], clips[1:3]]
    prompts = [prompt_of(family, [(one, RATE) for one in group]) for group in groups]
    before = events.compilations()
    outputs = llm.generate(prompts + prompts[-1:], greedy(4))
    assert events.compilations() == before and outputs[-1].num_cached_tokens > 0
    for output, prompt, group in zip(outputs, prompts + prompts[-1:], groups + groups[-1:], strict=True):
        assert_same(reference, output, prompt["prompt"], group)
    # The tower's rows reach the model: another clip of the same length gives other logits.
    assert np.abs(first_logprobs(outputs[0]) - first_logprobs(outputs[len(clips)])).max() > 2 * TOLERANCE


@pytest.mark.parametrize("family", quick_and_slow(QUICK, GEMMAS))
def test_encoded_rows_stand_for_their_clip(audio_of, family):
    llm, reference = audio_of(family)
    clips = [clip(1.2), clip(8.5)]
    rows = llm.encode_audio(clips)
    assert [one.dtype for one in rows] == [np.float32] * 2
    for audio in (rows, [rows[0][None], {"audio_embeds": rows[1]}]):
        [output] = llm.generate(prompt := prompt_of(family, audio), greedy(4))
        assert_same(reference, output, prompt["prompt"], clips)


def test_the_last_samples_after_a_window_reach_qwen2_audio(audio_of):
    samples = clip(3.001)
    changed = np.append(samples[:-1], np.float32(0.9))
    rows, other_rows = audio_of("qwen2-audio")[0].encode_audio([samples, changed])
    assert len(rows) == 75 + 1 and np.abs(rows[-1] - other_rows[-1]).max() > 2 * TOLERANCE


def test_ultravox_loads_from_one_folder_as_from_three(audio_folder_of, tmp_path):
    split = audio_folder_of("ultravox")
    config = json.loads((split / "config.json").read_text())
    weights = safetensors.torch.load_file(split / "model.safetensors")
    for part, prefix, old_prefix in (("text", "language_model.", ""), ("audio", "audio_tower.", "model.encoder.")):
        other = type(split)(config.pop(f"{part}_model_id"))
        config[f"{part}_config"] = json.loads((other / "config.json").read_text())
        own = safetensors.torch.load_file(other / "model.safetensors")
        weights |= {prefix + name.removeprefix(old_prefix): own[name] for name in own if name.startswith(old_prefix)}
    (tmp_path / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    assert_same_model(split, tmp_path)


def test_a_converted_ultravox_needs_no_other_folder(audio_folder_of, tmp_path):
    cli.main(["convert", str(audio_folder_of("ultravox")), str(tmp_path / "converted")])
    assert not Checkpoint(str(tmp_path / "converted")).links
    assert (tmp_path / "converted/tokenizer.json").exists()
    assert_same_model(audio_folder_of("ultravox"), tmp_path / "converted")


def test_overrides_name_another_language_model(start, audio_of, audio_folder_of, tmp_path):
    folder = shutil.copytree(audio_folder_of("ultravox"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"text_model_id": str(tmp_path / "gone")}))
    with pytest.raises(ValueError, match="text_model_id cannot be loaded; hf_overrides can name another.*gone"):
        start(folder)
    llm = start(folder, hf_overrides={"text_model_id": config["text_model_id"]}, max_model_len=400)
    [output] = llm.generate(prompt := prompt_of("ultravox", [clip(1)]), greedy(4))
    assert_same(audio_of("ultravox")[1], output, prompt["prompt"], [clip(1)])
    assert llm.model_config.get_hidden_size() == 48


def test_qwen3_asr_loads_as_it_was_first_published(audio_folder_of, tmp_path):
    folder = audio_folder_of("qwen3-asr")
    config = json.loads((folder / "config.json").read_text())
    thinker = {name: config.pop(name) for name in ("audio_config", "text_config", "audio_token_id")}
    thinker["audio_config"]["model_type"] = "qwen3_asr_audio_encoder"
    thinker["text_config"]["model_type"] = "qwen3_asr_text"
    (tmp_path / "config.json").write_text(json.dumps(config | {"thinker_config": thinker}))
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for pattern, name in [
        (r"^model\.multi_modal_projector\.linear_", "audio_tower.proj"),
        (r"^model\.audio_tower", "audio_tower"),
        (r"^model\.language_model", "model"),
        ("^", "thinker."),
    ]:
        weights = {re.sub(pattern, name, key): value for key, value in weights.items()}
    assert "thinker.audio_tower.proj1.weight" in weights
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    assert_same_model(folder, tmp_path)


@pytest.mark.slow
def test_the_tower_on_pallas_and_two_devices(start, audio_folder_of, audio_of):
    options = {"attention_backend": "pallas-triton", "tensor_parallel_size": 2, "block_size": 16, "max_model_len": 80}
    prompt = prompt_of("qwen3-asr", [clip(2.3)])
    [output] = start(audio_folder_of("qwen3-asr"), **options).generate(prompt, greedy(4))
    assert_same(audio_of("qwen3-asr")[1], output, prompt["prompt"], [clip(2.3)])
