"""The choices of POST /v1/chat/completions."""

from typing import Any

from intarsia.server.protocol import ChatRequest
from intarsia.server.writers import Writer, finite
from intarsia.serving.outputs import CompletionOutput, Logprob, RequestOutput


class ChatWriter(Writer[ChatRequest]):
    body_type, id_prefix, objects = ChatRequest, "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def write(self, output: RequestOutput, piece: CompletionOutput) -> dict[str, Any]:
        is_first = piece.index not in self.begun
        message: dict[str, Any] = {"content": piece.text}
        if is_first:
            message = {"role": "assistant", "content": self._echo() + piece.text}
        choice = {"delta" if self._body.stream else "message": message, "logprobs": self._logprobs(piece)}
        return {"choices": [choice | self._shared_fields(piece)]} | self._prompt_fields(output, is_first)

    def _echo(self) -> str:
        """The message that is being continued."""
        repeats = self._body.echo and not self._body.add_generation_prompt
        return "".join(str(last["content"]) for last in self._body.messages if repeats and last["role"] == "assistant")

    def _logprobs(self, piece: CompletionOutput) -> dict[str, Any] | None:
        def entry(token: int, logprob: Logprob) -> dict[str, Any]:
            name = self._name(token)
            return {"token": name, "logprob": finite(logprob), "bytes": list(name.encode())}

        def best(found: dict[int, Logprob]) -> list[dict[str, Any]]:
            ordered = sorted(found.items(), key=lambda item: -item[1].logprob)
            everything = self._body.top_logprobs == -1 or self._body.logprob_token_ids
            return [entry(*item) for item in ordered[: None if everything else self._body.top_logprobs]]

        if piece.logprobs is None:
            return None
        scored = zip(piece.token_ids, piece.logprobs, strict=True)
        return {"content": [entry(token, found[token]) | {"top_logprobs": best(found)} for token, found in scored]}
