"""Each engine behind two calls: greedy generation of a fixed length, and the logprobs along a text."""

import os
import re
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol
from unittest import mock

import numpy as np

from benchmarks.quantize import quantized_copy

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


class Prompts(NamedTuple):
    ids: np.ndarray  # (batch, T)
    rows: np.ndarray | None = None  # their embeddings, which an engine is given instead if it takes rows

    @property
    def given(self) -> np.ndarray:
        return self.ids if self.rows is None else self.rows


class Drafting(NamedTuple):
    model: str
    count: int  # A peer drafts this many tokens in each round.


class Engine(Protocol):
    def generate(self, prompts: Prompts, count: int) -> tuple[list[list[int]], float]:
        """The ids, and when the first came."""

    def logits(self, ids: list[int]) -> np.ndarray:
        """After each of the ids but the last. They may be shifted by a constant."""


class Intarsia:
    def __init__(self, model: str, **options: object) -> None:
        from intarsia import LLM

        # Without the prefix cache, so that a repeated prompt is computed again.
        self._llm = LLM(model, enable_prefix_caching=False, use_tqdm_on_load=False, max_model_len=8192, **options)

    def generate(self, prompts: Prompts, count: int) -> tuple[list[list[int]], float]:
        from intarsia import SamplingParams

        key = "prompt_token_ids" if prompts.rows is None else "prompt_embeds"
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        outputs = self._llm.generate([{key: prompt} for prompt in prompts.given], params, use_tqdm=False)
        return [output.outputs[0].token_ids for output in outputs], outputs[0].metrics.first_token_ts

    def logits(self, ids: list[int], after_rows: np.ndarray | None = None) -> np.ndarray:
        """Returns those that follow each id but the last. It must have been started with `max_logprobs=-1`."""
        from intarsia import SamplingParams
        from intarsia.serving.engine.batch.results import SamplerResult

        start = 0 if after_rows is None else len(after_rows)
        prompt = {"prompt_parts": [after_rows, ids] if start else [ids]}
        params = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
        logprobs = np.zeros((start + len(ids) + 1, self._llm.model_config.get_vocab_size()))

        def keep_arrays(result: SamplerResult) -> None:
            _, best, values = result._sampled.logprobs()
            for entry in np.flatnonzero(result.entries["wants_logprobs"]):
                logprobs[result.entries["index"][entry], best[entry]] = values[entry, 1 : 1 + best.shape[1]]

        # In place of making 25 million `Logprob` objects.
        with mock.patch.object(SamplerResult, "record_logprobs", keep_arrays):
            self._llm.generate(prompt, params, use_tqdm=False)
        return logprobs[start + 1 : -1]


class Transformers:
    def __init__(self, model: str, dtype: str, drafting: Drafting | None = None) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(CORES)
        torch.set_grad_enabled(False)
        self._network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        self._network.generation_config.eos_token_id = None
        self._assistant = None
        if drafting:
            self._assistant = AutoModelForCausalLM.from_pretrained(drafting.model, dtype=dtype)
            self._assistant.generation_config.update(eos_token_id=None, num_assistant_tokens=drafting.count)

    def generate(self, prompts: Prompts, count: int) -> tuple[list[list[int]], float]:
        import torch

        tensor = torch.from_numpy(prompts.given)
        inputs = {"input_ids": tensor} if prompts.rows is None else {"inputs_embeds": tensor.to(self._network.dtype)}
        if self._assistant:  # It cannot read the model's rows.
            inputs = {"input_ids": torch.from_numpy(prompts.ids), "assistant_model": self._assistant}
        mask = torch.ones(prompts.ids.shape, dtype=torch.long)
        times: list[float] = []
        clock = [lambda _, scores: times.append(time.monotonic()) or scores]
        with torch.inference_mode():
            ids = self._network.generate(
                **inputs, attention_mask=mask, max_new_tokens=count, do_sample=False, logits_processor=clock
            )
        return ids[:, -count:].tolist(), times[0]

    def logits(self, ids: list[int]) -> np.ndarray:
        import torch

        return self._network(torch.tensor([ids])).logits[0, :-1].float().numpy()


