"""Writes the choices of POST /v1/chat/completions."""

from typing import Any

from intarsia.server.protocol.chat_request import ChatRequest
from intarsia.server.routes.writers import ChoiceWriter, clamp_logprob
from intarsia.server.settings import Settings
from intarsia.server.tool_parsers.buffered_parser import BufferedToolParser
from intarsia.server.tool_parsers.formats import TOOL_FORMATS
from intarsia.server.tool_parsers.json_parser import JsonToolParser
from intarsia.server.tool_parsers.message_parser import MessageParser, ToolParser
from intarsia.serving.output_processor.generation import Generation
from intarsia.serving.reasoning.harmony import Harmony
from intarsia.serving.reasoning.parsers import new_splitter
from intarsia.serving.reasoning.thinking import NO_CALLS, CallTags
from intarsia.serving.service import Service
from intarsia.serving.types.lazy_list import LazyList
from intarsia.serving.types.outputs import CompletionOutput, Logprob, RequestOutput


class ChatWriter(ChoiceWriter[ChatRequest]):
    body_type = ChatRequest
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, body: ChatRequest, generation: Generation, prompt_index: int, service: Service, settings: Settings
    ) -> None:
        super().__init__(body, generation, prompt_index, service, settings)
        self._tool_format = None
        if settings.tool_call_parser and body.may_call_tools:
            self._tool_format = TOOL_FORMATS[settings.tool_call_parser]

        # The parsers need their markers, even those that the client does not want to see.
        special_markers = self._special_markers()
        generation.show_special_tokens(frozenset(special_markers.values()), *self._call_tag_ids())
        hidden_markers = [] if body.skip_special_tokens is False else list(special_markers)
        self._parsers = [self._new_parser(hidden_markers) for _ in range(body.n)]

    def opening_chunk(self, output: RequestOutput, completion: CompletionOutput) -> dict[str, Any] | None:
        """Returns a delta with only the role. The openai client's `stream` helper counts anything else in it twice."""
        choice = {
            "index": completion.index,
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        prompt_token_ids = output.prompt_token_ids if self._body.return_token_ids else None
        return {"choices": [choice], "prompt_token_ids": prompt_token_ids}

    def write(self, output: RequestOutput, completion: CompletionOutput) -> dict[str, Any]:
        is_first = completion.index not in self.started
        message_key = "delta" if self._body.stream else "message"
        message = self._message(completion, is_first)
        choice: dict[str, Any] = {message_key: message, "logprobs": self._logprobs(completion)}
        choice |= self._choice_fields(completion)
        if completion.finish_reason == "stop" and self._ends_with_tool_calls(completion):
            choice["finish_reason"] = "tool_calls"
        self._mark_written(completion)

        fields = {"choices": [choice]} | self._prompt_fields(output, is_first)
        if self._body.stream:
            fields["prompt_token_ids"] = None  # The opening chunk had them.
        return fields

    def _message(self, completion: CompletionOutput, is_first: bool) -> dict[str, Any]:
        """Splits the new text into reasoning, content and tool calls."""
        # No grammar binds the reasoning, so a call that was forced is never taken from there.
        may_call_in_reasoning = completion.finish_reason == "stop" and self._body.tool_choice == "auto"
        parser = self._parsers[completion.index]
        reasoning, content, tool_calls = parser.feed(completion.text, completion.finished(), may_call_in_reasoning)
        if is_first:
            content = self._echo_text + content

        message: dict[str, Any] = {} if self._body.stream else {"role": "assistant"}
        message["content"] = content
        if not content and (tool_calls or reasoning):
            message["content"] = None
        if reasoning and self._body.include_reasoning:
            message["reasoning"] = reasoning
            message["reasoning_content"] = reasoning  # Many clients read the reasoning under this name.
        if tool_calls:
            if not self._body.stream:
                for call in tool_calls:
                    del call["index"]  # Only deltas have an index.
            message["tool_calls"] = tool_calls
        return message

    def _ends_with_tool_calls(self, completion: CompletionOutput) -> bool:
        if not self._parsers[completion.index].has_tool_calls:
            return False
        # As at OpenAI, a call to a function that `tool_choice` named finishes with "stop".
        return isinstance(self._body.tool_choice, str)

    def _special_markers(self) -> dict[str, int]:
        """Returns the ids of the markers that detokenization would skip."""
        if self._tokenizer is None:
            return {}
        markers = list(self._thinking.markers) if self._thinking else []
        if self._tool_format and not self._tool_format.streams_arguments:
            markers += self._tool_format.markers
        ids = {marker: self._tokenizer.backend.token_to_id(marker) for marker in markers}
        added = self._tokenizer.added
        return {marker: token for marker, token in ids.items() if token in added and added[token].special}

    def _call_tag_ids(self) -> tuple[int | None, int | None]:
        """Returns the ids of the tags around a call. Harmony has none, since all its messages begin alike."""
        if self._tokenizer is None or self._tool_format is None or isinstance(self._thinking, Harmony):
            return None, None
        token_to_id = self._tokenizer.backend.token_to_id
        return token_to_id(self._tool_format.start_tag), token_to_id(self._tool_format.end_tag)

    def _new_parser(self, hidden_markers: list[str]) -> MessageParser:
        thinking = self._thinking
        if thinking is None:
            return MessageParser(None, self._new_tool_parser(), hidden_markers)
        state = thinking.state_after(self._generation.prompt_ids)
        call_tags = NO_CALLS
        if self._tool_format:
            call_tags = CallTags(self._tool_format.start_tag, self._tool_format.end_tag)
        splitter = new_splitter(thinking, state, call_tags)
        if thinking.format.stays_in_content:
            hidden_markers = [marker for marker in hidden_markers if marker not in thinking.markers]
        needs_content = thinking.format.may_stand_in_for_content and self._body.demands_content
        return MessageParser(splitter, self._new_tool_parser(), hidden_markers, needs_content)

    def _new_tool_parser(self) -> ToolParser | None:
        body = self._body
        if self._tool_format is None:
            return None
        if not self._tool_format.streams_arguments:
            return BufferedToolParser(self._tool_format, body.function_schemas, body.parallel_tool_calls)
        is_forced = body.tool_choice != "auto"
        return JsonToolParser(self._tool_format, body.function_schemas, body.parallel_tool_calls, is_forced)

    @property
    def _echo_text(self) -> str:
        """Returns the assistant's message that is being continued, if `echo` asks for it."""
        body = self._body
        if not body.echo or body.add_generation_prompt or not body.messages:
            return ""
        last_message = body.messages[-1]
        return str(last_message["content"]) if last_message["role"] == "assistant" else ""

    def _logprobs(self, completion: CompletionOutput) -> dict[str, Any] | None:
        if completion.logprobs is None:
            return None
        return {"content": LazyList(self._token_entry, completion.token_ids, completion.logprobs)}

    def _token_entry(self, token: int, logprobs: dict[int, Logprob]) -> dict[str, Any]:
        return self._logprob_entry(token, logprobs[token]) | {"top_logprobs": self._top_logprobs(logprobs)}

    def _top_logprobs(self, logprobs: dict[int, Logprob]) -> list[dict[str, Any]]:
        ranked = sorted(logprobs.items(), key=lambda item: -item[1].logprob)
        wants_all = self._body.top_logprobs == -1 or self._body.logprob_token_ids
        if not wants_all:
            ranked = ranked[: self._body.top_logprobs]
        return [self._logprob_entry(token, logprob) for token, logprob in ranked]

    def _logprob_entry(self, token: int, logprob: Logprob) -> dict[str, Any]:
        text = self._token_text(token)
        token_bytes = self._tokenizer.token_byte_values(token) if self._tokenizer else tuple(text.encode())
        return {"token": text, "logprob": clamp_logprob(logprob), "bytes": token_bytes}
