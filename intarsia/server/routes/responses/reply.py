"""Takes one request to /v1/responses from its parsed body to its response object or its events."""

import itertools
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from intarsia.server.http.admission import Reserve
from intarsia.server.http.errors import ApiError
from intarsia.server.http.json_writer import large_json
from intarsia.server.routes.chat import ChatWriter
from intarsia.server.routes.reply import END_OF_STREAM
from intarsia.server.routes.responses.dialects import OPEN_EVENT_TYPES, echoed_fields
from intarsia.server.routes.responses.history import History
from intarsia.server.routes.responses.inputs import messages_of, tools_in
from intarsia.server.routes.responses.items import OutputItems
from intarsia.server.routes.responses.request import ResponseRequest
from intarsia.server.routes.responses.store import ResponseStore, Stored
from intarsia.server.routes.responses.tools import ToolSet
from intarsia.server.routes.translated.reply import TranslatedReply, new_id
from intarsia.server.routes.translated.request import Object, objects_in
from intarsia.server.routes.writers import BYTES_PER_TOKEN_TIME
from intarsia.server.settings import Settings
from intarsia.serving.fair_cache import Sized
from intarsia.serving.inputs.caller import Caller, PartName
from intarsia.serving.service import Service
from intarsia.serving.types.outputs import CompletionOutput


class ResponseReply(TranslatedReply):
    """Runs a request as a chat, turns the chat's deltas into items, and stores the conversation."""

    def __init__(
        self,
        store: ResponseStore,
        is_open_responses: bool,
        content: Any,
        service: Service,
        settings: Settings,
        request_id: str,
        reserve: Reserve,
        caller: Caller,
    ) -> None:
        self._store = store
        self._is_open_responses = is_open_responses
        request = ResponseRequest.read(content)
        self._tenant = caller.tenant
        earlier = History()
        if request.previous_response_id is not None:
            earlier = store.get(caller.tenant, request.previous_response_id, "previous_response_id").history
        if request.cache_salt is None:
            request.cache_salt = earlier.cache_salt
        items = request.take_items()
        messages = messages_of(items)
        added_tools = list(tools_in(items))
        self._history: History | None = None  # This is None unless the response is to be stored.
        if request.store:
            history = earlier.with_turn(messages, request.cache_salt)
            self._keep_if_it_fits(history.with_tools(tool for tool, _ in added_tools))

        self._echoed = echoed_fields(request, is_open_responses)
        # The echoed fields are held once as objects, and as JSON in each of a stream's two opening events.
        self._echoed_bytes = 3 * len(large_json(self._echoed))
        own_bytes = self._echoed_bytes + (self._history or earlier).size

        def reserve_beside_own(requests: int, size: int) -> None:
            reserve(requests, size + own_bytes)

        # Room is reserved before the history is unpacked, since a short request may name a long history.
        reserve_beside_own(1, 0)
        tools = ToolSet()
        tools.add(objects_in(request.tools, "tools"))
        tools.add((tool, "tools") for tool in earlier.added_tools())
        tools.add(added_tools)
        recalled: dict[PartName, Sized[Any]] = {}
        caller = replace(caller, kept=earlier.contents, recalled=recalled)
        with request.in_own_names():
            chat = request.as_chat(earlier.messages() + messages, tools, service.limits.max_model_len)
            super().__init__(chat, ChatWriter, service, settings, request_id, reserve_beside_own, caller)
        if self._history:
            self._keep_if_it_fits(self._history.with_contents(recalled))
        self._take_options_of(request, request.stream)
        self._id = new_id("resp")
        self._items = OutputItems(tools)
        self._event_numbers = itertools.count()
        self._status = "in_progress"

    def _keep_if_it_fits(self, history: History) -> None:
        self._history = history if self._store.has_room_for(history.size) else None

    @property
    def output_size(self) -> int:
        return super().output_size + self._echoed_bytes // BYTES_PER_TOKEN_TIME

    async def stream_response(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(super().stream_response()) as events:
            async for encoded in events:
                yield encoded
        if self._is_open_responses:
            yield END_OF_STREAM

    def _first_events(self) -> Iterator[Object]:
        for name in ("created", "in_progress"):
            yield {"type": f"response.{name}", "response": self._response()}

    def _events_of(self, delta: Object, logprobs: Sequence[Object], completion: CompletionOutput) -> Iterator[Object]:
        yield from self._items.add(delta, logprobs)
        if completion.finish_reason:
            self._status = {"length": "incomplete", "abort": "cancelled"}.get(completion.finish_reason, "completed")
            yield from self._items.end("completed" if self._status == "completed" else "incomplete")

    def _last_events(self) -> Iterator[Object]:
        name = "completed" if self._status == "completed" else "incomplete"
        yield {"type": f"response.{name}", "response": self._finish()}

    def _failure_event(self, error: ApiError) -> Object:
        self._status = "failed"
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        response = self._response() | {"output": [], "error": {"code": code, "message": str(error)}}
        return {"type": "response.failed", "response": response}

    def _encoded(self, events: Iterable[Object], encode: Callable[[Any], bytes]) -> bytes:
        return super()._encoded(map(self._as_sent, events), encode)

    def _as_sent(self, event: Object) -> Object:
        event["sequence_number"] = next(self._event_numbers)
        if self._is_open_responses:
            event["type"] = OPEN_EVENT_TYPES.get(event["type"], event["type"])
        return event

    def _finish(self) -> Object:
        response = self._response() | {"usage": self._usage(), "completed_at": int(time.time())}
        if self._history:
            history = self._history.with_turn(messages_of(self._items.items), self._history.cache_salt)
            self._store.put(self._tenant, self._id, Stored(large_json(response), history))
        return response

    def _response(self) -> Object:
        params = self._generations[0].params
        return self._echoed | {
            "id": self._id,
            "object": "response",
            "created_at": self._envelope["created"],
            "completed_at": None,
            "model": self._envelope["model"],
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": self._items.items,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "presence_penalty": params.presence_penalty,
            "frequency_penalty": params.frequency_penalty,
            "service_tier": "default",
            "store": self._history is not None,
            "background": False,
            "usage": None,
        }

    def _usage(self) -> Object:
        prompt_tokens = self._prompt_tokens()
        [output_tokens] = self._writers[0].token_counts
        return {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._cached_tokens(), "cache_write_tokens": 0},
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens(output_tokens)},
            "total_tokens": prompt_tokens + output_tokens,
        }

    def _reasoning_tokens(self, output_tokens: int) -> int:
        thinking = self._service.thinking
        if thinking is None or not any(item["type"] == "reasoning" for item in self._items.items):
            return 0
        ids = self._generations[0].requests[0].output_ids[:output_tokens]
        return thinking.count_reasoning(ids, is_open=self._items.items[0]["type"] == "reasoning")
