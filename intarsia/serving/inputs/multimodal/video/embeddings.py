"""Reads the embeddings of videos, with the grids, places and times that come beside them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from intarsia.formats.types import is_float
from intarsia.model.modalities.video import Video, VideoLayout
from intarsia.model.modalities.vision import Grid
from intarsia.serving.inputs.multimodal.images.inputs import as_grid, read_triples
from intarsia.serving.inputs.multimodal.images.processor import as_input_error
from intarsia.serving.inputs.multimodal.video.frames import check_times
from intarsia.serving.inputs.tensors.conversion import to_array
from intarsia.serving.types.errors import InputError

# The scores are accepted, and only the user reads them.
_KEYS = (
    "video_embeds",
    "video_grid_thw",
    "video_positions",
    "timestamps",
    "second_per_grid_ts",
    "video_duration",
    "video_scores",
)
_MOST_ROWS = 2**22  # A few bytes can declare any shape.


class Embeddings(NamedTuple):
    rows: Float[np.ndarray, "rows hidden"]
    layout: VideoLayout


def read_embeddings(given: Mapping[str, Any], video: Video, field: str) -> list[Embeddings]:
    """Returns the videos in a dict. As in vLLM, whole ones may lie end to end, with a grid for each."""
    if given.get("video_embeds") is None or set(given) - set(_KEYS):
        raise InputError(f"{field} must have the key video_embeds, and may have {', '.join(_KEYS[1:-1])}.", field)
    array = _read_rows(given["video_embeds"], video, field)
    grids = _read_grids(given, array, video, field)
    rows = array.reshape(-1, video.row_width)
    positions = _read_positions(given, grids, len(rows), video, field)

    count = len(grids)
    timestamps = _read_timestamps(given.get("timestamps"), grids, field)
    durations = _one_for_each(given, "video_duration", count, field)
    steps = _one_for_each(given, "second_per_grid_ts", count, field)
    for grid, step in zip(grids, steps, strict=True):
        check_times(np.arange(grid[0]) * (step or 0), grid[0], f"The times from {field}.second_per_grid_ts", field)
    layouts = map(VideoLayout, grids, positions, timestamps, durations, steps)
    ends = np.cumsum([len(own) for own in positions])
    return list(map(Embeddings, np.split(rows, ends[:-1]), layouts))


def _read_rows(given: Any, video: Video, field: str) -> np.ndarray:
    array = to_array(given, field)
    width = video.row_width
    has_shape = array.ndim in (2, 3) and array.shape[-1] == width and 0 < array.size <= _MOST_ROWS * width
    if not has_shape or not is_float(array.dtype):
        raise InputError(
            f"{field} is {array.dtype.name} of the shape {array.shape}; expected floats of the shape (N, {width}) or "
            f"(frames, N, {width}), from after the projector, with at least one row.",
            field,
        )
    return array


def _read_grids(given: Mapping[str, Any], array: np.ndarray, video: Video, field: str) -> list[Grid]:
    triples = read_triples(given.get("video_grid_thw"), f"{field}.video_grid_thw")
    if triples is None:
        if array.ndim == 2 or given.get("video_positions") is not None:
            raise InputError(f"{field} needs video_grid_thw, which says what frame each row belongs to.", field)
        with as_input_error(field):
            return [video.grid_of_embeddings(*array.shape[:2])]
    if triples.min() < 1 or (triples[:, 1:] % video.merge).any():
        raise InputError(
            f"{field}.video_grid_thw must be frames, height and width, the last two in multiples of {video.merge}.",
            field,
        )
    return list(map(as_grid, triples))


def _read_positions(
    given: Mapping[str, Any], grids: list[Grid], rows: int, video: Video, field: str
) -> list[Int[np.ndarray, "rows 3"]]:
    positions = read_triples(given.get("video_positions"), f"{field}.video_positions")
    if positions is None:
        whole = sum(math.prod(video.rows_shape(grid)) for grid in grids)
        if rows != whole:
            raise InputError(
                f"{field} has {rows} rows where its grid has {whole}; a selection needs video_positions.", field
            )
        return [video.whole_positions(grid) for grid in grids]
    if len(grids) > 1 or len(positions) != rows:
        raise InputError(f"{field}.video_positions must be of one video, with an entry for each row.", field)
    bounds = video.rows_shape(grids[0])
    if (positions < 0).any() or (positions >= bounds).any():
        raise InputError(f"{field} has video_positions outside its grid; expected from 0 to below {bounds}.", field)
    return [positions]


def _read_timestamps(given: Any, grids: list[Grid], field: str) -> list[Float[np.ndarray, " frames"] | None]:
    if given is None:
        return [None] * len(grids)
    subject = f"{field}.timestamps"
    counts = [grid[0] for grid in grids]
    is_by_video = len(grids) > 1 and isinstance(given, list | tuple) and len(given) == len(grids)
    seconds = np.concatenate([_read_seconds(own, subject) for own in (given if is_by_video else [given])])
    by_video = np.split(seconds, np.cumsum(counts[:-1], dtype=int))
    return [check_times(own, count, subject, field) for own, count in zip(by_video, counts, strict=True)]


def _one_for_each(given: Mapping[str, Any], key: str, count: int, field: str) -> list[float | None]:
    if given.get(key) is None:
        return [None] * count
    subject = f"{field}.{key}"
    seconds = _read_seconds(given[key], subject)
    if len(seconds) != count:
        raise InputError(f"{subject} must have one entry for each of {count} videos, got {len(seconds)}.", field)
    check_times(np.sort(seconds), count, subject, field)
    return seconds.tolist()


def _read_seconds(given: Any, field: str) -> Float[np.ndarray, " n"]:
    array = to_array(given, field)
    if not (is_float(array.dtype) or array.dtype.kind in "iu") or array.size > _MOST_ROWS:
        raise InputError(f"{field} is {array.dtype.name} of the shape {array.shape}; expected seconds.", field)
    return array.astype(np.float64).ravel()
