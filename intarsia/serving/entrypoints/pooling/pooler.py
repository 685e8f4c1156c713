"""Defines `Pooler`, which is what every pooling task has in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
from jaxtyping import Float

from intarsia.serving.inputs.chat.conversation import Conversation
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from intarsia.serving.output_processor.generation import Generation
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.outputs import RequestOutput
from intarsia.serving.types.pooling_params import PoolingParams
from intarsia.serving.types.sampling_params import RequestOutputKind, SamplingParams

Pooled = Float[np.ndarray, "*positions size"]


class Pooler(ABC):
    """Turns the prompts of one call into requests, and their outputs into arrays.

    Each request is a one-token generation that returns its hidden states, and the token is dropped. A prompt goes
    through `prepare`, `watch` and `result` in that order, under an index of its own.
    """

    task: str
    activity: str  # A progress bar has this name.
    params: SamplingParams

    def tokenization(self, requested: Tokenization) -> Tokenization:
        """Fills in how the model truncates, where the caller has not said."""
        return replace(requested, for_pooling=True)

    def check(self, options: PoolingParams) -> None:
        """Refuses an option that this task or this model cannot obey."""
        if options.task not in (None, self.task):
            raise InputError(
                f"The task of pooling_params is {options.task!r}, and the call's is {self.task!r}.", "task"
            )
        if options.step_tag_id is not None and self.task != "token_classify":
            raise InputError("step_tag_id goes with the task 'token_classify'.", "step_tag_id")
        if options.dimensions is not None and self.task not in ("embed", "token_embed"):
            raise InputError("dimensions goes with embeddings, and not with a head's labels.", "dimensions")

    def prepare(self, prompt: Any, index: int) -> Any:
        """Writes a prompt as the model expects it."""
        return prompt

    def watch(self, generation: Generation, index: int, options: PoolingParams) -> None:
        """Sees the prompt once it has been read, and before it is submitted. It may raise InputError."""
        return None

    @abstractmethod
    def result(self, output: RequestOutput, index: int, options: PoolingParams) -> Pooled: ...


def is_chat(given: Any) -> bool:
    """Returns True for a list of messages."""
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Mapping) and "role" in given[0]


def as_pooling_prompt(given: Any, extras: Mapping[str, Any]) -> Any:
    """Makes a `Conversation` of a list of messages, which is scored as it stands. Any other prompt stays as it is."""
    if is_chat(given):
        return Conversation(given, add_generation_prompt=False, extras=extras)
    return given


def checked_options(pooler: Pooler, given: Any) -> PoolingParams:
    """Returns a copy of a caller's `pooling_params`."""
    if not isinstance(given, PoolingParams | None):
        raise InputError(f"pooling_params must be a PoolingParams, got {type(given).__name__}.", "pooling_params")
    options = replace(given or PoolingParams())  # Copying runs the checks again, for fields that were set later.
    pooler.check(options)
    return options


def params_for_states(which: str) -> SamplingParams:
    return SamplingParams(
        temperature=0,
        max_tokens=1,
        detokenize=False,
        return_hidden_states=which,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def states_of(output: RequestOutput, index: int) -> Float[np.ndarray, "*positions hidden"]:
    """Returns an output's hidden states, or raises InputError if its request did not get to its end."""
    sample = output.outputs[0]
    if sample.hidden_states is None:
        reason = sample.stop_reason or "It was aborted."
        raise InputError(f"Prompt {index}: {reason}")
    return sample.hidden_states


def common_ending(first: list[int], second: list[int]) -> int:
    """Counts the ids with which both lists end."""
    from_end = zip(reversed(first), reversed(second), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], from_end)))


def first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
