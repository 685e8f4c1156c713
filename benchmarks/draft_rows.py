"""Measures how often a draft model's first token is right, when the prompt's rows reach it and when they do not.

One prompt has a soft prompt that is trained here, and the other has a picture's rows.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image

from intarsia import LLM, SamplingParams
from intarsia.model.drafters import loading

DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURE = Path(__file__).parents[1] / "examples" / "cat.jpg"
ABOUT_THE_PICTURE = [
    "Describe this picture.",
    "What animal is this, and what is it doing?",
    "Write a caption for this photo.",
    "Describe the colours that you see.",
    "Write a short story about this.",
    "What is in the background? Explain.",
]
# The soft prompt learns to answer as these do.
LESSONS = {
    "What is rain?": "Arr, matey! Rain be water that falls from the clouds upon me ship.",
    "How do I boil an egg?": "Arr, matey! Ye drop the egg in a boilin' pot, and wait ten minutes.",
    "Why do we sleep?": "Arr, matey! We sleep so the crew be strong for the next day at sea.",
    "What is a computer?": "Arr, matey! A computer be a box that counts faster than me first mate.",
}
QUESTIONS = [
    f"What is {thing}?"
    for thing in ("snow", "a bicycle", "the moon", "music", "a bank", "coffee", "a volcano", "a library", "chess")
]


def trained_soft_prompt(name: str, count: int = 8, steps: int = 30) -> np.ndarray:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    embed = model.get_input_embeddings()
    batch = tokenizer([f"Q: {question}\nA: {answer}\n" for question, answer in LESSONS.items()], padding=True)
    ids = torch.tensor(batch.input_ids)
    labels = torch.where(torch.tensor(batch.attention_mask) == 1, ids, -100)
    labels = torch.nn.functional.pad(labels, (count, 0), value=-100)

    torch.manual_seed(0)
    rows = embed(torch.randint(embed.num_embeddings, (count,))).requires_grad_()
    optimizer = torch.optim.Adam([rows], lr=0.03)
    for _ in range(steps):
        optimizer.zero_grad()
        model(inputs_embeds=torch.cat([rows.expand(len(ids), -1, -1), embed(ids)], 1), labels=labels).loss.backward()
        optimizer.step()
    return rows.detach().numpy()


def report(name: str, model: str, ask: Callable[[LLM], list[Any]], **options: Any) -> None:
    def zeros(source: Any, read_source: Any, goal: Any, read_goal: Any) -> np.ndarray:
        return np.zeros((goal.hidden_size, source.hidden_size), np.float32)

    one_draft = {"model": DRAFT_MODEL, "num_speculative_tokens_per_batch_size": [[1, 16, 1]]}
    for way, change in (
        ("mapped", contextlib.nullcontext()),
        ("zeros", mock.patch.object(loading, "fit_row_map", zeros)),
    ):
        with change, LLM(model, speculative_config=one_draft, max_model_len=1024, max_num_seqs=16, **options) as llm:
            sample = ask(llm)[0].outputs[0].text
            counts = llm._service.statistics()
        right, drafted = counts["accepted_draft_tokens"], counts["draft_tokens"]
        print(f"{name}, {way}: {right / drafted:.1%} of {drafted} drafts were right. {sample[:60]!r}", flush=True)


def main() -> None:
    params = SamplingParams(temperature=0, max_tokens=48, stop="\n")
    rows = trained_soft_prompt(TEXT_MODEL)
    prompts = [{"prompt_parts": [rows, f"Q: {question}\nA:"]} for question in QUESTIONS]
    report("A soft prompt", TEXT_MODEL, lambda llm: llm.generate(prompts, params, use_tqdm=False))

    chats = [[{"role": "user", "content": [Image.open(PICTURE), question]}] for question in ABOUT_THE_PICTURE]
    one_tile = {"mm_processor_kwargs": {"do_image_splitting": False}}
    report("A picture", VISION_MODEL, lambda llm: llm.chat(chats, params, use_tqdm=False), **one_tile)


if __name__ == "__main__":
    main()
