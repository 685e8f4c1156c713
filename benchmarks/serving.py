"""What surrounds the kernels, on SmolLM2: HTTP, start-up, memory, stalls and speculation. Name the parts to run."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import numpy as np

from intarsia import LLM, RequestOutputKind, SamplingParams
from intarsia.client import encode_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
LINE = '{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "Hi", "max_tokens": 1}}'
PEAK = "; print(open('/proc/self/status').read())"
FIRST_TOKEN = {
    "LLM": f"from intarsia import *; LLM({MODEL!r}).generate('Hi', SamplingParams(max_tokens=1))",
    "the command": "import sys; from intarsia.cli import main; "
    f"sys.argv[1:] = ['run-batch', {MODEL!r}, '-i', '/dev/stdin', '-o', '/dev/null']; main()",
    "transformers": f"from transformers import AutoModelForCausalLM as M, AutoTokenizer as T; n = {MODEL!r}; "
    "M.from_pretrained(n).generate(**T.from_pretrained(n)('Hi', return_tensors='pt'), max_new_tokens=1)",
}


def start(**options: object) -> LLM:
    return LLM(MODEL, enable_prefix_caching=False, use_tqdm_on_load=False, **options)


def greedy(count: int, **more: object) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **more)


def medians(rounds: int, *calls: Callable[[], object]) -> list[float]:
    """Of each call's seconds. They take turns, after a round of warm-up."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(1 + rounds):
        for own, call in zip(times, calls, strict=True):
            began = time.perf_counter()
            call()
            own.append(time.perf_counter() - began)
    return [statistics.median(own[1:]) for own in times]


def http() -> None:
    llm, command = start(), [sys.executable, "-m", "intarsia", "serve", MODEL, "--port=0", "--no-enable-prefix-caching"]
    ids = llm.get_tokenizer().encode(TEXT * 2)
    text, batch = llm.get_tokenizer().decode(ids[:512]), np.reshape(ids[:2048], (16, 128)).tolist()
    rows = encode_rows(llm.embed_tokens(text).astype("bfloat16"))
    with (
        tempfile.NamedTemporaryFile("r") as log,
        open(log.name, "w") as sink,
        subprocess.Popen(command, stdout=sink, stderr=sink) as server,
    ):
        try:
            while not (found := re.search(r"Serving on (\S+)\n", Path(log.name).read_text())):
                assert server.poll() is None, log.read()
                time.sleep(0.2)
            client = httpx.Client(base_url=found[1], timeout=None)

            def ask(**body: object) -> None:
                client.post("/v1/completions", json={"temperature": 0, "ignore_eos": True} | body).raise_for_status()

            def streams() -> None:
                with ThreadPoolExecutor(16) as pool:
                    list(pool.map(lambda one: ask(prompt=one, max_tokens=64, stream=True), batch))

            of_text, of_rows = medians(
                11, lambda: ask(prompt=text, max_tokens=1), lambda: ask(prompt_embeds=rows, max_tokens=1)
            )
            print(
                f"First token of 512 positions: text {of_text:.3f} s, rows {of_rows:.3f} s, {of_rows / of_text:.2f} x"
            )
            offline, streamed = medians(4, lambda: llm.generate(batch, greedy(64), use_tqdm=False), streams)
            print(f"The batch as 16 streams has {offline / streamed:.2f} x the speed of LLM.generate")
        finally:
            server.terminate()


def start_up() -> None:
    peaks = {}

    def run(name: str, **variables: str) -> None:
        command = [sys.executable, "-c", FIRST_TOKEN[name] + PEAK]
        status = subprocess.check_output(
            command, input=LINE, env=os.environ | variables, stderr=subprocess.DEVNULL, text=True
        )
        peaks[name] = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6

    for name in ("LLM", "the command"):
        with tempfile.TemporaryDirectory() as cache:
            began, ours = time.perf_counter(), partial(run, name, INTARSIA_CACHE_DIR=cache)
            ours()
            cold, cold_peak = time.perf_counter() - began, peaks[name]
            warm, theirs = medians(3, ours, partial(run, "transformers"))
        print(f"{name} to the first token: warm {warm / theirs:.2f} x, cold {cold / theirs:.2f} x {theirs:.1f} s")
        print(f"Peak memory: warm {peaks[name]:.0f} MB, cold {cold_peak:.0f} MB")


def stalls() -> None:
    for budget in (128, 256, 512):
        llm = start(max_num_batched_tokens=budget)
        ids, params = llm.get_tokenizer().encode(TEXT)[:2048], greedy(40, output_kind=RequestOutputKind.DELTA)
        times = [(output.index, time.perf_counter()) for output in llm.stream([ids[:8], ids], [params, greedy(1)])]
        worst = np.diff([at for index, at in times if index == 0]).max()
        [seconds] = medians(1, lambda llm=llm, ids=ids: llm.generate(ids, greedy(1), use_tqdm=False))
        print(f"Budget {budget}: worst gap {worst:.2f} s while 2,048 positions arrive; they alone take {seconds:.2f} s")


def speculation() -> None:
    ngram = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 3, "prompt_lookup_max": 5}
    engines, passage = (start(), start(speculative_config=ngram)), TEXT[150:750]
    for name, prompt, params in (
        ("copying", f"Text: {passage}\n\nThe same text again: {passage[:40]}", greedy(100)),
        ("a sampled story", "Once upon a time", SamplingParams(seed=0, max_tokens=100, ignore_eos=True)),
    ):
        calls = [
            lambda llm=llm, p=prompt, how=params: llm.generate(p, how, use_tqdm=False)[0].outputs[0].text
            for llm in engines
        ]
        plain, drafting = medians(5, *calls)
        print(f"Speculation on {name}: {plain / drafting:.2f} x the speed; same text: {calls[0]() == calls[1]()}")


def useless_drafts() -> None:
    """Lets the model draft for itself, which costs a whole step for each draft token."""
    engines = start(), start(speculative_config={"model": MODEL, "num_speculative_tokens": 5})
    for batch in (1, 16):
        params = SamplingParams(n=batch, seed=0, max_tokens=200 if batch == 1 else 64, ignore_eos=True)
        calls = [lambda llm=llm, how=params: llm.generate("Once upon a time", how, use_tqdm=False) for llm in engines]
        plain, drafting = medians(5, *calls)
        print(f"With a draft model as large as the model, in a batch of {batch}: {plain / drafting:.2f} x the speed")


if __name__ == "__main__":
    for part in (http, start_up, stalls, speculation, useless_drafts):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
