"""Checks how the engine budgets, caches and cuts images."""

import base64
import io
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from intarsia import ImageRows, InputError
from intarsia.serving.engine.features.encoders.cache import EncoderCache
from tests.support.reference import TOLERANCE, assert_complete, assert_logprobs, first_logprobs, greedy
from tests.support.tiny import HIDDEN
from tests.support.tiny_vision import IMAGE, VisionReference, picture


def prompt_of(images, text="<image>?", **more):
    return {"prompt": text, "multi_modal_data": {"image": images}, **more}


@contextmanager
def recorded(llm):
    """Records each call of the encoder as "encode", and each step as its (start, end) by sequence."""
    device, calls = llm._service.engine.core.device, []
    call, forward = device.call, device.forward

    def record_call(one):
        if one.program == "encode":
            calls.append("encode")
        return call(one)

    def record_forward(step):
        calls.append([(end - count, end) for end, count in step.sequences[["kv_len", "tokens"]].tolist() if count])
        return forward(step)

    device.call, device.forward = record_call, record_forward
    try:
        yield calls
    finally:
        del device.call, device.forward


def test_nine_images_of_576_rows_with_a_cache_that_holds_one(start, vision_folder_of):
    folder, images = vision_folder_of("llava-576"), [picture(100, 120, seed) for seed in range(9)]
    llm = start(folder, encoder_cache_bytes=576 * HIDDEN * 4, max_num_encoder_patches=10**6, max_model_len=5300)
    with recorded(llm) as calls:
        [output] = llm.generate(prompt_of(images, "<image>" * 9 + "?"), greedy(2))
    assert len(output.prompt_token_ids) == 9 * 576 + 2 and calls.count("encode") == 9
    VisionReference(folder).assert_same(output, "<image>" * 9 + "?", images, count=2)


def test_thirteen_tiles_are_encoded_between_another_streams_tokens(vision_of):
    llm, _ = vision_of("idefics3")
    with recorded(llm) as calls:
        of_text, of_picture = llm.generate(["a", prompt_of(picture(80, 60, 31))], [greedy(60), greedy(1)])
    assert_complete(of_text.outputs[0], 60)
    assert_complete(of_picture.outputs[0], 1)
    places = [at for at, call in enumerate(calls) if call == "encode"]
    assert len(places) == 13
    assert all(calls[at + 1][0][1] - calls[at + 1][0][0] == 1 for at in places[1:])  # A decode follows each.


def test_what_is_cached_is_not_encoded_again(vision_of):
    (llm, reference), image = vision_of("llava"), picture(30, 20, 32)

    def encodes(text, **more):
        with recorded(llm) as calls:
            reference.assert_same(llm.generate(prompt_of(image, text, **more), greedy(2))[0], text, [image], count=2)
        return calls.count("encode")

    assert [encodes("a<image>abcde"), encodes("b<image>"), encodes("b<image>", cache_salt="mine")] == [1, 0, 1]
    llm.generate([prompt_of(picture(16, 16, seed)) for seed in range(40, 47)], greedy(1))  # This evicts its rows.
    assert [encodes("a<image>abcdefg"), encodes("c<image>")] == [0, 1]


@pytest.mark.parametrize(("family", "inputs"), [("llava", 1), ("idefics3", 13)])
def test_encode_images_and_prompts_share_the_encoder_cache(vision_of, family, inputs):
    llm, reference = vision_of(family)
    first, second = picture(80, 60, 51), picture(80, 60, 52)
    with recorded(llm) as calls:
        [from_tower], [from_cache] = llm.encode_images(first), llm.encode_images(first)
        of_first, _ = llm.generate([prompt_of(first), prompt_of(second)], greedy(1))
        [left_by_prompt] = llm.encode_images(second)
    assert calls.count("encode") == 2 * inputs
    np.testing.assert_array_equal(from_cache.rows, from_tower.rows)
    reference.assert_same(of_first, "<image>?", [first], count=1)
    reference.assert_same(llm.generate(prompt_of(left_by_prompt), greedy(1))[0], "<image>?", [second], count=1)


def test_a_picture_that_finds_no_room_in_the_encoder_cache_is_still_encoded(vision_of, monkeypatch):
    (llm, reference), image = vision_of("llava"), picture(30, 20, 53)
    monkeypatch.setattr(EncoderCache, "_use", lambda *arguments: None)
    [rows] = llm.encode_images(image)
    monkeypatch.undo()
    for given in (rows, image):
        reference.assert_same(llm.generate(prompt_of(given), greedy(1))[0], "<image>?", [image], count=1)


