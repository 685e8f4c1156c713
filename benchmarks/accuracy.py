"""How far each engine is from float32: `make accuracy`, or `python -m benchmarks.accuracy`."""

import argparse
import re
from functools import partial
from pathlib import Path

import numpy as np
import transformers
from scipy.special import log_softmax

from benchmarks.engines import ENGINES, ON_REQUEST, Intarsia

REFERENCE = "transformers float32"


def logprobs(name: str, model: str, ids: list[int]) -> np.ndarray:
    start = (ENGINES | {"Intarsia float32": partial(Intarsia, dtype="float32")})[name]
    options = {"max_logprobs": -1, "max_num_batched_tokens": 16} if name.startswith("Intarsia") else {}
    return log_softmax(start(model, **options).logits(ids).astype(np.float64), axis=1)


def mean_divergence(exact: np.ndarray, found: np.ndarray) -> float:
    """Returns the KL of logprobs, in a form whose terms are all positive, so that rounding cannot make it negative."""
    return (np.exp(exact) * (np.expm1(found - exact) - (found - exact))).sum(1).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--positions", type=int, default=512)
    parser.add_argument(
        "--engines",
        default=f"^(?!.*({ON_REQUEST})).*(Intarsia|flash|stateful|bfloat16)",
        help="A pattern for their names.",
    )
    args = parser.parse_args()
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    ids = transformers.AutoTokenizer.from_pretrained(args.model).encode(text)[: args.positions + 1]

    exact = logprobs(REFERENCE, args.model, ids)
    print(f"| against {REFERENCE} | mean KL | top-1 agreement | largest logprob error |\n|---|---|---|---|")
    for name in filter(partial(re.search, args.engines), ["Intarsia float32", *ENGINES]):
        found = logprobs(name, args.model, ids)
        divergence = mean_divergence(exact, found)
        agreement = (found.argmax(1) == exact.argmax(1)).mean()
        print(f"| {name} | {divergence:.1e} | {agreement:.1%} | {np.abs(found - exact).max():.1e} |", flush=True)


if __name__ == "__main__":
    main()
