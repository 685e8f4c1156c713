"""Receives a request's body, prepares it on another thread, runs it, and sends the response."""

from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from asgi_correlation_id import correlation_id
from fastapi import Request, Response

from intarsia.server.http.admission import Admission, Claim, Reserve
from intarsia.server.http.body import parse, parse_upload, read_body
from intarsia.server.http.json_writer import large_json, small_json
from intarsia.server.http.middleware import caller_of
from intarsia.server.http.streaming import PacedResponse, ending_on_disconnect
from intarsia.server.metrics import Metrics
from intarsia.server.protocol.base import RequestBody
from intarsia.server.routes.reply import Reply
from intarsia.server.routes.tokenize import TokenRequest
from intarsia.server.settings import Settings
from intarsia.serving.inputs.caller import Caller
from intarsia.serving.service import Service
from intarsia.serving.thread_pools.sized import OUTPUT_POOLS, QUICK_OUTPUT, SizedThreadPools

Result = TypeVar("Result")
# The arguments are a parsed body, the service, the settings, the request's id, what reserves room, and the caller.
MakeReply = Callable[[Any, Service, Settings, str, Reserve, Caller], Reply]

# A body's size picks its pool. A thread that waits for a URL or an encoder does not count, so the others keep working.
_READERS = SizedThreadPools("reader", first_size=2**14, threads=[64, 16, 16, 16, 16, 16, 8])


class Handler:
    def __init__(self, service: Service, settings: Settings, metrics: Metrics, admission: Admission) -> None:
        self._service = service
        self._settings = settings
        self._metrics = metrics
        self._admission = admission

    async def run_model(self, request: Request, body_type: type[RequestBody], make_reply: MakeReply) -> Response:
        request_id = correlation_id.get()
        assert request_id
        with ExitStack() as until_sent:
            claim = Claim(self._admission, caller_of(request).tenant)
            until_sent.callback(claim.close)

            def prepare(content: Any) -> Reply:
                return make_reply(content, self._service, self._settings, request_id, claim.reserve, caller_of(request))

            reply = await self._process_body(request, body_type, claim, prepare)
            reply.start(self._metrics)
            until_sent.callback(reply.abort)
            claim.hand_over_rows(reply.row_bytes)
            claim.follow(reply)

            content: bytes | AsyncGenerator[bytes, None]
            if reply.is_streaming:
                content, media_type = reply.stream_response(), "text/event-stream"
            else:
                async with ending_on_disconnect(request.receive):
                    content, media_type = await _encoded(await reply.full_response(), reply.output_size)
            return PacedResponse(content, media_type, reply.body.response_headers(), until_sent.pop_all().close)

    async def convert_tokens(self, request: Request, body_type: type[TokenRequest]) -> Response:
        with ExitStack() as until_sent:
            claim = Claim(self._admission, caller_of(request).tenant)
            until_sent.callback(claim.close)

            def respond(content: Any) -> tuple[bytes, dict[str, str]]:
                body = body_type.parse(content, self._service, self._settings)
                caller = replace(caller_of(request), admit_reading=partial(claim.reserve, 1))
                response = large_json(body.respond(self._service, self._settings, caller))
                claim.reserve(1, len(response))
                return response, body.response_headers()

            content, headers = await self._process_body(request, body_type, claim, respond)
            return PacedResponse(content, "application/json", headers, until_sent.pop_all().close)

    async def _process_body(
        self, request: Request, body_type: type[RequestBody], claim: Claim, process: Callable[[Any], Result]
    ) -> Result:
        """Receives the body on the event loop. Parsing, decoding and checking it are slow, and go to a thread."""
        received = await read_body(request, claim, self._settings.client_timeout)

        def parse_and_process() -> Result:
            if body_type.is_form:
                return process(parse_upload(received, body_type.declared_fields(), claim.hold_fields))
            return process(parse(received, claim.hold_fields))

        with claim.keeping_body():
            async with ending_on_disconnect(request.receive):
                return await _READERS.run_to_end(claim.size, parse_and_process)


async def _encoded(content: Any, size: int) -> tuple[bytes, str]:
    if isinstance(content, str):
        return content.encode(), "text/plain"
    if size <= 16 * QUICK_OUTPUT:  # Encoding a response is quicker than building it.
        return small_json(content), "application/json"
    return await OUTPUT_POOLS.run(size, partial(large_json, content)), "application/json"
