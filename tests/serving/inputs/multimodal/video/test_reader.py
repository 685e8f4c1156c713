"""Videos in every form that users send, their caching and their pruning, on a tiny Qwen3-VL."""

import base64
import io
from dataclasses import replace

import numpy as np
import openai
import pytest
import torch
from PIL import Image

from intarsia import InputError, VideoRows
from intarsia.server.settings import Settings
from intarsia.serving.inputs.multimodal.video.files import VideoFile
from tests.support.payloads import encoded
from tests.support.reference import TOLERANCE, assert_complete, assert_greedy, first_logprobs, greedy
from tests.support.serving import serve_in_thread
from tests.support.tiny_video import VIDEO, VideoReference, placeholder
from tests.support.video_files import moving, write

MARK = placeholder("qwen3-vl")
FRAMES = moving(12, 32, 24)
FILE = write(FRAMES, codec="libx264rgb", pixels="rgb24", coding={"qp": "0"}, fps=4)
PICKED = [0, 2, 4, 7, 9, 11]  # The processor takes two a second.
METADATA = {"fps": 4, "frames_indices": PICKED, "total_num_frames": 12}


@pytest.fixture(scope="module")
def llm(start, video_folder_of, tmp_path_factory):
    root = str(tmp_path_factory.getbasetemp())
    return start(video_folder_of("qwen3-vl"), max_model_len=128, allowed_local_media_path=root)


def ask(llm, video, question="Why?", **more):
    [output] = llm.generate({"prompt": MARK + question, "multi_modal_data": {"video": video}, **more}, greedy(2))
    assert_complete(output.outputs[0], 2)
    return output


def ask_part(llm, part, **more):
    return llm.generate({"prompt_parts": [part, "Why?"], **more}, greedy(2), tokenization_kwargs=NO_BOS)[0]


NO_BOS = {"add_special_tokens": False}


def assert_alike(output, expected):
    assert output.prompt_token_ids == expected.prompt_token_ids
    np.testing.assert_allclose(first_logprobs(output), first_logprobs(expected), atol=1e-5)


def times_in(llm, output):
    text = llm.get_tokenizer().decode(output.prompt_token_ids)
    return [float(piece.rpartition("<")[2]) for piece in text.split(" seconds>")[:-1]]


def pictures_url(frames):
    files = [io.BytesIO() for _ in frames]
    for frame, file in zip(frames, files, strict=True):
        Image.fromarray(frame).save(file, "png")
    return "data:video/jpeg;base64," + ",".join(base64.b64encode(file.getvalue()).decode() for file in files)


@pytest.mark.parametrize(
    "video",
    [
        (FRAMES[PICKED], METADATA),
        (FRAMES[PICKED], METADATA | {"frames_indices": torch.tensor(PICKED), "video_backend": "decord"}),
        [(torch.tensor(FRAMES[PICKED]).permute(0, 3, 1, 2).float(), METADATA)],
        ([Image.fromarray(frame) for frame in FRAMES[PICKED]], np.array(PICKED) / 4),
        (list(FRAMES[PICKED]), [index / 4 for index in PICKED]),
        (FRAMES, {"fps": 4, "do_sample_frames": True}),
    ],
)
def test_frames_with_their_times_stand_for_the_file(llm, video):
    assert_alike(ask(llm, video), ask(llm, FILE))


