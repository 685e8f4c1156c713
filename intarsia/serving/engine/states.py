"""Keeps the hidden states that a request wants back, as its steps end."""

import numpy as np
from jaxtyping import Float

from intarsia.serving.sampling_params import SamplingParams


class States:
    """Recomputing after a preemption records nothing twice. Read it once the output has ended."""

    def __init__(self, params: SamplingParams, prompt_length: int) -> None:
        self._mode, self._prompt_length = params.return_hidden_states, prompt_length
        self.next = prompt_length - 1 if self._mode == "last" else 0  # the first position that is still wanted
        # Rows are kept singly from here on, and otherwise only pooled. The engine runs past a stop string, so with
        # those, any generated position may turn out to be the last.
        self._kept_from = 0 if self._mode == "all" else prompt_length if params.stop else 2**62
        self._kept: list[np.ndarray] = []
        self._sum, self._last, self._pooled = np.zeros(1), np.zeros(0, np.float32), 0

    @staticmethod
    def most_rows(params: SamplingParams, prompt_length: int, max_tokens: int) -> int:
        if params.return_hidden_states == "all":
            return prompt_length + max_tokens
        return (max_tokens if params.stop else 1) if params.return_hidden_states else 0

    def record(self, start: int, rows: Float[np.ndarray, "positions hidden"]) -> None:
        pooled, kept = np.split(rows[self.next - start :], [max(self._kept_from - self.next, 0)])
        if len(pooled):
            self._sum, self._last = self._sum + pooled.astype(np.float64).sum(0), pooled[-1].astype(np.float32)
            self._pooled += len(pooled)
        if len(kept):
            self._kept.append(kept.astype(np.float32))
        self.next = start + len(rows)

    def result(self, generated: int) -> Float[np.ndarray, "*positions hidden"] | None:
        if not generated:
            return None
        rows = np.concatenate(self._kept or [np.zeros((0, 1))])[: self._prompt_length + generated - 1 - self._kept_from]
        if self._mode == "mean":
            return ((self._sum + rows.sum(0, np.float64)) / (self._pooled + len(rows))).astype(np.float32)
        return rows if self._mode == "all" else rows[-1].copy() if len(rows) else self._last
