"""The base classes that turn the engine's outputs into a response's fields, whole or as the chunks of a stream."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from pydantic_core import to_json

from intarsia.server.protocol.base import EngineRequest
from intarsia.server.protocol.generation_request import GenerationRequest
from intarsia.server.settings import Settings
from intarsia.serving.output_processor.generation import Generation
from intarsia.serving.service import Service
from intarsia.serving.types.lazy_list import LazyList
from intarsia.serving.types.outputs import CompletionOutput, Logprob, RequestOutput

Body = TypeVar("Body", bound=EngineRequest)
GenerationBody = TypeVar("GenerationBody", bound=GenerationRequest)

_LOWEST_LOGPROB = -9999.0
BYTES_PER_TOKEN_TIME = 2048  # Copying this many bytes takes about as long as writing a token.


class Writer(ABC, Generic[Body]):
    """Writes the results of one prompt. Each route has a subclass."""

    body_type: type[Body]
    id_prefix: ClassVar[str]
    # These are the values of `object` in a full response, and in a stream's chunks.
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]
    # This field of the response lists the results.
    items_key: ClassVar[str] = "choices"

    def __init__(
        self, body: Body, generation: Generation, prompt_index: int, service: Service, settings: Settings
    ) -> None:
        self._body = body
        self._generation = generation
        self._prompt_index = prompt_index
        self._settings = settings
        self._tokenizer = service.tokenizer
        self._thinking = service.thinking
        # These say which samples have been written, and how many tokens of each. Both go by `CompletionOutput.index`.
        self.started: set[int] = set()
        self.token_counts = [0] * generation.params.n

    def opening_chunk(self, output: RequestOutput, completion: CompletionOutput) -> dict[str, Any] | None:
        """Returns the fields of a chunk that a stream sends before a choice's first delta, if the route has one."""
        return None

    @cached_property
    def echo_bytes(self) -> int:
        """Returns the memory that it takes to repeat the prompt's text in one choice."""
        return 0

    def size_of(self, output: RequestOutput) -> int:
        """Returns how much there is to write, in tokens and logprobs."""
        size = 0
        for completion in output.outputs:
            size += 1 + len(completion.token_ids) * (1 + self._generation.logprobs_per_token)
            if completion.index not in self.started:
                size += self.echo_bytes // BYTES_PER_TOKEN_TIME + self._prompt_size(output)
            if completion.finish_reason:
                size += (
                    _bytes_of([completion.hidden_states, completion.attention, completion.hooks])
                    // BYTES_PER_TOKEN_TIME
                )
        return size

    def _prompt_size(self, output: RequestOutput) -> int:
        positions = len(output.prompt_token_ids)
        if output.prompt_logprobs:
            return positions * (2 + abs(self._generation.params.prompt_logprobs or 0))
        return positions // 256  # The prompt's ids may be listed.

    @abstractmethod
    def write(self, output: RequestOutput, completion: CompletionOutput) -> dict[str, Any]:
        """Returns the fields of a response, or of a chunk, that has only this choice."""

    def arrange(self, items: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Makes a full response's list of what all of its writers wrote, which is in the order of the indices."""
        return items


class ChoiceWriter(Writer[GenerationBody]):
    """Writes the parts of a choice that completions and chat share."""

    @cached_property
    def echo_bytes(self) -> int:
        """Counts the echoed prompt twice: once as a text, and once more as JSON."""
        if not self._body.echo:
            return 0
        return 2 * len(to_json(self._echo_text))

    @property
    @abstractmethod
    def _echo_text(self) -> str: ...

    def _mark_written(self, completion: CompletionOutput) -> None:
        self.started.add(completion.index)
        self.token_counts[completion.index] += len(completion.token_ids)

    def _choice_fields(self, completion: CompletionOutput) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if completion.hidden_states is not None:
            fields["hidden_states"] = completion.hidden_states
        if completion.attention is not None:
            fields["attention"] = completion.attention
        if completion.hooks is not None:
            fields["hooks"] = completion.hooks
        fields["index"] = self._prompt_index * self._body.n + completion.index
        fields["finish_reason"] = completion.finish_reason
        fields["stop_reason"] = completion.stop_reason
        fields["token_ids"] = completion.token_ids if self._body.return_token_ids else None
        return fields

    def _prompt_fields(self, output: RequestOutput, is_first: bool) -> dict[str, Any]:
        """Returns the prompt's ids and logprobs. In a stream, they are null after a choice's first delta."""
        fields: dict[str, Any] = {"prompt_token_ids": None, "prompt_logprobs": None}
        if not is_first:
            return fields
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if output.prompt_logprobs is not None:
            fields["prompt_logprobs"] = LazyList(_prompt_logprobs_entry, output.prompt_logprobs)
        return fields

    @cached_property
    def _names_tokens_by_id(self) -> bool:
        if "return_tokens_as_token_ids" in self._body.model_fields_set:
            return self._body.return_tokens_as_token_ids
        return self._settings.return_tokens_as_token_ids

    def _token_text(self, token: int) -> str:
        if self._tokenizer is None or self._names_tokens_by_id:
            return f"token_id:{token}"
        return self._tokenizer.token_text(token)


def clamp_logprob(logprob: Logprob) -> float:
    """Returns the logprob as a finite number, since JSON has no infinity."""
    return max(logprob.logprob, _LOWEST_LOGPROB)


def _prompt_logprobs_entry(logprobs: dict[int, Logprob] | None) -> dict[str, Any] | None:
    if logprobs is None:
        return None
    return {
        str(token): {"logprob": clamp_logprob(logprob), "rank": logprob.rank, "decoded_token": logprob.decoded_token}
        for token, logprob in logprobs.items()
    }


def _bytes_of(arrays: Any) -> int:
    """Counts the bytes of the arrays in nested dicts and lists, which may also hold None."""
    if isinstance(arrays, dict):
        arrays = list(arrays.values())
    if isinstance(arrays, list | tuple):
        return sum(map(_bytes_of, arrays))
    return 0 if arrays is None else arrays.nbytes
