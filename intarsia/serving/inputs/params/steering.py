"""Reads the option `steering`, and checks its entries against the model and each prompt."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from intarsia.formats.types import is_float
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.request.steering import Factors, Steering
from intarsia.serving.inputs.params.steering_lanes import PARAM, PlacedRows, in_lanes
from intarsia.serving.inputs.tensors.conversion import to_array
from intarsia.serving.types.errors import InputError


class _Entry(NamedTuple):
    field: str
    layer: int
    rows: Float[np.ndarray, "#positions hidden"]  # The rows are a view of what the user sent.
    positions: Int[np.ndarray, " positions"] | None
    start: int | str
    scale: float
    mode: str
    matches_norm: bool

    @property
    def row_count(self) -> int:
        return len(self.rows) if self.positions is None else len(self.positions)

    @property
    def is_lasting(self) -> bool:
        return self.positions is None and len(self.rows) == 1


class SteeringOption:
    """Holds `steering` once it has been checked against the model, for all prompts with the same `SamplingParams`."""

    def __init__(self, given: Sequence[Mapping[str, Any]], limits: Limits) -> None:
        self._limits = limits
        self._entries = []
        count = 0
        for index, entry in enumerate(given):
            self._entries.append(_read_entry(entry, f"{PARAM}[{index}]", limits))
            count += self._entries[-1].row_count
            if count > limits.steering_rows:
                message = f"{PARAM} has {count} rows or more; max_steering_rows is {limits.steering_rows}."
                raise InputError(message, PARAM)
        self.nbytes = count * limits.hidden_size * limits.activation_dtype.itemsize
        self._for_any_prompt: Steering | None = None

    def for_prompt(self, length: int, reach: int) -> Steering:
        """Returns the steering of a prompt of this length.

        A position may be any below `reach`, and a negative one counts from the prompt's end.
        """
        if self._for_any_prompt:
            return self._for_any_prompt
        with np.errstate(all="ignore"):
            steering = in_lanes([self._placed(entry, length, reach) for entry in self._entries], self._limits)
        if not (np.isfinite(steering.rows).all() and np.isfinite(steering.factors).all()):
            raise InputError(f"{PARAM} has NaN, infinity or a value too large for {steering.rows.dtype.name}.", PARAM)
        if all(entry.is_lasting and entry.start == 0 for entry in self._entries):
            self._for_any_prompt = steering
        return steering

    def _placed(self, entry: _Entry, length: int, reach: int) -> PlacedRows:
        if entry.is_lasting:
            positions = np.array([_start_of(entry, length, self._limits.max_model_len)])
        else:
            positions = _positions_of(entry, length, reach)
        rows, factors = _rows_and_factors(entry, self._limits.activation_dtype)
        is_plain = entry.mode == "add" and not entry.matches_norm
        return PlacedRows(entry.field, entry.layer, rows, factors, positions, entry.is_lasting, is_plain)


def _read_entry(given: Mapping[str, Any], field: str, limits: Limits) -> _Entry:
    layer = int(given["layer"])
    count = limits.layers + 1  # The final norm counts as a layer.
    if not -count <= layer < count:
        raise InputError(f"{field}.layer is {layer}; expected 0 to {limits.layers}.", PARAM)

    rows = to_array(given["rows"], f"{field}.rows")
    width = limits.hidden_size
    is_numbers = is_float(rows.dtype) or (isinstance(given["rows"], list) and rows.dtype.kind in "iu")
    if rows.ndim == 3 and len(rows) == 1:
        rows = rows[0]
    if not is_numbers or rows.ndim not in (1, 2) or rows.shape[-1] != width or not rows.size:
        message = f"{field}.rows is {rows.dtype.name} of {rows.shape}; expected floats of ({width},) or (N, {width})."
        raise InputError(message, PARAM)
    rows = np.atleast_2d(rows)

    positions = None
    if "positions" in given:
        positions = to_array(given["positions"], f"{field}.positions")
        if positions.ndim != 1 or not positions.size or positions.dtype.kind not in "iu":
            raise InputError(f"{field}.positions must be a flat list of at least one integer.", PARAM)
        if len(rows) not in (1, len(positions)):
            raise InputError(f"{field} has {len(rows)} rows for {len(positions)} positions.", PARAM)
    if "start" in given and (positions is not None or len(rows) > 1):
        raise InputError(f"{field}.start is only for a single row without positions.", PARAM)
    return _Entry(
        field,
        layer % count,
        rows,
        positions,
        start=given.get("start", 0),
        scale=float(given.get("scale", 1)),
        mode=given.get("mode", "add"),
        matches_norm=bool(given.get("norm_match")),
    )


def _rows_and_factors(
    entry: _Entry, dtype: np.dtype
) -> tuple[Float[np.ndarray, "rows hidden"], Float[np.ndarray, "rows 4"]]:
    """Expresses what an entry does to the state in the one form that the device has."""
    kept = float(entry.mode != "set")
    if entry.mode != "project" and not entry.matches_norm:
        return entry.scale * entry.rows.astype(np.float32), np.array([Factors(kept, added=1)], np.float32)

    rows = entry.rows.astype(np.float64)
    if not rows.any(axis=1).all():
        raise InputError(f"{entry.field} has a row of zeros, which has no direction.", PARAM)
    directions = (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(dtype).astype(np.float32)
    norms = np.linalg.norm(directions, axis=1).tolist()  # Rounding leaves them a little off 1.
    if entry.mode == "project":
        factors = [Factors(by_product=-entry.scale / np.square(norm)) for norm in norms]
    else:
        factors = [Factors(kept, by_norm=entry.scale / norm) for norm in norms]
    return directions, np.array(factors, np.float32)


def _start_of(entry: _Entry, length: int, context: int) -> int:
    if entry.start == "generated":
        return length
    start = int(entry.start)
    if not -length <= start < context:
        raise InputError(f"{entry.field}.start must be from {-length} to {context - 1} for this prompt.", PARAM)
    return start + length if start < 0 else start


def _positions_of(entry: _Entry, length: int, reach: int) -> Int[np.ndarray, " positions"]:
    if entry.positions is None:
        if len(entry.rows) != length:
            message = f"{entry.field} has {len(entry.rows)} rows for a prompt of {length}, and so needs positions."
            raise InputError(message, PARAM)
        return np.arange(length)
    if not -length <= int(entry.positions.min()) <= int(entry.positions.max()) < reach:
        raise InputError(f"{entry.field}.positions must be from {-length} to {reach - 1} for this prompt.", PARAM)
    positions = entry.positions.astype(np.int64)
    return np.where(positions < 0, positions + length, positions)
