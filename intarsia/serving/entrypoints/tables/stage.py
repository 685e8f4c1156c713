"""Defines `TableStage`, which adds a model's outputs to a table as columns."""

import copy
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
import pyarrow as pa

from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.entrypoints.collecting import collect, in_order, progress_bar
from intarsia.serving.entrypoints.output_stream import OutputStream
from intarsia.serving.entrypoints.preparing import Preparation, prepare_all
from intarsia.serving.entrypoints.tables.pooling import (
    COLUMNS_OF_TASK,
    PAIR_COLUMNS,
    PooledRecords,
    pair_from_columns,
    pooling_schema,
)
from intarsia.serving.entrypoints.tables.records import (
    PROMPT_COLUMNS,
    Record,
    column_names,
    params_from_columns,
    prompt_from_columns,
    with_salt,
)
from intarsia.serving.entrypoints.tables.results import earlier_result_columns, result_cells, result_schema
from intarsia.serving.inputs.chat.conversation import as_prompt
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from intarsia.serving.output_processor.generation import Generation
from intarsia.serving.service import Service
from intarsia.serving.types.errors import BusyError, InputError
from intarsia.serving.types.lora_request import LoRARequest
from intarsia.serving.types.pooling_params import PoolingParams
from intarsia.serving.types.sampling_params import RequestOutputKind, SamplingParams

Table = TypeVar("Table")
_MAX_ERROR_CHARACTERS = 500


