"""Times Intarsia beside llama.cpp and transformers: `make bench`, or `python -m benchmarks.peers`.

Each engine lives in a process of its own. They take turns, round by round, so that a noisy spell hits all alike.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.engines import CORES, ENGINES, Generate


class Workload(NamedTuple):
    prompts: np.ndarray
    generated: int
    counted: int  # the tokens that the rate is of


_generate: Generate


def start_engine(name: str, model: str) -> None:
    global _generate
    _generate = ENGINES[name](model)


def time_once(workload: Workload) -> tuple[float, list[list[int]]]:
    time.sleep(0.3)  # the last engine's threads spin for a while before they sleep
    start = time.perf_counter()
    tokens = _generate(workload.prompts, workload.generated)
    return workload.counted / (time.perf_counter() - start), tokens


def make_workloads(model: str) -> dict[str, Workload]:
    """From real text, so that the engines' tokens can be compared."""
    import transformers

    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    ids = np.array(transformers.AutoTokenizer.from_pretrained(model)(text * 2).input_ids)
    table = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32").get_input_embeddings().weight
    return {
        "decode": Workload(ids[None, :8], 64, 64),
        "prefill": Workload(table.detach().numpy()[ids[None, :512]], 1, 512),
        "batch": Workload(ids[: 16 * 128].reshape(16, 128), 64, 16 * 64),
    }


def report(rates: dict[str, dict[str, list[float]]], firsts: dict[str, list[int]]) -> None:
    workloads, reference = list(rates["Intarsia"]), firsts.get("transformers float32")
    print(f"\n| tokens/s: median (range) | {' | '.join(workloads)} | first tokens as in float32 |")
    print("|---" * (len(workloads) + 2) + "|")
    for name, of_engine in rates.items():
        cells = [f"{statistics.median(r):.0f} ({min(r):.0f} to {max(r):.0f})" for r in of_engine.values()]
        same = f"{np.equal(firsts[name], reference).sum()} of {len(reference)}" if reference else ""
        print(f"| {name} | {' | '.join(cells)} | {same} |")
    if len(rates) > 1:
        medians = np.array([[statistics.median(r) for r in of_engine.values()] for of_engine in rates.values()])
        ratios = " | ".join(f"**{ratio:.2f} x**" for ratio in medians[0] / medians[1:].max(0))
        print(f"| **Intarsia over the fastest peer** | {ratios} | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", default="", help="Run only the peers whose name holds this.")
    args = parser.parse_args()

    workloads = make_workloads(args.model)
    names = [name for name in ENGINES if name == "Intarsia" or args.peers in name]
    rates = {name: {work: [] for work in workloads} for name in names}
    firsts = {name: [] for name in names}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        for name, worker in workers.items():
            print(f"Starting and warming up {name}", flush=True)
            worker.submit(start_engine, name, args.model).result()
            for workload in workloads.values():
                firsts[name] += [tokens[0] for tokens in worker.submit(time_once, workload).result()[1]]
        for number in range(args.rounds):
            print(f"Round {number + 1} of {args.rounds}", flush=True)
            for work, workload in workloads.items():
                for name, worker in workers.items():
                    rates[name][work].append(worker.submit(time_once, workload).result()[0])
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "llama-cpp-python", "transformers", "torch"))
    print(f"\n{args.model} on {CORES} cores; {packages}")
    report(rates, firsts)


if __name__ == "__main__":
    main()
