"""Adds a model's outputs to a table, as columns."""

import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import numpy as np
import pyarrow as pa

from intarsia.serving.api.feeding import Feed
from intarsia.serving.api.tables.rows import PROMPT_COLUMNS, Row, column_names, prompt_from_columns
from intarsia.serving.config import EngineConfig
from intarsia.serving.errors import BusyError, InputError
from intarsia.serving.generation import Generation
from intarsia.serving.intake.adapters import LoRARequest
from intarsia.serving.intake.chat import as_prompt
from intarsia.serving.outputs import CompletionOutput, RequestOutput
from intarsia.serving.sampling_params import RequestOutputKind, SamplingParams
from intarsia.serving.service import Service

Table = TypeVar("Table")
# They decide the new columns' types, which every part of a data set must share.
_FOR_ALL_ROWS = ("n", "return_hidden_states", "output_kind")


class TableStage:
    """A function from a table of prompts to the same table with outputs. See docs/datasets.md.

    It can be pickled, and called from several threads. A process starts the engine on its first call, and keeps it.
    """

    _starting = threading.Lock()
    # The process's last engine, since Dask and Spark unpickle a stage anew for each partition.
    _last: ClassVar[dict[str, Service]] = {}

    def __init__(
        self,
        model: Any,
        sampling_params: SamplingParams | None = None,
        *,
        prompt: Callable[[Mapping[str, Any]], Any] | None = None,
        keep: Sequence[str] | None = None,
        lora_request: LoRARequest | None = None,
        **engine_args: Any,
    ) -> None:
        self._options = EngineConfig.of_workers(model=model, **engine_args)
        if not isinstance(sampling_params, SamplingParams | None):
            raise InputError("sampling_params must be one SamplingParams.", "sampling_params")
        self._params = sampling_params and sampling_params.clone()
        self._prompt, self._keep, self._lora = prompt, [keep] if isinstance(keep, str) else keep, lora_request
        self._name = secrets.token_hex()
        self._service: Service | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_service": None}

    def __call__(self, table: Table) -> Table:
        """An Arrow table or record batch, or a pandas DataFrame. One without rows starts no engine."""
        given: Any = table
        source = pa.Table.from_batches([given]) if isinstance(given, pa.RecordBatch) else given
        added, present = self._outputs(source), column_names(source)
        kept = [name for name in (present if self._keep is None else self._keep) if name not in added.column_names]
        if not isinstance(source, pa.Table):  # not through Arrow, which would change or refuse some columns
            import pandas

            return given[kept].assign(**added.to_pandas(types_mapper=pandas.ArrowDtype).set_axis(given.index))
        columns = [*map(given.column, kept), *(column.combine_chunks() for column in added.columns)]
        return type(given).from_arrays(columns, schema=pa.schema([*map(given.schema.field, kept), *added.schema]))

    def _outputs(self, table: Any) -> pa.Table:
        present = column_names(table)
        if missing := [name for name in self._keep or () if name not in present]:
            raise ValueError(f"keep names {missing}, but the table has these columns: {present}.")
        if not self._prompt and not set(PROMPT_COLUMNS) & set(present):
            raise ValueError(f"The table has none of the columns {', '.join(PROMPT_COLUMNS)}; give a prompt function.")
        results: list[dict[str, Any]] = [{} for _ in range(len(table))]
        if results:
            service = self._started()
            for output in Feed(service, self._generations(service, table, results)).outputs():
                results[output.index] = _cells(output)
        return pa.Table.from_pylist(results, _schema(self._params or SamplingParams()))

    def _generations(self, service: Service, table: Any, results: list[dict[str, Any]]) -> Iterator[Generation]:
        usual = replace(self._params or service.default_params(), output_kind=RequestOutputKind.FINAL_ONLY)
        for index in range(len(table)):
            row = Row(table, index)
            try:
                prompt, how = as_prompt(self._prompt_of(row))
                params = _overridden(usual, row.get("sampling_params"))
                [generation] = service.prepare([prompt], params, how, lora=self._lora)
            except (InputError, BusyError) as error:
                results[index]["error"] = str(error)
                continue
            generation.index = index
            yield generation

    def _prompt_of(self, row: Row) -> Any:
        if self._prompt is None:
            return prompt_from_columns(row)
        try:
            return self._prompt(row)
        except InputError:
            raise
        except Exception as error:  # the user's function may raise anything, and no row may stop the rest
            raise InputError(repr(error)[:500], "prompt") from error

    def _started(self) -> Service:
        with self._starting:
            self._service = self._service or self._last.get(self._name)
            if self._service is None or self._service.thread.stopped:
                self._last.clear()
                self._service = self._last[self._name] = Service(self._options)
            self._service.adapters.find(self._lora)  # a fault of the stage, and not of each row
            return self._service


def _overridden(usual: SamplingParams, cell: Any) -> SamplingParams:
    if not (own := _unpadded(cell, "sampling_params")):
        return usual
    if "logit_bias" in own:
        own["logit_bias"] = _unpadded(own["logit_bias"], "logit_bias")
    if wrong := [name for name in own if name in _FOR_ALL_ROWS or name not in vars(usual)]:
        raise InputError(f"A row's sampling_params cannot set {wrong[0]}.", "sampling_params")
    for name, value in own.items():
        if isinstance(getattr(usual, name), bool):
            if not (isinstance(value, int | np.bool_) and value in (0, 1)):
                raise InputError(f"{name} must be true or false, got {type(value).__name__}.", name)
            own[name] = bool(value)
    return replace(usual, **own)


def _unpadded(struct: Any, field: str) -> dict[Any, Any]:
    """Arrow gives each row the fields of all, as nulls, and pandas then makes floats of integers."""
    try:
        padded = {} if struct is None else dict(struct)  # an Arrow map comes as a list of pairs
    except (TypeError, ValueError):
        raise InputError(f"{field} must be a struct or a map, got {type(struct).__name__}.", field) from None
    given = {name: value for name, value in padded.items() if value is not None}
    whole = (
        name for name, value in given.items() if isinstance(value, float) and value % 1 == 0 and abs(value) < 2**53
    )
    return given | {name: int(given[name]) for name in whole}


def _schema(params: SamplingParams) -> pa.Schema:
    of_sample = {
        "generated_text": pa.string(),
        "generated_tokens": pa.list_(pa.int32()),
        "cumulative_logprob": pa.float64(),
        "finish_reason": pa.string(),
    }
    if params.return_hidden_states:
        row = pa.list_(pa.float32())
        of_sample["hidden_states"] = pa.large_list(row) if params.return_hidden_states == "all" else row
    columns = {name: kind if params.n == 1 else pa.list_(kind) for name, kind in of_sample.items()}
    return pa.schema(columns | {"num_input_tokens": pa.int32(), "error": pa.string()})


def _cells(output: RequestOutput) -> dict[str, Any]:
    def of_sample(sample: CompletionOutput) -> dict[str, Any]:
        states = sample.hidden_states
        return {
            "generated_text": sample.text,
            "generated_tokens": sample.token_ids,
            "cumulative_logprob": sample.cumulative_logprob,
            "finish_reason": sample.finish_reason,
            "hidden_states": list(states) if states is not None and states.ndim == 2 else states,
        }

    if failed := next((sample for sample in output.outputs if sample.finish_reason == "error"), None):
        return {"error": failed.stop_reason}
    first, *more = samples = list(map(of_sample, output.outputs))
    cells = {name: [sample[name] for sample in samples] for name in first} if more else first
    return cells | {"num_input_tokens": len(output.prompt_token_ids)}
