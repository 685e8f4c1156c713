"""Defines what a request returns, with vLLM's names."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from intarsia.serving.types.display import Count, Tabular, brief_repr


@dataclass(slots=True)
class Logprob:
    """Holds a token's log-probability, before biases, penalties and temperature.

    Attributes:
        logprob: The natural logarithm of the probability.
        rank: The token's place in the vocabulary by probability, where the likeliest has rank 1. None for a token
            that is only there because `logprob_token_ids` lists it.
        decoded_token: The token's text. None without a tokenizer, or with `detokenize=False`.
    """

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    """Holds one of a prompt's `n` samples.

    With `RequestOutputKind.DELTA`, `text`, `token_ids` and `logprobs` hold only what is new since the last output.

    Attributes:
        index: Which sample this is, from 0.
        text: The generated text. Empty without a tokenizer, or with `detokenize=False`.
        token_ids: The generated ids.
        cumulative_logprob: The sum of the logprobs of all ids generated so far. None unless logprobs were asked for.
        logprobs: For each of `token_ids`, a dict from id to `Logprob` with the chosen token and the others that were
            asked for. None unless logprobs were asked for.
        finish_reason: "stop", "length", "abort" or "error". None while the sample is running.
        stop_reason: The stop string or stop token id that ended it, or what the error was. Otherwise None, as after
            the model's own end of text.
        hidden_states: In the sample's last output, if `return_hidden_states` asked for them. They are float32, of
            shape (positions, hidden) for "all" and (hidden,) for "last" and "mean". A list of layers adds a first axis.
        attention: In the sample's last output, if `return_attention` asked for it: how the prompt's last position
            attends in that layer, as float32 of shape (heads, prompt).
        hooks: In the sample's last output, if any of its hooks makes records: each one's by its name, with a first axis
            for the positions at which it ran.
    """

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    hidden_states: np.ndarray | None = field(default=None, compare=False)
    attention: np.ndarray | None = field(default=None, compare=False)
    hooks: dict[str, Any] | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return brief_repr(self, logprobs=Count.of(self.logprobs, "tokens"))

    def finished(self) -> bool:
        """Returns True if this sample has ended, for whatever reason."""
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """Records when things happened to a request, in seconds. A time is 0 until its event has happened.

    Attributes:
        arrival_time: When the request was made, by `time.time()`.
        queued_ts: The same moment by `time.monotonic()`, which is also the clock of the fields below.
        scheduled_ts: When its prefill began.
        first_token_ts: When its first token was generated.
        last_token_ts: When its latest token was generated.
    """

    arrival_time: float
    queued_ts: float
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0


@dataclass
class RequestOutput(Tabular):
    """Holds what has been generated for one prompt. In a notebook it shows as a table.

    Attributes:
        request_id: The id that was given to `AsyncLLM`, or else one that the engine made up.
        prompt: The prompt's text, or None if it has none.
        prompt_token_ids: One id for each position of the prompt. It is 0 where a row came without an id.
        prompt_logprobs: For each position of the prompt, a dict from id to `Logprob`. An entry is None at the first
            position, and wherever there is no id to score. The whole is None unless it was asked for.
        outputs: The samples. With `RequestOutputKind.DELTA`, only those that have changed.
        finished: True once every sample has ended.
        metrics: The timings of the first sample.
        num_cached_tokens: How many positions of the prompt came from the prefix cache.
        lora_request: The `LoRARequest` that the prompt was given, or None.
        index: The prompt's place among the prompts of its call, from 0.
    """

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics
    num_cached_tokens: int
    lora_request: Any = None
    index: int = 0

    _COLUMNS = ("", "Prompt", "Output", "Ended")

    def __repr__(self) -> str:
        return brief_repr(
            self,
            prompt_token_ids=Count.of(self.prompt_token_ids, "positions"),
            prompt_logprobs=Count.of(self.prompt_logprobs, "positions"),
            metrics=None,
        )

    def _records(self) -> list[tuple[str, ...]]:
        prompt = self.prompt or f"[{len(self.prompt_token_ids)} positions]"
        records: list[tuple[str, ...]] = []
        for sample in self.outputs:
            text = sample.text or str(sample.token_ids)
            reasons = [str(reason) for reason in (sample.finish_reason, sample.stop_reason) if reason is not None]
            records.append((str(self.index), prompt, text, ", ".join(reasons)))
        return records


def output_of_unread_prompt(request_id: str, samples: int) -> RequestOutput:
    """Returns the last output of a request that was aborted while its prompt was still being read."""
    outputs = [CompletionOutput(index, "", [], None, None, finish_reason="abort") for index in range(samples)]
    return RequestOutput(request_id, None, [], None, outputs, True, RequestMetrics(time.time(), time.monotonic()), 0)
