"""One sequence being generated."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Int

from intarsia.serving.engine.request.constraints import LogitConstraints
from intarsia.serving.engine.request.logprobs import PackedLogprobs
from intarsia.serving.engine.request.page_keys import PageKeys
from intarsia.serving.engine.request.prompt import Prompt
from intarsia.serving.engine.request.status import MOVES, RequestStatus
from intarsia.serving.types.outputs import RequestMetrics
from intarsia.serving.types.sampling_params import SamplingParams

Option = TypeVar("Option")


@dataclass(eq=False)
class Retained:
    """Names the slot, pages and recurrent state that a request leaves behind, so that others can go on from there.

    The engine evicts that state first when it needs room. The heirs are then recomputed from their prompts.
    """

    heirs: int = 1  # This many requests have yet to go on from it. The last takes the slot, and the others a copy.
    has_last_hidden: bool = True  # This is False if a step that ran ahead has overwritten the last hidden state.


@dataclass(eq=False, slots=True)
class Request:
    """A request has been checked before it is made. Once it is submitted, only the engine's thread writes to it.

    Other threads may read it without a lock: results are only appended, a token comes after its logprobs,
    and `finish_reason` comes last of all.
    """

    prompt: Prompt
    params: SamplingParams
    constraints: LogitConstraints
    max_tokens: int
    seed: int = 0
    tenant: str = ""  # Each tenant gets a fair share of the engine.
    priority: int = 0  # Among a tenant's requests, a lower one comes first.
    page_keys: PageKeys | None = None  # None switches the prefix cache off.
    # Each feature that the request uses has its options and its results here, under their class.
    features: dict[type, Any] = field(default_factory=dict)

    retained: Retained | None = None  # If this is set, the engine keeps the request's state when it ends.
    parent: Retained | None = None  # This holds the first `start` positions. It is cleared once it has been used.
    start: int = 0

    # The engine's thread calls this when the request ends, and for new tokens if it `wants_each_token`.
    # It may return a function that wakes its reader, which is then called once for all who return the same.
    notify: Callable[[], Callable[[], None] | None] = lambda: None
    wants_each_token: bool = False
    has_unread_tokens: bool = False  # Until its reader clears this, it is not told of further tokens.

    status: RequestStatus = field(init=False, default=RequestStatus.SUBMITTED)
    output_ids: list[int] = field(default_factory=list)
    logprobs: list[PackedLogprobs] = field(default_factory=list)
    prompt_logprobs: dict[int, PackedLogprobs] = field(default_factory=dict)
    finish_reason: str | None = field(init=False, default=None)
    error: str | None = None
    cached_tokens: int | None = None  # This is None until it first runs.
    times: RequestMetrics = field(default_factory=lambda: RequestMetrics(time.time(), time.monotonic()))
    # These prompt positions' predictions of the next id are wanted, and have not been launched yet.
    unscored: Int[np.ndarray, " positions"] = field(init=False)

    def __post_init__(self) -> None:
        self.unscored = np.zeros(0, np.int64)
        if self.params.prompt_logprobs is not None:
            first = max(self.start, self.prompt.prefix_length)
            self.unscored = first + np.flatnonzero(self.prompt.has_id[first + 1 :])

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output_ids)

    @property
    def fed_length(self) -> int:
        """Counts the positions that go into the model, which the last generated token does not."""
        return self.length - bool(self.output_ids)

    @property
    def sent_length(self) -> int:
        """Returns the prompt's length as the user sent it, without the steps that the sampling parameters add."""
        return len(self.prompt) - self.params.steps_after_prompt

    @property
    def first_wanted(self) -> int:
        """Returns the first position whose logits are wanted, and which a prefix hit must therefore leave out."""
        return min([self.length - 1, *self.unscored[:1].tolist()])

    @property
    def wants_logprobs(self) -> bool:
        return self.params.logprobs is not None or self.params.logprob_token_ids is not None

    def get(self, kind: type[Option]) -> Option | None:
        """Returns the entry of `features` for this class, or None if the request does not use that feature."""
        return self.features.get(kind)

    def ids(self, start: int, end: int) -> Int[np.ndarray, " tokens"]:
        """Returns the ids at these positions, counted through the prompt and then the output."""
        prompt_length = len(self.prompt)
        generated = self.output_ids[max(start - prompt_length, 0) : max(end - prompt_length, 0)]
        return np.concatenate([self.prompt.ids[start:end], np.array(generated, np.int32)])

    def token_at(self, position: int) -> int:
        """Returns the id at a position of the prompt or the output, or -1 at a row."""
        if position < len(self.prompt):
            return self.prompt.token_at(position)
        return self.output_ids[position - len(self.prompt)]

    def move_to(self, status: RequestStatus) -> None:
        if status not in MOVES[self.status]:
            raise RuntimeError(f"A request cannot go from {self.status.name} to {status.name}.")
        self.status = status

    def finish(self, reason: str) -> None:
        """Marks the request as ended, and drops its rows so that a reader who holds it does not hold them."""
        self.prompt = replace(self.prompt, spans=(), steering=None, hooks=None)
        if self.retained is None:  # An heir needs the keys.
            self.page_keys = None
        self.move_to(RequestStatus.FINISHED)
        self.finish_reason = reason


def notify_all(requests: Iterable[Request]) -> None:
    for wake in {request.notify() for request in requests}:
        if wake:
            wake()
