"""Gives each record of a table its embedding or its scores, where a stage would otherwise generate."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from intarsia.serving.entrypoints.pooling.classifier import Classifier
from intarsia.serving.entrypoints.pooling.pair_formats import TemplateOptions
from intarsia.serving.entrypoints.pooling.pairs import read_side
from intarsia.serving.entrypoints.pooling.pooler import Pooled, as_pooling_prompt, checked_options
from intarsia.serving.entrypoints.pooling.scorers import scorer_for
from intarsia.serving.entrypoints.pooling.tasks import pooler_for
from intarsia.serving.entrypoints.tables.records import Record, with_salt
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from intarsia.serving.output_processor.generation import Generation
from intarsia.serving.service import Service
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.lora_request import LoRARequest
from intarsia.serving.types.outputs import RequestOutput
from intarsia.serving.types.pooling_params import PoolingParams

PAIR_COLUMNS = ("query", "document")
_VECTOR = pa.list_(pa.float32())
# Each task adds these columns, and then the two that every stage adds.
COLUMNS_OF_TASK = {
    "embed": {"embedding": _VECTOR},
    "classify": {"probs": _VECTOR, "label": pa.string()},
    "token_embed": {"token_embeddings": pa.large_list(_VECTOR)},
    "token_classify": {"token_probs": pa.large_list(_VECTOR)},
    "score": {"score": pa.float32()},
}
_MOST_PROMPTS = 2  # A record has this many prompts at most: a query and a document, if each is embedded by itself.


def pooling_schema(task: str) -> pa.Schema:
    return pa.schema(COLUMNS_OF_TASK[task] | {"num_input_tokens": pa.int32(), "error": pa.string()})


def pair_from_columns(record: Record) -> tuple[Any, ...]:
    return tuple(record.get(name) for name in PAIR_COLUMNS)


class PooledRecords:
    """Runs one table. A generation's index holds that of its record, and its place among the record's prompts."""

    def __init__(self, service: Service, task: str, options: PoolingParams | None, lora: LoRARequest | None) -> None:
        self._service = service
        self._task = task
        self._lora = lora
        self._scorer = None
        if task == "score":
            self._scorer = scorer_for(service, TemplateOptions(), Tokenization())
            self._pooler = self._scorer.pooler
            self._tokenization = self._scorer.tokenization
        else:
            self._pooler = pooler_for(service, task)
            self._tokenization = self._pooler.tokenization(Tokenization())
        self._options = checked_options(self._pooler, options)
        # For each unfinished record, this has its prompts' results so far, each with the prompt's length.
        self._pending: dict[int, list[tuple[Pooled, int] | None]] = {}

    def prompts_of(self, index: int, given: Any, record: Record) -> dict[int, Any]:
        """Returns a record's prompts, each under the index that its generation is to have."""
        if self._scorer is None:
            prompts = [as_pooling_prompt(given, {})]
        elif isinstance(given, list | tuple) and len(given) == len(PAIR_COLUMNS):
            query, document = map(read_side, given, PAIR_COLUMNS)
            prompts = self._scorer.plan([query], [document], {}).prompts
        else:
            raise InputError("For scores, the prompt function must return a query and a document.", "prompt")
        self._pending[index] = [None] * len(prompts)
        return {index * _MOST_PROMPTS + place: with_salt(prompt, record) for place, prompt in enumerate(prompts)}

    def prepare(self, index: int, prompt: Any) -> Generation:
        prompt = self._pooler.prepare(prompt, index)
        [generation] = self._service.prepare([prompt], self._pooler.params, self._tokenization, lora=self._lora)
        self._pooler.watch(generation, index, self._options)
        generation.index = index
        return generation

    def finish(self, output: RequestOutput, results: dict[int, dict[str, Any]]) -> None:
        """Takes in a prompt's output, and writes its record's cells if that needs no other."""
        index, place = divmod(output.index, _MOST_PROMPTS)
        pending = self._pending[index]
        try:
            pending[place] = self._pooler.result(output, output.index, self._options), len(output.prompt_token_ids)
        except InputError as error:
            results[index] = {"error": output.outputs[0].stop_reason or str(error)}
        if None not in pending:
            arrays, lengths = zip(*filter(None, self._pending.pop(index)), strict=True)
            results[index] = {**self._cells(arrays), "num_input_tokens": sum(lengths)}

    def _cells(self, arrays: tuple[Pooled, ...]) -> Mapping[str, Any]:
        if self._scorer:
            return {"score": self._scorer.score(arrays)}
        [array] = arrays
        if isinstance(self._pooler, Classifier):
            return {"probs": array, "label": self._pooler.label_of(array)}
        [column] = COLUMNS_OF_TASK[self._task]
        return {column: array if np.ndim(array) == 1 else list(array)}
