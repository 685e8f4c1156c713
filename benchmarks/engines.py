"""Each engine behind one call: greedy generation of a fixed length, from a batch of ids or of rows."""

import ctypes
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

# (ids of shape (batch, T) or rows of shape (batch, T, hidden), tokens to generate) -> ids of shape (batch, tokens)
Generate = Callable[[np.ndarray, int], list[list[int]]]
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def intarsia(model: str) -> Generate:
    from intarsia import LLM, SamplingParams

    # Without the prefix cache, so that a repeated prompt is computed again.
    llm = LLM(model, enable_prefix_caching=False, use_tqdm_on_load=False)

    def generate(prompts: np.ndarray, count: int) -> list[list[int]]:
        key = "prompt_embeds" if prompts.ndim == 3 else "prompt_token_ids"
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        outputs = llm.generate([{key: prompt} for prompt in prompts], params, use_tqdm=False)
        return [output.outputs[0].token_ids for output in outputs]

    return generate


def transformers(model: str, dtype: str) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(CORES)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    network.generation_config.eos_token_id = None

    @torch.inference_mode()
    def generate(prompts: np.ndarray, count: int) -> list[list[int]]:
        tensor = torch.from_numpy(prompts)
        inputs = {"inputs_embeds": tensor.to(network.dtype)} if prompts.ndim == 3 else {"input_ids": tensor}
        mask = torch.ones(prompts.shape[:2], dtype=torch.long)
        return network.generate(**inputs, attention_mask=mask, max_new_tokens=count, do_sample=False)[
            :, -count:
        ].tolist()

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
            params.n_ctx, params.n_seq_max = max(1024, 256 * sequences), sequences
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

    def generate(prompts: np.ndarray, count: int) -> list[list[int]]:
        context = context_for(len(prompts))
        api.llama_memory_clear(api.llama_get_memory(context), False)
        tokens = [feed(context, prompts, 0)]
        for position in range(prompts.shape[1], prompts.shape[1] + count - 1):
            tokens.append(feed(context, tokens[-1][:, None], position))
        return np.stack(tokens, 1).tolist()

    return generate


# Which of a peer's settings is fastest depends on the processor and the workload, so all are run.
ENGINES: dict[str, Callable[[str], Generate]] = {
    "Intarsia": intarsia,
    "llama.cpp F16": partial(llama_cpp, kind="F16", flash_attention=False),
    "llama.cpp F16, flash attention": partial(llama_cpp, kind="F16", flash_attention=True),
    "llama.cpp BF16": partial(llama_cpp, kind="BF16", flash_attention=False),
    "llama.cpp BF16, flash attention": partial(llama_cpp, kind="BF16", flash_attention=True),
    "transformers float32": partial(transformers, dtype="float32"),
    "transformers bfloat16": partial(transformers, dtype="bfloat16"),
}
