"""Rows that an encoder has yet to make."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Int

from intarsia.model.towers.bucket import Bucket


@dataclass(frozen=True, eq=False)
class EncoderInput:
    """One example for a tower, such as a tile."""

    bucket: Bucket
    arrays: tuple[np.ndarray, ...]
    rows: int  # This many of the bucket's rows count.
    cost: int  # It takes this much of a step's encoder budget.
    key: bytes

    @classmethod
    def of(cls, bucket: Bucket, arrays: tuple[np.ndarray, ...], rows: int, cost: int) -> "EncoderInput":
        key = hashlib.sha256(repr(bucket).encode())
        for array in arrays:
            key.update(array.ravel().view(np.uint8).data)
        return cls(bucket, arrays, rows, cost, key.digest())


class Encoding:
    """Stands for an array of rows: those that `order` picks from all that the inputs give."""

    def __init__(self, inputs: tuple[EncoderInput, ...], order: Int[np.ndarray, " rows"]) -> None:
        self.inputs = inputs
        self.order = order
        self.starts = _first_rows(inputs)
        self.input_of_row = np.searchsorted(self.starts, order, "right") - 1

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, which: slice | Int[np.ndarray, " rows"]) -> "Encoding":
        """Picks some of the rows, and keeps only the inputs that those need."""
        input_of_row = self.input_of_row[which]
        within_input = self.order[which] - self.starts[input_of_row]
        used, new_input_of_row = np.unique(input_of_row, return_inverse=True)
        inputs = tuple(self.inputs[index] for index in used)
        return Encoding(inputs, _first_rows(inputs)[new_input_of_row] + within_input)

    @property
    def stored_rows(self) -> int:
        """Counts the rows that the encoding takes of the encoder cache."""
        return int(self.starts[-1])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for one in self.inputs for array in one.arrays)

    @cached_property
    def inputs_key(self) -> bytes:
        """Identifies all that the inputs give, whichever of those rows are picked."""
        return hashlib.sha256(b"".join(one.key for one in self.inputs)).digest()

    @cached_property
    def key(self) -> bytes:
        return hashlib.sha256(self.inputs_key + self.order.tobytes()).digest()


def _first_rows(inputs: tuple[EncoderInput, ...]) -> Int[np.ndarray, " inputs+1"]:
    return np.cumsum([0, *(one.rows for one in inputs)])