def test_a_pictures_file_and_transformers_parts_are_taken(vision_of):
    (llm, reference), image = vision_of("llava"), picture(30, 20)
    image.save(file := io.BytesIO(), "PNG")
    np.testing.assert_array_equal(llm.encode_images(file.getvalue())[0].rows, llm.encode_images(image)[0].rows)
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    for content in ({"image": image}, {"image": file.getvalue()}, {"image": url}, {"url": url, "image": None}):
        [output] = llm.generate({"prompt_parts": ["a", {"type": "image", **content}, "?"]}, greedy(1))
        reference.assert_same(output, "a<image>?", [image], count=1)
    chats = [[{"role": "user", "content": [part, "?"]}] for part in (image, {"type": "image", "image": image})]
    ours, theirs = llm.chat(chats, greedy(1))
    assert ours.prompt_token_ids == theirs.prompt_token_ids and IMAGE in ours.prompt_token_ids
    for content, message in (({}, "needs either 'image' or 'url'"), ({"path": "cat.png"}, "PIL.Image.open")):
        with pytest.raises(InputError, match=message):
            llm.generate({"prompt_parts": [{"type": "image", **content}]})


def test_image_rows_act_as_an_array_and_print_briefly():
    rows = np.arange(20, dtype=np.float32).reshape(4, 5)
    image = ImageRows(rows, np.arange(12).reshape(4, 3), (1, 2, 2))
    assert repr(image) == "ImageRows(rows=<float32 array of shape (4, 5)>, grid_thw=(1, 2, 2))"
    for picked in (image[1:3], image[[1, 2]], image[torch.tensor([False, True, True, False])]):
        assert (picked.positions[:, 0].tolist(), picked.grid_thw) == ([3, 6], (1, 2, 2))
        np.testing.assert_array_equal(np.asarray(picked), rows[1:3])
    assert (image[-1].tolist(), image[:, 0].tolist()) == (rows[-1].tolist(), rows[:, 0].tolist())


@pytest.mark.parametrize("family", ["llava-next", "qwen"])
def test_preemption_and_eviction_change_nothing(start, vision_folder_of, vision_of, family):
    options = {"max_model_len": 400, "encoder_cache_bytes": 100 * HIDDEN * 4, "num_gpu_blocks_override": 100}
    llm, text = start(vision_folder_of(family), **options), "<start><image><end>" * 2
    pairs = [[picture(70, 50, seed), picture(40, 70, seed % 2)] for seed in range(4)]
    outputs = llm.generate([prompt_of(pair, text) for pair in pairs], greedy(130))
    for output, pair in zip(outputs, pairs, strict=True):
        vision_of(family)[1].assert_same(output, text, pair, count=130)
    after = llm._service.statistics()
    assert after["preemptions"] > 0 and after["row_bytes"] == 0


def test_a_two_way_span_is_cut_by_no_chunk_and_no_cache_hit(vision_of):
    (llm, reference), image = vision_of("gemma3"), picture(30, 20, 33)
    for before in range(0, 16, 3):
        text = "x" * before + "<start>"
        with recorded(llm) as calls:
            outputs = [llm.generate(prompt_of(image, text), greedy(1))[0] for _ in range(2)]
        first = outputs[0].prompt_token_ids.index(IMAGE)
        edges = {edge for call in calls if call != "encode" for edge in call[0]}
        assert edges and edges.isdisjoint(range(first + 1, first + 9))
        for output in outputs:
            reference.assert_same(output, text, [image], count=1)


