"""A table's row as a prompt."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from intarsia.serving.errors import InputError
from intarsia.serving.intake.images import pictures

PROMPT_COLUMNS = ("prompt", "prompt_token_ids", "prompt_embeds", "messages")
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class Row(Mapping[str, Any]):
    """Reads a cell only when it is asked for. Numbers come as NumPy arrays, and pictures as Pillow's."""

    def __init__(self, table: pa.Table, index: int) -> None:
        self._table, self._index = table, index

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.column_names)

    def __len__(self) -> int:
        return self._table.num_columns

    def __getitem__(self, column: str) -> Any:
        if not (cell := self._table[column][self._index]).is_valid:
            return None
        if isinstance(cell, pa.FixedShapeTensorScalar):
            return cell.to_numpy()
        kind = cell.type
        while isinstance(kind, _LISTS):
            kind = kind.value_type
        if kind != cell.type and (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
            return _as_array(cell.values, column)
        return _with_pictures(cell.as_py(), column)


def prompt_from_columns(row: Row) -> Any:
    if (messages := row.get("messages")) is not None:
        if row.get("image") is not None:
            raise InputError("An image has no place beside messages; put it into one with a prompt function.", "image")
        return messages
    prompt = {column: row.get(column) for column in (*PROMPT_COLUMNS[:3], "prompt_is_token_ids", "cache_salt")}
    if prompt["prompt"] and prompt["prompt_embeds"] is not None:
        raise InputError("The row has both prompt and prompt_embeds; order them with a prompt function.", "prompt")
    return prompt if (image := row.get("image")) is None else prompt | {"multi_modal_data": {"image": image}}


def _as_array(values: pa.Array, column: str) -> np.ndarray:
    shape = [len(values)]
    while isinstance(values.type, _LISTS):
        if len(lengths := values.value_lengths().unique()) > 1 or values.null_count:
            raise InputError(f"{column} has lists of different lengths, which make no tensor.", column)
        shape.append(lengths[0].as_py() if len(lengths) else 0)
        values = values.flatten()
    if values.null_count:
        raise InputError(f"{column} has nulls among its numbers.", column)
    return values.to_numpy().reshape(shape)


def _with_pictures(value: Any, column: str) -> Any:
    """A file is a struct with `bytes` and `path`, as Hugging Face datasets has it, or bare in the column `image`."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        if value["bytes"] is None:
            raise InputError(f"{column} has a path alone; expected the file's bytes.", column)
        return pictures.from_file(value["bytes"], column)
    if isinstance(value, list):
        return [_with_pictures(item, column) for item in value]
    return pictures.from_file(value, column) if isinstance(value, bytes) and column == "image" else value
