"""The columns that a stage adds to a table: their types, and their cells for one output."""

from typing import Any

import pyarrow as pa

from intarsia.serving.outputs import CompletionOutput, RequestOutput
from intarsia.serving.sampling_params import SamplingParams


def result_schema(params: SamplingParams) -> pa.Schema:
    columns = {
        "generated_text": pa.string(),
        "generated_tokens": pa.list_(pa.int32()),
        "cumulative_logprob": pa.float64(),
        "finish_reason": pa.string(),
    }
    row_type = pa.list_(pa.float32())
    if params.return_hidden_states == "all":
        columns["hidden_states"] = pa.large_list(row_type)
    elif params.return_hidden_states:
        columns["hidden_states"] = row_type

    # With several samples, each column so far holds a list with an entry for each sample.
    if params.n > 1:
        columns = {name: pa.list_(column_type) for name, column_type in columns.items()}
    columns["num_input_tokens"] = pa.int32()
    columns["error"] = pa.string()
    return pa.schema(columns)


def result_cells(output: RequestOutput) -> dict[str, Any]:
    """By column name. Arrow fills a missing cell with null, and drops a cell that the schema lacks."""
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
    hidden_states: Any = sample.hidden_states
    if hidden_states is not None and hidden_states.ndim == 2:
        hidden_states = list(hidden_states)  # Arrow converts only arrays of one dimension
    return {
        "generated_text": sample.text,
        "generated_tokens": sample.token_ids,
        "cumulative_logprob": sample.cumulative_logprob,
        "finish_reason": sample.finish_reason,
        "hidden_states": hidden_states,
    }
