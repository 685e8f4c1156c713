"""Pictures as people have them, made upright 8-bit RGB."""

import io
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import numpy as np
from PIL import ExifTags, Image

from intarsia.serving.errors import InputError

MAX_BYTES = 2**28
MAX_PIXELS = 178_956_970  # vLLM's and Pillow's limit
# Processors that scale the short edge up would make a thin strip enormous.
MAX_ASPECT = 200
# Not all that Pillow reads: some of its formats start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_LARGE = 2**24
_one_per_core, _one_large = threading.BoundedSemaphore(os.cpu_count() or 1), threading.Lock()


@contextmanager
def turn_to_decode(picture: Image.Image) -> Iterator[None]:
    """A small file can become 18 bytes a pixel on its way to the tower, so few are worked on at once."""
    with _one_large if math.prod(picture.size) > _LARGE else nullcontext(), _one_per_core:
        yield


def from_file(data: bytes, field: str) -> Image.Image:
    """Reads only the header, so that the size is checked before any pixel is decoded."""
    check_bytes(len(data), field)
    Image.init()
    try:
        return Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError:
        raise InputError(f"{field} has more than {MAX_PIXELS} pixels.", field) from None
    except Exception:  # Pillow's readers raise nearly anything
        raise InputError(f"{field} is no picture; expected one of {', '.join(_FORMATS)}.", field) from None


def from_array(pixels: np.ndarray, field: str) -> Image.Image:
    """Grey, RGB or RGBA, with the channels first or last: integers, or floats from 0 to 1 or to 255."""
    shape = pixels.shape
    if pixels.ndim == 3 and shape[2] not in (1, 3, 4):
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.shape[2:] not in ((), (1,), (3,), (4,)) or pixels.ndim < 2 or pixels.dtype.kind in "cOSU":
        raise InputError(f"{field} is {pixels.dtype.name} of the shape {shape}; expected (height, width, 3).", field)
    _check_size(pixels.shape[:2], field)
    if pixels.dtype != np.uint8:
        values = pixels.astype(np.float32)
        is_fraction = pixels.dtype.kind not in "iu" and values.max() <= 1
        white = 1 if is_fraction else 65535 if pixels.dtype.itemsize == 2 and pixels.dtype.kind == "u" else 255
        if not 0 <= values.min() <= values.max() <= white:
            raise InputError(f"{field} has pixels outside 0 to {white}; send them before normalising.", field)
        pixels = np.round(values * (255 / white)).astype(np.uint8)
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels)


def to_rgb(picture: Image.Image, field: str) -> Image.Image:
    """An animation gives its current frame, and what is transparent becomes white."""
    _check_size(picture.size, field)
    try:
        picture.load()
    except Exception as error:
        raise InputError(f"{field} is a damaged picture ({type(error).__name__}).", field) from None
    turn = None
    with suppress(Exception):  # sloppy metadata is no reason to refuse the pixels
        turn = _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    picture = picture if turn is None else picture.transpose(Image.Transpose[turn])
    if picture.mode.startswith(("I", "F")):  # Pillow would clip these to 255
        values = np.asarray(picture)
        is_wide = picture.mode == "I" and 255 < values.max() < 2**16 and values.min() >= 0
        picture = from_array(values.astype(np.uint16) if is_wide else values, field)
    try:
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB")
    except ValueError:
        raise InputError(f"{field} has the colour mode {picture.mode}, which cannot be made RGB.", field) from None


def check_bytes(size: int, field: str) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{field} is larger than {MAX_BYTES} bytes.", field)


def _check_size(size: tuple[int, ...], field: str) -> None:
    if not 0 < math.prod(size) <= MAX_PIXELS or max(size) > MAX_ASPECT * min(size):
        raise InputError(
            f"{field} is {size[0]} by {size[1]} pixels; expected at most {MAX_PIXELS} in all, and no edge over "
            f"{MAX_ASPECT} times the other.",
            field,
        )
