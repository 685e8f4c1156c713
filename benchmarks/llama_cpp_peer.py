"""llama.cpp through its C interface, which takes batches and rows."""

import ctypes
import tempfile
import time
from pathlib import Path

import llama_cpp as api
import numpy as np
from llama_cpp._logger import set_verbose

from benchmarks.engines import CORES, Drafting, Prompts
from benchmarks.to_gguf import write_gguf

_LARGEST_BATCH = 2048


class LlamaCpp:
    def __init__(self, model: str, kind: str, flash_attention: bool) -> None:
        set_verbose(False)
        api.llama_backend_init()
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.gguf")
            write_gguf(model, file, kind)
            self._network = api.llama_model_load_from_file(bytes(file), api.llama_model_default_params())
        self._vocab = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._network))
        self._flash_attention = flash_attention
        self._contexts: dict[int, object] = {}

    def generate(self, prompts: Prompts, count: int) -> tuple[list[list[int]], float]:
        sequences, length = prompts.ids.shape
        context = self._empty_context(sequences)
        for start in range(0, length, _LARGEST_BATCH):
            tokens = [self._feed(context, prompts.given[:, start : start + _LARGEST_BATCH], start).argmax(1)]
        first = time.monotonic()
        for position in range(length, length + count - 1):
            tokens.append(self._feed(context, tokens[-1][:, None], position).argmax(1))
        return np.stack(tokens, 1).tolist(), first

    def logits(self, ids: list[int]) -> np.ndarray:
        return self._feed(self._empty_context(1), np.array([ids[:-1]]), 0, at_every_position=True).copy()

    def _empty_context(self, sequences: int) -> object:
        if sequences not in self._contexts:
            params = api.llama_context_default_params()
            params.n_ctx = 4352 if sequences == 1 else 256 * sequences
            params.n_seq_max = sequences
            params.n_threads = params.n_threads_batch = CORES
            params.flash_attn_type = int(self._flash_attention)
            self._contexts[sequences] = api.llama_init_from_model(self._network, params)
        api.llama_memory_clear(api.llama_get_memory(self._contexts[sequences]), False)
        return self._contexts[sequences]

    def _feed(self, context: object, inputs: np.ndarray, start: int, at_every_position: bool = False) -> np.ndarray:
        """Appends ids or rows to each sequence, and gives the logits at its end."""
        sequences, length = inputs.shape[:2]
        are_rows = inputs.ndim == 3
        batch = api.llama_batch_init(sequences * length, inputs.shape[2] if are_rows else 0, 1)
        batch.n_tokens = sequences * length
        data = np.ascontiguousarray(inputs, np.float32 if are_rows else np.int32)
        ctypes.memmove(batch.embd if are_rows else batch.token, data.ctypes.data, data.nbytes)
        for index in range(batch.n_tokens):
            batch.seq_id[index][0], offset = divmod(index, length)
            batch.n_seq_id[index] = 1
            batch.pos[index] = start + offset
            batch.logits[index] = at_every_position or offset == length - 1
        if status := api.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        api.llama_batch_free(batch)
        outputs = sequences * length if at_every_position else sequences
        return np.ctypeslib.as_array(api.llama_get_logits(context), (outputs, self._vocab))


class DraftingLlamaCpp(LlamaCpp):
    """Speculates greedily for one sequence. The draft model gets the prompt's ids, since it cannot read the rows."""

    def __init__(self, model: str, kind: str, flash_attention: bool, drafting: Drafting) -> None:
        super().__init__(model, kind, flash_attention)
        self._drafter = LlamaCpp(drafting.model, kind, flash_attention)
        self._count = drafting.count

    def generate(self, prompts: Prompts, count: int) -> tuple[list[list[int]], float]:
        context = self._empty_context(1)
        draft_context = self._drafter._empty_context(1)
        [ids] = prompts.ids.tolist()
        self._drafter._feed(draft_context, prompts.ids, 0)
        length = drafter_length = len(ids)
        ids.append(int(self._feed(context, prompts.given, 0).argmax()))
        first = time.monotonic()
        while len(ids) < length + count:
            draft: list[int] = []
            for _ in range(self._count):
                unseen = (ids + draft)[drafter_length:]
                draft.append(int(self._drafter._feed(draft_context, np.array([unseen]), drafter_length).argmax()))
                drafter_length += len(unseen)
            checked = np.array([ids[-1:] + draft])
            drawn = self._feed(context, checked, len(ids) - 1, at_every_position=True).argmax(1)
            ids += drawn[: 1 + (drawn[:-1] == draft).cumprod().sum()].tolist()
            drafter_length = min(drafter_length, len(ids) - 1)
            api.llama_memory_seq_rm(api.llama_get_memory(context), 0, len(ids) - 1, -1)
            api.llama_memory_seq_rm(api.llama_get_memory(draft_context), 0, drafter_length, -1)
        return [ids[length : length + count]], first
