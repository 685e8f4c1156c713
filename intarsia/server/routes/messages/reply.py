"""Takes one request to /v1/messages from its parsed body to its message or its events."""

from collections.abc import Iterator, Sequence
from typing import Any

from intarsia.server.http.admission import Reserve
from intarsia.server.http.errors import ApiError
from intarsia.server.routes.chat import ChatWriter
from intarsia.server.routes.messages.content import ContentBlocks
from intarsia.server.routes.messages.request import MessageRequest
from intarsia.server.routes.translated.reply import TranslatedReply, new_id
from intarsia.server.routes.translated.request import Object
from intarsia.server.settings import Settings
from intarsia.serving.inputs.caller import Caller
from intarsia.serving.service import Service
from intarsia.serving.types.errors import InputError, context_length_is
from intarsia.serving.types.outputs import CompletionOutput


class MessageReply(TranslatedReply):
    """Runs a request as a chat, and turns the chat's deltas into content blocks."""

    def __init__(
        self, content: Any, service: Service, settings: Settings, request_id: str, reserve: Reserve, caller: Caller
    ) -> None:
        request = MessageRequest.read(content)
        chat = request.as_chat(service)
        try:
            with request.in_own_names():
                super().__init__(chat, ChatWriter, service, settings, request_id, reserve, caller)
        except InputError as error:
            if context_length_is(service.limits.max_model_len) not in str(error):
                raise
            # These are Anthropic's words, by which agents know that they must shorten the conversation.
            raise InputError(f"prompt is too long: {error}", error.param) from None
        self._take_options_of(request, request.stream)
        self._id = new_id("msg")
        self._content = ContentBlocks()
        self._ending: Object = {"stop_reason": None, "stop_sequence": None}

    def _first_events(self) -> Iterator[Object]:
        yield {"type": "message_start", "message": self._finish()}

    def _events_of(self, delta: Object, logprobs: Sequence[Object], completion: CompletionOutput) -> Iterator[Object]:
        if completion.finish_reason == "abort":  # A message has no stop reason for this.
            raise ApiError(503, "The request was aborted, as by a pause of the engine. Try again.")
        yield from self._content.add(delta)
        if completion.finish_reason:
            yield from self._content.close()
            self._note_ending(completion)

    def _note_ending(self, completion: CompletionOutput) -> None:
        if completion.finish_reason == "length":
            self._ending["stop_reason"] = "max_tokens"
        elif isinstance(completion.stop_reason, str):
            self._ending = {"stop_reason": "stop_sequence", "stop_sequence": completion.stop_reason}
        elif any(block["type"] == "tool_use" for block in self._content.blocks):
            self._ending["stop_reason"] = "tool_use"
        else:
            self._ending["stop_reason"] = "end_turn"

    def _last_events(self) -> Iterator[Object]:
        yield {"type": "message_delta", "delta": self._ending, "usage": self._usage()}
        yield {"type": "message_stop"}

    def _failure_event(self, error: ApiError) -> Object:
        return error.anthropic_body()

    def _finish(self) -> Object:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._envelope["model"],
            "content": self._content.blocks,
            **self._ending,
            "usage": self._usage(),
        }

    def _usage(self) -> Object:
        cached_tokens = self._cached_tokens()
        return {
            "input_tokens": self._prompt_tokens() - cached_tokens,
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._writers[0].token_counts[0],
        }
