"""The choices of POST /v1/chat/completions."""

from functools import cached_property
from typing import Any

from intarsia.server.chat_request import ChatRequest
from intarsia.server.tool_formats import TOOL_FORMATS
from intarsia.server.tool_parser import ToolCallDelta, ToolParser
from intarsia.server.writers import ChoiceWriter, clamp_logprob
from intarsia.serving.outputs import CompletionOutput, Logprob, RequestOutput
from intarsia.serving.reasoning import ReasoningSplitter


class ChatWriter(ChoiceWriter[ChatRequest]):
    body_type = ChatRequest
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening_chunk(self, output: RequestOutput, completion: CompletionOutput) -> dict[str, Any] | None:
        """Has only the role: the openai client's `stream` helper counts anything else in a first delta twice."""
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
            fields["prompt_token_ids"] = None  # the opening chunk had them
        return fields

    def _message(self, completion: CompletionOutput, is_first: bool) -> dict[str, Any]:
        """Splits the new text into reasoning, content and tool calls."""
        is_last = completion.finished()
        reasoning, content = self._reasoning_splitters[completion.index].feed(completion.text, is_last)
        tool_calls: list[ToolCallDelta] = []
        if tool_parser := self._tool_parsers[completion.index]:
            content, tool_calls = tool_parser.feed(content, is_last)
        if is_first:
            content = self._echo_text() + content

        message: dict[str, Any] = {} if self._body.stream else {"role": "assistant"}
        message["content"] = content
        if not content and (tool_calls or reasoning):
            message["content"] = None
        if reasoning and self._body.include_reasoning:
            message["reasoning"] = reasoning
            message["reasoning_content"] = reasoning  # vLLM's earlier name
        if tool_calls:
            if not self._body.stream:
                for call in tool_calls:
                    del call["index"]  # only deltas have one
            message["tool_calls"] = tool_calls
        return message

    def _ends_with_tool_calls(self, completion: CompletionOutput) -> bool:
        tool_parser = self._tool_parsers[completion.index]
        if tool_parser is None or tool_parser.call_count == 0:
            return False
        # As at OpenAI, a call to a function that `tool_choice` named finishes with "stop".
        return isinstance(self._body.tool_choice, str)

    @cached_property
    def _reasoning_splitters(self) -> list[ReasoningSplitter]:
        """One for each choice."""
        state = self._thinking.state_after(self._generation.prompt_ids) if self._thinking else "answering"
        return [ReasoningSplitter(state) for _ in range(self._body.n)]

    @cached_property
    def _tool_parsers(self) -> list[ToolParser | None]:
        """One for each choice. They are None if the request allows no tool calls."""
        body = self._body
        parser_name = self._settings.tool_call_parser
        if not (parser_name and body.may_call_tools):
            return [None] * body.n
        tool_format = TOOL_FORMATS[parser_name]
        names = {tool.function.name for tool in body.tools}
        is_forced = body.tool_choice != "auto"
        return [ToolParser(tool_format, names, body.parallel_tool_calls, is_forced) for _ in range(body.n)]

    def _echo_text(self) -> str:
        """With `echo`, the assistant's message that is being continued."""
        body = self._body
        if not body.echo or body.add_generation_prompt or not body.messages:
            return ""
        last_message = body.messages[-1]
        return str(last_message["content"]) if last_message["role"] == "assistant" else ""

    def _logprobs(self, completion: CompletionOutput) -> dict[str, Any] | None:
        if completion.logprobs is None:
            return None
        content = []
        for token, logprobs in zip(completion.token_ids, completion.logprobs, strict=True):
            entry = self._logprob_entry(token, logprobs[token])
            entry["top_logprobs"] = self._top_logprobs(logprobs)
            content.append(entry)
        return {"content": content}

    def _top_logprobs(self, logprobs: dict[int, Logprob]) -> list[dict[str, Any]]:
        ranked = sorted(logprobs.items(), key=lambda item: -item[1].logprob)
        wants_all = self._body.top_logprobs == -1 or self._body.logprob_token_ids
        if not wants_all:
            ranked = ranked[: self._body.top_logprobs]
        return [self._logprob_entry(token, logprob) for token, logprob in ranked]

    def _logprob_entry(self, token: int, logprob: Logprob) -> dict[str, Any]:
        text = self._token_text(token)
        token_bytes = self._tokenizer.token_bytes(token) if self._tokenizer else text.encode()
        return {"token": text, "logprob": clamp_logprob(logprob), "bytes": list(token_bytes)}
