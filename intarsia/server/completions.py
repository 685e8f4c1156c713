"""POST /v1/completions."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json
from starlette.types import Receive

from intarsia.server.body import parse_json, read_body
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
    chunks = await read_body(request)
    completion = await asyncio.to_thread(_Completion, chunks, service, settings, metrics)
    if completion.body.stream:
        return StreamingResponse(completion.events(request.receive), media_type="text/event-stream")
    pieces = [piece async for piece in completion.pieces(request.receive)]
    return Response(await asyncio.to_thread(completion.whole, pieces), media_type="application/json")


class _Completion:
    def __init__(self, chunks: list[bytes], service: Service, settings: Settings, metrics: Metrics) -> None:
        """Parses, decodes and checks: work for a thread, not for the event loop."""
        self._service, self._settings, self._metrics = service, settings, metrics
        self.body = body = CompletionRequest.parse(parse_json(chunks))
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
        try:
            async for position, output, piece in self.pieces(receive):
                write = partial(self._piece_event, position, output, piece)
                is_long = output.prompt_logprobs and not self._writers[position].has_begun(piece.index)
                yield await asyncio.to_thread(write) if is_long else write()
            if options and options.include_usage:
                yield _event(self._head | {"choices": [], "usage": self._usage()})
        except (InputError, EngineStoppedError) as error:
            yield _event(ApiError.of(error).body())
        yield b"data: [DONE]\n\n"

    def _piece_event(self, position: int, output: RequestOutput, piece: CompletionOutput) -> bytes:
        writer, options = self._writers[position], self.body.stream_options
        choice, usage = writer.write(output, piece), None
        if options and options.include_usage and options.continuous_usage_stats:
            usage = _usage(len(output.prompt_token_ids), writer.generated[piece.index])
        return _event(self._head | {"choices": [choice], "usage": usage})

    def _prepare(self) -> list[Generation]:
        prompts, how = self.body.take_prompts(), self.body.tokenization()
        params = self.body.sampling_params(self._service.defaults.sampling)
        return self._service.prepare(prompts, [params] * len(prompts), how, MAX_ROW_BYTES)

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
