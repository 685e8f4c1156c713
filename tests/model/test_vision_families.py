"""From pixels to logprobs, against transformers."""

import shutil

import numpy as np
import pytest

from intarsia.compile_cache import events
from intarsia.model.config.hf_config import read_config
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.model.params import params_in
from tests.support.reference import TOLERANCE, first_logprobs, greedy
from tests.support.tiny import quick_and_slow
from tests.support.tiny_vision import PLACEHOLDERS, VisionReference, picture, rename_weights

QUICK = ["llava", "llava-next", "idefics3", "gemma3", "qwen", "qwen3-vl", "gemma4-large", "mistral3"]
SLOW = ["qwen2-vl", "qwen3-vl-moe", "qwen3.5", "qwen3.5-moe", "gemma4", "gemma4-unified"]
FAMILIES = QUICK + SLOW
SIZES = [(50, 23), (17, 61), (90, 61), (5, 4)]


def prompt_of(family, images):
    mark = PLACEHOLDERS.get(family, "<image>")
    return {"prompt": "See\n" + ", ".join([mark] * len(images)) + " now", "multi_modal_data": {"image": images}}


@pytest.mark.parametrize("family", quick_and_slow(QUICK, SLOW))
def test_pictures_match_transformers_and_compile_nothing(vision_of, family):
    (llm, reference), pictures = vision_of(family), [picture(*size, seed) for seed, size in enumerate(SIZES)]
    groups = [[one] for one in pictures] + [[picture(*SIZES[0], 9)], pictures[:2]]
    if family == "mistral3":  # transformers fails on a prompt that has only one row.
        groups[3] *= 2
    before, prompts = events.compilations(), [prompt_of(family, group) for group in groups]
    outputs = llm.generate(prompts + prompts, greedy(6))
    assert events.compilations() == before and outputs[-1].num_cached_tokens > 0
    for output, prompt, group in zip(outputs, prompts * 2, groups * 2, strict=True):
        reference.assert_same(output, prompt["prompt"], group, count=6)
    # The tower's rows reach the model: another picture of the same size gives other logits.
    assert np.abs(first_logprobs(outputs[0]) - first_logprobs(outputs[4])).max() > 2 * TOLERANCE


@pytest.mark.parametrize("family", quick_and_slow(QUICK, SLOW))
def test_encoded_rows_stand_for_their_picture_in_every_form(vision_of, family, tmp_path):
    (llm, reference), pictures = vision_of(family), [picture(*size) for size in SIZES[:2]]
    first, second = llm.encode_images(pictures)
    np.savez(tmp_path / "rows.npz", **first.to_dict())
    for images in ([first, second], [np.load(tmp_path / "rows.npz"), np.asarray(pictures[1])]):
        [output] = llm.generate(prompt := prompt_of(family, images), greedy(3))
        reference.assert_same(output, prompt["prompt"], pictures, count=3)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}),
        ("llava", {"image_mean": [0.1, 0.2, 0.9]}),
        ("mistral3", {"size": {"longest_edge": 30}}),
    ],
)
def test_processor_options(vision_of, family, options):
    llm, reference = vision_of(family)
    prompt = prompt_of(family, images := [picture(50, 23)])
    [plain], [changed] = (llm.generate(prompt, greedy(2), mm_processor_kwargs=given) for given in (None, options))
    reference.assert_same(changed, prompt["prompt"], images, count=2, **options)
    assert np.abs(first_logprobs(plain) - first_logprobs(changed)).max() > 2 * TOLERANCE


@pytest.mark.parametrize("style", ["hub", "modules"])
@pytest.mark.parametrize("family", FAMILIES)
def test_weights_load_under_any_of_their_names(vision_folder_of, tmp_path, family, style):
    folders = vision_folder_of(family), shutil.copytree(vision_folder_of(family), tmp_path / "model")
    rename_weights(folders[1], style)
    saved, renamed = (Checkpoint(str(folder)).tensor_reader(folder) for folder in folders)
    spec = read_config(folders[0], {})[1]
    params = params_in([spec.params(), spec.vision.params()])
    tensors = {name: tensor for param in params for name, tensor in param.named_tensors()}
    assert any("patch_" in name for name in tensors) and any("embed_tokens" in name for name in tensors)
    for name, tensor in tensors.items():
        wanted = name, tensor.stored_shape, (slice(None),)
        np.testing.assert_array_equal(renamed(*wanted), saved(*wanted))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "backend"), [("qwen", "pallas-triton"), ("gemma3", "pallas-tpu")])
def test_towers_on_pallas_and_two_devices(start, vision_folder_of, vision_of, family, backend):
    options = {"attention_backend": backend, "tensor_parallel_size": 2, "block_size": 16, "max_model_len": 60}
    prompt = prompt_of(family, images := [picture(50, 33)])
    [output] = start(vision_folder_of(family), **options).generate(prompt, greedy(3))
    vision_of(family)[1].assert_same(output, prompt["prompt"], images, count=3)


def test_sixteen_bit_rows_are_closer_to_float32_than_transformers_bfloat16(start, vision_folder_of, vision_of):
    folder, image = vision_folder_of("llava"), picture(50, 23)
    [ours] = start(folder, dtype="auto", max_num_batched_tokens=1).encode_images(image)
    pixels = vision_of("llava")[1].inputs("<image>", [image])["pixel_values"]
    exact, narrow = (
        model.get_image_features(pixels.to(model.dtype)).pooler_output[0].float().numpy()
        for model in (vision_of("llava")[1].model, VisionReference(folder).model.bfloat16())
    )
    assert np.abs(ours.rows - exact).mean() < np.abs(narrow - exact).mean()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_model_type_is_enough_to_find_the_family(vision_folder_of, folder_of, family):
    for folder in (vision_folder_of(family), folder_of("gemma3")):
        assert read_config(folder, {"architectures": None})[1] == read_config(folder, {})[1]
