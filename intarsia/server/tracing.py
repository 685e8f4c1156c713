"""Sends an OpenTelemetry span for each request that runs the model, with vLLM's name and attributes.

A span holds sizes, times and sampling options, and never a prompt or an output. OpenTelemetry is imported only by a
server that traces, since it is an extra.
"""

import asyncio
import importlib
import os
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from intarsia import __version__
from intarsia.serving.output_processor.generation import Generation

_EXPORTER_MODULES = {
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
}
# This sends the span of the HTTP request that is being served, given its attributes.
_send_span: ContextVar[Callable[[dict[str, Any]], None] | None] = ContextVar("send_span", default=None)


def exporter_factory(endpoint: str) -> Callable[[], Any]:
    """Returns what makes the exporter. Raises ValueError if that cannot work, so call it before the model loads."""
    protocol = os.getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.getenv("OTEL_EXPORTER_OTLP_PROTOCOL") or "grpc"
    if protocol not in _EXPORTER_MODULES:
        raise ValueError(f"The OTLP protocol {protocol!r} is not supported; choose grpc or http/protobuf.")
    if protocol != "grpc" and not endpoint.startswith(("http://", "https://")):
        raise ValueError(f"With {protocol}, --otlp-traces-endpoint must be a URL such as http://HOST:4318/v1/traces.")
    try:
        exporter_type = importlib.import_module(_EXPORTER_MODULES[protocol]).OTLPSpanExporter
    except ImportError:
        raise ValueError("--otlp-traces-endpoint needs OpenTelemetry: install Intarsia's `otel` extra.") from None
    options = {"insecure": not endpoint.startswith("https://")} if protocol == "grpc" else {}
    return partial(exporter_type, endpoint=endpoint, **options)


class TracingMiddleware:
    """Notes when each request arrives and which trace it belongs to. Spans leave in batches, from another thread."""

    def __init__(self, app: ASGIApp, make_exporter: Callable[[], Any]) -> None:
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        self._app = app
        resource = Resource.create()  # This reads OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES.
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "intarsia"}))
        # This is not made the global provider, to which libraries would add spans that may quote a request.
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(make_exporter()))
        self._tracer = self._provider.get_tracer("intarsia", __version__)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, partial(self._receive_lifespan, receive), send)
        token = _send_span.set(partial(self._send_span, Headers(scope=scope), time.time_ns()))
        try:
            await self._app(scope, receive, send)
        finally:
            _send_span.reset(token)

    async def _receive_lifespan(self, receive: Receive) -> Any:
        message = await receive()
        if message["type"] == "lifespan.shutdown":
            await asyncio.to_thread(self._provider.shutdown)  # This sends the last spans.
        return message

    def _send_span(self, headers: Headers, start_time: int, attributes: dict[str, Any]) -> None:
        from opentelemetry.trace import SpanKind, StatusCode
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        parent = TraceContextTextMapPropagator().extract(headers)
        span = self._tracer.start_span("llm_request", parent, SpanKind.SERVER, attributes, start_time=start_time)
        if "error" in attributes["gen_ai.response.finish_reasons"]:
            span.set_status(StatusCode.ERROR)
        span.end()


def trace_request(request_id: str, model: str, generations: Sequence[Generation]) -> None:
    """Sends the span of a request that has ended, if the server traces. Call it in the request's context."""
    send_span = _send_span.get()
    if send_span is None:
        return
    params = generations[0].params
    reasons = {reason or "abort" for generation in generations for reason in generation.finish_reasons}
    attributes = {
        "gen_ai.request.id": request_id,
        "gen_ai.request.max_tokens": params.max_tokens,
        "gen_ai.request.n": params.n,
        "gen_ai.request.temperature": params.temperature,
        "gen_ai.request.top_p": params.top_p,
        "gen_ai.response.model": model,
        "gen_ai.response.finish_reasons": sorted(reasons),
        "gen_ai.usage.prompt_tokens": sum(len(generation.prompt_ids) for generation in generations),
        "gen_ai.usage.completion_tokens": sum(generation.generated_tokens for generation in generations),
        "gen_ai.usage.num_sequences": sum(len(generation.requests) for generation in generations),
        **_latencies(generations),
    }
    send_span({name: value for name, value in attributes.items() if value is not None})


def _latencies(generations: Sequence[Generation]) -> dict[str, float]:
    """Returns the seconds of each phase that the request has reached. Its first sample to reach one begins it."""
    times = [request.times for generation in generations for request in generation.requests]
    queued = min(one.queued_ts for one in times)
    scheduled = min((one.scheduled_ts for one in times if one.scheduled_ts), default=None)
    first_token = min((one.first_token_ts for one in times if one.first_token_ts), default=None)
    last_token = max(one.last_token_ts for one in times)

    seconds = {"e2e": time.monotonic() - queued}
    if scheduled:
        seconds["time_in_queue"] = scheduled - queued
    if scheduled and first_token:
        seconds["time_to_first_token"] = first_token - queued
        seconds["time_in_model_prefill"] = first_token - scheduled
        seconds["time_in_model_decode"] = last_token - first_token
        seconds["time_in_model_inference"] = last_token - scheduled
    return {f"gen_ai.latency.{name}": value for name, value in seconds.items()}
