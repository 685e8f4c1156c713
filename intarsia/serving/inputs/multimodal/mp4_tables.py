"""Refuses an MP4 file that lists more samples than it could hold.

FFmpeg makes an index of them as it opens the file, so a few bytes of header could take gigabytes.
"""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from intarsia.serving.thread_pools.sized import with_pauses
from intarsia.serving.types.errors import InputError

# Each of these tables can give a count without an entry for each. FFmpeg reads them wherever they are nested.
_COUNT = re.compile(rb"(?:stsz.{8}|trun.{4})(.{4})", re.DOTALL)
_COMPRESSED_HEADER = b"dcomzlib"
_SPARE_SAMPLES = 2**19  # A file that was cut off lists more than it has.
_MOST_HEADER_BYTES = 2**28
_MOST_BOXES = 2**21


def check_sample_count(file: BinaryIO, field: str) -> None:
    """Passes any file that is no MP4."""
    size = file.seek(0, io.SEEK_END)
    samples = 0
    for header in with_pauses(_headers(file, size, field)):
        if _COMPRESSED_HEADER in header:
            raise InputError(f"{field} has a compressed header, which is not supported; save it anew.", field)
        samples += sum(int.from_bytes(count[1]) for count in _COUNT.finditer(header))
        if samples > size + _SPARE_SAMPLES:
            raise InputError(f"{field} is damaged: it lists {samples} samples or more in {size} bytes.", field)


def _headers(file: BinaryIO, size: int, field: str) -> Iterator[bytes]:
    """Yields the content of each outermost box, but not of those that hold the samples themselves."""
    start = 0
    for _ in range(_MOST_BOXES):
        file.seek(start)
        head = file.read(16)
        length, kind = int.from_bytes(head[:4]), head[4:8]
        length = {0: size - start, 1: int.from_bytes(head[8:])}.get(length, length)
        if len(head) < 8 or length < 8:
            return
        length = min(length, size - start)
        is_header = kind.isalpha() and kind.islower() and kind != b"mdat"
        if is_header and length > _MOST_HEADER_BYTES:
            break
        file.seek(start)
        yield file.read(length) if is_header else b""
        start += length
    raise InputError(f"{field} has more headers than any recording needs.", field)
