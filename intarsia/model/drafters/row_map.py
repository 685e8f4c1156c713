"""Fits the linear map that takes a target's rows into a drafter's embedding space."""

import numpy as np
from jaxtyping import Float

from intarsia.model.blocks.vocabulary import Embedding
from intarsia.model.loading.tensor_reader import ReadTensor

_TOKENS_PER_BLOCK = 1024
_TOKENS_PER_UNKNOWN = 12  # More would take longer, and change the map little.
_RIDGE = 1e-6  # This share of the mean variance keeps the equations solvable.


def fit_row_map(
    source: Embedding, read_source: ReadTensor, goal: Embedding, read_goal: ReadTensor
) -> Float[np.ndarray, "goal_width source_width"]:
    """Returns the matrix that best takes each token's row in one table to its row in the other, by least squares."""
    tokens = min(source.vocab_size, goal.vocab_size)
    stride = max(tokens // (_TOKENS_PER_UNKNOWN * source.hidden_size), 1) * _TOKENS_PER_BLOCK
    with_itself = np.zeros((source.hidden_size, source.hidden_size))
    with_goal = np.zeros((source.hidden_size, goal.hidden_size))
    for start in range(0, tokens, stride):
        block = slice(start, min(start + _TOKENS_PER_BLOCK, tokens))
        rows = _rows_of(source, read_source, block)
        with_itself += rows.T @ rows
        with_goal += rows.T @ _rows_of(goal, read_goal, block)
    with_itself[np.diag_indices_from(with_itself)] += _RIDGE * with_itself.diagonal().mean()
    return np.ascontiguousarray(np.linalg.solve(with_itself, with_goal).T, np.float32)


def _rows_of(table: Embedding, read: ReadTensor, tokens: slice) -> Float[np.ndarray, "tokens hidden"]:
    stored = read(table.tensor, (table.vocab_size, table.hidden_size), (tokens, slice(None)))
    return stored.astype(np.float32) * np.float32(table.scale)
