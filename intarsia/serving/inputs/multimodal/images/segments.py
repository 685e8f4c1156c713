"""Makes a prompt's segments of the text, tokens and rows that a picture or a video has grown into."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Int

from intarsia.model.modalities.vision import ImageItem
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.request.prompt import Placement
from intarsia.serving.engine.request.spans.encoding import Encoding
from intarsia.serving.inputs.prompt.plan import Segment
from intarsia.serving.types.errors import InputError

VisualRows = Float[np.ndarray, "rows hidden"] | Encoding


def to_segments(
    items: Sequence[ImageItem],
    rows: VisualRows,
    place: Callable[[Int[np.ndarray, " some"]], Placement],
    limits: Limits,
    field: str,
) -> list[Segment | str]:
    """Leaves each text for the tokenizer. `place` says how the rows at some indices stand in the prompt."""
    planned: list[Segment | str] = []
    for item in items:
        if isinstance(item, str):
            planned.append(item)
        elif isinstance(item, int):
            planned.append(Segment(field, ids=np.array([item])))
        elif len(item):
            placement = place(item)
            own = rows_at(rows, item)
            _check_fits_engine(own, placement, limits, field)
            planned.append(Segment(field, rows=own, placement=placement))
    return planned


def rows_at(rows: VisualRows, indices: Int[np.ndarray, " some"]) -> VisualRows:
    """Picks rows by their rising indices, and copies none if those are one run."""
    if len(indices) == len(rows):
        return rows
    is_one_run = indices[-1] - indices[0] + 1 == len(indices)
    return rows[slice(indices[0], indices[-1] + 1) if is_one_run else indices]


def _check_fits_engine(rows: VisualRows, placement: Placement, limits: Limits, field: str) -> None:
    if placement.is_bidirectional and len(rows) > limits.token_budget:
        raise InputError(
            f"{field} has {len(rows)} rows that attend in both directions, and so must fit one step; "
            f"max_num_batched_tokens is {limits.token_budget}.",
            field,
        )
    if isinstance(rows, Encoding) and rows.stored_rows > limits.encoder_rows:
        raise InputError(
            f"{field} needs {rows.stored_rows} rows of the encoder cache, and encoder_cache_bytes gives it "
            f"{limits.encoder_rows}.",
            field,
        )
