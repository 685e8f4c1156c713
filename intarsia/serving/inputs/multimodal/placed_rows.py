"""Defines what the rows of an image and those of a video have in common, as users hold them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from intarsia.serving.types.display import brief_repr


@dataclass(frozen=True, eq=False, repr=False)
class PlacedRows:
    """Holds rows that each know their place on a grid."""

    rows: Float[np.ndarray, "rows hidden"]
    positions: Int[np.ndarray, "rows 3"]
    grid_thw: tuple[int, int, int]
    scores: Float[np.ndarray, " rows"] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return brief_repr(self, positions=None)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Float[np.ndarray, "rows hidden"]:
        return np.array(self.rows, dtype, copy=copy)

    def __getitem__(self, which: Any) -> Any:
        """Selects rows. An integer, or an index for each axis, gives plain numbers, which have no layout."""
        is_one_row = not isinstance(which, slice | tuple) and np.ndim(which) == 0
        if is_one_row or isinstance(which, tuple):
            return self.rows[which]
        return self.select(which)

    def select(self, which: Any) -> Self:
        """Keeps some of the rows, each with its position and score.

        Args:
            which: A slice, a boolean mask or a list of indices.

        Returns:
            The picked rows, each once and in their original order, with the same `grid_thw`.

        Raises:
            IndexError: If an index is out of range, or the mask has another length than the rows.
        """
        if not isinstance(which, slice):
            which = np.asarray(which)
            if not which.size:
                which = which.astype(np.intp)  # NumPy takes an empty list for floats.
        picked = np.unique(np.arange(len(self))[which])
        scores = None if self.scores is None else self.scores[picked]
        return replace(self, rows=self.rows[picked], positions=self.positions[picked], scores=scores)
