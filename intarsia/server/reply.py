"""One HTTP request that runs the model, from its parsed body to its response."""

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
from intarsia.serving.api.async_output_stream import AsyncOutputStream
from intarsia.serving.errors import EngineStoppedError, InputError
from intarsia.serving.generation import Generation
from intarsia.serving.intake.adapters import LoRARequest
from intarsia.serving.outputs import CompletionOutput, RequestOutput
from intarsia.serving.sampling_params import RequestOutputKind, SamplingParams
from intarsia.serving.service import Service

logger = logging.getLogger(__name__)

# The limit on the body is not enough: a tensor file of a few bytes can declare many rows, by repeating one.
MAX_DECODED_BYTES = 2**31
END_OF_STREAM = b"data: [DONE]\n\n"

# The index of the prompt, its output, and one of that output's completions.
_Result = tuple[int, RequestOutput, CompletionOutput]


class Reply:
    """Call `start`, and then either `full_response` or `stream_response`, as `is_streaming` says."""

    _stream: AsyncOutputStream

    def __init__(
        self,
        content: Any,
        writer_type: type[Writer[Any]],
        service: Service,
        settings: Settings,
        request_id: str,
        claim: Claim,
    ) -> None:
        """Decodes and checks the whole request, but submits nothing to the engine."""
        self._service = service
        self._settings = settings
        self._request_id = request_id
        self._items_key = writer_type.items_key
        self._disconnect_watcher: asyncio.Task[None] | None = None
        self._metrics: Metrics | None = None

        self.body = writer_type.body_type.parse(content, service, settings)
        params = self.body.sampling_params(service, settings)
        self.is_streaming = params.output_kind is RequestOutputKind.DELTA
        # The fields that the response, or every chunk of the stream, begins with.
        self._envelope = {
            "id": f"{writer_type.id_prefix}-{self.body.request_id or request_id}",
            "object": writer_type.chunk_object if self.is_streaming else writer_type.response_object,
            "created": int(time.time()),
            "model": self.body.model or settings.served_model_name[0],
            "system_fingerprint": None,
        }
        self._generations = self._prepare(params, claim)
        self._writers = [
            writer_type(self.body, generation, prompt_index, service, settings)
            for prompt_index, generation in enumerate(self._generations)
        ]

    def draw_seeds(self, seeds: random.Random) -> None:
        """Seeds the samples from `seeds`, unless the request brought a seed of its own."""
        for generation in self._generations:
            generation.draw_seeds(seeds)

    def start(
        self,
        wait_for_disconnect: Callable[[], Coroutine[Any, Any, None]] | None = None,
        metrics: Metrics | None = None,
    ) -> None:
        """Submits the prompts to the engine. They are aborted if `wait_for_disconnect` returns."""
        self._stream = AsyncOutputStream(self._service, self._generations)
        self._metrics = metrics
        if wait_for_disconnect:
            self._disconnect_watcher = asyncio.create_task(wait_for_disconnect())
            self._disconnect_watcher.add_done_callback(partial(_abort, self._stream))

    async def full_response(self) -> Any:
        results = [result async for result in self._results()]
        responses = await asyncio.to_thread(self._write_each, results)
        # Each of these responses has one choice. The other fields are taken from the first.
        items = [response[self._items_key][0] for response in responses]
        items.sort(key=lambda item: item["index"])
        return self._envelope | responses[0] | {self._items_key: items, "usage": self._total_usage()}

    async def stream_response(self) -> AsyncIterator[bytes]:
        """Yields server-sent events."""
        options = self.body.stream_options
        try:
            async with aclosing(self._results()) as results:
                async for prompt_index, output, completion in results:
                    writer = self._writers[prompt_index]
                    if writer.is_slow_to_write(output, completion):
                        yield await asyncio.to_thread(self._write_events, writer, output, completion)
                    else:
                        yield self._write_events(writer, output, completion)
            if options and options.include_usage:
                yield event(self._envelope | {"choices": [], "usage": self._total_usage()})
        except (InputError, EngineStoppedError) as error:
            yield event(ApiError.of(error).body())
        yield END_OF_STREAM

    def _prepare(self, params: SamplingParams, claim: Claim) -> list[Generation]:
        body = self.body
        prompts = body.take_prompts(self._settings)
        vocab_size = self._service.limits.vocab_size

        def admit(row_bytes: int, positions: int) -> None:
            size = row_bytes + positions * body.bytes_per_position(params, vocab_size)
            if size > MAX_DECODED_BYTES:
                is_only_rows = size == row_bytes and not params.return_hidden_states and not params.steering
                raise InputError(
                    f"The request comes to {size} bytes or more in prompt_embeds, pixels, steering, hidden states, "
                    f"attention and prompt logprobs, over all its choices; expected at most {MAX_DECODED_BYTES}.",
                    "prompt_embeds" if is_only_rows else None,
                )
            claim(len(prompts) * params.n, size)

        return self._service.prepare(prompts, params, body.tokenization(), admit, self._lora_request())

    def _lora_request(self) -> LoRARequest | None:
        """`model` may name a LoRA adapter. If the base model has the same name, the base model wins."""
        model = self.body.model
        if model and model not in self._settings.served_model_name:
            return LoRARequest(model)
        return None

    async def _results(self) -> AsyncGenerator[_Result, None]:
        try:
            async with aclosing(self._stream.outputs()) as outputs:
                async for prompt_index, output in outputs:
                    for completion in output.outputs:
                        if completion.finish_reason == "error":
                            raise InputError(str(completion.stop_reason))
                        yield prompt_index, output, completion
        finally:
            if self._disconnect_watcher:
                self._disconnect_watcher.cancel()
            if self._metrics:
                self._metrics.record(self._generations)
                self._log_summary()

    def _write_each(self, results: list[_Result]) -> list[dict[str, Any]]:
        return [self._writers[prompt_index].write(output, completion) for prompt_index, output, completion in results]

    def _write_events(self, writer: Writer[Any], output: RequestOutput, completion: CompletionOutput) -> bytes:
        """The event for one delta. Before a choice's first delta, the route may have an opening event."""
        events = b""
        if completion.index not in writer.started:
            opening = writer.opening_chunk(output, completion)
            if opening:
                events = self._chunk_event(opening, output, writer.token_counts[completion.index])
        fields = writer.write(output, completion)
        return events + self._chunk_event(fields, output, writer.token_counts[completion.index])

    def _chunk_event(self, fields: dict[str, Any], output: RequestOutput, completion_tokens: int) -> bytes:
        options = self.body.stream_options
        usage = None
        if options and options.include_usage and options.continuous_usage_stats:
            usage = _usage(len(output.prompt_token_ids), completion_tokens)
        return event(self._envelope | fields | {"usage": usage})

    def _total_usage(self) -> dict[str, Any]:
        completion_tokens = sum(sum(writer.token_counts) for writer in self._writers)
        usage = _usage(self._prompt_tokens(), completion_tokens)
        if self._settings.enable_prompt_tokens_details:
            cached_tokens = sum(generation.cached_tokens for generation in self._generations)
            usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
        return usage

    def _prompt_tokens(self) -> int:
        return sum(len(generation.prompt_ids) for generation in self._generations)

    def _log_summary(self) -> None:
        output_tokens = 0
        finish_reasons: Counter[str] = Counter()
        for generation in self._generations:
            output_tokens += sum(len(request.output_ids) for request in generation.requests)
            finish_reasons.update(reason or "abort" for reason in generation.finish_reasons)
        first_request = self._generations[0].requests[0]
        logger.info(
            "Request %s: %d positions in, %d tokens out, %.2f s, %s",
            self._request_id,
            self._prompt_tokens(),
            output_tokens,
            time.monotonic() - first_request.times.queued_ts,
            ", ".join(f"{count} {reason}" for reason, count in finish_reasons.items()),
        )


def _abort(stream: AsyncOutputStream, _watcher: object) -> None:
    stream.abort()


def _usage(prompt_tokens: int, completion_tokens: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": None,
    }


def event(content: dict[str, Any]) -> bytes:
    return b"data: " + to_json(content) + b"\n\n"
