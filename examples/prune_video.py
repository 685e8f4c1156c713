"""Keeps fewer and fewer of a clip's rows, those that change most from frame to frame, and plots what that costs.

Usage: python examples/prune_video.py [VIDEO]

It writes video_pruning.png. Without a file, it makes a clip in which a ball rolls past the cat of cat.jpg.
"""

import os
import sys
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image, ImageDraw

from intarsia import LLM, SamplingParams, VideoRows

FRAMES = int(os.environ.get("FRAMES", 12))
SHARES = (1, 0.75, 0.5, 0.35, 0.2)
QUESTION = "Describe what happens in this video."


def ball_and_cat() -> tuple[list[Image.Image], range]:
    """Returns the frames, and the second at which each is shown."""
    frames = []
    for x in np.linspace(40, 410, FRAMES):
        frames.append(Image.open(Path(__file__).with_name("cat.jpg")).copy())
        ImageDraw.Draw(frames[-1]).ellipse((x - 35, 220, x + 35, 290), "red")
    return frames, range(FRAMES)


def question_about(rows: VideoRows) -> list[dict]:
    return [{"role": "user", "content": [rows, {"type": "text", "text": QUESTION}]}]


def seconds_to_first_token(rows: VideoRows) -> float:
    llm.reset_prefix_cache()
    start = time.perf_counter()
    llm.chat(question_about(rows), SamplingParams(max_tokens=1), use_tqdm=False)
    return time.perf_counter() - start


def agreement(rows: VideoRows, answer: list[int]) -> float:
    """Feeds the model the full clip's answer, and returns the share of its tokens that are still the first choice."""
    parts = [f"<|im_start|>User: <video>{QUESTION}<end_of_utterance>\nAssistant:", answer]
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    [output] = llm.generate({"prompt_parts": parts, "multi_modal_data": {"video": rows}}, params, use_tqdm=False)
    choices = zip(answer, output.prompt_logprobs[-len(answer) :], strict=True)
    return float(np.mean([logprobs[token].rank == 1 for token, logprobs in choices]))


llm = LLM("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
video = Path(sys.argv[1]) if len(sys.argv) > 1 else ball_and_cat()
[whole] = llm.encode_videos(video, media_io_kwargs={"video": {"num_frames": FRAMES}})
[output] = llm.chat(question_about(whole), SamplingParams(temperature=0, max_tokens=64), use_tqdm=False)
print(f"With all {len(whole)} rows:{output.outputs[0].text}")

most_changed_first = np.argsort(-whole.change(), kind="stable")
seconds, agreements = [], []
for share in SHARES:
    rows = whole[most_changed_first[: round(share * len(whole))]]
    seconds.append(min(seconds_to_first_token(rows) for _ in range(3)))
    agreements.append(agreement(rows, list(output.outputs[0].token_ids)))
    print(f"{share:4.0%} of the rows: first token after {seconds[-1]:.2f} s, agreement {agreements[-1]:.0%}")
    plt.annotate(f" {share:.0%} of the rows", (seconds[-1], agreements[-1]))

plt.plot(seconds, agreements, "o-")
plt.xlabel("Seconds to the first token, from rows")
plt.ylabel("Agreement with the full clip's answer")
plt.savefig("video_pruning.png", bbox_inches="tight")
