"""Reads the rows that a user sent in two steps: first a view with a checked shape, and later a checked copy."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from intarsia.formats.types import is_float
from intarsia.serving.inputs.tensors.conversion import to_array
from intarsia.serving.thread_pools.shares import in_shares
from intarsia.serving.types.errors import InputError

_CHECKED_BYTES_AT_ONCE = 2**19  # This much stays in the CPU's cache.


def read_rows(given: Any, width: int, field: str) -> Float[np.ndarray, "tokens hidden"]:
    """Checks that the input is rows of this width, and returns a view of them, of any float type and length."""
    rows = to_array(given, field)
    if not is_float(rows.dtype):
        raise InputError(f"{field} has the element type {rows.dtype.name}; expected floats.", field)
    if rows.shape == (width,):
        return rows[None]
    if rows.ndim == 3 and len(rows) > 1 and rows.shape[-1] == width:
        raise InputError(
            f"{field} has the shape {rows.shape}, which is a batch; expected (T, {width}). "
            "Give each of its prompts by itself, without padding.",
            field,
        )
    is_batch_of_one = rows.ndim == 3 and len(rows) == 1
    if not (rows.ndim == 2 or is_batch_of_one) or rows.shape[-1] != width:
        raise InputError(f"{field} has the shape {rows.shape}; expected (T, {width}) or (1, T, {width}).", field)
    if rows.size == 0:
        raise InputError(f"{field} has the shape {rows.shape}; expected at least one row.", field)
    return rows[0] if is_batch_of_one else rows


def own_copy(
    rows: Float[np.ndarray, "tokens hidden"], dtype: np.dtype, field: str, position: int = 0
) -> Float[np.ndarray, "tokens hidden"]:
    """Returns finite rows that nobody can change. `position` is that of the first row in the prompt."""
    stored = stored_dtype(rows, dtype)
    with np.errstate(all="ignore"):
        rows = rows.astype(stored, order="C", copy=not _can_keep_payload(rows))
    check_finite(rows, field, position)
    return rows


def check_finite(rows: Float[np.ndarray, "tokens width"], field: str, position: int = 0) -> None:
    is_finite = _finite_rows(rows)
    if not is_finite.all():
        raise InputError(
            f"{field} has NaN, infinity or a value too large for {rows.dtype.name}, first at position "
            f"{position + is_finite.argmin()} of the prompt; expected finite values.",
            field,
        )


def stored_dtype(rows: np.ndarray, activation_dtype: np.dtype) -> np.dtype:
    """Returns the type in which rows are kept.

    16-bit rows for a float32 model are kept as they are, and widened only by the step that uses them.
    """
    if activation_dtype == np.float32 and rows.dtype.itemsize == 2 and rows.dtype.isnative:
        return rows.dtype
    return activation_dtype


def stored_bytes(rows: np.ndarray, activation_dtype: np.dtype) -> int:
    """Returns the memory that `own_copy` of these rows will take."""
    return rows.size * stored_dtype(rows, activation_dtype).itemsize


def _can_keep_payload(rows: np.ndarray) -> bool:
    """Returns True if the rows are a view of immutable bytes and nearly fill them, so that a copy gains nothing."""
    owner: Any = rows
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, bytes):
        return False
    return 0.9 * len(owner) <= rows.nbytes <= len(owner) and rows.flags.aligned


def _finite_rows(rows: Float[np.ndarray, "tokens hidden"]) -> Bool[np.ndarray, " tokens"]:
    # `np.isfinite` is slow in 16 bits. Without its sign, a finite float's bits are less than those of infinity.
    bits = rows.view(f"u{rows.dtype.itemsize}")
    infinity = np.array(np.inf, rows.dtype).view(bits.dtype)
    without_sign = np.iinfo(bits.dtype).max >> 1
    rows_at_once = max(_CHECKED_BYTES_AT_ONCE // rows[0].nbytes, 1)

    def largest_magnitudes(starts: range) -> list[np.ndarray]:
        return [(bits[start : start + rows_at_once] & without_sign).max(axis=1) for start in starts]

    largest = in_shares(largest_magnitudes, range(0, len(rows), rows_at_once), rows.nbytes)
    return np.concatenate(largest) < infinity
