"""Runs in OpenVINO's environment, and answers the calls of openvino_peer.py: one line of JSON for each."""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai

FOLDER, PIPELINE, *DRAFTING = sys.argv[1:]  # The last are a draft model's folder and its number of tokens.


def paged(pipeline: object, prompts: np.ndarray, config: object) -> tuple[list[list[int]], float]:
    handles = [pipeline.add_request(i, openvino.Tensor(ids[None].copy()), config) for i, ids in enumerate(prompts)]
    first = None
    while pipeline.has_non_finished_requests():
        pipeline.step()
        if first is None and handles[0].can_read():
            first = time.monotonic()
    return [handle.read_all()[0].generated_ids for handle in handles], first


def stateful(pipeline: object, prompts: np.ndarray, config: object) -> tuple[list[list[int]], float]:
    start = time.monotonic()
    results = pipeline.generate(openvino.Tensor(prompts), config)
    return results.tokens, start + results.perf_metrics.get_ttft().mean / 1e3


def logits(ids: list[int]) -> str:
    """From the exported model with the default settings, since the pipelines give no logits. Returns a file's name."""
    request = openvino.Core().compile_model(f"{FOLDER}/openvino_model.xml", "CPU").create_infer_request()
    inputs = {
        "input_ids": np.array([ids]),
        "attention_mask": np.ones((1, len(ids)), np.int64),
        "position_ids": np.arange(len(ids))[None],
        "beam_idx": np.zeros(1, np.int32),
    }
    np.save(f"{FOLDER}/logits.npy", request.infer(inputs)["logits"][0])
    return f"{FOLDER}/logits.npy"


def main() -> None:
    of_pipeline = {"draft_model": genai.draft_model(DRAFTING[0], "CPU")} if DRAFTING else {}
    of_request = {"num_assistant_tokens": int(DRAFTING[1])} if DRAFTING else {}
    if PIPELINE == "paged":
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False
        pipeline = genai.ContinuousBatchingPipeline(FOLDER, scheduler, "CPU", of_pipeline)
        run = paged
    else:
        pipeline = genai.LLMPipeline(FOLDER, "CPU", ATTENTION_BACKEND="SDPA")
        run = stateful

    def generate(prompts: list[list[int]], count: int) -> tuple[list[list[int]], float]:
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, **of_request)
        return run(pipeline, np.array(prompts), config)

    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps({"generate": generate, "logits": logits}[name](*arguments)), flush=True)


if __name__ == "__main__":
    main()
