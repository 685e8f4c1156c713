"""Times one stream with a draft model, beside plain decoding and beside the peers with the same draft model.

The prompts come as rows. Several engines of this size do not fit in memory together, so they run one after another.
"""

import argparse
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from huggingface_hub import snapshot_download

from benchmarks.engines import Drafting, Engine, Intarsia, Prompts, Transformers, llama_cpp, openvino

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = {
    "chat": "What should I keep in mind when I adopt a puppy?",
    "code": "Write a Python function that merges two sorted lists, with a docstring.",
    "arithmetic": "A shop sells 17 boxes of 24 pens at 3 dollars a pen. How much does it earn? Work step by step.",
}
PLAIN = "Intarsia, no drafts"
OURS = "Intarsia"


def engines(peer_counts: list[int]) -> dict[str, Callable[[str], Engine]]:
    drafting = {"model": DRAFT_MODEL, "num_speculative_tokens": 7}
    found: dict[str, Callable[[str], Engine]] = {PLAIN: Intarsia, OURS: partial(Intarsia, speculative_config=drafting)}
    for count in peer_counts:
        own = {"drafting": Drafting(DRAFT_MODEL, count)}
        found[f"llama.cpp F16, {count} drafts"] = partial(llama_cpp, kind="F16", flash_attention=True, **own)
        found[f"llama.cpp BF16, {count} drafts"] = partial(llama_cpp, kind="BF16", flash_attention=True, **own)
        found[f"OpenVINO 16-bit, {count} drafts"] = partial(openvino, kind="fp16", pipeline="paged", **own)
        found[f"transformers float32, {count} drafts"] = partial(Transformers, dtype="float32", **own)
    return found


def prompts() -> dict[str, Prompts]:
    import safetensors
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    folder = snapshot_download(MODEL, allow_patterns=["model.safetensors"])
    with safetensors.safe_open(f"{folder}/model.safetensors", "pt") as tensors:
        table = tensors.get_tensor("model.embed_tokens.weight")
    found = {}
    for kind, question in QUESTIONS.items():
        chat = [{"role": "user", "content": question}]
        ids = np.array([tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)])
        found[kind] = Prompts(ids, table[ids[0]][None].float().numpy())
    return found


def rates_of(start: Callable[[str], Engine], all_prompts: dict[str, Prompts], tokens: int) -> list[float]:
    """Returns the tokens a second after the first, for each prompt."""
    engine = start(MODEL)
    engine.generate(all_prompts["chat"], 16)
    rates = []
    for own in all_prompts.values():
        [output], first = engine.generate(own, tokens)
        rates.append((tokens - 1) / (time.monotonic() - first))
        if len(output) != tokens:
            raise RuntimeError(f"An engine gave {len(output)} tokens.")
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", default="", help="A pattern for the names of the engines to run.")
    parser.add_argument("--peer-drafts", type=int, nargs="+", default=[2, 4], help="The peers run with each of these.")
    parser.add_argument("--tokens", type=int, default=96)
    options = parser.parse_args()

    all_prompts = prompts()
    print(f"| Tokens/s | {' | '.join(QUESTIONS)} | all three |", "|---" * (len(QUESTIONS) + 2) + "|", sep="\n")
    overall = {}
    for name, start in engines(options.peer_drafts).items():
        if re.search(options.engines, name):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rates = process.submit(rates_of, start, all_prompts, options.tokens).result()
            overall[name] = statistics.harmonic_mean(rates)
            print(f"| {name} | {' | '.join(f'{rate:.1f}' for rate in [*rates, overall[name]])} |", flush=True)
    if ours := overall.pop(OURS, None):
        for name, rate in overall.items():
            print(f"Intarsia is {ours / rate:.2f} times as fast as {name}.")


if __name__ == "__main__":
    main()
