"""Takes one HTTP request that runs the model from its parsed body to its response."""

import logging
import random
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from intarsia.server.http.admission import Reserve
from intarsia.server.http.errors import ApiError
from intarsia.server.http.json_writer import large_json, small_json
from intarsia.server.metrics import Metrics
from intarsia.server.protocol.base import LOGPROB_BYTES
from intarsia.server.routes.writers import Writer
from intarsia.server.settings import Settings
from intarsia.server.tracing import trace_request
from intarsia.serving.entrypoints.async_output_stream import AsyncOutputStream
from intarsia.serving.inputs.caller import OWNER, Caller
from intarsia.serving.output_processor.generation import Generation
from intarsia.serving.service import Service
from intarsia.serving.thread_pools.sized import OUTPUT_POOLS, QUICK_OUTPUT
from intarsia.serving.types.errors import EngineStoppedError, InputError
from intarsia.serving.types.outputs import CompletionOutput, RequestOutput
from intarsia.serving.types.sampling_params import RequestOutputKind, SamplingParams

logger = logging.getLogger(__name__)

# The limit on the body is not enough: a tensor file of a few bytes can declare many rows, by repeating one.
MAX_DECODED_BYTES = 2**31
_TOKEN_BYTES = 96  # A generated token's id and text take this much, first as Python objects and then as JSON.
_KEPT_LOGPROBS_BYTES = 128  # The engine keeps this much for one token's logprobs, beside the numbers themselves.
_PROMPT_POSITION_BYTES = 48  # This covers a position's id, as a number in a list, and its share of a page's key.
END_OF_STREAM = b"data: [DONE]\n\n"
# These errors end a stream with an event that says why.
STREAM_ERRORS = (ApiError, InputError, EngineStoppedError)

Written = TypeVar("Written")

# A result is the index of a prompt, its output, and one of that output's completions.
_Result = tuple[int, RequestOutput, CompletionOutput]