class TableStage:
    """Maps a table of prompts to the same table with outputs. See docs/batch.md.

    A stage can be pickled, and called from several threads. Each process starts an engine on its first call, and
    keeps it until another stage starts one.

    Args:
        model: A folder, or a name on the Hugging Face hub.
        sampling_params: For all records of the table. Its column `sampling_params` may change fields for a record,
            apart from `n`, `return_hidden_states` and `output_kind`. Default: the model's generation config.
        prompt: A function from a record, as a mapping from column name to value, to a prompt or a list of messages.
            Default: the columns `prompt`, `prompt_token_ids`, `prompt_embeds`, `prompt_is_token_ids`, `image` and
            `messages` make the prompt. The column `cache_salt` applies either way.
        keep: The input columns to pass on. Default: all.
        lora_request: One adapter for all records. Needs `enable_lora`.
        pooling_task: "embed", "classify", "token_embed", "token_classify" or "score", to do that and not generate. For
            "score", the columns `query` and `document` make the prompt, or `prompt` returns the two.
        pooling_params: For all records, with a `pooling_task`.
        **engine_args: The same keyword arguments as for `LLM`, for one host. Without a `seed`, each process's engine
            draws its own.

    Raises:
        ValueError: If an engine option is unknown, out of range or not supported.
        InputError: If `sampling_params` is not one valid `SamplingParams`, or if it does not go with `pooling_task`.
    """

    _start_lock = threading.Lock()
    # This holds the engine that this process started last, under its stage's key.
    # Dask and Spark unpickle the stage anew for each partition, and every copy must find the same engine.
    _process_service: ClassVar[dict[str, Service]] = {}

    def __init__(
        self,
        model: Any,
        sampling_params: SamplingParams | None = None,
        *,
        prompt: Callable[[Mapping[str, Any]], Any] | None = None,
        keep: Sequence[str] | None = None,
        lora_request: LoRARequest | None = None,
        pooling_task: str | None = None,
        pooling_params: PoolingParams | None = None,
        **engine_args: Any,
    ) -> None:
        self._options = EngineConfig.of_workers(model=model, **engine_args)
        if not isinstance(sampling_params, SamplingParams | None):
            raise InputError("sampling_params must be one SamplingParams.", "sampling_params")
        self._params = sampling_params.clone() if sampling_params else None
        _check_task(pooling_task, pooling_params, sampling_params)
        self._task = pooling_task
        self._pooling_params = copy.copy(pooling_params)
        self._prompt_function = prompt
        self._keep = [keep] if isinstance(keep, str) else keep
        self._lora = lora_request
        self._key = secrets.token_hex()  # Pickled copies share this key.
        self._service: Service | None = None
        self._partial_outputs: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_service": None, "_partial_outputs": None}

    @property
    def partial_outputs(self) -> Any:
        """Returns the table of the records that had finished in the latest call that was interrupted or raised.

        It is None if no call has stopped so.
        """
        return self._partial_outputs

    def __call__(self, table: Table) -> Table:
        """Generates from each record. A record that fails gets an `error`, and does not stop the others.

        Args:
            table: An Arrow table or record batch, or a pandas DataFrame. An empty one starts no engine, so it is a
                cheap way to get the schema.

        Returns:
            A table of the same type and order. It has the kept columns, then `generated_text`, `generated_tokens`,
            `cumulative_logprob`, `finish_reason`, any of `hidden_states`, `attention` and `hooks` that were asked for,
            `num_input_tokens` and `error`. These replace the columns of an earlier run. A pooling task has columns of
            its own before the last two.

        Raises:
            ValueError: If a column in `keep` is missing, if a result would replace a kept column of the table's own, if
                there is neither a prompt column nor a prompt function, or if the model or the adapter cannot be loaded.
            EngineStoppedError: If the engine fails. The next call starts another.
        """
        source = pa.Table.from_batches([table]) if isinstance(table, pa.RecordBatch) else table
        input_columns = column_names(source)
        self._check_columns(input_columns)
        schema = self._schema(self._params)
        kept = self._kept_columns(input_columns, schema.names)
        join = _join_arrow if isinstance(source, pa.Table) else _join_pandas
        results: dict[int, dict[str, Any]] = {}
        try:
            self._generate(source, results)
        except BaseException:
            finished = _take(table, sorted(results))
            self._partial_outputs = join(finished, kept, pa.Table.from_pylist(in_order(results), schema))
            raise
        return join(table, kept, pa.Table.from_pylist(in_order(results), schema))

    def _schema(self, params: SamplingParams | None) -> pa.Schema:
        if self._task:
            return pooling_schema(self._task)
        return result_schema(params or SamplingParams())

    def _check_columns(self, present: list[str]) -> None:
        missing = [name for name in self._keep or () if name not in present]
        if missing:
            raise ValueError(f"keep names {missing}, but the table has these columns: {present}.")
        if self._prompt_function:
            return
        if self._task == "score":
            if not all(name in present for name in PAIR_COLUMNS):
                raise ValueError(f"The table needs the columns {' and '.join(PAIR_COLUMNS)}, or a prompt function.")
        elif not any(name in present for name in PROMPT_COLUMNS):
            raise ValueError(f"The table has none of the columns {', '.join(PROMPT_COLUMNS)}; give a prompt function.")

    def _kept_columns(self, present: list[str], added: list[str]) -> list[str]:
        wanted = present if self._keep is None else self._keep
        replaceable = earlier_result_columns(present, self._schema(None).names)
        if clashing := [name for name in wanted if name in added and name not in replaceable]:
            raise ValueError(
                f"The table has its own columns {clashing}, which the results would replace. "
                "Rename them, or give a keep that leaves them out."
            )
        return [name for name in wanted if name not in added]

    def _generate(self, table: Any, results: dict[int, dict[str, Any]]) -> None:
        """Puts each record's new cells into `results`, by its index."""
        if not len(table):
            return
        service = self._started()
        if self._task:
            self._pool(service, PooledRecords(service, self._task, self._pooling_params, self._lora), table, results)
            return
        stream = OutputStream(service, self._generations(service, table, results))
        collect(stream, result_cells, results, progress_bar(False, "Generating", len(table)))

    def _pool(self, service: Service, records: PooledRecords, table: Any, results: dict[int, dict[str, Any]]) -> None:
        def prepare(index: int, prompt_index: int, prompt: Any) -> Generation | None:
            with _noting_errors(results, index):
                return records.prepare(prompt_index, prompt)
            return None

        def preparations() -> Iterator[Preparation]:
            for index in range(len(table)):
                record = Record(table, index)
                with _noting_errors(results, index):
                    for prompt_index, prompt in records.prompts_of(index, self._prompt_of(record), record).items():
                        yield partial(prepare, index, prompt_index, prompt)

        with closing(OutputStream(service, prepare_all(service, preparations())).outputs()) as outputs:
            for output in outputs:
                records.finish(output, results)

    def _generations(self, service: Service, table: Any, results: dict[int, dict[str, Any]]) -> Iterator[Generation]:
        """Yields a generation for each good record. For a bad one, it writes the error into `results`."""
        service.check_generates()
        stage_params = self._params or service.default_params()
        stage_params = replace(stage_params, output_kind=RequestOutputKind.FINAL_ONLY)

        def prepare(index: int, prompt: Any, tokenization: Tokenization, params: SamplingParams) -> Generation | None:
            with _noting_errors(results, index):
                [generation] = service.prepare([prompt], params, tokenization, lora=self._lora)
                generation.index = index
                return generation
            return None

        def preparations() -> Iterator[Preparation]:
            for index in range(len(table)):
                record = Record(table, index)
                with _noting_errors(results, index):
                    prompt, tokenization = as_prompt(self._prompt_of(record))
                    params = params_from_columns(record, stage_params)
                    yield partial(prepare, index, with_salt(prompt, record), tokenization, params)

        return prepare_all(service, preparations())

    def _prompt_of(self, record: Record) -> Any:
        if self._prompt_function is None:
            return pair_from_columns(record) if self._task == "score" else prompt_from_columns(record)
        try:
            return self._prompt_function(record)
        except InputError:
            raise
        except Exception as error:  # The user's function may raise anything, and no record may stop the rest.
            raise InputError(repr(error)[:_MAX_ERROR_CHARACTERS], "prompt") from error

    def _started(self) -> Service:
        """Returns this stage's engine. Starts one if the process has none for it, or if that one has stopped."""
        with self._start_lock:
            if self._service is None:
                self._service = self._process_service.get(self._key)
            if self._service is None or self._service.engine.stopped:
                self._process_service.clear()  # This comes first, so that the previous engine's memory can be freed.
                self._service = Service(self._options)
                self._process_service[self._key] = self._service
            # A bad adapter should fail the whole call, and not become an error in every record.
            self._service.adapters.find(self._lora)
            return self._service