def test_a_dark_frame_among_floats_stays_dark(llm):
    fading_in = np.stack([FRAMES[0] // 255, FRAMES[1]])
    assert_alike(ask(llm, (fading_in.astype(np.float32), [0, 1])), ask(llm, (fading_in, [0, 1])))


def test_every_kind_of_url_gives_the_same(llm, tmp_path):
    (tmp_path / "a b.mp4").write_bytes(FILE)
    expected = ask_part(llm, {"type": "video", "video": tmp_path / "a b.mp4"})
    for url in ((tmp_path / "a b.mp4").as_uri(), "data:video/mp4;base64," + base64.b64encode(FILE).decode()):
        assert_alike(ask_part(llm, {"type": "video_url", "video_url": {"url": url}}), expected)
    part = {"type": "video_url", "video_url": pictures_url(FRAMES[PICKED])}
    assert_alike(ask_part(llm, part, media_io_kwargs={"video": METADATA}), expected)
    assert times_in(llm, ask_part(llm, part)) == [0.5, 2.5, 4.5]  # As in vLLM, they are a second apart.
    assert times_in(llm, ask_part(llm, part, media_io_kwargs={"video": {"num_frames": 2}})) == [2.5]


@pytest.mark.parametrize(
    ("options", "indices"),
    [
        ({"num_frames": 4}, [0, 3, 7, 11]),
        ({"fps": 1}, [0, 5, 11]),
        ({"fps": 1, "num_frames": 2}, [0, 11]),
        ({"num_frames": -1}, PICKED),
    ],
)
def test_vllms_options_pick_its_frames(llm, options, indices):
    expected = ask(llm, (FRAMES[indices], [index / 4 for index in indices]))
    assert_alike(ask(llm, FILE, media_io_kwargs={"video": options}), expected)


def test_a_processor_that_would_take_every_frame_gets_vllms_32(video_of):
    frames = moving(50, 16, 8)
    file = write(frames, codec="libx264rgb", pixels="rgb24", coding={"qp": "0"})
    llm, _ = video_of("qwen")
    [by_default] = llm.encode_videos(file)
    [by_hand] = llm.encode_videos(frames[np.linspace(0, 49, 32, dtype=int)])
    np.testing.assert_array_equal(by_default.rows, by_hand.rows)
    assert by_default.second_per_grid == pytest.approx(5 / 16)
    assert llm.encode_videos(file, mm_processor_kwargs={"do_sample_frames": False})[0].grid_thw[0] == 25
    assert llm.encode_videos(frames, mm_processor_kwargs={"fps": [0.5]})[0].second_per_grid == 4


def test_another_question_decodes_and_encodes_nothing(llm, monkeypatch):
    file = write(moving(12, 32, 24, seed=5), fps=4)
    first = ask(llm, file, multi_modal_uuids={"video": "clip"}, cache_salt="mine")
    calls = llm._service.engine.stats().figures["encoder_calls"]
    monkeypatch.delattr(VideoFile, "pictures")
    again = ask(llm, file, "And then?", cache_salt="mine")
    assert again.num_cached_tokens >= len(first.prompt_token_ids) - len("Why?") - 4
    llm.generate({"prompt": "First:" + MARK, "multi_modal_data": {"video": file}, "cache_salt": "mine"}, greedy(1))
    assert_alike(ask(llm, None, multi_modal_uuids={"video": "clip"}, cache_salt="mine"), first)
    assert llm._service.engine.stats().figures["encoder_calls"] == calls

    with pytest.raises(InputError, match="read with other media_io_kwargs"):
        ask(llm, None, multi_modal_uuids={"video": "clip"}, cache_salt="mine", media_io_kwargs={"video": {"fps": 1}})
    with pytest.raises(AttributeError, match="pictures"):  # Another salt finds nothing, and so has to decode.
        ask(llm, file, cache_salt="yours")


def test_each_row_knows_its_frame_and_place(llm):
    [rows] = llm.encode_videos(FILE, return_scores=True)
    assert isinstance(rows, VideoRows) and rows.grid_thw == (3, 6, 8) and rows.duration == 3
    assert rows.positions.tolist() == [list(place) for place in np.ndindex(3, 3, 4)]
    np.testing.assert_allclose(rows.timestamps[rows.frames], np.repeat([0.25, 1.375, 2.5], 12))
    np.testing.assert_allclose(rows.scores.reshape(3, 12).sum(1), 1, rtol=1e-4)
    assert times_in(llm, ask(llm, rows[rows.frames != 1])) == [0.2, 2.5]

    whole = {name: rows.to_dict()[name] for name in ("video_embeds", "video_grid_thw", "timestamps")}
    assert_alike(ask(llm, whole), ask(llm, FILE))
    changed = first_logprobs(ask(llm, replace(rows, rows=rows.rows[::-1])))
    assert np.abs(changed - first_logprobs(ask(llm, FILE))).max() > 2 * TOLERANCE


def kept_by_the_paper(rows, frames, rate):
    by_frame = torch.tensor(rows).reshape(frames, -1, rows.shape[1])
    unlike = 1 - torch.nn.functional.cosine_similarity(by_frame[1:], by_frame[:-1], dim=-1)
    later = unlike.flatten().topk(int(len(rows) * (1 - rate)) - by_frame.shape[1]).indices
    return np.sort(np.concatenate([np.arange(by_frame.shape[1]), by_frame.shape[1] + later.numpy()]))


def test_pruning_keeps_the_most_changed_rows_at_their_own_positions(start, video_folder_of, tmp_path):
    folder = video_folder_of("qwen")
    llm = start(folder, video_pruning_rate=0.6, max_model_len=64, media_io_kwargs={"video": {"num_frames": 12}})
    (tmp_path / "clip.mp4").write_bytes(FILE)
    output = ask(llm, FILE, media_io_kwargs={"video": {"num_frames": 500}})  # Its 72 rows would not fit the context.
    assert llm._service.engine.stats().figures["encoder_calls"] == 6

    reference = VideoReference(folder)
    inputs = reference.inputs(MARK + "Why?", [tmp_path / "clip.mp4"])
    model = reference.model.model
    [rows] = model.get_video_features(inputs["pixel_values_videos"], inputs["video_grid_thw"]).pooler_output
    ids = torch.cat([inputs["input_ids"], torch.tensor([output.outputs[0].token_ids[:1]])], 1)
    timing = {name: inputs[name] for name in ("video_grid_thw", "second_per_grid_ts")}
    positions, _ = model.get_rope_index(ids, 2 * (ids == VIDEO), **timing)
    embeds = model.get_input_embeddings()(ids)
    embeds[ids == VIDEO] = rows
    kept = kept_by_the_paper(rows.numpy(), 6, 0.6)
    stays = ids[0] != VIDEO
    stays[2 + kept] = True
    mask = torch.ones(1, int(stays.sum()))
    logits = reference.model(inputs_embeds=embeds[:, stays], position_ids=positions[:, :, stays], attention_mask=mask)
    assert output.prompt_token_ids == ids[0, stays][:-1].tolist()
    assert_greedy(output.outputs[0], logits.logits[0, -2:].log_softmax(-1).numpy())

    [whole] = llm.encode_videos(FILE)
    assert np.array_equal(np.sort(np.argsort(-whole.change(), kind="stable")[: len(kept)]), kept)
    for rows in (whole, whole[kept]):  # Rows that are pruned already are left as they are.
        assert_alike(ask(llm, rows), output)


ROWS = np.ones((24, 4 * 48), np.float32)
GRID = {"video_embeds": ROWS, "video_grid_thw": [2, 6, 8]}


@pytest.mark.parametrize(
    ("video", "more", "message"),
    [
        ("clip.mp4", {}, "give a file as a pathlib.Path"),
        (FRAMES, {}, "frames without their times"),
        (FRAMES[0], {}, "expected frames of the shape"),
        ((FRAMES, [0, 1]), {}, "one entry for each of 12 frames"),
        ((FRAMES[:2], [1, 0]), {}, "must be in order"),
        ((FRAMES[:2], [0, float("nan")]), {}, "must be a list of seconds"),
        ((FRAMES[:2], {"fps": 0}), {}, "must be a number above 0"),
        ((FRAMES[:2], {"fps": 1, "total_num_frames": 9}), {}, "needs frames_indices"),
        ((FRAMES[PICKED], METADATA | {"do_sample_frames": True}), {}, "needs all the frames"),
        (([FRAMES[0], FRAMES[1, :8]], [0, 1]), {}, "frames of different sizes"),
        (FILE, {"media_io_kwargs": {"video": {"frames": 2}}}, "unknown key 'frames'"),
        (FILE, {"media_io_kwargs": {"video": {"num_frames": 0}}}, "from 1 up"),
        (FILE, {"media_io_kwargs": {"num_frames": 2}}, "options only for videos"),
        (FILE, {"mm_processor_kwargs": {"frames": 2}}, "unknown key 'frames'"),
        (FILE, {"mm_processor_kwargs": {"num_frames": 5000}}, "2500 rows of 5000 frames.*Ask for fewer frames"),
        (GRID, {}, "has no timestamps"),
        (GRID | {"video_grid_thw": [6, 2, 8], "second_per_grid_ts": 1e7}, {}, "from 0 to 10000000 seconds"),
        (GRID | {"timestamps": [1]}, {}, "one entry for each of 2 frames"),
        (GRID | {"video_grid_thw": [3, 6, 8]}, {}, "a selection needs video_positions"),
        (GRID | {"video_positions": np.full((24, 3), 2)}, {}, "outside its grid"),
        ({"video_embeds": ROWS}, {}, "needs video_grid_thw"),
        (GRID | {"video_embeds": ROWS[:, :48]}, {}, r"expected floats of the shape \(N, 192\)"),
        ([FILE, FILE], {}, "has 2 videos, but the prompt has 1 placeholders"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_videos_are_refused_with_their_cause(llm, video, more, message):
    with pytest.raises(InputError, match=message):
        ask(llm, video, **more)


def test_an_openai_client_sends_files_and_rows(llm):
    url = "data:video/mp4;base64," + base64.b64encode(FILE).decode()
    options = {"media_io_kwargs": {"video": {"num_frames": 4}}}
    [rows] = llm.encode_videos(FILE, **options)
    [expected] = llm.chat([{"role": "user", "content": [rows]}], greedy(2))
    as_vllm = {"video_embeds": encoded(rows.rows), "video_grid_thw": [2, 6, 8], "timestamps": rows.timestamps.tolist()}
    parts = [
        {"type": "video_url", "video_url": {"url": url}},
        rows.to_part(),
        {"type": "video_embeds", "video_embeds": as_vllm},
    ]
    with serve_in_thread(llm._service, Settings(["tiny"])) as address:
        client = openai.OpenAI(base_url=f"{address}/v1", api_key="none")
        for part in parts:
            messages = [{"role": "user", "content": [part]}]
            how = {"max_tokens": 1, "temperature": 0, "logprobs": True, "extra_body": options}
            answer = client.chat.completions.create(model="tiny", messages=messages, **how)
            assert answer.usage.prompt_tokens == len(expected.prompt_token_ids)
            assert answer.choices[0].logprobs.content[0].logprob == pytest.approx(first_logprobs(expected)[0], abs=1e-4)


def test_a_file_outside_the_allowed_folder_stays_closed(llm):
    for part in ({"video_url": f"file://{__file__}"}, {"type": "video", "path": __file__}):
        with pytest.raises(InputError, match="outside allowed_local_media_path|is text"):
            ask_part(llm, part)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"video_pruning_rate": 1}, r"must be in \[0, 1\)"), ({"media_io_kwargs": {"video": {"fps": "2"}}}, "fps in")],
)
def test_bad_options_fail_the_start(start, video_folder_of, options, message):
    with pytest.raises(ValueError, match=message):
        start(video_folder_of("qwen3-vl"), **options)
