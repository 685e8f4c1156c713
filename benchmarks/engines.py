"""Each engine behind one call: greedy generation of a fixed length, from a batch of ids or of rows."""

import ctypes
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

# (ids of shape (batch, T) or rows of shape (batch, T, hidden), tokens to generate) -> the ids, and when the first came
Generate = Callable[[np.ndarray, int], tuple[list[list[int]], float]]
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def intarsia(model: str, **options: object) -> Generate:
    from intarsia import LLM, SamplingParams

    # Without the prefix cache, so that a repeated prompt is computed again.
    llm = LLM(model, enable_prefix_caching=False, use_tqdm_on_load=False, max_model_len=8192, **options)

    def generate(prompts: np.ndarray, count: int) -> tuple[list[list[int]], float]:
        key = "prompt_embeds" if prompts.ndim == 3 else "prompt_token_ids"
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        outputs = llm.generate([{key: prompt} for prompt in prompts], params, use_tqdm=False)
        return [output.outputs[0].token_ids for output in outputs], outputs[0].metrics.first_token_ts

    return generate


def transformers(model: str, dtype: str) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(CORES)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    network.generation_config.eos_token_id = None

    @torch.inference_mode()
    def generate(prompts: np.ndarray, count: int) -> tuple[list[list[int]], float]:
        tensor = torch.from_numpy(prompts)
        inputs = {"inputs_embeds": tensor.to(network.dtype)} if prompts.ndim == 3 else {"input_ids": tensor}
        mask = torch.ones(prompts.shape[:2], dtype=torch.long)
        times: list[float] = []
        clock = [lambda _, scores: times.append(time.monotonic()) or scores]
        ids = network.generate(
            **inputs, attention_mask=mask, max_new_tokens=count, do_sample=False, logits_processor=clock
        )
        return ids[:, -count:].tolist(), times[0]

    return generate


def llama_cpp(model: str, kind: str, flash_attention: bool) -> Generate:
    import llama_cpp as api
    from llama_cpp._logger import set_verbose

    from benchmarks.to_gguf import write_gguf

    set_verbose(False)
    api.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, Path(folder, "model.gguf"), kind)
        network = api.llama_model_load_from_file(f"{folder}/model.gguf".encode(), api.llama_model_default_params())
    vocab = api.llama_vocab_n_tokens(api.llama_model_get_vocab(network))
    contexts = {}

    def context_for(sequences: int) -> object:
        if sequences not in contexts:
            params = api.llama_context_default_params()
            params.n_ctx, params.n_seq_max = 4352 if sequences == 1 else 256 * sequences, sequences
            params.n_threads = params.n_threads_batch = CORES
            params.flash_attn_type = int(flash_attention)
            contexts[sequences] = api.llama_init_from_model(network, params)
        return contexts[sequences]

    def feed(context: object, inputs: np.ndarray, start: int) -> np.ndarray:
        """Appends to each sequence, and gives each one's best next token."""
        sequences, length = inputs.shape[:2]
        batch = api.llama_batch_init(sequences * length, inputs.shape[2] if inputs.ndim == 3 else 0, 1)
        batch.n_tokens = sequences * length
        data = np.ascontiguousarray(inputs, np.float32 if inputs.ndim == 3 else np.int32)
        ctypes.memmove(batch.embd if inputs.ndim == 3 else batch.token, data.ctypes.data, data.nbytes)
        for index in range(batch.n_tokens):
            batch.seq_id[index][0], offset = divmod(index, length)
            batch.pos[index], batch.n_seq_id[index], batch.logits[index] = (
                start + offset,
                1,
                offset == length - 1,
            )
        if status := api.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        api.llama_batch_free(batch)
        return np.ctypeslib.as_array(api.llama_get_logits(context), (sequences, vocab)).argmax(1)

    def generate(prompts: np.ndarray, count: int) -> tuple[list[list[int]], float]:
        context = context_for(len(prompts))
        api.llama_memory_clear(api.llama_get_memory(context), False)
        for start in range(0, prompts.shape[1], 2048):  # its largest batch
            tokens = [feed(context, prompts[:, start : start + 2048], start)]
        first = time.monotonic()
        for position in range(prompts.shape[1], prompts.shape[1] + count - 1):
            tokens.append(feed(context, tokens[-1][:, None], position))
        return np.stack(tokens, 1).tolist(), first

    return generate


# Which of a peer's settings is fastest depends on the processor and the workload, so all are run.
ENGINES: dict[str, Callable[[str], Generate]] = {
    "Intarsia": intarsia,
    "Intarsia bfloat16": partial(intarsia, dtype="bfloat16"),
    "Intarsia int8": partial(intarsia, quantization="int8"),
    "llama.cpp Q8_0": partial(llama_cpp, kind="Q8_0", flash_attention=False),
    "llama.cpp Q8_0, flash attention": partial(llama_cpp, kind="Q8_0", flash_attention=True),
    "llama.cpp F16": partial(llama_cpp, kind="F16", flash_attention=False),
    "llama.cpp F16, flash attention": partial(llama_cpp, kind="F16", flash_attention=True),
    "llama.cpp BF16": partial(llama_cpp, kind="BF16", flash_attention=False),
    "llama.cpp BF16, flash attention": partial(llama_cpp, kind="BF16", flash_attention=True),
    "transformers float32": partial(transformers, dtype="float32"),
    "transformers bfloat16": partial(transformers, dtype="bfloat16"),
}
