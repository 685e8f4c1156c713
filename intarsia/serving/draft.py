"""A prompt whose sizes are known and whose rows have not been copied yet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from intarsia.serving.errors import InputError
from intarsia.serving.prompt import Prompt, Span


@dataclass(frozen=True)
class Piece:
    """A stretch of a prompt. Its rows are a view of what the user sent, in any type and of any length."""

    field: str
    ids: Int[np.ndarray, " tokens"] | None = None
    rows: Float[np.ndarray, "tokens hidden"] | None = None

    def __len__(self) -> int:
        return next(len(content) for content in (self.ids, self.rows) if content is not None)


def cut(pieces: Sequence[Piece], start: int, end: int) -> Iterator[Piece]:
    """What lies between these positions."""
    for piece in pieces:
        if (first := max(start, 0)) < (last := min(end, len(piece))):
            yield Piece(piece.field, *(None if x is None else x[first:last] for x in (piece.ids, piece.rows)))
        start, end = start - len(piece), end - len(piece)


@dataclass(frozen=True)
class Draft:
    pieces: list[Piece]
    dtype: np.dtype
    text: str | None
    cache_salt: str | None

    @property
    def row_bytes(self) -> int:
        return sum(piece.rows.size for piece in self.pieces if piece.rows is not None) * self.dtype.itemsize

    def build(self) -> Prompt:
        length = sum(map(len, self.pieces))
        ids, has_id, spans, start = np.zeros(length, np.int32), np.zeros(length, bool), [], 0
        for piece in self.pieces:
            if piece.ids is not None:
                ids[start : start + len(piece)], has_id[start : start + len(piece)] = piece.ids, True
            if piece.rows is not None:
                spans.append(Span(start, self._own_copy(piece.rows, piece.field, start)))
            start += len(piece)
        return Prompt(ids, has_id, tuple(spans), self.text, self.cache_salt)

    def _own_copy(self, rows: np.ndarray, field: str, position: int) -> Float[np.ndarray, "tokens hidden"]:
        with np.errstate(all="ignore"):
            cast = rows.astype(self.dtype, order="C")
            finite = np.isfinite(cast).all(1)
        if not finite.all():
            raise InputError(
                f"{field} has NaN, infinity or a value too large for {cast.dtype.name}, first at position "
                f"{position + finite.argmin()} of the prompt; expected finite values.",
                field,
            )
        return cast
