"""Resizes frames to the very bytes that torchvision gives, which transformers' video processors use.

Pillow has the same filters, but rounds their weights otherwise. That moves some pixels by a level or two, and a real
model's logprobs by more than we allow.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from intarsia.model.modalities.video import Size
from intarsia.serving.thread_pools.shares import in_shares

_WEIGHT_BITS = 15
_MOST_FRACTION_BITS = 22
_STRIP = 128  # Lines are filtered this many values at a time, which then stay in the processor's cache.


class _Filter(NamedTuple):
    reach: int
    weight_at: Callable[[np.ndarray], np.ndarray]  # It takes distances from 0 to below the reach.


def _cubic(x: np.ndarray) -> np.ndarray:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)


FILTERS: dict[int, _Filter] = {
    Image.Resampling.BILINEAR: _Filter(1, lambda x: 1 - x),
    Image.Resampling.BICUBIC: _Filter(2, _cubic),
    Image.Resampling.LANCZOS: _Filter(3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


def resize(frame: UInt8[np.ndarray, "h w 3"], size: Size, resample: int) -> UInt8[np.ndarray, "height width 3"]:
    """Resizes across and then down, with a rounding to bytes after each."""
    height = len(frame)
    by_column = frame.transpose(2, 0, 1).reshape(3 * height, -1).T
    by_line = _resize_lines(by_column, size[1], resample).reshape(-1, height).T
    return _resize_lines(by_line, size[0], resample).reshape(*size, 3)


def _resize_lines(lines: UInt8[np.ndarray, "before n"], after: int, resample: int) -> UInt8[np.ndarray, "after n"]:
    if len(lines) == after:
        return lines
    weights, fraction_bits = _weights(len(lines), after, resample)
    resized = np.empty((after, lines.shape[1]), np.uint8)

    def filter_strips(starts: range) -> list[None]:
        for start in starts:
            strip = slice(start, start + _STRIP)
            sums = weights @ lines[:, strip].astype(np.int32, order="C")
            sums += 1 << (fraction_bits - 1)
            sums >>= fraction_bits
            resized[:, strip] = sums.clip(0, 255, out=sums)
        return []

    in_shares(filter_strips, range(0, lines.shape[1], _STRIP), total_bytes=weights.nnz * lines.shape[1])
    return resized


@lru_cache(32)
def _weights(before: int, after: int, resample: int) -> tuple[Any, int]:
    """Returns the filter as a sparse matrix of 16-bit fixed-point weights, and the bits of their fractions."""
    from scipy.sparse import csr_array  # It is imported here, since that takes a start some time.

    reach, weight_at = FILTERS[resample]
    scale = before / after
    widening = max(scale, 1)  # A filter that shrinks a frame is widened, against aliasing.
    centres = (np.arange(after)[:, None] + 0.5) * scale
    sources = np.floor(centres - reach * widening).astype(int) + np.arange(int(2 * reach * widening) + 2)
    distances = np.abs(sources + 0.5 - centres) / widening
    is_reached = (distances < reach) & (sources >= 0) & (sources < before)
    weights = np.where(is_reached, weight_at(distances), 0)
    weights /= weights.sum(1, keepdims=True)

    largest = weights.max()
    bits = max(bits for bits in range(_MOST_FRACTION_BITS + 1) if int(largest * 2**bits + 0.5) < 2**_WEIGHT_BITS)
    fixed = (weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32)
    return csr_array((fixed[is_reached], (is_reached.nonzero()[0], sources[is_reached])), (after, before)), bits
