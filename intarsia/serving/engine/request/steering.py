"""A request's steering: rows that change what enters some layers."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int


class Factors(NamedTuple):
    """A row turns the state x into `kept * x + (added + by_norm * |x| + by_product * (x · row)) * row`."""

    kept: float = 1
    added: float = 0
    by_norm: float = 0
    by_product: float = 0


@dataclass(frozen=True, eq=False)
class Steering:
    """Each layer applies rows in a few turns. A lane is one turn of one layer, and has at most one row for a position.

    The lasting rows come first. Each applies from its start on, until a later one in its lane starts. The others are
    for single positions, where they replace the lasting row.
    """

    rows: Float[np.ndarray, "rows hidden"]
    factors: Float[np.ndarray, "rows 4"]  # These are each row's `Factors`.
    lanes: Int[np.ndarray, " rows"]
    starts: Int[np.ndarray, " lasting"]  # They are in order.
    positions: Int[np.ndarray, " single"]  # They are in order too.

    @property
    def everywhere(self) -> slice:
        """Returns the rows that start at the first position."""
        return slice(0, int(np.searchsorted(self.starts, 1)))

    def between(self, start: int, end: int) -> tuple[slice, Int[np.ndarray, " found"]]:
        """Returns the rows of single positions in `start:end`, and those positions."""
        first, last = np.searchsorted(self.positions, [start, end]).tolist()
        offset = len(self.starts)
        return slice(offset + first, offset + last), self.positions[first:last]

    @cached_property
    def first_positions(self) -> Int[np.ndarray, " rows"]:
        """Returns where each row first applies."""
        return np.concatenate([self.starts, self.positions])

    def digest(self, rows: slice | Int[np.ndarray, " some"]) -> bytes:
        """Hashes what these rows do, and where."""
        is_lasting = np.arange(len(self.rows)) < len(self.starts)
        columns = self.lanes, self.first_positions, is_lasting, self.factors, self.rows
        return hashlib.sha256(b"".join(column[rows].tobytes() for column in columns)).digest()

    @cached_property
    def key(self) -> bytes:
        return self.digest(slice(None))

    @cached_property
    def table_key(self) -> bytes:
        """Hashes what the device's table holds, which is the same wherever the rows apply."""
        return hashlib.sha256(self.factors.tobytes() + self.rows.tobytes()).digest()
