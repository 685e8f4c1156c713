"""The choices of POST /v1/chat/completions."""

from functools import cached_property
from typing import Any

from intarsia.server.chat_request import ChatRequest
from intarsia.server.tools import FORMATS, ToolSplitter
from intarsia.server.writers import ChoiceWriter, finite
from intarsia.serving.outputs import CompletionOutput, Logprob, RequestOutput
from intarsia.serving.reasoning import ReasoningSplitter


class ChatWriter(ChoiceWriter[ChatRequest]):
    body_type, id_prefix, objects = ChatRequest, "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def opening(self, output: RequestOutput, piece: CompletionOutput) -> dict[str, Any] | None:
        """The openai client's `stream` helper would count anything else in a choice's first event twice."""
        choice = {"index": piece.index, "delta": {"role": "assistant", "content": ""}}
        return {
            "choices": [choice | {"logprobs": None, "finish_reason": None}],
            "prompt_token_ids": output.prompt_token_ids if self._body.return_token_ids else None,
        }

    def write(self, output: RequestOutput, piece: CompletionOutput) -> dict[str, Any]:
        is_first, is_last, body = piece.index not in self.begun, piece.finished(), self._body
        thinking, tools = self._splitters[piece.index]
        reasoning, content = thinking.feed(piece.text, is_last)
        content, calls = tools.feed(content, is_last) if tools else (content, [])

        message: dict[str, Any] = {} if body.stream else {"role": "assistant"}
        message["content"] = self._echo() + content if is_first else content
        if reasoning and body.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = reasoning  # vLLM's name, and its earlier one
        if calls:
            message["tool_calls"] = (
                calls if body.stream else [{k: v for k, v in c.items() if k != "index"} for c in calls]
            )
        if (calls or reasoning) and not message["content"]:
            message["content"] = None
        choice: dict[str, Any] = {"delta" if body.stream else "message": message, "logprobs": self._logprobs(piece)}
        choice |= self._shared_fields(piece)
        # As at OpenAI, a call that was asked for by name ends with "stop".
        if tools and tools.count and piece.finish_reason == "stop" and isinstance(body.tool_choice, str):
            choice["finish_reason"] = "tool_calls"
        fields = {"choices": [choice]} | self._prompt_fields(output, is_first)
        if body.stream:
            fields["prompt_token_ids"] = None  # the opening had them
        return fields

    @cached_property
    def _splitters(self) -> list[tuple[ReasoningSplitter, ToolSplitter | None]]:
        body, names = self._body, {tool.function.name for tool in self._body.tools}
        state = self._thinking.state_after(self._generation.prompt_ids) if self._thinking else "answering"
        form = FORMATS.get(self._settings.tool_call_parser or "") if body.may_call_tools else None
        return [
            (
                ReasoningSplitter(state),
                ToolSplitter(form, names, body.parallel_tool_calls, body.tool_choice != "auto") if form else None,
            )
            for _ in range(body.n)
        ]

    def _echo(self) -> str:
        """The message that is being continued."""
        repeats = self._body.echo and not self._body.add_generation_prompt
        return "".join(str(last["content"]) for last in self._body.messages if repeats and last["role"] == "assistant")

    def _logprobs(self, piece: CompletionOutput) -> dict[str, Any] | None:
        def entry(token: int, logprob: Logprob) -> dict[str, Any]:
            name = self._name(token)
            spelled = self._tokenizer.token_bytes(token) if self._tokenizer else name.encode()
            return {"token": name, "logprob": finite(logprob), "bytes": list(spelled)}

        def best(found: dict[int, Logprob]) -> list[dict[str, Any]]:
            ordered = sorted(found.items(), key=lambda item: -item[1].logprob)
            everything = self._body.top_logprobs == -1 or self._body.logprob_token_ids
            return [entry(*item) for item in ordered[: None if everything else self._body.top_logprobs]]

        if piece.logprobs is None:
            return None
        scored = zip(piece.token_ids, piece.logprobs, strict=True)
        return {"content": [entry(token, found[token]) | {"top_logprobs": best(found)} for token, found in scored]}
