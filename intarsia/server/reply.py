"""One request to generate, from its parsed body to its response."""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import aclosing
from functools import partial
from typing import Any

from pydantic_core import to_json

from intarsia.server.admission import Claim
from intarsia.server.errors import ApiError
from intarsia.server.metrics import Metrics
from intarsia.server.settings import Settings
from intarsia.server.writers import Writer
from intarsia.serving.api.follower import Follower
from intarsia.serving.errors import EngineStoppedError, InputError
from intarsia.serving.intake.adapters import LoRARequest
from intarsia.serving.outputs import CompletionOutput, RequestOutput
from intarsia.serving.sampling_params import RequestOutputKind
from intarsia.serving.service import Service

logger = logging.getLogger(__name__)

# A payload of a few bytes can declare many rows, by repeating one.
MAX_DECODED_BYTES = 2**31


class Reply:
    _follower: Follower

    def __init__(
        self, content: Any, writer: type[Writer[Any]], service: Service, settings: Settings, name: str, claim: Claim
    ) -> None:
        """Decodes and checks everything, and starts nothing."""
        self._service, self._settings, self._name = service, settings, name
        self.body = body = writer.body_type.parse(content, service, settings)
        params = body.sampling_params(service, settings)
        self.streams, self._items = params.output_kind is RequestOutputKind.DELTA, writer.items
        self._head = {
            "id": f"{writer.id_prefix}-{body.request_id or name}",
            "object": writer.objects[self.streams],
            "created": int(time.time()),
            "model": body.model or settings.served_model_name[0],
            "system_fingerprint": None,
        }
        prompts = body.take_prompts(settings)

        def admit(row_bytes: int, positions: int) -> None:
            size = row_bytes + positions * body.bytes_per_position(params, service.limits.vocab_size)
            if size > MAX_DECODED_BYTES:
                raise InputError(
                    f"The request comes to {size} bytes or more in prompt_embeds, pixels, hidden states and prompt "
                    f"logprobs, over all its choices; expected at most {MAX_DECODED_BYTES}.",
                    "prompt_embeds" if size == row_bytes and not params.return_hidden_states else None,
                )
            claim(len(prompts) * params.n, size)

        is_adapted = body.model in service.adapters.paths and body.model not in settings.served_model_name
        lora = LoRARequest(body.model) if is_adapted else None
        self._generations = service.prepare(prompts, params, body.tokenization(), admit, lora)
        self._writers = [writer(body, g, at, service, settings) for at, g in enumerate(self._generations)]
        self._watcher: asyncio.Task[None] | None = None
        self._metrics: Metrics | None = None

    def draw_seeds(self, seeds: random.Random) -> None:
        """For the prompts of a request that brought no seed."""
        for generation in self._generations:
            generation.draw_seeds(seeds)

    def start(
        self, hang_up: Callable[[], Coroutine[Any, Any, None]] | None = None, metrics: Metrics | None = None
    ) -> None:
        """`hang_up` returns when the client has gone."""
        self._follower, self._metrics = Follower(self._service, self._generations), metrics
        if hang_up:
            self._watcher = asyncio.create_task(hang_up())
            self._watcher.add_done_callback(partial(_abort, self._follower))

    async def whole(self) -> dict[str, Any]:
        pieces = [piece async for piece in self._pieces()]
        written = await asyncio.to_thread(lambda: [self._writers[at].write(out, piece) for at, out, piece in pieces])
        choices = sorted((fields[self._items][0] for fields in written), key=lambda choice: choice["index"])
        return self._head | written[0] | {self._items: choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[bytes]:
        options = self.body.stream_options
        try:
            async with aclosing(self._pieces()) as pieces:
                async for position, output, piece in pieces:
                    write = partial(self._piece_event, position, output, piece)
                    is_long = output.prompt_logprobs and piece.index not in self._writers[position].begun
                    is_long = is_long or piece.hidden_states is not None
                    yield await asyncio.to_thread(write) if is_long else write()
            if options and options.include_usage:
                yield _event(self._head | {"choices": [], "usage": self._usage()})
        except (InputError, EngineStoppedError) as error:
            yield _event(ApiError.of(error).body())
        yield b"data: [DONE]\n\n"

    async def _pieces(self) -> AsyncGenerator[tuple[int, RequestOutput, CompletionOutput], None]:
        try:
            async with aclosing(self._follower.outputs()) as outputs:
                async for position, output in outputs:
                    for piece in output.outputs:
                        if piece.finish_reason == "error":
                            raise InputError(str(piece.stop_reason))
                        yield position, output, piece
        finally:
            if self._watcher:
                self._watcher.cancel()
            if self._metrics:
                self._metrics.record(self._generations)
                self._log()

    def _log(self) -> None:
        requests = [request for generation in self._generations for request in generation.requests]
        endings = Counter(reason or "abort" for generation in self._generations for reason in generation.finish_reasons)
        logger.info(
            "Request %s: %d positions in, %d tokens out, %.2f s, %s",
            self._name,
            sum(len(generation.prompt_ids) for generation in self._generations),
            sum(len(request.output_ids) for request in requests),
            time.monotonic() - requests[0].times.queued_ts,
            ", ".join(f"{count} {reason}" for reason, count in endings.items()),
        )

    def _piece_event(self, position: int, output: RequestOutput, piece: CompletionOutput) -> bytes:
        writer, options = self._writers[position], self.body.stream_options

        def event(fields: dict[str, Any]) -> bytes:
            counts = options and options.include_usage and options.continuous_usage_stats
            usage = _usage(len(output.prompt_token_ids), writer.generated[piece.index]) if counts else None
            return _event(self._head | fields | {"usage": usage})

        opening = None if piece.index in writer.begun else writer.opening(output, piece)
        return (event(opening) if opening else b"") + event(writer.write(output, piece))

    def _usage(self) -> dict[str, Any]:
        prompt_tokens = sum(len(generation.prompt_ids) for generation in self._generations)
        usage = _usage(prompt_tokens, sum(sum(writer.generated) for writer in self._writers))
        if self._settings.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {"cached_tokens": sum(g.cached_tokens for g in self._generations)}
        return usage


def _abort(follower: Follower, _: object) -> None:
    follower.abort()


def _usage(prompt_tokens: int, completion_tokens: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": None,
    }


def _event(content: dict[str, Any]) -> bytes:
    return b"data: " + to_json(content) + b"\n\n"
