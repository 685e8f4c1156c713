"""Sweeps the towers of Qwen2-VL, Mistral 3 and Gemma 4's audio over long clips, types, back ends and `convert`."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from intarsia import InputError, cli
from intarsia.model.families import FAMILIES
from tests.support import tiny_audio
from tests.support.reference import greedy
from tests.support.tiny_audio import GEMMAS, clip
from tests.support.tiny_vision import PLACEHOLDERS, VisionReference, picture

pytestmark = pytest.mark.slow

ON_PALLAS = {"attention_backend": "pallas-tpu", "tensor_parallel_size": 2, "block_size": 16, "max_model_len": 100}


def seeing(family, image):
    return {"prompt": f"See {PLACEHOLDERS[family]} now", "multi_modal_data": {"image": image}}


def hearing(sound):
    return {"prompt": "Hear <|audio|> now", "multi_modal_data": {"audio": sound}}


def rows_of_windows(model, features, frames):
    """Returns what transformers makes of a clip's features, if it is given each window as a clip."""
    windows = zip(*(features[name].split(frames, 1) for name in ("input_features", "input_features_mask")), strict=True)
    outputs = [model.model.get_audio_features(window.to(model.dtype), mask) for window, mask in windows]
    return torch.cat([output.pooler_output[output.attention_mask] for output in outputs]).float().numpy()


def convert_without_towers(monkeypatch, model_type, source, target):
    """Converts a checkpoint as Intarsia did before it had the model's towers."""
    family = FAMILIES[model_type]
    with monkeypatch.context() as patch:
        patch.setitem(FAMILIES, model_type, lambda hf: replace(family(hf), vision=None, audio=None))
        cli.main(["convert", str(source), str(target)])


@pytest.mark.parametrize("seconds", [14.2, 30.0, 30.02, 61.3])
@pytest.mark.parametrize("family", GEMMAS)
def test_a_long_clip_is_heard_to_its_end(audio_of, family, seconds):
    llm, reference = audio_of(family)
    sound = clip(seconds)
    [rows] = llm.encode_audio(sound)
    assert len(rows) >= int(25 * seconds)
    np.testing.assert_allclose(rows, rows_of_windows(reference.model, reference.features([sound]), 3000), 0, 1e-3)


@pytest.mark.parametrize("seconds", [5, 10, 30])
def test_each_bucket_of_the_conformer_at_its_published_width(audio_of, seconds):
    """XLA fuses large reductions in another way than small ones, and has got one of those wrong."""
    llm, reference = audio_of("gemma4-wide")
    sound = clip(seconds)
    [rows] = llm.encode_audio(sound)
    np.testing.assert_allclose(rows, rows_of_windows(reference.model, reference.features([sound]), 3000), 0, 1e-3)


def test_a_clip_without_a_whole_frame_is_refused(audio_of):
    with pytest.raises(InputError, match="160 samples, too few to make one row"):
        audio_of("gemma4")[0].generate(hearing(clip(0.01)))


def test_a_picture_shrinks_to_what_the_context_holds(start, vision_folder_of, vision_of):
    prompt = seeing("mistral3", image := picture(90, 90))
    [output] = start(vision_folder_of("mistral3"), max_model_len=60).generate(prompt, greedy(3))
    vision_of("mistral3")[1].assert_same(output, prompt["prompt"], [image], count=3, size={"longest_edge": 48})


@pytest.mark.parametrize("family", ["qwen2-vl", "mistral3"])
def test_pictures_on_pallas_and_two_devices(start, vision_folder_of, vision_of, family):
    prompt = seeing(family, image := picture(50, 33))
    [output] = start(vision_folder_of(family), **ON_PALLAS).generate(prompt, greedy(3))
    vision_of(family)[1].assert_same(output, prompt["prompt"], [image], count=3)


def test_the_conformer_on_pallas_and_two_devices(start, audio_folder_of, audio_of):
    prompt = hearing(sound := clip(1.31))  # With 130 frames, the second convolution reads past the clip's end.
    [output] = start(audio_folder_of("gemma4"), **ON_PALLAS).generate(prompt, greedy(4))
    tiny_audio.assert_same(audio_of("gemma4")[1], output, prompt["prompt"], [sound])


