"""`make soak`: mixed traffic against a real server with a small KV cache. CONTRIBUTING.md says what must hold."""

import argparse
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from pathlib import Path

import httpx
import numpy as np
import psutil

from tests.reliability.traffic import Traffic
from tests.support import tiny
from tests.support.reference import TOLERANCE, Reference
from tests.support.serving import read_metrics, server_process, wait_for

CLIENTS, SAMPLED, MOST_GROWTH_MB = 16, 300, 24
FLAGS = ["--dtype=float32", "--max-num-batched-tokens=16", "--max-num-seqs=4", "--block-size=4"]
FLAGS += ["--max-model-len=96", "--num-gpu-blocks-override=24"]
FLAGS += ["--scheduling-policy=priority", "--enable-hidden-states-layer", "--allow-runtime-lora-updating"]
FLAGS += ["--server-dev-mode", "--disable-uvicorn-access-log"]
# So small that they are full early, and then evict.
FLAGS += ["--uuid-cache-bytes=100k", "--max-stored-response-bytes=500k", "--encoder-cache-bytes=100k"]
FLAGS += ["--state-cache-bytes=1M"]
ENCODER = """
import intarsia, numpy
def rows_of(samples):
    return numpy.pad(numpy.resize(samples, (3, {width} - 1)), [(0, 0), (1, 0)])
ears = intarsia.Encoder(name="ears", module=rows_of, takes="audio", on_host=True)
"""
LIVE = ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"]
LIVE += ["intarsia:request_embedding_bytes", "intarsia:held_bytes"]


def soak(model, requests, seconds, folder):
    """Prints what happened, and raises if a promise is broken. With no `model`, it makes a tiny one."""
    is_tiny, log = model is None, folder / "server.log"
    model = model or tiny.make_fragile(tiny.save_model("qwen3.5-moe", folder), 3e38)
    reference = Reference(model)
    config = reference.model.config
    (folder / "ears.py").write_text(ENCODER.format(width=config.hidden_size))
    command = [sys.executable, "-m", "intarsia", "serve", str(model), *FLAGS, "--encoders", f"{folder}/ears.py:ears"]
    attending = getattr(config, "layer_types", ["full_attention"]).index("full_attention")
    with server_process(command, log) as (url, process), ThreadPoolExecutor(CLIENTS) as pool:
        rows, before, started = reference.random_rows(99), read_metrics(url), time.monotonic()
        traffic, outcomes, memory = (
            Traffic(url, rows.shape[1], rows.std(), attending, folder if is_tiny else None),
            [],
            [],
        )

        def send(seed):
            assert time.monotonic() < started + seconds, f"only {seed} requests were sent in {seconds} s"
            outcome = traffic.send(seed)
            if seed % (1 + requests // (4 * SAMPLED)):  # all the prompts would fill the memory
                outcome.parts = outcome.tokens = []
            return outcome

        for tenth in np.array_split(range(requests), 10):
            outcomes += pool.map(send, tenth.tolist())
            memory.append(psutil.Process(process.pid).memory_info().rss // 10**6)
            print(f"{len(outcomes)} requests, {time.monotonic() - started:.0f} s, {memory[-1]} MB", flush=True)
        wait_for(lambda: not any(itemgetter(*LIVE)(read_metrics(url))))
        after, took = read_metrics(url), time.monotonic() - started
        assert httpx.get(f"{url}/health", timeout=60).status_code == 200
    assert process.returncode == 0 and "Traceback" not in log.read_text(), f"see {log}"

    answered = [outcome for outcome in outcomes if outcome.tokens]
    for outcome in (sample := answered[:: -(-len(answered) // SAMPLED)]):
        fed = reference.rows(*outcome.parts, outcome.tokens[:-1])
        scores = reference.logprobs(fed)[-len(outcome.tokens) :]
        # Among thousands of tokens, some are ties.
        assert (scores.max(1) - scores[range(len(scores)), outcome.tokens]).max() < TOLERANCE, outcome

    counted = {name: int(after[name] - before[name]) for name in after if "_total" in name}
    print(f"{requests} requests in {took:.0f} s; {len(sample)} answers checked against transformers")
    print("Statuses:", dict(sorted(Counter(f"{one.kind} {one.status}" for one in outcomes).items())))
    print("Counters:", {name: count for name, count in counted.items() if count})
    assert counted["intarsia:compilations_total"] == 0
    assert counted["vllm:num_preemptions_total"] and counted["vllm:prefix_cache_hits_total"], "the cache was not tried"
    assert counted["vllm:request_success_total/error"] or not is_tiny, "no rows overflowed"
    # The server's threads and their heaps take about a thousand requests to settle.
    assert requests < 10_000 or max(memory) - memory[0] <= MOST_GROWTH_MB


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="Default: a tiny random Qwen3.5, with experts and recurrent state.")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--seconds", type=int, default=1800, help="It fails if the requests take longer.")
    given = parser.parse_args()
    soak(given.model, given.requests, given.seconds, Path(tempfile.mkdtemp(prefix="soak-")))
