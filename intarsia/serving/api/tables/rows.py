"""A table's row as a prompt."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from intarsia.serving.errors import InputError
from intarsia.serving.intake.images import pictures
from intarsia.serving.intake.tensors import to_array

PROMPT_COLUMNS = ("prompt", "prompt_token_ids", "prompt_embeds", "messages")
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class Row(Mapping[str, Any]):
    """Of an Arrow table or a DataFrame. A cell is read when asked for: numbers as NumPy's, pictures as Pillow's."""

    def __init__(self, table: Any, index: int) -> None:
        self._table, self._index = table, index

    def __iter__(self) -> Iterator[str]:
        return iter(column_names(self._table))

    def __len__(self) -> int:
        return len(column_names(self._table))

    def __getitem__(self, column: str) -> Any:
        cells = self._table[column]
        if isinstance(self._table, pa.Table):
            return _with_pictures(_from_arrow(cells[self._index], column), column)
        is_null = cells.iloc[self._index : self._index + 1].isna().item()
        return None if is_null else _with_pictures(_from_pandas(cells.iloc[self._index], column), column)


def column_names(table: Any) -> list[str]:
    return table.column_names if isinstance(table, pa.Table) else list(table.columns)


def prompt_from_columns(row: Row) -> Any:
    if (messages := row.get("messages")) is not None:
        if _image_in(row) is not None:
            raise InputError("An image has no place beside messages; put it into one with a prompt function.", "image")
        return messages
    prompt = {column: row.get(column) for column in (*PROMPT_COLUMNS[:3], "prompt_is_token_ids", "cache_salt")}
    if not isinstance(prompt["prompt"], str | None):
        raise InputError(f"prompt must be text, got {type(prompt['prompt']).__name__}.", "prompt")
    if prompt["prompt"] and prompt["prompt_embeds"] is not None:
        raise InputError("The row has both prompt and prompt_embeds; order them with a prompt function.", "prompt")
    return prompt if (image := _image_in(row)) is None else prompt | {"multi_modal_data": {"image": image}}


def _image_in(row: Row) -> Any:
    return None if isinstance(image := row.get("image"), list) and not image else image


def _from_arrow(cell: pa.Scalar, column: str) -> Any:
    if cell.is_valid and isinstance(cell, pa.FixedShapeTensorScalar):
        return cell.to_numpy()
    kind = cell.type
    while isinstance(kind, _LISTS):
        kind = kind.value_type
    is_tensor = kind != cell.type and (pa.types.is_floating(kind) or pa.types.is_integer(kind))
    return _as_array(cell.values, column) if is_tensor and cell.is_valid else cell.as_py()


def _from_pandas(value: Any, column: str) -> Any:
    """pandas reads Parquet's nested lists as arrays of objects."""
    if isinstance(value, dict):
        return {name: _from_pandas(item, column) for name, item in value.items()}
    if not (isinstance(value, np.ndarray) and value.dtype == object):
        return value
    items = [_from_pandas(item, column) for item in value]
    if not (items and all(isinstance(item, np.ndarray) for item in items)):
        return items
    if len({item.shape for item in items}) > 1:
        raise _ragged(column)
    return np.stack(items)


def _ragged(column: str) -> InputError:
    return InputError(f"{column} has lists of different lengths, which make no tensor.", column)


def _as_array(values: pa.Array, column: str) -> np.ndarray:
    shape = [len(values)]
    while isinstance(values.type, _LISTS):
        if len(lengths := values.value_lengths().unique()) > 1 or values.null_count:
            raise _ragged(column)
        shape.append(lengths[0].as_py() if len(lengths) else 0)
        values = values.flatten()
    if values.null_count:
        raise InputError(f"{column} has nulls among its numbers.", column)
    return values.to_numpy().reshape(shape)


def _with_pictures(value: Any, column: str) -> Any:
    """A file is a struct with `bytes` and `path`, as Hugging Face datasets has it, or bare in the column `image`."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        try:
            if value["bytes"] is None:
                raise InputError(f"{column} has a path alone; expected the file's bytes.", column)
            if not isinstance(value["bytes"], bytes):
                raise InputError(f"{column} has {type(value['bytes']).__name__} where a file's bytes belong.", column)
            if column == "image":
                return _picture_or_tensor(value["bytes"])
            return pictures.from_file(value["bytes"], column)
        except InputError:
            if column == "image":
                raise  # elsewhere it may be audio, for an encoder of the user's
    if isinstance(value, list):
        return [_with_pictures(item, column) for item in value]
    return _picture_or_tensor(value) if isinstance(value, bytes) and column == "image" else value


def _picture_or_tensor(file: bytes) -> Any:
    try:
        return pictures.from_file(file, "image")
    except InputError as as_picture:
        try:
            return to_array(file, "image")
        except InputError as as_tensor:
            raise InputError(f"{as_picture} Nor is it a tensor: {as_tensor}", "image") from None
