"""Keeps the hidden states that a request wants back, as its steps end."""

import numpy as np
from jaxtyping import Float


class States:
    """Recomputing after a preemption records nothing twice. Other threads may read what has been recorded."""

    def __init__(self, mode: str, prompt_length: int) -> None:
        self._mode, self._last_of_prompt = mode, prompt_length - 1
        self.next = self._last_of_prompt if mode == "last" else 0  # the first position that is still wanted
        self._sum: np.ndarray | int = 0  # for "mean": of the positions before the prompt's last
        self._kept: list[np.ndarray] = []

    @staticmethod
    def most_rows(mode: str | None, prompt_length: int, max_tokens: int) -> int:
        return max_tokens + prompt_length * (mode == "all") if mode else 0

    def record(self, start: int, rows: Float[np.ndarray, "positions hidden"]) -> None:
        new = rows[self.next - start :].astype(np.float32)
        summed = max(self._last_of_prompt - self.next, 0) if self._mode == "mean" else 0
        if summed:
            self._sum = self._sum + new[:summed].sum(0, np.float64)
        if len(new) > summed:
            self._kept.append(new[summed:].copy() if summed else new)
        self.next += len(new)

    def result(self, generated: int) -> Float[np.ndarray, "*positions hidden"] | None:
        """The engine may have run past a stop string, so `generated` says where the output ends."""
        if not generated:
            return None
        rows = np.concatenate(self._kept)[: generated + self._last_of_prompt * (self._mode == "all")]
        if self._mode == "mean":
            return ((self._sum + rows.sum(0, np.float64)) / (self._last_of_prompt + generated)).astype(np.float32)
        return rows if self._mode == "all" else rows[-1].copy()
