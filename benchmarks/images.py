"""Time to first token for one SmolVLM tile, beside transformers. Each time includes preprocessing."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from benchmarks.first_token import compare
from intarsia import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}
PROMPT = "<|im_start|>User:<image>{}<end_of_utterance>\nAssistant:"


def main() -> None:
    llm = LLM(MODEL, mm_processor_kwargs=ONE_TILE)
    processor = transformers.AutoProcessor.from_pretrained(MODEL)

    def ours(question: str, photo: Image.Image) -> None:
        prompt = {"prompt": PROMPT.format(question), "multi_modal_data": {"image": photo}}
        llm.reset_prefix_cache()  # so a repeat gains from the encoder cache alone
        llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)

    @torch.inference_mode()
    def theirs(model: Any, photo: Image.Image) -> None:
        inputs = processor(text=PROMPT.format("What is this?"), images=[photo], return_tensors="pt", **ONE_TILE)
        model.generate(**inputs.to(model.dtype), max_new_tokens=1, do_sample=False)

    peers = {}
    for dtype in ("float32", "bfloat16"):
        model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
        peers[f"transformers {dtype}"] = partial(theirs, model)
    photo = Image.open(Path(__file__).parents[1] / "examples/cat.jpg")
    compare(partial(ours, "What is this?"), {"no prefix hit": partial(ours, "Who is this?")}, peers, photo.rotate)


if __name__ == "__main__":
    main()