def test_two_way_rows_that_begin_alike_share_no_page(vision_of):
    llm, rows = vision_of("gemma3")[0], np.random.default_rng(0).normal(size=(12, HIDDEN))
    changed = np.concatenate([rows[:-1], -rows[-1:]])
    llm.reset_prefix_cache()
    [cold] = llm.generate(prompt_of(changed, "a<start>bcdefgh"), greedy(1))

    def after(earlier):
        llm.reset_prefix_cache()
        llm.generate(earlier, greedy(1))
        [output] = llm.generate(prompt_of(changed, "a<start>bcdefgh"), greedy(1))
        assert_complete(output.outputs[0], 1)
        assert output.num_cached_tokens == 4
        return output

    # Both find the first page and so are cut alike, which bit-for-bit equality needs.
    after_like_rows = after(prompt_of(rows, "a<start>bcdefgh"))
    after_text_alone = after(cold.prompt_token_ids[:5])
    assert after_like_rows.outputs[0].logprobs == after_text_alone.outputs[0].logprobs
    assert after_like_rows.outputs[0].token_ids == cold.outputs[0].token_ids
    np.testing.assert_allclose(first_logprobs(after_like_rows), first_logprobs(cold), 0, 1e-5)
    with pytest.raises(InputError, match="17 rows that attend in both directions.*max_num_batched_tokens is 16"):
        llm.generate(prompt_of(np.ones((17, HIDDEN)), "<start>"))


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: [x], lambda x: x[None], lambda x: [x[None]], torch.tensor], ids=range(5)
)
def test_sixteen_pruned_rows_are_one_llava_next_image(vision_of, wrap):
    llm, reference = vision_of("llava-next")
    rows = llm.encode_images(picture(50, 23))[0].rows[3:35:2]
    [output] = llm.generate(prompt_of(wrap(rows)), greedy(1))
    ids = torch.tensor(output.prompt_token_ids)
    embeds = reference.model.get_input_embeddings()(ids)
    embeds[ids == IMAGE] = torch.tensor(rows)
    assert len(ids) == 16 + 2
    assert_logprobs(
        output.outputs[0].logprobs[0], reference.model(inputs_embeds=embeds[None]).logits[0, -1].log_softmax(0).numpy()
    )


def test_pruned_qwen_rows_keep_their_positions(vision_of):
    (llm, reference), image, text = vision_of("qwen"), picture(70, 40), "a<start><image><end>bcd"
    [rows], inputs = llm.encode_images(image), reference.inputs(text, [image])
    picked = np.random.default_rng(0).permutation(len(rows) - 10)[:15]
    moved = replace(rows.select(picked), positions=rows.positions[:15])
    [output], [other] = (llm.generate(prompt_of(given, text), greedy(2)) for given in (rows.select(picked), moved))

    ids = torch.tensor([inputs["input_ids"][0].tolist() + output.outputs[0].token_ids[:1]])
    positions, _ = reference.model.model.get_rope_index(ids, (ids == IMAGE).int(), inputs["image_grid_thw"])
    embeds, is_kept = reference.model.get_input_embeddings()(ids), ids[0] != IMAGE
    embeds[0, ~is_kept] = torch.tensor(rows.rows)
    is_kept[3 + picked] = True
    mask = torch.ones(1, int(is_kept.sum()))
    logits = reference.model(
        inputs_embeds=embeds[:, is_kept], position_ids=positions[..., is_kept], attention_mask=mask
    ).logits
    for found, expected in zip(output.outputs[0].logprobs, logits[0, -2:].log_softmax(1).numpy(), strict=True):
        assert_logprobs(found, expected)
    assert np.abs(first_logprobs(output) - first_logprobs(other)).max() > 2 * TOLERANCE


def test_qwen_embeddings_as_vllm_sends_them(vision_of):
    (llm, reference), images = vision_of("qwen"), [picture(70, 40), picture(20, 30)]
    text, encoded = "<start><image><end>" * 2, llm.encode_images(images)
    given = {
        "image_embeds": torch.tensor(np.concatenate([one.rows for one in encoded])),
        "image_grid_thw": reference.inputs(text, images)["image_grid_thw"],
    }
    reference.assert_same(llm.generate(prompt_of(given, text), greedy(2))[0], text, images, count=2)


def test_a_picture_above_the_largest_bucket_is_resized(vision_of):
    [rows] = vision_of("qwen")[0].encode_images(picture(300, 200))
    assert 80 < len(rows) <= 100 and rows.grid_thw == (1, 16, 24)


def test_selected_rows_keep_their_tiles(vision_of):
    (llm, reference), image = vision_of("idefics3"), picture(80, 60)
    [rows] = llm.encode_images(image)
    assert (rows.grid_thw, rows.positions[:, 0].tolist()) == ((1, 3, 4), np.repeat(range(13), 4).tolist())
    reference.assert_same(llm.generate(prompt_of(rows), greedy(2))[0], "<image>?", [image], count=2)
    kept = np.arange(52) % 5 == 0  # No row of tile 4 is kept.
    ids = reference.inputs("<image>?", [image])["input_ids"][0].numpy()
    expected = np.delete(ids, np.flatnonzero(ids == IMAGE)[~kept]).tolist()
    assert llm.generate(prompt_of(rows.select(kept)), greedy(1))[0].prompt_token_ids == expected


