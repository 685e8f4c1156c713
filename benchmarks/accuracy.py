"""How far 16-bit and 8-bit serving is from float32: `python -m benchmarks.accuracy`."""

import argparse
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

from intarsia import LLM, SamplingParams
from intarsia.serving.engine.sampler_results import SamplerResult


def transformers_logprobs(model: str, dtype: str, ids: list[int]) -> np.ndarray:
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    with torch.inference_mode():
        return network(torch.tensor([ids])).logits[0, :-1].double().log_softmax(-1).numpy()


def intarsia_logprobs(model: str, dtype: str, ids: list[int]) -> np.ndarray:
    option = {"quantization" if dtype == "int8" else "dtype": dtype}
    llm = LLM(model, **option, max_logprobs=-1, max_num_batched_tokens=16, use_tqdm_on_load=False)
    rows = np.zeros((len(ids) + 1, llm.model_config.get_vocab_size()))

    def keep_arrays(result: SamplerResult) -> None:
        _, best, values = result._sampled.logprobs()
        for entry in np.flatnonzero(result.entries["wants_logprobs"]):
            rows[result.entries["index"][entry], best[entry]] = values[entry, 1 : 1 + best.shape[1]]

    # In place of making 25 million `Logprob` objects.
    with mock.patch.object(SamplerResult, "record_logprobs", keep_arrays):
        llm.generate(ids, SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False), use_tqdm=False)
    return rows[1:-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--positions", type=int, default=512)
    args = parser.parse_args()
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    ids = transformers.AutoTokenizer.from_pretrained(args.model).encode(text)[: args.positions + 1]

    exact = transformers_logprobs(args.model, "float32", ids)
    print("| against transformers float32 | mean KL | top-1 agreement | largest logprob error |\n|---|---|---|---|")
    for name, compute, dtype in [
        ("Intarsia", intarsia_logprobs, "float32"),
        ("Intarsia", intarsia_logprobs, "auto"),
        ("Intarsia", intarsia_logprobs, "bfloat16"),
        ("Intarsia", intarsia_logprobs, "int8"),
        ("transformers", transformers_logprobs, "bfloat16"),
    ]:
        found = compute(args.model, dtype, ids)
        # The form of KL whose every term is positive, so that rounding cannot push it below zero.
        divergence = (np.exp(exact) * (np.expm1(found - exact) - (found - exact))).sum(1).mean()
        agreement = (found.argmax(1) == exact.argmax(1)).mean()
        print(
            f"| {name} {dtype} | {divergence:.1e} | {agreement:.1%} | {np.abs(found - exact).max():.1e} |", flush=True
        )


if __name__ == "__main__":
    main()
