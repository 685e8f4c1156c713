"""One sequence being generated."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int

from intarsia.serving.engine.prompt import PageKeys, Prompt
from intarsia.serving.engine.rules import TokenRules
from intarsia.serving.engine.speculation import Guesser
from intarsia.serving.engine.states import States
from intarsia.serving.outputs import Logprob, RequestMetrics
from intarsia.serving.sampling_params import SamplingParams

if TYPE_CHECKING:
    from intarsia.model.lora import Adapter
    from intarsia.serving.intake.grammar import Grammar


@dataclass(eq=False, slots=True)
class Request:
    """Checked before it is made. Once submitted, only the engine's thread writes to it.

    Other threads may read it without a lock: results are only appended, a token comes after its logprobs,
    and `finish_reason` comes last of all.
    """

    prompt: Prompt
    params: SamplingParams
    rules: TokenRules
    max_tokens: int
    seed: int = 0
    page_keys: PageKeys | None = None  # None switches the prefix cache off
    grammar: "Grammar | None" = None
    adapter: "Adapter | None" = None
    tap: int | None = None  # the layer whose input it wants as its hidden states, in place of the final ones
    # Called on the engine's thread when the request ends and, if it `streams`, after each token.
    notify: Callable[[], None] = lambda: None
    streams: bool = False
    guesser: Guesser | None = None

    guessed: list[int] = field(default_factory=list)  # what the step in flight feeds after the last output
    output_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    prompt_logprobs: dict[int, dict[int, Logprob]] = field(default_factory=dict)
    finish_reason: str | None = None
    error: str | None = None
    cached_tokens: int | None = None
    times: RequestMetrics = field(default_factory=lambda: RequestMetrics(time.time(), time.monotonic()))
    # The prompt positions, in order, whose prediction of the next id is wanted and not yet launched.
    unscored: Int[np.ndarray, " positions"] = field(init=False)
    states: States | None = field(init=False)
    # The prompt's last rows, if they are latent, that the host has yet to see.
    unknown_rows: int = field(init=False)

    def __post_init__(self) -> None:
        wanted = self.params.prompt_logprobs is not None
        self.unscored = np.flatnonzero(self.prompt.has_id[1:]) if wanted else np.zeros(0, np.int64)
        self.unknown_rows = self.params.latent_steps
        self.states = States(self.params, len(self.prompt)) if self.params.return_hidden_states else None

    @property
    def length(self) -> int:
        """The positions that the host can feed."""
        return len(self.prompt) - self.unknown_rows + len(self.output_ids)

    @property
    def first_wanted(self) -> int:
        """The first position whose output has to be computed, and not just found in the prefix cache."""
        return min(self.length - 1, *self.unscored[:1], self.states.next if self.states else self.length)

    def record_latent(self, end: int, last_hidden: np.ndarray) -> None:
        """Keeps the row that position `end` is fed, in case it must be recomputed."""
        if self.unknown_rows and end == self.length:
            rows = self.prompt.spans[-1].rows
            assert isinstance(rows, np.ndarray)
            rows[-self.unknown_rows] = last_hidden
            self.unknown_rows -= 1

    @property
    def wants_logprobs(self) -> bool:
        return self.params.logprobs is not None or self.params.logprob_token_ids is not None

    def ids(self, start: int, end: int) -> Int[np.ndarray, " tokens"]:
        generated = self.output_ids[max(start - len(self.prompt), 0) : max(end - len(self.prompt), 0)]
        return np.concatenate([self.prompt.ids[start:end], np.array(generated + self.guessed, np.int32)])
