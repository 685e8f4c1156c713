"""Tells apart pictures, URLs and embeddings, and splits a batch of them into single ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from intarsia.formats.types import is_float
from intarsia.model.modalities.vision import Grid, Vision
from intarsia.serving.inputs.multimodal.images import pictures
from intarsia.serving.inputs.multimodal.images.rows import ImageRows
from intarsia.serving.inputs.multimodal.urls import Url
from intarsia.serving.inputs.tensors.conversion import to_array
from intarsia.serving.inputs.tensors.files import is_tensor_file
from intarsia.serving.types.errors import InputError

# The scores are accepted, and only the user reads them.
_KEYS = ("image_embeds", "image_grid_thw", "image_positions", "image_scores")
_LARGEST_GRID = 2**15
_MAX_IMAGES_IN_BATCH = 2**16
_MAX_TRIPLE_VALUES = 2**22


@dataclass(frozen=True)
class Embeddings:
    rows: Float[np.ndarray, "rows hidden"]
    grid: Grid | None = None
    positions: Int[np.ndarray, "rows 3"] | None = None


# None stands for an image that was sent earlier under a uuid.
SingleImage = Image.Image | Url | Embeddings | None


def split_images(given: Any, vision: Vision, field: str) -> list[SingleImage]:
    """Returns the single images in one image, a batch in one array or dict, or a list of either."""
    if not isinstance(given, list | tuple):
        return _split_item(given, vision, field)
    images = []
    for index, item in enumerate(given):
        images += _split_item(item, vision, f"{field}[{index}]")
    return images


def _split_item(given: Any, vision: Vision, field: str) -> list[SingleImage]:
    if given is None or isinstance(given, Image.Image | Url | Embeddings):
        return [given]
    if isinstance(given, ImageRows):
        given = given.to_dict()
    if isinstance(given, Mapping):
        return list(_from_dict(given, vision, field))
    if isinstance(given, str) or hasattr(given, "__fspath__"):
        raise InputError(f"{field} is a {type(given).__name__}; open a file with PIL.Image.open first.", field)
    if isinstance(given, bytes | bytearray) and not is_tensor_file(bytes(given[:16])):
        return [pictures.from_file(bytes(given), field)]
    array = to_array(given, field)
    if array.ndim == 4:
        return [pictures.from_array(pixels, field) for pixels in array]
    if _is_pixels(array, vision.row_width, field):
        return [pictures.from_array(array, field)]
    return [Embeddings(rows) for rows in _batch_of_rows(array, vision, field)]


def _is_pixels(array: np.ndarray, row_width: int, field: str) -> bool:
    """Tells pixels from embeddings, even from ones of the wrong width, which deserve an error that says so."""
    if not is_float(array.dtype):
        return True
    if array.ndim not in (2, 3) or not 0 < array.size <= 4 * pictures.MAX_PIXELS:
        return False
    width = array.shape[-1]
    may_have_channels = array.ndim == 3 and width != row_width
    if may_have_channels and (width in pictures.CHANNEL_COUNTS or (len(array) == 3 and array.min() >= 0)):
        return True
    if not _could_be_planes(array):
        return False
    if width == row_width:
        raise InputError(
            f"{field} is floats from 0 to 255 of the shape {array.shape}, which could be pixels or embeddings. Give "
            "pixels as uint8 or as a PIL image, and embeddings as {'image_embeds': rows}.",
            field,
        )
    return True


def _could_be_planes(array: np.ndarray) -> bool:
    """Returns True for a grey or channels-first picture that shows something. A model's rows have both signs."""
    if array.ndim == 3 and len(array) not in pictures.CHANNEL_COUNTS:
        return False
    edges = array.shape[-2:]
    return max(edges) <= pictures.MAX_ASPECT * min(edges) and 0 <= array.min() < array.max() <= 255


def _batch_of_rows(array: np.ndarray, vision: Vision, field: str) -> Float[np.ndarray, "images rows hidden"]:
    width = vision.row_width
    deepstack = ", and then the deepstack's features," if width > vision.hidden_size else ","
    if array.ndim not in (2, 3) or array.shape[-1] != width or not array.size or not is_float(array.dtype):
        raise InputError(
            f"{field} is {array.dtype.name} of the shape {array.shape}; expected floats of the shape (N, {width}) or "
            f"(images, N, {width}), from after the projector{deepstack} with at least one row.",
            field,
        )
    if array.ndim == 3 and len(array) > _MAX_IMAGES_IN_BATCH:  # A few bytes can declare any shape.
        raise InputError(f"{field} holds {len(array)} images, more than any prompt can.", field)
    return array if array.ndim == 3 else array[None]


def _from_dict(given: Mapping[str, Any], vision: Vision, field: str) -> list[Embeddings]:
    if given.get("image_embeds") is None or set(given) - set(_KEYS):
        raise InputError(
            f"{field} must have the key image_embeds, and may have image_grid_thw and image_positions.", field
        )
    embeds = to_array(given["image_embeds"], field)
    batch = list(_batch_of_rows(embeds, vision, field))
    grids = read_triples(given.get("image_grid_thw"), f"{field}.image_grid_thw")
    positions = read_triples(given.get("image_positions"), f"{field}.image_positions")
    if grids is None:
        if positions is not None:
            raise InputError(f"{field} has image_positions, which need image_grid_thw.", field)
        return [Embeddings(rows) for rows in batch]
    if (grids[:, 0] != 1).any() or grids.min() < 0:
        raise InputError(f"{field}.image_grid_thw must be (1, height, width); a video has video_grid_thw.", field)
    if len(batch) == 1 and len(grids) > 1 and positions is None:
        batch = _split_by_grids(batch[0], grids, vision, field)
    positions_fit = positions is None or (len(batch) == 1 and len(positions) == len(batch[0]))
    if len(batch) != len(grids) or not positions_fit:
        raise InputError(
            f"{field} needs one grid for each image, and image_positions one image and one each row.", field
        )
    return [Embeddings(rows, as_grid(grid), positions) for rows, grid in zip(batch, grids, strict=True)]


def _split_by_grids(
    rows: Float[np.ndarray, "rows hidden"], grids: Int[np.ndarray, "images 3"], vision: Vision, field: str
) -> list[Float[np.ndarray, "_ hidden"]]:
    """Splits the rows of several images that were sent end to end."""
    counts = [vision.rows_in(as_grid(grid)) for grid in grids]
    if not all(counts) or sum(counts) != len(rows):
        raise InputError(f"{field} has rows that its grids do not divide; send a list of one dict per image.", field)
    return np.split(rows, np.cumsum(counts[:-1]))


def as_grid(values: np.ndarray) -> Grid:
    return int(values[0]), int(values[1]), int(values[2])


def read_triples(given: Any, field: str) -> Int[np.ndarray, "n 3"] | None:
    if given is None:
        return None
    array = to_array(given, field)
    is_in_threes = array.size % 3 == 0 and array.shape[1:] in ((), (3,))
    if array.dtype.kind not in "iu" or not is_in_threes or not 0 < array.size <= _MAX_TRIPLE_VALUES:
        raise InputError(
            f"{field} is {array.dtype.name} of the shape {array.shape}; expected integers in threes.", field
        )
    if not -1 <= array.min() <= array.max() <= _LARGEST_GRID:
        raise InputError(f"{field} has values outside -1 to {_LARGEST_GRID}.", field)
    return array.reshape(-1, 3).astype(np.int32)
