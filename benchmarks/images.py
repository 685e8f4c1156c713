"""Time to first token for one SmolVLM tile, beside transformers. Each time includes preprocessing."""

import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from intarsia import LLM, SamplingParams

MODEL, ROUNDS = "HuggingFaceTB/SmolVLM-256M-Instruct", 7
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

    engines = {"Intarsia": partial(ours, "What is this?"), "Intarsia, repeated": partial(ours, "Who is this?")}
    for dtype in ("float32", "bfloat16"):
        model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
        engines[f"transformers {dtype}"] = partial(theirs, model)
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    for turn in range(1 + ROUNDS):
        photo = Image.open(Path(__file__).parents[1] / "examples/cat.jpg").rotate(turn)
        for name, run in engines.items():
            start = time.perf_counter()
            run(photo)
            seconds[name].append(time.perf_counter() - start)

    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    for name, times in seconds.items():
        print(f"{name:<24}{medians[name]:6.2f} s ({min(times[1:]):.2f} to {max(times[1:]):.2f})")
    first, repeated, *peers = medians.values()
    print(
        f"Speed over the fastest peer: {min(peers) / first:.2f} x. A repeat costs {repeated / first:.0%} of the first."
    )


if __name__ == "__main__":
    main()