def intarsia_for_avx2(model: str, **options: object) -> Engine:
    """With the kernels that an older x86 processor gets. XLA still compiles for this one."""
    from intarsia.ops import registry
    from intarsia.ops.cpu.library import load_library

    with mock.patch.object(registry, "load_library", lambda: load_library("-march=haswell")):
        return Intarsia(model, **options)


def intarsia_quantized(model: str, kind: str, **options: object) -> Engine:
    return Intarsia(quantized_copy(model, kind), **options)


def llama_cpp(model: str, kind: str, flash_attention: bool, drafting: Drafting | None = None) -> Engine:
    from benchmarks.llama_cpp_peer import DraftingLlamaCpp, LlamaCpp

    if drafting:
        return DraftingLlamaCpp(model, kind, flash_attention, drafting)
    return LlamaCpp(model, kind, flash_attention)


def openvino(model: str, kind: str, pipeline: str, drafting: Drafting | None = None) -> Engine:
    from benchmarks.openvino_peer import OpenVino

    return OpenVino(model, kind, pipeline, drafting)


# Which of a peer's settings is fastest depends on the processor and the workload, so all are run.
ENGINES: dict[str, Callable[..., Engine]] = {
    "Intarsia": Intarsia,
    "Intarsia mixed": partial(Intarsia, dtype="mixed"),
    "Intarsia AVX2": intarsia_for_avx2,
    "Intarsia FP8 cache": partial(Intarsia, kv_cache_dtype="fp8"),
    "llama.cpp F16": partial(llama_cpp, kind="F16", flash_attention=False),
    "llama.cpp F16, flash attention": partial(llama_cpp, kind="F16", flash_attention=True),
    "llama.cpp BF16": partial(llama_cpp, kind="BF16", flash_attention=False),
    "llama.cpp BF16, flash attention": partial(llama_cpp, kind="BF16", flash_attention=True),
    "OpenVINO 16-bit, paged": partial(openvino, kind="fp16", pipeline="paged"),
    "OpenVINO 16-bit, stateful": partial(openvino, kind="fp16", pipeline="stateful"),
    "transformers float32": partial(Transformers, dtype="float32"),
    "transformers bfloat16": partial(Transformers, dtype="bfloat16"),
    "Intarsia int8": partial(Intarsia, quantization="int8"),
    "llama.cpp Q8_0": partial(llama_cpp, kind="Q8_0", flash_attention=False),
    "llama.cpp Q8_0, flash attention": partial(llama_cpp, kind="Q8_0", flash_attention=True),
    "OpenVINO int8, paged": partial(openvino, kind="int8", pipeline="paged"),
    "OpenVINO int8, stateful": partial(openvino, kind="int8", pipeline="stateful"),
    "Intarsia FP8 weights": partial(intarsia_quantized, kind="FP8"),
    "Intarsia FP8 weights, int8 head": partial(intarsia_quantized, kind="FP8", quantization="int8"),
    "Intarsia int4": partial(intarsia_quantized, kind="int4"),
    "Intarsia int4, int8 head": partial(intarsia_quantized, kind="int4", quantization="int8"),
    "llama.cpp Q4_0": partial(llama_cpp, kind="Q4_0", flash_attention=False),
    "llama.cpp Q4_0, flash attention": partial(llama_cpp, kind="Q4_0", flash_attention=True),
}


# Those that run only when a pattern asks for them.
ON_REQUEST = "AVX2|FP8|int4|Q4"


def weight_bits(name: str) -> int:
    if re.search("int4|Q4", name):
        return 4
    return 8 if re.search("int8|Q8|FP8 weights", name) else 16