class Reply:
    """Runs one request's prompts, and writes its response.

    Call `start`, and then either `full_response` or `stream_response`, as `is_streaming` says.
    """

    _stream: AsyncOutputStream

    def __init__(
        self,
        content: Any,
        writer_type: type[Writer[Any]],
        service: Service,
        settings: Settings,
        request_id: str,
        reserve: Reserve,
        caller: Caller = OWNER,
    ) -> None:
        """Decodes and checks the whole request, but submits nothing to the engine."""
        self._service = service
        self._settings = settings
        self._request_id = request_id
        self._items_key = writer_type.items_key
        self._failure: ApiError | None = None
        self._metrics: Metrics | None = None
        self._decoded_bytes = 0

        self.body = writer_type.body_type.parse(content, service, settings)
        params = self.body.sampling_params(service, settings)
        self.is_streaming = params.output_kind is RequestOutputKind.DELTA
        # The response, or every chunk of the stream, begins with these fields.
        self._envelope = {
            "id": f"{writer_type.id_prefix}-{self.body.request_id or request_id}",
            "object": writer_type.chunk_object if self.is_streaming else writer_type.response_object,
            "created": int(time.time()),
            "model": self.body.model or settings.served_model_name[0],
            "system_fingerprint": None,
        }
        self._generations = self._prepare(params, reserve, caller)
        for generation in self._generations:
            generation.make_logprobs_lazy()
        self._writers = [
            writer_type(self.body, generation, prompt_index, service, settings)
            for prompt_index, generation in enumerate(self._generations)
        ]
        self._reserve_for_response(params, reserve)

    @property
    def row_bytes(self) -> int:
        """Returns the size of the prompts' rows. The engine counts these once the reply has started."""
        return sum(generation.row_bytes for generation in self._generations)

    @property
    def generated_bytes(self) -> int:
        """Estimates the memory that the output takes so far, and that writing its unwritten part will take."""
        total = 0
        for generation, writer in zip(self._generations, self._writers, strict=True):
            generated = generation.generated_tokens
            unwritten = generated
            if not self._keeps_what_it_writes:
                unwritten -= sum(writer.token_counts)
            total += generated * _TOKEN_BYTES
            if logprobs := generation.logprobs_per_token:
                total += generated * (_KEPT_LOGPROBS_BYTES + 8 * logprobs) + unwritten * logprobs * LOGPROB_BYTES
        return total

    @property
    def _keeps_what_it_writes(self) -> bool:
        return not self.is_streaming

    @property
    def output_size(self) -> int:
        """Estimates the size of the whole response, in tokens and logprobs."""
        samples = sum(len(generation.requests) for generation in self._generations)
        return samples + (self._repeated_bytes + self.generated_bytes) // _TOKEN_BYTES

    def draw_seeds(self, seeds: random.Random) -> None:
        """Seeds the samples from `seeds`, unless the request brought a seed of its own."""
        for generation in self._generations:
            generation.draw_seeds(seeds)

    def start(self, metrics: Metrics | None = None) -> None:
        """Submits the prompts to the engine. Cancelling the response aborts them."""
        self._stream = AsyncOutputStream(self._service, self._generations)
        self._metrics = metrics

    def abort(self) -> None:
        self._stream.abort()

    def fail(self, error: ApiError) -> None:
        """Ends the response with this error, even though nothing is wrong with the request."""
        self._failure = error
        self.abort()

    async def full_response(self) -> Any:
        results = [result async for result in self._results()]
        responses = await self._in_turn(self.output_size, partial(self._write_each, results))
        # Each of these responses has one choice. The other fields are taken from the first.
        items = [response[self._items_key][0] for response in responses]
        items.sort(key=lambda item: item["index"])
        items = self._writers[0].arrange(items)
        return self._envelope | responses[0] | {self._items_key: items, "usage": self._total_usage()}

    async def stream_response(self) -> AsyncGenerator[bytes, None]:
        """Yields server-sent events."""
        options = self.body.stream_options
        try:
            async with aclosing(self._outputs()) as outputs:
                async for prompt_index, output in outputs:
                    writer = self._writers[prompt_index]
                    size = writer.size_of(output)
                    if size <= QUICK_OUTPUT:
                        yield self._write_events(writer, output, small_json)
                    else:
                        yield await OUTPUT_POOLS.run(size, partial(self._write_events, writer, output, large_json))
            if options and options.include_usage:
                yield event(self._envelope | {"choices": [], "usage": self._total_usage()})
        except STREAM_ERRORS as error:
            yield event(ApiError.of(error).body())
        yield END_OF_STREAM

    async def _in_turn(self, size: int, work: Callable[[], Written]) -> Written:
        """Does small work at once, and large work on another thread."""
        if size <= QUICK_OUTPUT:
            return work()
        return await OUTPUT_POOLS.run(size, work)

    def _prepare(self, params: SamplingParams, reserve: Reserve, caller: Caller) -> list[Generation]:
        body = self.body
        prompts = body.take_prompts(self._settings)
        vocab_size = self._service.limits.vocab_size

        def admit(row_bytes: int, positions: int) -> None:
            self._decoded_bytes = row_bytes + positions * body.bytes_per_position(params, vocab_size)
            reaches_in = params.return_hidden_states or params.steering or params.hooks
            is_only_rows = self._decoded_bytes == row_bytes and not reaches_in
            _check_size(self._decoded_bytes, "prompt_embeds" if is_only_rows else None)
            reserve(len(prompts) * params.n, self._decoded_bytes)

        def admit_reading(size: int) -> None:
            reserve(len(prompts) * params.n, self._decoded_bytes + size)

        lora = body.lora_request(self._settings)
        caller = replace(caller, admit=admit, admit_reading=admit_reading)
        return self._service.prepare(prompts, params, body.tokenization(), caller, lora, body.priority)

    def _reserve_for_response(self, params: SamplingParams, reserve: Reserve) -> None:
        """Adds the echoes, prompts and options to the claim. Only the writers know what text each choice repeats."""
        echoed = params.n * sum(writer.echo_bytes for writer in self._writers)
        _check_size(self._decoded_bytes + echoed, "echo")
        self._repeated_bytes = max(self._decoded_bytes - self.row_bytes, 0) + echoed
        texts = sum(len(generation.requests[0].prompt.text or "") for generation in self._generations)
        prompt_bytes = texts + self._prompt_tokens() * _PROMPT_POSITION_BYTES
        reserve(
            len(self._generations) * params.n, self._decoded_bytes + echoed + prompt_bytes + self.body.option_bytes()
        )

    async def _outputs(self) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        try:
            async with aclosing(self._stream.outputs()) as outputs:
                async for prompt_index, output in outputs:
                    if self._failure:
                        raise self._failure
                    for completion in output.outputs:
                        if completion.finish_reason == "error":
                            raise InputError(str(completion.stop_reason))
                    yield prompt_index, output
        finally:
            samples = sum(len(generation.requests) for generation in self._generations)
            if self._metrics and samples <= QUICK_OUTPUT:
                self._record(self._metrics)
            elif self._metrics:
                OUTPUT_POOLS.start(samples, partial(copy_context().run, self._record, self._metrics))

    async def _results(self) -> AsyncGenerator[_Result, None]:
        async with aclosing(self._outputs()) as outputs:
            async for prompt_index, output in outputs:
                for completion in output.outputs:
                    yield prompt_index, output, completion

    def _write_each(self, results: list[_Result]) -> list[dict[str, Any]]:
        return [self._writers[prompt_index].write(output, completion) for prompt_index, output, completion in results]

    def _write_events(self, writer: Writer[Any], output: RequestOutput, encode: Callable[[Any], bytes]) -> bytes:
        """Writes an event for each delta. Before a choice's first, the route may have an opening event."""
        events: list[bytes] = []
        for completion in output.outputs:
            if completion.index not in writer.started and (opening := writer.opening_chunk(output, completion)):
                events += b"data: ", encode(self._chunk(opening, output, 0)), b"\n\n"
            fields = writer.write(output, completion)
            events += b"data: ", encode(self._chunk(fields, output, writer.token_counts[completion.index])), b"\n\n"
        return b"".join(events)

    def _chunk(self, fields: dict[str, Any], output: RequestOutput, completion_tokens: int) -> dict[str, Any]:
        options = self.body.stream_options
        usage = None
        if options and options.include_usage and options.continuous_usage_stats:
            usage = _usage(len(output.prompt_token_ids), completion_tokens)
        return {**self._envelope, **fields, "usage": usage}

    def _total_usage(self) -> dict[str, Any]:
        completion_tokens = sum(sum(writer.token_counts) for writer in self._writers)
        usage = _usage(self._prompt_tokens(), completion_tokens)
        if self._settings.enable_prompt_tokens_details:
            cached_tokens = sum(generation.cached_tokens for generation in self._generations)
            usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
        return usage

    def _prompt_tokens(self) -> int:
        return sum(len(generation.prompt_ids) for generation in self._generations)

    def _record(self, metrics: Metrics) -> None:
        metrics.record(self._generations)
        trace_request(self._request_id, self.body.model or self._settings.served_model_name[0], self._generations)
        output_tokens = 0
        finish_reasons: Counter[str] = Counter()
        for generation in self._generations:
            output_tokens += generation.generated_tokens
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


def _check_size(size: int, param: str | None) -> None:
    if size > MAX_DECODED_BYTES:
        raise InputError(
            f"The request comes to {size} bytes or more in prompt_embeds, pixels, steering, hooks, hidden states, "
            f"attention, echoes and prompt logprobs, over all its choices; expected at most {MAX_DECODED_BYTES}.",
            param,
        )


def _usage(prompt_tokens: int, completion_tokens: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": None,
    }


def event(content: dict[str, Any]) -> bytes:
    return b"data: " + small_json(content) + b"\n\n"
