"""The two files of a batch. A result's id comes from its line's content, which is how a run resumes."""

import fcntl
import hashlib
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_json

from intarsia.server.body import GZIP_START

_FORMAT = "batch1"  # leads every id; a change to how ids are made needs a new one
_RESULT = re.compile(rb'\{"id":"(batch1-[0-9a-f]{32}-\d+)"')


class Line(NamedTuple):
    number: int
    id: str
    content: bytes


def read_lines(path: Path) -> Iterator[Line]:
    """All but the blank ones. Bytes that are no text are passed on, to fail as that line's JSON."""
    seen: Counter[bytes] = Counter()
    with path.open("rb") as raw:
        if raw.peek(2).startswith(GZIP_START):
            raise ValueError(f"{path} is compressed with gzip; unpack it, or pipe it in through zcat.")
        encoding = json.detect_encoding(raw.peek(4)[:4])
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        for number, text in enumerate(io.TextIOWrapper(raw, encoding, errors), 1):
            if content := text.strip().strip("\ufeff\x1a").encode(errors=errors):
                digest = hashlib.sha256(content).digest()[:16]
                seen[digest] += 1
                yield Line(number, f"{_FORMAT}-{digest.hex()}-{seen[digest]}", content)


class Results:
    """Appends whole lines. `done` has the ids that the file already holds."""

    def __init__(self, path: Path) -> None:
        self.done: set[str] = set()
        self._file = path.open("ab", buffering=0)
        self._failure: OSError | None = None
        try:
            if path.is_file():
                self._resume(path)
        except BaseException:
            self.close()
            raise

    def write(self, result: dict[str, Any]) -> None:
        """After one failure it writes no more, so that only the last line can be half."""
        rest = memoryview(to_json(result) + b"\n")
        try:
            while rest and not self._failure:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self._failure = error
        if self._failure:
            raise OSError(f"{self._file.name} cannot be written: {self._failure.strerror}.")

    def close(self) -> None:
        self._file.close()

    def _resume(self, path: Path) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"Another run is writing to {path}.") from None
        whole = 0
        with path.open("rb") as file:
            for line in file:
                found, opening = _RESULT.match(line), b'{"id":"' + _FORMAT.encode()
                is_torn = not line.endswith(b"\n") and (line.startswith(opening) or opening.startswith(line))
                if not (found or is_torn or line.isspace()):
                    raise ValueError(f"{path} holds something other than results of run-batch; choose another file.")
                if not is_torn:
                    whole += len(line)
                    self.done.update([found[1].decode()] if found else [])
        self._file.truncate(whole)  # a kill may have left half a line
