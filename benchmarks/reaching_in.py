"""What beams, steering, readouts and an update of the weights cost, each against the same engine without them."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import psutil
from huggingface_hub import snapshot_download

from intarsia import LLM, BeamSearchParams, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = 128
TOKENS = 64
TURNS = 7


def main() -> None:
    llm = LLM(MODEL)
    rows = llm.embed_tokens("Once upon a time, in a village by the sea, there lived a fisherman. " * 20)[:ROWS]
    prompt = {"prompt_embeds": rows}

    def sample(**options: object) -> None:
        params = SamplingParams(**{"max_tokens": TOKENS, "ignore_eos": True} | options)
        llm.generate(prompt, params, use_tqdm=False)

    def compare(name: str, ours: Callable[[], object], plain: Callable[[], object]) -> None:
        ratios = [seconds_of(ours) / seconds_of(plain) for _ in range(TURNS)]
        print(f"{name}: {statistics.median(ratios):.2f} x")

    def seconds_of(work: Callable[[], object]) -> float:
        llm.reset_prefix_cache()
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    beams = partial(llm.beam_search, prompt, BeamSearchParams(4, TOKENS, ignore_eos=True))
    compare("4 beams, against n=4", beams, partial(sample, n=4))
    steering = [{"layer": layer, "rows": np.ones(rows.shape[1])} for layer in range(30)]
    compare("Steering at all layers", partial(sample, steering=steering), sample)
    compare(
        "All layers' hidden states", partial(sample, return_hidden_states="all", hidden_states_layer=range(31)), sample
    )
    compare("Attention", partial(sample, return_attention=15), sample)
    compare("Soft steps, against tokens", partial(sample, soft_steps=TOKENS - 1, max_tokens=1), sample)

    folder = snapshot_download(MODEL, allow_patterns=["config.json", "*.safetensors"])
    before = psutil.Process().memory_info().rss
    seconds = seconds_of(partial(llm.update_weights, folder))
    grown = psutil.Process().memory_info().rss - before
    print(f"An update of all weights from a folder: {seconds:.2f} s, and {grown / 2**20:+.0f} MiB afterwards")


if __name__ == "__main__":
    main()