def test_bare_rows_render_as_an_unsplit_image_and_need_no_tower(start, vision_folder_of, vision_of):
    (llm, reference), image, unsplit = vision_of("idefics3"), picture(80, 60), {"do_image_splitting": False}
    towerless = start(vision_folder_of("idefics3"), limit_mm_per_prompt={"image": 0}, max_num_batched_tokens=1)
    [rows] = llm.encode_images(image, mm_processor_kwargs=unsplit)
    [output] = towerless.generate(prompt_of(rows.rows), greedy(2))
    reference.assert_same(output, "<image>?", [image], count=2, **unsplit)
    assert towerless._service.model.towers == ()
    with pytest.raises(InputError, match="limit_mm_per_prompt is 0: only embeddings"):
        towerless.generate(prompt_of(image))


def test_ids_and_parts_place_images_too(vision_of):
    (llm, reference), image = vision_of("llava"), picture(30, 20)
    ids = llm.get_tokenizer().encode("a<image>?")
    data = {"multi_modal_data": {"image": image}}
    for prompt in (
        {"prompt_token_ids": ids} | data,
        {"prompt_parts": ["a<image>", "?"]} | data,
        {"prompt_parts": ["a", image, "?"]},
    ):
        reference.assert_same(llm.generate(prompt, greedy(2))[0], "a<image>?", [image], count=2)


ROWS = np.ones((6, HIDDEN), np.float32)


@pytest.mark.parametrize(
    ("family", "prompt", "message"),
    [
        ("llava", prompt_of([ROWS, ROWS]), "2 images, but the prompt has 1 placeholders"),
        ("llava", prompt_of(ROWS, "<image><image>"), "1 images, but the prompt has 2 placeholders"),
        ("llava", prompt_of(ROWS[:, 1:]), r"shape \(6, 47\); expected floats of the shape \(N, 48\)"),
        ("llava", prompt_of(-np.ones((3, 6, 47))), r"shape \(3, 6, 47\)"),
        ("llava", prompt_of(ROWS * np.nan), "NaN"),
        ("llava", prompt_of("cat.jpg"), "PIL.Image.open"),
        ("llava", prompt_of([picture(16, 16)] * 30, "<image>" * 30), "400 positions or more"),
        ("llava", prompt_of([ROWS] * 1000, "<image>" * 1000), "limit_mm_per_prompt is 999"),
        ("llava", prompt_of(picture(16, 16), mm_processor_kwargs={"colour": 1}), "'colour'.* unknown"),
        ("llava", prompt_of(picture(16, 16), mm_processor_kwargs={"crop_size": 8}), "the tower takes 16 square"),
        ("llava", {"prompt": "a", "multi_modal_data": {"smell": ROWS}}, "dicts of 'image', 'video' or 'audio'"),
        ("llava", {"prompt": "a", "multi_modal_data": {"video": ROWS}}, "is a video, but this model takes only"),
        ("llava", {"prompt_embeds": ROWS, "multi_modal_data": {"image": ROWS}}, "use prompt_parts"),
        ("llava-next", prompt_of({"image_embeds": ROWS, "image_grid_thw": [[1, 1, 2]] * 2}), "do not divide"),
        ("qwen", prompt_of(ROWS), "image_grid_thw"),
        ("qwen", prompt_of({"image_embeds": ROWS, "image_grid_thw": [1, 4, 4]}), "6 rows where its grid has 4"),
        (
            "qwen",
            prompt_of({"image_embeds": ROWS[:1], "image_grid_thw": [1, 4, 4], "image_positions": [0, 2, 0]}),
            "outside its grid",
        ),
        (
            "idefics3",
            prompt_of({"image_embeds": ROWS[:1], "image_grid_thw": [1, 1, 2], "image_positions": [3, 0, 0]}),
            "tile outside 0 to 2",
        ),
    ],
)
def test_what_cannot_be_served_is_refused_before_scheduling(vision_of, family, prompt, message):
    with recorded(llm := vision_of(family)[0]) as calls, pytest.raises(InputError, match=message):
        llm.generate(["fine", prompt])
    assert calls == []


def test_truncation_does_not_cut_an_image_and_a_text_model_takes_none(vision_of, llm):
    with pytest.raises(InputError, match="would cut through"):
        vision_of("llava")[0].generate(prompt_of(ROWS), tokenization_kwargs={"truncate_prompt_tokens": 4})
    with pytest.raises(InputError, match="only text and rows"):
        llm.generate(prompt_of(picture(16, 16)))
