"""Whether the Ray Data stage keeps its engine full: one actor against `LLM.generate`, on the same prompts.

Ray asks cloud metadata addresses, so run it as `.ci/offline python -m benchmarks.datasets`.
"""

import os
import time

import numpy as np

from intarsia import LLM, SamplingParams, TableStage

MODEL, PROMPTS = "HuggingFaceTB/SmolLM2-135M-Instruct", 512
OPTIONS = {"max_num_seqs": 16, "max_num_batched_tokens": 64, "max_model_len": 512, "use_tqdm_on_load": False}


def main() -> None:
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    import ray

    from intarsia.ray import generate

    random, params = np.random.default_rng(0), SamplingParams(temperature=0, ignore_eos=True)
    # Outputs of very different lengths, so that a batch that ran alone would end nearly empty.
    lengths = np.minimum(random.geometric(1 / 24, PROMPTS), 200).tolist()
    prompts = random.integers(100, 40_000, (PROMPTS, 8)).tolist()
    with LLM(MODEL, **OPTIONS) as llm:
        each = [SamplingParams(temperature=0, ignore_eos=True, max_tokens=length) for length in lengths]
        began = time.perf_counter()
        llm.generate(prompts, each, use_tqdm=False)
        plain = time.perf_counter() - began

    ray.init(num_cpus=4, num_gpus=0, resources={"TPU": 0}, include_dashboard=False, log_to_driver=False)

    @ray.remote(num_cpus=0)
    class Clock:
        def __init__(self) -> None:
            self.first = 0.0

        def mark(self) -> float:
            self.first = self.first or time.time()
            return self.first

    clock = Clock.remote()

    def prompt(row: dict) -> list[int]:
        clock.mark.remote()
        return row["ids"].tolist()

    rows = [{"ids": ids, "sampling_params": {"max_tokens": n}} for ids, n in zip(prompts, lengths, strict=True)]
    stage = TableStage(MODEL, params, prompt=prompt, **OPTIONS)
    done = generate(ray.data.from_items(rows), stage, batch_size=16).take_all()
    on_ray = time.time() - ray.get(clock.mark.remote())
    assert sum(len(row["generated_tokens"]) for row in done) == sum(lengths)
    print(f"From its first row on, in batches of 16, Ray Data has {plain / on_ray:.2f} x the speed of {plain:.0f} s")


if __name__ == "__main__":
    main()