def test_pixtrals_sixteen_bit_rows_are_closer_to_float32_than_transformers_bfloat16(start, vision_folder_of):
    folder = vision_folder_of("mistral3")
    image = picture(50, 23)
    [ours] = start(folder, dtype="auto", max_num_batched_tokens=1).encode_images(image)
    reference = VisionReference(folder)
    inputs = reference.inputs("[IMG]", [image])

    def rows_of(model):
        output = model.get_image_features(inputs["pixel_values"], inputs["image_sizes"])
        return output.pooler_output[0].float().numpy()

    exact = rows_of(reference.model)
    narrow = rows_of(reference.model.bfloat16())
    assert np.abs(ours.rows - exact).mean() < np.abs(narrow - exact).mean()


def test_the_conformers_sixteen_bit_rows_are_closer_to_float32_than_transformers_bfloat16(start, audio_folder_of):
    folder = audio_folder_of("gemma4")
    sound = clip(3)
    [ours] = start(folder, dtype="auto", max_num_batched_tokens=1).encode_audio(sound)
    reference = tiny_audio.Gemma("gemma4", folder)
    exact = rows_of_windows(reference.model, reference.features([sound]), 3000)
    narrow = rows_of_windows(reference.model.bfloat16(), reference.features([sound]), 3000)
    assert np.abs(ours - exact).mean() < np.abs(narrow - exact).mean()


@pytest.mark.parametrize("family", GEMMAS)
def test_a_converted_gemma_hears(start, audio_folder_of, audio_of, tmp_path, family):
    cli.main(["convert", str(audio_folder_of(family)), str(tmp_path / "new")])
    prompt = hearing(sound := clip(1.3))
    [output] = start(tmp_path / "new", max_model_len=400).generate(prompt, greedy(4))
    tiny_audio.assert_same(audio_of(family)[1], output, prompt["prompt"], [sound])


@pytest.mark.parametrize("family", GEMMAS)
def test_a_gemma_that_was_converted_without_audio_loads(
    start, audio_folder_of, audio_of, tmp_path, monkeypatch, family
):
    convert_without_towers(monkeypatch, family.replace("-", "_"), audio_folder_of(family), tmp_path / "old")
    whole, reference = audio_of(family)
    llm = start(tmp_path / "old", max_model_len=400)
    with pytest.raises(InputError, match="weights lack its audio tower: only embeddings"):
        llm.generate(hearing(sound := clip(1.3)))
    [output] = llm.generate(prompt := hearing(whole.encode_audio(sound)), greedy(4))
    tiny_audio.assert_same(reference, output, prompt["prompt"], [sound])


def test_a_mistral_that_was_converted_without_images_converts_again_and_loads(
    start, vision_folder_of, vision_of, tmp_path, monkeypatch, caplog
):
    convert_without_towers(monkeypatch, "mistral3", vision_folder_of("mistral3"), tmp_path / "old")
    cli.main(["convert", str(tmp_path / "old"), str(tmp_path / "again")])
    llm = start(tmp_path / "again", max_model_len=400)
    assert "has no weights of its tower, so it takes images only as embeddings" in caplog.text
    whole, reference = vision_of("mistral3")
    image = picture(50, 23)
    [output] = llm.generate(prompt := seeing("mistral3", whole.encode_images(image)), greedy(3))
    reference.assert_same(output, prompt["prompt"], [image], count=3)


def test_a_tower_that_lacks_some_of_its_tensors_is_refused(start, vision_folder_of, tmp_path):
    folder = shutil.copytree(vision_folder_of("mistral3"), tmp_path / "model")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    rest = {name: tensor for name, tensor in weights.items() if "ln_pre" not in name}
    safetensors.torch.save_file(rest, folder / "model.safetensors")
    with pytest.raises(ValueError, match="lack the tensor vision.ln_pre.weight"):
        start(folder, max_model_len=400)
