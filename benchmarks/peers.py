"""Times Intarsia beside llama.cpp, OpenVINO and transformers: `make bench`, or `python -m benchmarks.peers`.

Each engine lives in a process of its own. They take turns, round by round, so that a noisy spell hits all alike.
"""

import argparse
import multiprocessing
import re
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.engines import CORES, ENGINES, ON_REQUEST, Engine, Prompts, weight_bits

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG = 4096


class Workload(NamedTuple):
    prompts: Prompts
    generated: int

    @property
    def is_long(self) -> bool:
        return self.prompts.ids.shape[1] == LONG

    def rates(self, name: str, to_first_token: float, after_it: float) -> dict[str, float]:
        """In tokens per second."""
        if self.is_long:
            return {f"{name} prefill": LONG / to_first_token, f"{name} decode": (self.generated - 1) / after_it}
        counted = self.prompts.ids.size if self.generated == 1 else len(self.prompts.ids) * self.generated
        return {name: counted / (to_first_token + after_it)}


_engine: Engine


def start_engine(name: str, model: str) -> None:
    global _engine
    _engine = ENGINES[name](model)


def time_once(name: str, workload: Workload) -> tuple[dict[str, float], list[list[int]]]:
    time.sleep(0.3)  # the last engine's threads spin for a while before they sleep
    start = time.monotonic()
    tokens, first = _engine.generate(workload.prompts, workload.generated)
    rates = workload.rates(name, first - start, time.monotonic() - first)
    if np.shape(tokens) != (len(workload.prompts.ids), workload.generated):
        raise RuntimeError(f"An engine gave {np.shape(tokens)} tokens for {name}.")
    return rates, tokens


def random_model(shape: Path) -> str:
    """All engines load the same made-up weights, which are kept for the next run."""
    import transformers

    folder = Path(__file__).parents[1] / "build/random" / shape.name
    if not (folder / "tokenizer.json").exists():
        config = transformers.AutoConfig.from_pretrained(shape)
        transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return str(folder)


def make_workloads(model: str) -> dict[str, Workload]:
    """From real text, so that the engines' tokens can be compared."""
    import transformers

    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    ids = np.array(transformers.AutoTokenizer.from_pretrained(model)(text * 3).input_ids)
    table = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32").get_input_embeddings().weight

    def as_rows(length: int) -> Prompts:
        return Prompts(ids[None, :length], table.detach().numpy()[ids[None, :length]])

    return {
        "decode": Workload(Prompts(ids[None, :8]), 64),
        "prefill": Workload(as_rows(512), 1),
        "batch": Workload(Prompts(ids[: 16 * 128].reshape(16, 128)), 64),
        "long": Workload(as_rows(LONG), 65),
    }


def report(rates: dict[str, dict[str, list[float]]], firsts: dict[str, list[int]]) -> None:
    workloads, reference = list(rates["Intarsia"]), firsts.get("transformers float32")
    print(f"\n| tokens/s: median (range) | {' | '.join(workloads)} | first tokens as in float32 |")
    print("|---" * (len(workloads) + 2) + "|")
    for name, of_engine in rates.items():
        cells = [f"{statistics.median(r):.0f} ({min(r):.0f} to {max(r):.0f})" for r in of_engine.values()]
        same = f"{np.equal(firsts[name], reference).sum()} of {len(reference)}" if reference else ""
        print(f"| {name} | {' | '.join(cells)} | {same} |")
    for name, ratios in ratios_of(rates).items():
        print(f"| **{name} over its fastest peer** | {' | '.join(f'**{ratio:.2f} x**' for ratio in ratios)} | |")


def ratios_of(rates: dict[str, dict[str, list[float]]]) -> dict[str, np.ndarray]:
    """A peer has weights of the same width."""
    medians = {name: np.array(list(map(statistics.median, of_engine.values()))) for name, of_engine in rates.items()}
    ratios = {}
    for ours in (name for name in medians if name.startswith("Intarsia")):
        alike = (name for name in medians if weight_bits(name) == weight_bits(ours))
        peers = [medians[name] for name in alike if not name.startswith("Intarsia")]
        ratios |= {ours: medians[ours] / np.max(peers, 0)} if peers else {}
    return ratios


def plot(rates: dict[str, dict[str, list[float]]], path: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(1, len(rates["Intarsia"]), figsize=(12, 4), sharey=True, layout="constrained")
    for axis, work in zip(axes, rates["Intarsia"], strict=True):
        colours = ["#c8641e" if name.startswith("Intarsia") else "#999" for name in rates]
        axis.barh(list(rates), [statistics.median(of_engine[work]) for of_engine in rates.values()], color=colours)
        axis.set(title=work, xlabel="tokens/s")
    axes[0].invert_yaxis()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="A model, or a folder of configs/shapes.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--engines", default=f"^(?!.*({ON_REQUEST}))", help="A pattern for the names of those to run beside Intarsia."
    )
    parser.add_argument("--workloads", default="", help="A pattern for the names of those to run.")
    parser.add_argument("--plot", help="An image file to write.")
    args = parser.parse_args()

    with ExitStack() as stack:
        model = args.model
        if Path(model).is_dir() and not any(Path(model).glob("*.safetensors")):
            model = random_model(Path(model))
        workloads = {name: work for name, work in make_workloads(model).items() if re.search(args.workloads, name)}
        names = [name for name in ENGINES if name == "Intarsia" or re.search(args.engines, name)]
        rates = {name: defaultdict(list) for name in names}
        firsts = {name: [] for name in names}
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        for name, worker in workers.items():
            print(f"Starting and warming up {name}", flush=True)
            worker.submit(start_engine, name, model).result()
            for work, workload in workloads.items():
                if not workload.is_long:
                    firsts[name] += [tokens[0] for tokens in worker.submit(time_once, work, workload).result()[1]]
        for number in range(args.rounds):
            print(f"Round {number + 1} of {args.rounds}", flush=True)
            for work, workload in workloads.items():
                if workload.is_long and number % 3:  # its prefill takes minutes
                    continue
                for name, worker in workers.items():
                    for column, rate in worker.submit(time_once, work, workload).result()[0].items():
                        rates[name][column].append(rate)
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "llama-cpp-python", "transformers", "torch"))
    print(f"\n{args.model} on {CORES} cores; {packages}")
    report(rates, firsts)
    if args.plot:
        plot(rates, args.plot)


if __name__ == "__main__":
    main()
