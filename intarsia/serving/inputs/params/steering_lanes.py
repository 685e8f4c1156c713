"""Sorts steering entries into as few turns as their order allows, and sums rows that share a turn and a position."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.request.steering import Factors, Steering
from intarsia.serving.types.errors import InputError

PARAM = "steering"


class PlacedRows(NamedTuple):
    """One entry of `steering`, for one prompt."""

    field: str
    layer: int
    rows: Float[np.ndarray, "#positions hidden"]
    factors: Float[np.ndarray, "#positions 4"]
    positions: Int[np.ndarray, " positions"]
    is_lasting: bool  # If True, its one row applies from its one position on.
    is_plain: bool  # If True, it only adds its rows, so they can be summed with others.


@dataclass
class _Coverage:
    """The positions at which some entries apply."""

    start: float = math.inf  # They apply at all from here on.
    singles: set[int] = field(default_factory=set)
    last_single: int = -1

    def add(self, entry: PlacedRows) -> None:
        if entry.is_lasting:
            self.start = min(self.start, entry.positions[0])
        else:
            self.singles.update(entry.positions.tolist())
            self.last_single = max(self.last_single, entry.positions.max())

    def meets(self, entry: PlacedRows) -> bool:
        if entry.is_lasting:
            return self.start < math.inf or self.last_single >= entry.positions[0]
        return entry.positions.max() >= self.start or not self.singles.isdisjoint(entry.positions.tolist())


@dataclass
class _Turn:
    number: int = 0
    of_plain: _Coverage = field(default_factory=_Coverage)
    of_others: _Coverage = field(default_factory=_Coverage)

    def can_take(self, entry: PlacedRows) -> bool:
        return not self.of_others.meets(entry) and (entry.is_plain or not self.of_plain.meets(entry))

    def take(self, entry: PlacedRows) -> None:
        coverage = self.of_plain if entry.is_plain else self.of_others
        coverage.add(entry)


def in_lanes(entries: Sequence[PlacedRows], limits: Limits) -> Steering:
    counts = [len(entry.positions) for entry in entries]
    columns = [
        np.repeat([not entry.is_lasting for entry in entries], counts),
        np.concatenate([entry.positions for entry in entries]),
        np.repeat(_lanes_of(entries, limits.steering_turns), counts),
    ]
    places, place_of = np.unique(np.stack(columns, 1), axis=0, return_inverse=True)
    is_single = places[:, 0] == 1
    positions = places[:, 1]
    lanes = places[:, 2]

    own_sums = np.zeros((len(places), limits.hidden_size), np.float32)
    factors = np.zeros((len(places), len(Factors._fields)), np.float32)
    for entry, own in zip(entries, np.split(place_of.ravel(), np.cumsum(counts)), strict=False):
        np.add.at(own_sums, own, entry.rows)
        factors[own] = entry.factors
    rows = _with_lasting_rows(own_sums, is_single, positions, lanes).astype(limits.activation_dtype)
    return Steering(rows, factors, lanes.copy(), positions[~is_single], positions[is_single])


def _lanes_of(entries: Sequence[PlacedRows], most_turns: int) -> list[int]:
    """Gives each entry its layer's latest turn, or a new one if it must see what that turn has done."""
    latest: defaultdict[int, _Turn] = defaultdict(_Turn)
    lanes = []
    for entry in entries:
        if not entry.is_plain and len(np.unique(entry.positions)) < len(entry.positions):
            raise InputError(f"{entry.field} has a position twice, which only a plain add may.", PARAM)
        turn = latest[entry.layer]
        if not turn.can_take(entry):
            turn = latest[entry.layer] = _Turn(turn.number + 1)
        if turn.number == most_turns:
            raise InputError(
                f"{entry.field} must follow {most_turns} other changes to the same states, and max_steering_turns "
                f"is {most_turns}. Plain adds that are listed together count as one.",
                PARAM,
            )
        turn.take(entry)
        lanes.append(entry.layer * most_turns + turn.number)
    return lanes


def _with_lasting_rows(
    own: Float[np.ndarray, "rows hidden"],
    is_single: np.ndarray,
    positions: Int[np.ndarray, " rows"],
    lanes: Int[np.ndarray, " rows"],
) -> Float[np.ndarray, "rows hidden"]:
    """Adds to each row the lasting rows of its lane that have started by its position, since it replaces them."""
    sums = own.copy()
    lasting_so_far: dict[int, np.ndarray] = {}
    for index in np.lexsort((is_single, positions)).tolist():
        lane = lanes[index]
        if lane in lasting_so_far:
            sums[index] += lasting_so_far[lane]
        if not is_single[index]:
            lasting_so_far[lane] = sums[index]
    return sums
