"""Reads one record of a table: its cells as Python values, its prompt, and its own sampling parameters."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from intarsia.serving.entrypoints.tables.cells import decode_files, from_arrow, from_pandas
from intarsia.serving.inputs.chat.conversation import Conversation
from intarsia.serving.inputs.prompt.fields import read_fields
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.sampling_params import SamplingParams

# Without a prompt function, a table needs at least one of these.
PROMPT_COLUMNS = ("prompt", "prompt_token_ids", "prompt_embeds", "messages")
# These columns become the keys of a dict prompt.
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "prompt_embeds", "prompt_is_token_ids")
# A record cannot set these. They decide the types of the new columns, which all parts of a data set must share.
_FIXED_PARAMS = ("n", "return_hidden_states", "return_attention", "output_kind")
# Below this, a float64 holds every integer exactly.
_EXACT_INTEGER_LIMIT = 2**53


class Record(Mapping[str, Any]):
    """Presents one record of an Arrow table or a DataFrame as a mapping from column name to value.

    A cell is converted only when it is asked for. Tensors become NumPy arrays, and pictures become PIL images.
    """

    def __init__(self, table: Any, index: int) -> None:
        self._table = table
        self._index = index

    def __iter__(self) -> Iterator[str]:
        return iter(column_names(self._table))

    def __len__(self) -> int:
        return len(column_names(self._table))

    def __getitem__(self, column: str) -> Any:
        cells = self._table[column]
        if isinstance(self._table, pa.Table):
            value = from_arrow(cells[self._index], column)
        else:
            # Ask a Series of one cell. Asked about the cell itself, pandas would test each element of an array.
            is_null = cells.iloc[self._index : self._index + 1].isna().item()
            if is_null:
                return None
            value = from_pandas(cells.iloc[self._index], column)
        return decode_files(value, column)


def column_names(table: Any) -> list[str]:
    if isinstance(table, pa.Table):
        return table.column_names
    return list(table.columns)


def prompt_from_columns(record: Record) -> Any:
    """Returns the record's list of messages, or else a dict prompt."""
    messages = record.get("messages")
    if messages is not None:
        for column, value in {"image": _image_of(record), "prompt_embeds": record.get("prompt_embeds")}.items():
            if value is not None:
                raise InputError(
                    f"{column} has no place beside messages; put it into one with a prompt function.", column
                )
        return messages

    prompt = {key: record.get(key) for key in _PROMPT_KEYS}
    text = prompt["prompt"]
    if not isinstance(text, str | None):
        raise InputError(f"prompt must be text, got {type(text).__name__}.", "prompt")
    if text and prompt["prompt_embeds"] is not None:
        raise InputError("The row has both prompt and prompt_embeds; order them with a prompt function.", "prompt")

    image = _image_of(record)
    if image is not None:
        prompt["multi_modal_data"] = {"image": image}
    return prompt


def with_salt(prompt: Any, record: Record) -> Any:
    """Gives the prompt the record's `cache_salt`, unless it has one of its own."""
    salt = record.get("cache_salt")
    if salt is None:
        return prompt
    if isinstance(prompt, Conversation):
        return replace(prompt, extras={**prompt.extras, "cache_salt": salt})
    return {"cache_salt": salt} | read_fields(prompt)


def _image_of(record: Record) -> Any:
    """Returns the cell of the `image` column: one image, a list of them, or None. An empty list counts as None."""
    image = record.get("image")
    if isinstance(image, list) and not image:
        return None
    return image


def params_from_columns(record: Record, stage_params: SamplingParams) -> SamplingParams:
    """Returns the stage's parameters, with those of the record's `sampling_params` column on top."""
    overrides = _struct_as_dict(record.get("sampling_params"), "sampling_params")
    if not overrides:
        return stage_params
    if "logit_bias" in overrides:
        overrides["logit_bias"] = _struct_as_dict(overrides["logit_bias"], "logit_bias")

    for name in overrides:
        if name in _FIXED_PARAMS or name not in vars(stage_params):
            raise InputError(f"A row's sampling_params cannot set {name}.", "sampling_params")
    for name, value in overrides.items():
        is_switch = isinstance(getattr(stage_params, name), bool)
        if is_switch:
            overrides[name] = _as_bool(value, name)
    params = replace(stage_params, **overrides)
    if isinstance(params.hidden_states_layer, list) != isinstance(stage_params.hidden_states_layer, list):
        raise InputError("A row's hidden_states_layer is a list if the stage's is, and only then.", "sampling_params")
    return params


def _as_bool(value: Any, name: str) -> bool:
    if isinstance(value, int | np.bool_) and value in (0, 1):
        return bool(value)
    raise InputError(f"{name} must be true or false, got {type(value).__name__}.", name)


def _struct_as_dict(struct: Any, field: str) -> dict[Any, Any]:
    """Undoes what a table does to a column of dicts.

    Arrow gives each record the fields of all records, with nulls for those it lacks. Where there are nulls among
    integers, pandas then turns the integers into floats.
    """
    if struct is None:
        return {}
    try:
        padded = dict(struct)  # An Arrow map comes as a list of pairs.
    except (TypeError, ValueError):
        raise InputError(f"{field} must be a struct or a map, got {type(struct).__name__}.", field) from None

    values = {}
    for name, value in padded.items():
        if _is_whole_float(value):
            values[name] = int(value)
        elif value is not None:
            values[name] = value
    return values


def _is_whole_float(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_INTEGER_LIMIT
