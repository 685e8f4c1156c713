"""A prompt whose sizes are known and whose rows have not been copied yet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from intarsia.serving.encoding import Encoding
from intarsia.serving.errors import InputError
from intarsia.serving.prompt import Placement, Prompt, Span


@dataclass(frozen=True)
class Piece:
    """A stretch of a prompt. Its rows are a view of what the user sent, in any type and of any length."""

    field: str
    ids: Int[np.ndarray, " tokens"] | None = None
    rows: Float[np.ndarray, "tokens hidden"] | Encoding | None = None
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
                None if piece.ids is None else piece.ids[kept],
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
        return sum(rows.nbytes if isinstance(rows, Encoding) else rows.size * self.dtype.itemsize for rows in held)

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


def own_copy(rows: np.ndarray, dtype: np.dtype, field: str, position: int = 0) -> Float[np.ndarray, "tokens hidden"]:
    with np.errstate(all="ignore"):
        cast = rows.astype(dtype, order="C")
        finite = np.isfinite(cast).all(1)
    if not finite.all():
        raise InputError(
            f"{field} has NaN, infinity or a value too large for {cast.dtype.name}, first at position "
            f"{position + finite.argmin()} of the prompt; expected finite values.",
            field,
        )
    return cast


def _rotary_offsets(spans: list[Span], length: int) -> Int[np.ndarray, "tokens+1 3"] | None:
    offsets = None
    for span in spans:
        if (positions := span.placement.positions) is not None:
            offsets = np.zeros((length + 1, 3), np.int32) if offsets is None else offsets
            offsets[span.start : span.end] += positions - np.arange(len(positions))[:, None]
            offsets[span.end :] += span.placement.extent - len(positions)
    return offsets
