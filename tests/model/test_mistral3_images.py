"""Checks what Mistral 3's images have of their own: lines that end in a token, and bounds on a picture's edges."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from intarsia import InputError
from intarsia.model.config.hf_config import read_config
from tests.support.reference import assert_complete, assert_greedy, greedy
from tests.support.tiny_vision import IMAGE, picture

PICTURE = picture(30, 23)  # It makes three lines of four rows.


def prompt_of(image):
    return {"prompt": "See [IMG] now", "multi_modal_data": {"image": image}}


def test_pruned_rows_keep_their_lines(vision_of):
    llm, reference = vision_of("mistral3")
    kept = [1, 3, 8]  # None is on the second line.
    [rows] = llm.encode_images(PICTURE)
    [output] = llm.generate(prompt_of(rows.select(kept)), greedy(3))
    [choice] = output.outputs
    ids = reference.tokenizer.encode("See [IMG][IMG][IMG_BREAK][IMG_BREAK][IMG][IMG_END] now")
    assert output.prompt_token_ids == ids

    inputs = reference.inputs("[IMG]", [PICTURE])
    [features] = reference.model.get_image_features(inputs["pixel_values"], inputs["image_sizes"]).pooler_output
    all_ids = torch.tensor(ids + choice.token_ids[:-1])
    embeds = reference.model.get_input_embeddings()(all_ids)
    embeds[all_ids == IMAGE] = features[kept]
    assert_complete(choice, 3)
    assert_greedy(choice, reference.model(inputs_embeds=embeds[None]).logits[0, -3:].log_softmax(-1).numpy())


def test_rows_that_have_no_line_are_refused(vision_of):
    llm, _ = vision_of("mistral3")
    [rows] = llm.encode_images(PICTURE)
    with pytest.raises(InputError, match="without their grid"):
        llm.generate(prompt_of({"image_embeds": rows.rows}))
    with pytest.raises(InputError, match="image_positions outside its grid"):
        llm.generate(prompt_of(replace(rows, positions=rows.positions + np.array([0, 1, 0]))))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": {"longest_edge": 81}}, "size may be at most 80"),
        ({"do_resize": False}, "whole rows of 8 pixels"),
        ({"do_center_crop": True, "crop_size": 10**5}, "do_center_crop is not supported"),
        ({"patch_size": 8}, "cannot change patch_size"),
    ],
)
def test_options_that_the_tower_cannot_follow_are_refused(vision_of, options, message):
    with pytest.raises(InputError, match=message):
        vision_of("mistral3")[0].generate(prompt_of(PICTURE), mm_processor_kwargs=options)


def test_a_tower_that_we_lack_leaves_the_language_model(vision_folder_of, caplog):
    _, spec = read_config(vision_folder_of("mistral3"), {"vision_feature_layer": [-1]})
    assert spec.vision is None and "vision_feature_layer [-1] is not supported" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("lacks", ["tower", "image processor"])
def test_a_checkpoint_for_text_alone_still_loads(start, vision_folder_of, vision_of, tmp_path, lacks):
    folder = shutil.copytree(vision_folder_of("mistral3"), tmp_path / "model")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    if lacks == "tower":
        of_text = {name: tensor for name, tensor in weights.items() if "language_model" in name}
        safetensors.torch.save_file(of_text, folder / "model.safetensors")
    else:
        (folder / "preprocessor_config.json").unlink()
        (folder / "processor_config.json").write_text(json.dumps({"patch_size": 4}))
    whole, reference = vision_of("mistral3")
    llm = start(folder, max_model_len=400)
    with pytest.raises(InputError, match="no processor or no tower: only embeddings"):
        llm.generate(prompt_of(np.asarray(PICTURE)))
    [output] = llm.generate(prompt := prompt_of(whole.encode_images(PICTURE)), greedy(3))
    reference.assert_same(output, prompt["prompt"], [PICTURE], count=3)
