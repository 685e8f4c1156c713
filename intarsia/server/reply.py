"""One request to generate, from its body to its response."""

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
from intarsia.server.errors import ApiError
from intarsia.server.following import follow
from intarsia.server.metrics import Metrics
from intarsia.server.settings import Settings
from intarsia.server.writers import Writer
from intarsia.serving.errors import EngineStoppedError, InputError
from intarsia.serving.outputs import CompletionOutput, RequestOutput
from intarsia.serving.service import Service

# A payload of a few bytes can declare many rows, by repeating one.
MAX_ROW_BYTES = 2**31


async def respond(
    request: Request, writer: type[Writer[Any]], service: Service, settings: Settings, metrics: Metrics
) -> Response:
    chunks = await read_body(request)
    reply = await asyncio.to_thread(lambda: Reply(parse_json(chunks), writer, service, settings, metrics))
    if reply.body.stream:
        return StreamingResponse(reply.events(request.receive), media_type="text/event-stream")
    pieces = [piece async for piece in reply.pieces(request.receive)]
    return Response(await asyncio.to_thread(reply.whole, pieces), media_type="application/json")


class Reply:
    def __init__(
        self, content: Any, writer: type[Writer[Any]], service: Service, settings: Settings, metrics: Metrics
    ) -> None:
        """Parses, decodes and checks: work for a thread, not for the event loop."""
        self._service, self._settings, self._metrics = service, settings, metrics
        self.body = body = writer.body_type.parse(content)
        del content
        if body.model and body.model not in settings.model_names:
            raise ApiError(
                404,
                f"The model `{body.model[:200]}` does not exist; `{settings.model_names[0]}` does.",
                "model",
            )
        params = body.sampling_params(service.defaults.sampling)
        if (asked := body.own_sampling()["max_tokens"] or 0) > (most := service.model_config.max_model_len):
            raise InputError(f"max_tokens is {asked}; expected at most max_model_len ({most}).", "max_tokens")
        self._head = {
            "id": f"{writer.id_prefix}-{body.request_id or uuid.uuid4().hex}",
            "object": writer.objects[body.stream],
            "created": int(time.time()),
            "model": body.model or settings.model_names[0],
            "system_fingerprint": None,
        }
        prompts = body.take_prompts(settings)
        self._generations = service.prepare(prompts, [params] * len(prompts), body.tokenization(), MAX_ROW_BYTES)
        self._writers = [writer(body, g, index, service.tokenizer) for index, g in enumerate(self._generations)]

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
        written = [self._writers[position].write(output, piece) for position, output, piece in pieces]
        choices = sorted((fields["choices"][0] for fields in written), key=lambda choice: choice["index"])
        return to_json(self._head | written[0] | {"choices": choices, "usage": self._usage()})

    async def events(self, receive: Receive) -> AsyncIterator[bytes]:
        options = self.body.stream_options
        try:
            async for position, output, piece in self.pieces(receive):
                write = partial(self._piece_event, position, output, piece)
                is_long = output.prompt_logprobs and piece.index not in self._writers[position].begun
                yield await asyncio.to_thread(write) if is_long else write()
            if options and options.include_usage:
                yield _event(self._head | {"choices": [], "usage": self._usage()})
        except (InputError, EngineStoppedError) as error:
            yield _event(ApiError.of(error).body())
        yield b"data: [DONE]\n\n"

    def _piece_event(self, position: int, output: RequestOutput, piece: CompletionOutput) -> bytes:
        writer, options = self._writers[position], self.body.stream_options
        fields, usage = writer.write(output, piece), None
        if options and options.include_usage and options.continuous_usage_stats:
            usage = _usage(len(output.prompt_token_ids), writer.generated[piece.index])
        return _event(self._head | fields | {"usage": usage})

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
