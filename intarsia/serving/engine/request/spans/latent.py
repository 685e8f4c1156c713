"""Latent steps: positions whose rows the device makes from the hidden state of the position before.

They run as decodes, so the engine still runs ahead. The host never sees their rows. A request that resumes from
before them, as after a preemption, takes the steps again.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class LatentRows:
    """Stands for an array of rows that the model has yet to compute.

    With `top_k` they are soft steps: each row is a mix of the embeddings of the likeliest tokens. Without, each is the
    hidden state itself.
    """

    steps: int
    top_k: int = 0
    temperature: float = 1.0
    hook: str | None = None  # The part has named this hook, which makes each row of the hidden state.

    def __len__(self) -> int:
        return self.steps

    @property
    def nbytes(self) -> int:
        return 0
