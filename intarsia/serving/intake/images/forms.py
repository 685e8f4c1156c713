"""Tells apart the forms in which images come, and splits a batch of them into single ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from intarsia.formats.types import is_float
from intarsia.model.towers.vision import Grid, Vision
from intarsia.serving.errors import InputError
from intarsia.serving.intake.images import pictures
from intarsia.serving.intake.images.rows import ImageRows
from intarsia.serving.intake.tensors import to_array

_KEYS = ("image_embeds", "image_grid_thw", "image_positions")
_LARGEST_GRID = 2**15


@dataclass(frozen=True)
class Url:
    url: str


@dataclass(frozen=True)
class Embeddings:
    rows: Float[np.ndarray, "rows hidden"]
    grid: Grid | None = None
    positions: Int[np.ndarray, "rows 3"] | None = None


# None stands for an image that was sent earlier under a uuid.
Single = Image.Image | Url | Embeddings | None


def split(given: Any, vision: Vision, field: str) -> list[Single]:
    items = given if isinstance(given, list | tuple) else [given]
    return [
        one
        for at, item in enumerate(items)
        for one in _split(item, vision, f"{field}[{at}]" if items is given else field)
    ]


def _split(given: Any, vision: Vision, field: str) -> list[Single]:
    if given is None or isinstance(given, Image.Image | Url | Embeddings):
        return [given]
    if isinstance(given, ImageRows | Mapping):
        return list(_from_dict(given.to_dict() if isinstance(given, ImageRows) else given, vision, field))
    if isinstance(given, str) or hasattr(given, "__fspath__"):
        raise InputError(f"{field} is a {type(given).__name__}; open a file with PIL.Image.open first.", field)
    array = to_array(given, field)
    if array.ndim == 4:
        return [pictures.from_array(pixels, field) for pixels in array]
    if not is_float(array.dtype) or (array.shape[-1:] != (vision.hidden_size,) and _may_be_pixels(array)):
        return [pictures.from_array(array, field)]
    return [Embeddings(rows) for rows in _batch_of_rows(array, vision, field)]


def _may_be_pixels(array: np.ndarray) -> bool:
    has_channels = array.ndim == 3 and (array.shape[2] in (1, 3, 4) or array.shape[0] == 3)
    return has_channels and 0 < array.size <= 4 * pictures.MAX_PIXELS and (array.shape[2] <= 4 or array.min() >= 0)


def _batch_of_rows(array: np.ndarray, vision: Vision, field: str) -> Float[np.ndarray, "images rows hidden"]:
    width = vision.hidden_size
    if array.ndim not in (2, 3) or array.shape[-1] != width or not array.size or not is_float(array.dtype):
        raise InputError(
            f"{field} is {array.dtype.name} of the shape {array.shape}; expected floats of the shape (N, {width}) or "
            f"(images, N, {width}), from after the projector, with at least one row.",
            field,
        )
    if array.ndim == 3 and len(array) > 2**16:  # a few bytes can declare any shape
        raise InputError(f"{field} holds {len(array)} images, more than any prompt can.", field)
    return array if array.ndim == 3 else array[None]


def _from_dict(given: Mapping[str, Any], vision: Vision, field: str) -> list[Embeddings]:
    if given.get("image_embeds") is None or set(given) - set(_KEYS):
        raise InputError(f"{field} must have the key {_KEYS[0]}, and may have {_KEYS[1]} and {_KEYS[2]}.", field)
    batch = list(_batch_of_rows(to_array(given["image_embeds"], field), vision, field))
    grids, positions = (_triples(given.get(key), f"{field}.{key}") for key in _KEYS[1:])
    if grids is None:
        if positions is not None:
            raise InputError(f"{field} has image_positions, which need image_grid_thw.", field)
        return [Embeddings(rows) for rows in batch]
    if (grids[:, 0] != 1).any() or grids.min() < 0:
        raise InputError(f"{field}.image_grid_thw must be (1, height, width); video is not supported.", field)
    if len(batch) == 1 < len(grids) and positions is None:  # the images' rows end to end
        counts = [vision.rows_in(_grid(grid)) for grid in grids]
        if not all(counts) or sum(counts) != len(batch[0]):
            raise InputError(
                f"{field} has rows that its grids do not divide; send a list of one dict per image.", field
            )
        batch = np.split(batch[0], np.cumsum(counts[:-1]))
    if len(batch) != len(grids) or (positions is not None and [len(positions)] != list(map(len, batch))):
        raise InputError(
            f"{field} needs one grid for each image, and image_positions one image and one each row.", field
        )
    return [Embeddings(rows, _grid(grid), positions) for rows, grid in zip(batch, grids, strict=True)]


def _grid(values: np.ndarray) -> Grid:
    return int(values[0]), int(values[1]), int(values[2])


def _triples(given: Any, field: str) -> Int[np.ndarray, "n 3"] | None:
    if given is None:
        return None
    array = to_array(given, field)
    if (
        array.dtype.kind not in "iu"
        or not 0 < array.size <= 2**22
        or array.size % 3
        or array.shape[1:] not in ((), (3,))
    ):
        raise InputError(
            f"{field} is {array.dtype.name} of the shape {array.shape}; expected integers in threes.", field
        )
    if not -1 <= array.min() <= array.max() <= _LARGEST_GRID:
        raise InputError(f"{field} has values outside -1 to {_LARGEST_GRID}.", field)
    return array.reshape(-1, 3).astype(np.int32)
