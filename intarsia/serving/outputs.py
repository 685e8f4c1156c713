"""Results, with vLLM's names."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from intarsia.serving.display import outputs_table


@dataclass(slots=True)
class Logprob:
    """A token's log-probability before temperature and penalties. The likeliest token has rank 1."""

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    # "stop", "length", "abort" or "error".
    finish_reason: str | None = None
    # The stop string or stop token id, or what the error was. None for the model's own end of text.
    stop_reason: int | str | None = None
    # In the last output, if `return_hidden_states` asked for them.
    hidden_states: np.ndarray | None = field(default=None, compare=False)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """Readings of `time.monotonic()`, but for `arrival_time`, which is of `time.time()`."""

    arrival_time: float
    queued_ts: float
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    # 0 where a row came without an id.
    prompt_token_ids: list[int]
    # None at the first position, and wherever there is no id to score.
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics
    num_cached_tokens: int
    lora_request: Any = None
    # The prompt's place among those of its call.
    index: int = 0

    def _repr_html_(self) -> str:
        return outputs_table([self])


class Outputs(list[RequestOutput]):
    """A list that shows as a table in a notebook."""

    def _repr_html_(self) -> str:
        return outputs_table(self)
