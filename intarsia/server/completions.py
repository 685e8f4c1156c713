"""POST /v1/completions."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json
from starlette.types import Receive

from intarsia.server.choices import ChoiceWriter
from intarsia.server.errors import ApiError
from intarsia.server.following import follow
from intarsia.server.metrics import Metrics
from intarsia.server.protocol import CompletionRequest
from intarsia.server.settings import Settings
from intarsia.serving.errors import EngineStoppedError, InputError
from intarsia.serving.generation import Generation
from intarsia.serving.outputs import CompletionOutput, RequestOutput
from intarsia.serving.service import Service

# A payload of a few bytes can declare many rows, by repeating one.
MAX_ROW_BYTES = 2**31


async def complete(request: Request, service: Service, settings: Settings, metrics: Metrics) -> Response:
    # Read here and not by FastAPI, which would parse it on the event loop and keep it until the response ends.
    chunks = [chunk async for chunk in request.stream()]
    completion = await asyncio.to_thread(_Completion, chunks, service, settings, metrics)
    if completion.body.stream:
        return StreamingResponse(completion.events(request.receive), media_type="text/event-stream")
    pieces = [piece async for piece in completion.pieces(request.receive)]
    return Response(await asyncio.to_thread(completion.whole, pieces), media_type="application/json")


class _Completion:
    def __init__(self, chunks: list[bytes], service: Service, settings: Settings, metrics: Metrics) -> None:
        """Parses, decodes and checks: work for a thread, not for the event loop."""
        self._service, self._settings, self._metrics = service, settings, metrics
        self.body = body = CompletionRequest.parse(b"".join(chunks))
        chunks.clear()
        if body.model and body.model not in settings.model_names:
            raise ApiError(
                404,
                f"The model `{body.model[:200]}` does not exist; `{settings.model_names[0]}` does.",
                "model",
            )
        if body.max_tokens > (most := service.model_config.max_model_len):
            raise InputError(f"max_tokens is {body.max_tokens}; expected at most max_model_len ({most}).", "max_tokens")
        self._head = {
            "id": f"cmpl-{body.request_id or uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": body.model or settings.model_names[0],
            "system_fingerprint": None,
        }
        self._generations = self._prepare()
        self._writers = [ChoiceWriter(body, g, index, service.tokenizer) for index, g in enumerate(self._generations)]

    async def pieces(self, receive: Receive) -> AsyncIterator[tuple[int, RequestOutput, CompletionOutput]]:
        try:
            async with aclosing(follow(self._service, self._generations, receive)) as outputs:
                async for position, output in outputs:
                    for piece in output.outputs:
                        if piece.finish_reason == "error":
                            raise InputError(str(piece.stop_reason))
                        yield position, output, piece
        finally:
            self._metrics.record(self._generations)

    def whole(self, pieces: list[tuple[int, RequestOutput, CompletionOutput]]) -> bytes:
        choices = [self._writers[position].write(output, piece) for position, output, piece in pieces]
        choices.sort(key=lambda choice: choice["index"])
        return to_json(self._head | {"choices": choices, "usage": self._usage()})

    async def events(self, receive: Receive) -> AsyncIterator[bytes]:
        options = self.body.stream_options
        with_usage = options and options.include_usage
        try:
            async for position, output, piece in self.pieces(receive):
                choice, usage = self._writers[position].write(output, piece), None
                if options and with_usage and options.continuous_usage_stats:
                    usage = _usage(len(output.prompt_token_ids), self._writers[position].generated[piece.index])
                yield _event(self._head | {"choices": [choice], "usage": usage})
            if with_usage:
                yield _event(self._head | {"choices": [], "usage": self._usage()})
        except (InputError, EngineStoppedError) as error:
            yield _event(ApiError.of(error).body())
        yield b"data: [DONE]\n\n"

    def _prepare(self) -> list[Generation]:
        prompts, how = self.body.take_prompts(), self.body.tokenization()
        params = self.body.sampling_params(self._service.defaults.sampling)
        generations, row_bytes = [], 0
        for index, prompt in enumerate(prompts):
            try:
                generations.append(self._service.prepare(f"{self._head['id']}-{index}", prompt, params, how))
            except InputError as error:
                raise (InputError(f"Prompt {index}: {error}", error.param) if len(prompts) > 1 else error) from None
            row_bytes += generations[-1].requests[0].prompt.row_bytes
            if row_bytes > MAX_ROW_BYTES:
                raise InputError(
                    f"prompt_embeds decodes to more than {MAX_ROW_BYTES} bytes; send it in several requests.",
                    "prompt_embeds",
                )
        return generations

    def _usage(self) -> dict[str, Any]:
        prompt_tokens = sum(len(generation.prompt_ids) for generation in self._generations)
        usage = _usage(prompt_tokens, sum(sum(writer.generated) for writer in self._writers))
        if self._settings.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {"cached_tokens": sum(g.cached_tokens for g in self._generations)}
        return usage


def _usage(prompt_tokens: int, completion_tokens: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": None,
    }


def _event(content: dict[str, Any]) -> bytes:
    return b"data: " + to_json(content) + b"\n\n"
