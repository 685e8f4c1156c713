"""Rows that an encoder on the host has yet to make."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from intarsia.serving.errors import InputError

Rows = Float[np.ndarray, "rows hidden"]


@dataclass(eq=False)
class HostRows:
    """Stands for an array of rows. They are made only once someone asks, so a prefix hit spares the encoder."""

    key: bytes  # a hash of the encoder's input
    _count: int
    nbytes: int
    _refusal: str  # how the message begins, if the encoder fails
    _start: Callable[[], Future[Rows]]
    _current_version: Callable[[], int]  # of the encoder's weights
    _future: Future[Rows] | None = None
    _version: int = 0  # when the future was started

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, which: slice) -> Rows:
        """Waits for the encoder."""
        self.start().exception()
        if self.failure:
            raise InputError(self.failure)
        return self.start().result()[which]

    def start(self) -> Future[Rows]:
        """Returns at once."""
        version = self._current_version()
        if self._future is None or self._version != version:
            self._version = version
            self._future = self._start()
        return self._future

    @property
    def failure(self) -> str | None:
        if self._future is None or not self._future.done():
            return None
        if error := self._future.exception():
            return f"{self._refusal}{error}"
        if (count := len(self._future.result())) != self._count:
            return f"{self._refusal}it gives {count} rows, and earlier gave {self._count} for the same input"
        return None
