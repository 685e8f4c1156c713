"""The input and output files of a batch. A result's id is a hash of its input line, which is how a run resumes."""

import fcntl
import hashlib
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from intarsia.server.json_parser import GZIP_MAGIC
from intarsia.server.json_writer import small_json

_ID_PREFIX = "batch1"  # a change to how ids are made needs a new prefix
_RESULT_START = b'{"id":"' + _ID_PREFIX.encode()
_RESULT_ID = re.compile(rb'\{"id":"(batch1-[0-9a-f]{32}-\d+)"')
_FILE_MARKS = "\ufeff\x1a"  # the byte order mark, and DOS's end-of-file mark


class Line(NamedTuple):
    number: int
    id: str
    content: bytes


def read_lines(path: Path) -> Iterator[Line]:
    """Yields the lines that are not blank. Invalid bytes are passed on, so that only their own line fails."""
    occurrences: Counter[bytes] = Counter()  # equal lines still need different ids
    with path.open("rb") as raw:
        if raw.peek(2).startswith(GZIP_MAGIC):
            raise ValueError(f"{path} is compressed with gzip; unpack it, or pipe it in through zcat.")
        encoding = json.detect_encoding(raw.peek(4)[:4])
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        for number, text in enumerate(io.TextIOWrapper(raw, encoding, errors), start=1):
            content = text.strip().strip(_FILE_MARKS).encode(errors=errors)
            if not content:
                continue
            digest = hashlib.sha256(content).digest()[:16]
            occurrences[digest] += 1
            yield Line(number, f"{_ID_PREFIX}-{digest.hex()}-{occurrences[digest]}", content)


class Results:
    """The output file, to which whole lines are appended. `done` has the ids that it held when it was opened."""

    def __init__(self, path: Path) -> None:
        self.done: set[str] = set()
        self._file = path.open("ab", buffering=0)
        self._failure: OSError | None = None
        try:
            if path.is_file():  # not a pipe or a device
                self._lock(path)
                self._resume(path)
        except BaseException:
            self.close()
            raise

    def write(self, result: dict[str, Any]) -> None:
        """After one failure nothing more is written, so that only the file's last line can be incomplete."""
        unwritten = memoryview(small_json(result) + b"\n")
        try:
            while unwritten and not self._failure:
                count = self._file.write(unwritten)
                unwritten = unwritten[count:]
        except OSError as error:
            self._failure = error
        if self._failure:
            raise OSError(f"{self._file.name} cannot be written: {self._failure.strerror}.")

    def close(self) -> None:
        self._file.close()

    def _lock(self, path: Path) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"Another run is writing to {path}.") from None

    def _resume(self, path: Path) -> None:
        """Collects the ids of earlier results, and removes the incomplete line that a killed run may have left."""
        complete_bytes = 0
        with path.open("rb") as file:
            for line in file:
                if _is_incomplete_result(line):
                    continue
                if match := _RESULT_ID.match(line):
                    self.done.add(match[1].decode())
                elif not line.isspace():
                    raise ValueError(f"{path} holds something other than results of run-batch; choose another file.")
                complete_bytes += len(line)
        self._file.truncate(complete_bytes)


def _is_incomplete_result(line: bytes) -> bool:
    if line.endswith(b"\n"):
        return False
    return line.startswith(_RESULT_START) or _RESULT_START.startswith(line)
