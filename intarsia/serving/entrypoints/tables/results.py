"""Defines the columns that a stage adds to a table: their types, and their cells for one output."""

from typing import Any

import jax
import pyarrow as pa

from intarsia.serving.types.outputs import CompletionOutput, RequestOutput
from intarsia.serving.types.sampling_params import SamplingParams


def result_schema(params: SamplingParams) -> pa.Schema:
    columns = {
        "generated_text": pa.string(),
        "generated_tokens": pa.list_(pa.int32()),
        "cumulative_logprob": pa.float64(),
        "finish_reason": pa.string(),
    }
    row_type = pa.list_(pa.float32())
    if params.return_hidden_states:
        states_type = row_type
        if params.return_hidden_states == "all":
            states_type = pa.large_list(states_type)
        if isinstance(params.hidden_states_layer, list):
            states_type = pa.large_list(states_type)
        columns["hidden_states"] = states_type
    if params.return_attention is not None:
        columns["attention"] = pa.large_list(row_type)
    if params.hooks:
        # The records' own types are not known before an engine starts, and float64 holds any of them.
        columns["hooks"] = pa.map_(pa.string(), pa.large_list(pa.list_(pa.float64())))

    # With several samples, each column so far holds a list with an entry for each sample.
    if params.n > 1:
        columns = {name: pa.list_(column_type) for name, column_type in columns.items()}
    columns["num_input_tokens"] = pa.int32()
    columns["error"] = pa.string()
    return pa.schema(columns)


def earlier_result_columns(names: list[str], always_added: list[str]) -> set[str]:
    """Returns the columns that a stage has added to a table. They are known by being there together."""
    if not set(always_added) <= set(names):
        return set()
    among_them = names[names.index(always_added[0]) : names.index(always_added[-1])]
    return {*always_added, *among_them}


def result_cells(output: RequestOutput) -> dict[str, Any]:
    """Returns an output's cells by column. Arrow fills a missing cell with null, and drops one the schema lacks."""
    for sample in output.outputs:
        if sample.finish_reason == "error":
            return {"error": sample.stop_reason}

    per_sample = [_sample_cells(sample) for sample in output.outputs]
    if len(per_sample) == 1:
        cells = per_sample[0]
    else:
        cells = {}
        for name in per_sample[0]:
            cells[name] = [sample_cells[name] for sample_cells in per_sample]
    cells["num_input_tokens"] = len(output.prompt_token_ids)
    return cells


def _sample_cells(sample: CompletionOutput) -> dict[str, Any]:
    return {
        "generated_text": sample.text,
        "generated_tokens": sample.token_ids,
        "cumulative_logprob": sample.cumulative_logprob,
        "finish_reason": sample.finish_reason,
        "hidden_states": _nested(sample.hidden_states),
        "attention": _nested(sample.attention),
        "hooks": _records_by_path(sample.hooks),
    }


def _records_by_path(records: dict[str, Any] | None) -> list[tuple[str, Any]]:
    """Names each array by its hook and its place in the record, and gives it one flat vector for each position."""
    cells = []
    for path, array in jax.tree.leaves_with_path(records):
        vectors = [record.ravel() for record in array.astype("float64")]
        cells.append((jax.tree_util.keystr(path, simple=True, separator="."), vectors))
    return cells


def _nested(array: Any) -> Any:
    """Turns an array into nested lists of vectors, since Arrow converts only arrays of one dimension."""
    if array is None or array.ndim == 1:
        return array
    return list(map(_nested, array))
