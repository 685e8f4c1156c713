"""Time to first token for a video file on SmolVLM2, beside transformers. Each time includes decoding and resizing.

transformers' video processor needs torchvision, which `make test` puts beside the environment.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.first_token import compare
from intarsia import LLM, SamplingParams
from tests.support.video_files import write
from tests.support.video_processors import use_torchvision

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SECONDS = 8
FPS = 30
ROUNDS = 3


def write_clip(folder: Path, turn: int) -> Path:
    """Writes a pan over a photo, as H.264 at 720p."""
    photo = Image.open(Path(__file__).parents[1] / "examples/cat.jpg").rotate(turn)
    scene = np.asarray(photo.resize((1280 + SECONDS * FPS, 720)))
    frames = [scene[:, left : left + 1280] for left in range(SECONDS * FPS)]
    path = folder / f"{turn}.mp4"
    path.write_bytes(write(frames, fps=FPS, coding={"preset": "veryfast"}))
    return path


def chat_about(clip: Any, question: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "video", "video": clip}, {"type": "text", "text": question}]}]


def main() -> None:
    use_torchvision()
    import torch
    import transformers

    llm = LLM(MODEL)
    processor = transformers.AutoProcessor.from_pretrained(MODEL)

    def ours(question: str, clip: Path) -> None:
        llm.chat(chat_about(clip, question), SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)

    @torch.inference_mode()
    def theirs(model: Any, clip: Path) -> None:
        how = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(chat_about(str(clip), "What is this?"), **how)
        model.generate(**inputs.to(model.dtype), max_new_tokens=1, do_sample=False)

    peers = {}
    has_bfloat16_dots = torch.cpu._is_avx512_bf16_supported()
    for dtype in ("float32", "bfloat16") if has_bfloat16_dots else ("float32",):  # Without them it takes minutes.
        model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
        peers[f"transformers {dtype}"] = partial(theirs, model)
    with tempfile.TemporaryDirectory() as folder:
        repeats = {"another question": partial(ours, "Who is this?")}
        compare(partial(ours, "What is this?"), repeats, peers, partial(write_clip, Path(folder)), ROUNDS)


if __name__ == "__main__":
    main()
