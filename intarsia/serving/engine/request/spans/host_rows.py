"""Rows that an encoder on the host has yet to make."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from intarsia.serving.types.errors import InputError

Rows = Float[np.ndarray, "rows hidden"]


@dataclass(eq=False)
class HostRows:
    """Stands for an array of rows. They are made only once someone asks, so a prefix hit spares the encoder."""

    key: bytes  # This identifies the encoder's input and its weights.
    count: int
    nbytes: int
    refusal: str  # If the encoder fails, the message begins with this.
    encode: Callable[[], Future[Rows]]
    wait_for: Callable[[Future[Rows]], None]  # It raises if the caller leaves, or if the engine stops.
    count_updates: Callable[[], int]  # It counts the updates of the encoder's weights.
    future: Future[Rows] | None = None
    updates: int = 0  # That count was this when the future was started.

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, which: slice) -> Rows:
        """Returns some of the rows, and waits for the encoder if it has not made them yet."""
        while not (future := self.start()).done():
            self.wait_for(future)
        if self.failure:
            raise InputError(self.failure)
        return future.result()[which]

    def start(self) -> Future[Rows]:
        """Asks the encoder for the rows, unless it has been asked since its last update. It does not wait."""
        updates = self.count_updates()
        if self.future is None or self.future.cancelled() or self.updates != updates:
            self.updates = updates
            self.future = self.encode()
        return self.future

    def cancel(self) -> None:
        """Spares the encoder rows that nobody waits for any more."""
        if self.future:
            self.future.cancel()

    @property
    def failure(self) -> str | None:
        if self.future is None or not self.future.done() or self.future.cancelled():
            return None
        if error := self.future.exception():
            return f"{self.refusal}{error}"
        if (count := len(self.future.result())) != self.count:
            return f"{self.refusal}it gives {count} rows, and earlier gave {self.count} for the same input"
        return None
