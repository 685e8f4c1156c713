"""Picks the rows that `video_pruning_rate` keeps: the first frame's, and those that differ most from the frame before.

The rule is that of Efficient Video Sampling (arXiv 2510.14624), as vLLM has it.
"""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

from intarsia.model.modalities.video import Indices

_LEAST_NORM = 1e-8


def cosine_distance(
    rows: Float[np.ndarray, "rows width"], others: Float[np.ndarray, "rows width"]
) -> Float[np.ndarray, " rows"]:
    rows, others = rows.astype(np.float32), others.astype(np.float32)
    norms = np.linalg.norm(rows, axis=1) * np.linalg.norm(others, axis=1)
    return 1 - (rows * others).sum(1) / np.maximum(norms, _LEAST_NORM)


def kept_rows(frames: Iterable[Float[np.ndarray, "rows width"]], rate: float) -> Indices:
    """Returns the indices of the rows to keep, in order. It holds the rows of only two frames at a time."""
    changes = []
    previous = None
    for rows in frames:
        changes.append(np.full(len(rows), np.inf) if previous is None else cosine_distance(rows, previous))
        previous = rows
    change = np.concatenate(changes)
    count = max(int(len(change) * (1 - rate)), len(changes[0]))
    return np.sort(np.argsort(-change, kind="stable")[:count])