def _check_task(task: str | None, pooling_params: Any, sampling_params: SamplingParams | None) -> None:
    if task not in (None, *COLUMNS_OF_TASK):
        raise InputError(f"pooling_task must be one of {', '.join(COLUMNS_OF_TASK)}, got {task!r}.", "pooling_task")
    if task and sampling_params:
        raise InputError("A stage with a pooling_task generates nothing, and takes no sampling_params.", "pooling_task")
    if pooling_params is not None and not (task and isinstance(pooling_params, PoolingParams)):
        raise InputError("pooling_params must be one PoolingParams, and needs a pooling_task.", "pooling_params")


@contextmanager
def _noting_errors(results: dict[int, dict[str, Any]], index: int) -> Iterator[None]:
    try:
        yield
    except (InputError, BusyError) as error:
        results[index] = {"error": str(error)}


def _take(table: Any, indices: list[int]) -> Any:
    return table.take(np.array(indices, np.int64))


def _join_arrow(table: Any, kept: list[str], results: pa.Table) -> Any:
    """Joins the kept columns and the results into an Arrow table or a record batch, whichever `table` is."""
    columns = [table.column(name) for name in kept]
    columns += [column.combine_chunks() for column in results.columns]
    kept_fields = [table.schema.field(name) for name in kept]
    schema = pa.schema([*kept_fields, *results.schema])
    return type(table).from_arrays(columns, schema=schema)


def _join_pandas(frame: Any, kept: list[str], results: pa.Table) -> Any:
    import pandas

    # The kept columns never pass through Arrow, which would change or refuse some of them.
    new_columns = results.to_pandas(types_mapper=pandas.ArrowDtype).set_axis(frame.index)
    return frame[kept].assign(**new_columns)
