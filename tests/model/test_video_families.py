"""From a video file to logprobs, against transformers' own processors and models."""

import numpy as np
import pytest

from intarsia.compile_cache import events
from tests.support import video_files
from tests.support.reference import TOLERANCE, first_logprobs, greedy
from tests.support.tiny import quick_and_slow
from tests.support.tiny_video import PROCESSORS, placeholder
from tests.support.tiny_vision import PLACEHOLDERS, picture

QUICK = ["qwen"]
FAMILIES = quick_and_slow(QUICK, [family for family in PROCESSORS if family not in QUICK])
# Called without a chat, SmolVLM2's processor has to be told to sample.
SAMPLING = {"smolvlm": {"do_sample_frames": True}}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """A short wide clip with an odd count of frames, and a long tall one at NTSC's rate."""
    folder = tmp_path_factory.mktemp("clips")
    (folder / "wide.mp4").write_bytes(video_files.write(video_files.moving(13, 50, 24), fps=5))
    (folder / "tall.mp4").write_bytes(video_files.write(video_files.moving(400, 22, 38, seed=1), fps="30000/1001"))
    return folder / "wide.mp4", folder / "tall.mp4"


def prompt_of(family, videos, **more):
    text = "See\n" + ", ".join([placeholder(family)] * len(videos)) + " now"
    return {"prompt": text, "multi_modal_data": {"video": videos}, **more}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_matches_transformers_and_compiles_nothing(video_of, clips, family):
    llm, reference = video_of(family)
    before = events.compilations()
    prompt = prompt_of(family, [clips[0]])
    reversed_clip = video_files.write(video_files.moving(13, 50, 24)[::-1], fps=5)
    output, other = llm.generate([prompt, prompt_of(family, [reversed_clip])], greedy(3))
    assert events.compilations() == before
    reference.assert_same(output, prompt["prompt"], [clips[0]], **SAMPLING.get(family, {}))
    assert np.abs(first_logprobs(output) - first_logprobs(other)).max() > 2 * TOLERANCE


OPTIONS = [
    ("qwen", {"fps": 0.7}),
    ("qwen", {"num_frames": 7, "size": {"shortest_edge": 1100, "longest_edge": 2000}}),
    ("qwen", {"num_frames": 10, "cap_pixels_per_frame": True, "max_video_tokens": 30}),
    ("qwen2-vl", {"fps": 3, "max_frames": 7}),
    ("qwen3-vl", {"fps": 0.7}),
    ("qwen3-vl", {"num_frames": 5, "fps": None, "cap_pixels_per_frame": True, "max_video_tokens": 5}),
    ("qwen3.5", {"size": {"shortest_edge": 100, "longest_edge": 3000}, "resample": 2}),
    ("smolvlm", {"num_frames": 3, "fps": 1}),
    ("gemma4", {"num_frames": 2, "do_normalize": True, "image_mean": [0.1, 0.2, 0.3]}),
]


@pytest.mark.parametrize(
    ("family", "options"), [pytest.param(*case, marks=() if case[0] in QUICK else pytest.mark.slow) for case in OPTIONS]
)
def test_the_processors_options_pick_the_same_frames_and_sizes(video_of, clips, family, options):
    llm, reference = video_of(family)
    prompt = prompt_of(family, [clips[1]], mm_processor_kwargs=options)
    [output] = llm.generate(prompt, greedy(3))
    reference.assert_same(output, prompt["prompt"], [clips[1]], do_sample_frames=True, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_encoded_rows_stand_for_their_video_in_every_form(video_of, clips, family, tmp_path):
    llm, reference = video_of(family)
    [rows] = llm.encode_videos(clips[0])
    np.savez(tmp_path / "rows.npz", **rows.to_dict())
    text = prompt_of(family, [rows])["prompt"]
    by_part = {"prompt_parts": ["See\n", rows.to_part(), " now"]}
    prompts = [prompt_of(family, [rows]), prompt_of(family, [np.load(tmp_path / "rows.npz")])]
    if family not in ("qwen", "qwen2-vl"):  # On those, the start and the end are the user's to write.
        prompts.append(by_part)
    for output in llm.generate(prompts, greedy(3)):
        reference.assert_same(output, text, [clips[0]], **SAMPLING.get(family, {}))


@pytest.mark.parametrize("family", quick_and_slow(QUICK, ["qwen3-vl", "gemma4-large"]))
def test_two_videos_and_a_picture_share_a_chat(video_of, clips, family):
    llm, reference = video_of(family)
    photo = picture(30, 20)
    first, second = ({"type": "video", "video": clip} for clip in clips)
    content = [first, {"type": "text", "text": "and"}, {"type": "image_pil", "image_pil": photo}, second]
    options = {"videos_kwargs": {"num_frames": 2, "fps": None, "do_sample_frames": True}}
    [output] = llm.chat([{"role": "user", "content": content}], greedy(3), mm_processor_kwargs=options)
    text = f"user: {placeholder(family)}and{PLACEHOLDERS.get(family, '<image>')}{placeholder(family)}\nassistant:"
    reference.assert_same(output, text, clips, images=[photo], **options)
