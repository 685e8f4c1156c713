"""A prompt whose sizes are known and whose rows have not been copied yet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from intarsia.formats.types import is_float
from intarsia.serving.engine.encoding import Encoding
from intarsia.serving.engine.latent import LatentRows
from intarsia.serving.engine.prompt import Placement, Prompt, Span
from intarsia.serving.errors import InputError
from intarsia.serving.intake.tensors import to_array
from intarsia.serving.threads import in_shares

_CHECKED_AT_ONCE = 2**19  # bytes, which stay in the processor's cache


@dataclass(frozen=True)
class Piece:
    """A stretch of a prompt. Its rows are a view of what the user sent, in any type and of any length."""

    field: str
    ids: Int[np.ndarray, " tokens"] | None = None
    rows: Float[np.ndarray, "tokens hidden"] | Encoding | LatentRows | None = None
    placement: Placement | None = None

    def __len__(self) -> int:
        return next(len(content) for content in (self.ids, self.rows) if content is not None)


def cut(pieces: Sequence[Piece], start: int, end: int) -> Iterator[Piece]:
    """What lies between these positions."""
    for piece in pieces:
        kept = slice(max(start, 0), min(end, len(piece)))
        if kept.stop - kept.start == len(piece) > 0:
            yield piece
        elif kept.start < kept.stop:
            if piece.placement:
                raise InputError(f"truncate_prompt_tokens would cut through {piece.field}.", "truncate_prompt_tokens")
            yield Piece(
                piece.field,
                None if piece.ids is None else piece.ids[kept].copy(),  # a view would hold all that was cut off
                None if piece.rows is None else piece.rows[kept],
            )
        start, end = start - len(piece), end - len(piece)


@dataclass(frozen=True)
class Draft:
    pieces: list[Piece]
    dtype: np.dtype
    text: str | None
    cache_salt: str | None

    @property
    def row_bytes(self) -> int:
        held = (piece.rows for piece in self.pieces if piece.rows is not None)
        return sum(
            rows.size * _held_type(rows, self.dtype).itemsize if isinstance(rows, np.ndarray) else rows.nbytes
            for rows in held
        )

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def with_latent_steps(self, count: int, hidden_size: int) -> "Draft":
        piece = Piece("latent_steps", rows=LatentRows(count, hidden_size, self.dtype))
        return replace(self, pieces=[*self.pieces, piece]) if count else self

    def ids(self) -> tuple[Int[np.ndarray, " tokens"], Bool[np.ndarray, " tokens"]]:
        """And whether each position has one of its own."""
        ids = [np.full(len(p), (p.placement or Placement()).shown_id) if p.ids is None else p.ids for p in self.pieces]
        has_id = np.repeat([piece.ids is not None for piece in self.pieces], list(map(len, self.pieces)))
        return np.concatenate(ids, dtype=np.int32, casting="unsafe"), has_id

    def build(self) -> Prompt:
        spans, start = [], 0
        for piece in self.pieces:
            placement = piece.placement or Placement()
            if isinstance(piece.rows, np.ndarray):
                spans.append(Span(start, own_copy(piece.rows, self.dtype, piece.field, start), placement))
            elif piece.rows is not None:
                spans.append(Span(start, piece.rows, placement))
            start += len(piece)
        return Prompt(*self.ids(), tuple(spans), self.text, self.cache_salt, _rotary_offsets(spans, start))


def read_rows(given: Any, width: int, field: str) -> Float[np.ndarray, "tokens hidden"]:
    rows = to_array(given, field)
    if not is_float(rows.dtype):
        raise InputError(f"{field} has the element type {rows.dtype.name}; expected floats.", field)
    if rows.shape[-1:] != (width,) or rows.ndim < 2 or rows.shape[:-2] not in ((), (1,)):
        raise InputError(f"{field} has the shape {rows.shape}; expected (T, {width}) or (1, T, {width}).", field)
    if rows.size == 0:
        raise InputError(f"{field} has the shape {rows.shape}; expected at least one row.", field)
    return rows[0] if rows.ndim == 3 else rows


def own_copy(rows: np.ndarray, dtype: np.dtype, field: str, position: int = 0) -> Float[np.ndarray, "tokens hidden"]:
    """Finite rows that nobody can change. A payload's are not copied, and 16-bit ones are widened only step by step."""
    held = _held_type(rows, dtype)
    with np.errstate(all="ignore"):
        rows = rows.astype(held, order="C", copy=not _fills_a_payload(rows))
    # By their bits, since NumPy's own test is slow in 16 bits.
    bits = rows.view(f"u{held.itemsize}")
    infinity, magnitude = np.array(np.inf, held).view(bits.dtype), np.iinfo(bits.dtype).max >> 1
    step = max(_CHECKED_AT_ONCE // rows[0].nbytes, 1)

    def largest(starts: range) -> list[np.ndarray]:
        return [(bits[start : start + step] & magnitude).max(1) for start in starts]

    if not (finite := np.concatenate(in_shares(largest, range(0, len(rows), step), rows.nbytes)) < infinity).all():
        raise InputError(
            f"{field} has NaN, infinity or a value too large for {held.name}, first at position "
            f"{position + finite.argmin()} of the prompt; expected finite values.",
            field,
        )
    return rows


def _held_type(rows: np.ndarray, dtype: np.dtype) -> np.dtype:
    return rows.dtype if dtype == np.float32 and rows.dtype.itemsize == 2 and rows.dtype.isnative else dtype


def _fills_a_payload(rows: np.ndarray) -> bool:
    owner: Any = rows
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(owner, bytes) and 0.9 * len(owner) <= rows.nbytes <= len(owner) and rows.flags.aligned


def _rotary_offsets(spans: list[Span], length: int) -> Int[np.ndarray, "tokens+1 3"] | None:
    offsets = None
    for span in spans:
        if (positions := span.placement.positions) is not None:
            offsets = np.zeros((length + 1, 3), np.int32) if offsets is None else offsets
            offsets[span.start : span.end] += positions - np.arange(len(positions))[:, None]
            offsets[span.end :] += span.placement.extent - len(positions)
    return offsets
