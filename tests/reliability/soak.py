"""`make soak`: mixed traffic against a real server with a small KV cache. docs/reliability.md says what must hold."""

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
LIVE = ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"]
LIVE += ["intarsia:request_embedding_bytes"]


def soak(model, requests, seconds, folder):
    """Prints what happened, and raises if a promise is broken. With no `model`, it makes a tiny one."""
    is_tiny, log = model is None, folder / "server.log"
    model = model or tiny.make_fragile(tiny.save_model("llama", folder), 3e38)
    reference = Reference(model)
    command = [sys.executable, "-m", "intarsia", "serve", str(model), *FLAGS]
    with server_process(command, log) as (url, process), ThreadPoolExecutor(CLIENTS) as pool:
        rows, before, started = reference.random_rows(99), read_metrics(url), time.monotonic()
        traffic, outcomes, memory = Traffic(url, rows.shape[1], rows.std()), [], []

        def send(seed):
            assert time.monotonic() < started + seconds, f"only {seed} requests were sent in {seconds} s"
            return traffic.send(seed)

        for tenth in np.array_split(range(requests), 10):
            outcomes += pool.map(send, tenth.tolist())
            memory.append(psutil.Process(process.pid).memory_info().rss // 10**6)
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
    print(
        "Counters:",
        {name: count for name, count in counted.items() if count},
        "\nResident MB after each tenth:",
        memory,
    )
    assert counted["intarsia:compilations_total"] == 0
    assert counted["vllm:num_preemptions_total"] and counted["vllm:prefix_cache_hits_total"], "the cache was not tried"
    assert counted["vllm:request_success_total/error"] or not is_tiny, "no rows overflowed"
    # The server's threads and their heaps take about a thousand requests to settle.
    assert requests < 10_000 or max(memory) - memory[0] <= MOST_GROWTH_MB


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="Default: a tiny random Llama.")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--seconds", type=int, default=1800, help="It fails if the requests take longer.")
    given = parser.parse_args()
    soak(given.model, given.requests, given.seconds, Path(tempfile.mkdtemp(prefix="soak-")))
