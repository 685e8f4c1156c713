"""Latent steps: after the prompt, the last hidden state is fed back as the next row, a given number of times.

They are the prompt's last span. The device feeds each from the slot's last hidden state, as a decode, so the engine
still runs ahead. The host keeps a copy of each row, to prefill from after a preemption.
"""

import numpy as np
from jaxtyping import Float


class LatentRows:
    """Stands for an array of rows that the model has yet to compute. A prompt's samples all share it."""

    def __init__(self, count: int, hidden_size: int, dtype: np.dtype) -> None:
        self.values = np.zeros((count, hidden_size), dtype)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, which: slice) -> Float[np.ndarray, "rows hidden"]:
        return self.values[which]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes


class LatentProgress:
    """How far one request has come through its prompt's latent steps."""

    def __init__(self, rows: LatentRows | None, prompt_length: int) -> None:
        self._rows = rows
        self._prompt_length = prompt_length
        self.pending = len(rows) if rows else 0  # the prompt's last rows, which the host has yet to see

    def record(self, position: int, last_hidden: Float[np.ndarray, " hidden"]) -> None:
        """Keeps the hidden state of the position before `position`, if that is the next latent row."""
        if self._rows is None or position != self._prompt_length - self.pending:
            return
        self._rows.values[-self.pending] = last_hidden
        self.pending -= 1
        if not self.pending:
            self.close()

    def close(self) -> None:
        """Lets go of the rows, which the prompt still holds for as long as it needs them."""
        self._rows = None
