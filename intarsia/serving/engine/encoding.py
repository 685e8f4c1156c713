"""Rows that an encoder has yet to make."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

TOWER = "image"


class Bucket(NamedTuple):
    """A shape of input that an encoder is compiled for, once for each batch size."""

    encoder: str
    number: int
    rows: int  # that one input gives
    batch_sizes: tuple[int, ...]

    @classmethod
    def of_tower(cls, rows: int) -> "Bucket":
        return cls(TOWER, rows, rows, (1,))


@dataclass(frozen=True, eq=False)
class Unit:
    """One input of an encoder, of whose rows the first `rows` count."""

    bucket: Bucket
    inputs: tuple[np.ndarray, ...]
    rows: int
    cost: int
    key: bytes

    @classmethod
    def of(cls, bucket: Bucket, inputs: tuple[np.ndarray, ...], rows: int, cost: int) -> "Unit":
        key = hashlib.sha256(repr(bucket).encode())
        for array in inputs:
            key.update(array.ravel().view(np.uint8).data)
        return cls(bucket, inputs, rows, cost, key.digest())


class Encoding:
    """Stands for an array of rows: those that `order` picks from all that the units give."""

    def __init__(self, units: tuple[Unit, ...], order: Int[np.ndarray, " rows"]) -> None:
        self.units, self.order = units, order
        self.starts = np.cumsum([0, *(unit.rows for unit in units)])
        self.unit_of = np.searchsorted(self.starts, order, "right") - 1

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, which: slice | Int[np.ndarray, " rows"]) -> "Encoding":
        """With only the units that those rows need."""
        used, unit_of = np.unique(self.unit_of[which], return_inverse=True)
        units = tuple(self.units[index] for index in used)
        starts = np.cumsum([0, *(unit.rows for unit in units)])
        return Encoding(units, self.order[which] - self.starts[used][unit_of] + starts[unit_of])

    @property
    def stored_rows(self) -> int:
        return int(self.starts[-1])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for unit in self.units for array in unit.inputs)

    @cached_property
    def key(self) -> bytes:
        return hashlib.sha256(b"".join(unit.key for unit in self.units) + self.order.tobytes()).digest()
