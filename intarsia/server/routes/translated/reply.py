"""The base class of a reply that runs a chat, and tells of its deltas in named events."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from pydantic_core import from_json

from intarsia.server.http.errors import ApiError
from intarsia.server.http.json_writer import large_json, small_json
from intarsia.server.routes.reply import STREAM_ERRORS, Reply
from intarsia.server.routes.translated.request import Object, TranslatedRequest
from intarsia.serving.thread_pools.sized import QUICK_OUTPUT
from intarsia.serving.types.outputs import CompletionOutput, RequestOutput


class TranslatedReply(Reply, ABC):
    """Builds a whole response from the same deltas as a stream, so the chat behind it is always set up to stream."""

    def _take_options_of(self, request: TranslatedRequest, is_streaming: bool) -> None:
        """Takes over what the chat's body does not say. Call it once the chat has been prepared."""
        self.is_streaming = is_streaming
        self._generations[0].report_each_token(is_streaming)
        self.body.note_ignored(*request.ignored_fields)

    @abstractmethod
    def _first_events(self) -> Iterable[Object]: ...

    @abstractmethod
    def _events_of(self, delta: Object, logprobs: Sequence[Object], completion: CompletionOutput) -> Iterable[Object]:
        """Adds a chat's delta to the response, and yields the events that tell of it."""

    @abstractmethod
    def _last_events(self) -> Iterable[Object]: ...

    @abstractmethod
    def _failure_event(self, error: ApiError) -> Object: ...

    @abstractmethod
    def _finish(self) -> Object:
        """Returns the whole response, after the last delta."""

    @property
    def _keeps_what_it_writes(self) -> bool:
        return True

    async def full_response(self) -> Object:
        async with aclosing(self._outputs()) as outputs:
            async for _, output in outputs:
                await self._in_turn(self._writers[0].size_of(output), partial(list, self._translate(output)))
        return await self._in_turn(self.output_size, self._finish)

    async def stream_response(self) -> AsyncGenerator[bytes, None]:
        yield await self._whole(self._first_events())
        try:
            async with aclosing(self._outputs()) as outputs:
                async for _, output in outputs:
                    size = self.output_size if output.finished else self._writers[0].size_of(output)
                    encode = small_json if size <= QUICK_OUTPUT else large_json
                    yield await self._in_turn(size, partial(self._encoded, self._translate(output), encode))
            yield await self._whole(self._last_events())
        except STREAM_ERRORS as error:
            yield await self._whole([self._failure_event(ApiError.of(error))])

    def _translate(self, output: RequestOutput) -> Iterator[Object]:
        [completion] = output.outputs
        [choice] = self._writers[0].write(output, completion)["choices"]
        logprobs = choice["logprobs"]["content"] if choice["logprobs"] else []
        yield from self._events_of(choice["delta"], logprobs, completion)

    async def _whole(self, events: Iterable[Object]) -> bytes:
        """Encodes events that may hold the whole response."""
        return await self._in_turn(self.output_size, partial(self._encoded, events, large_json))

    def _encoded(self, events: Iterable[Object], encode: Callable[[Any], bytes]) -> bytes:
        pieces: list[bytes] = []
        for event in events:
            pieces += b"event: ", event["type"].encode(), b"\ndata: ", encode(event), b"\n\n"
        return b"".join(pieces)

    def _cached_tokens(self) -> int:
        """Returns the count of cached tokens, or 0 unless the operator allows it. It tells what others have sent."""
        return self._generations[0].cached_tokens if self._settings.enable_prompt_tokens_details else 0


def new_id(prefix: str) -> str:
    """Returns an id that nobody can guess. Among a tenant's clients, that is all that guards a stored response."""
    return f"{prefix}_{uuid.uuid4().hex}"


def parse_arguments(text: str) -> Object:
    """Returns a call's arguments as an object, which is empty if they are cut off or malformed."""
    try:
        arguments = from_json(text, allow_inf_nan=False)
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}
