"""The app that takes every request, and passes it on to one replica or to all."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import aclosing, closing, suppress
from dataclasses import replace
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from intarsia.server.app import add_guards
from intarsia.server.http.admission import Admission, Claim
from intarsia.server.http.body import RawBody, parse, read_body
from intarsia.server.http.errors import ApiError
from intarsia.server.http.middleware import caller_of
from intarsia.server.http.streaming import ending_on_disconnect
from intarsia.server.replicas.affinity import Balancer, Keys
from intarsia.server.replicas.merged_metrics import merge_metrics
from intarsia.server.replicas.replica import Forwarded, Head, Headers, Replica, read_whole
from intarsia.server.settings import Settings
from intarsia.serving.thread_pools.sized import SizedThreadPools

# Every replica gets these, since they change the server or ask about all of it.
FOR_ALL = {
    "/v1/load_lora_adapter",
    "/v1/unload_lora_adapter",
    "/load_lora_adapter",
    "/v1/load_soft_prompt",
    "/v1/unload_soft_prompt",
    "/update_weights",
    "/update_weights_from_disk",
    "/pause",
    "/resume",
    "/sleep",
    "/wake_up",
    "/reset_prefix_cache",
    "/reset_encoder_cache",
    "/reset_mm_cache",
    "/health",
    "/ping",
    "/load",
    "/metrics",
}
RANK_HEADER = "x-data-parallel-rank"
_STORED_RESPONSES = "/v1/responses/"
# These describe one connection, or the router's own server and middleware write them.
_OF_CONNECTION = {b"connection", b"keep-alive", b"transfer-encoding", b"content-length", b"expect", b"upgrade"}
_NOT_PASSED_ON = {*_OF_CONNECTION, b"origin"}
_NOT_PASSED_BACK = {*_OF_CONNECTION, b"date", b"server", b"x-request-id"}
_READERS = SizedThreadPools("router", first_size=2**14, threads=[4, 2, 2])


def create_router(replicas: Sequence[Replica], settings: Settings) -> Starlette:
    app = Starlette(routes=[Route("/{path:path}", _Router(replicas, settings))])
    add_guards(app, settings)
    return app


class _Router:
    def __init__(self, replicas: Sequence[Replica], settings: Settings) -> None:
        self._replicas = replicas
        self._settings = settings
        requests_of_all_replicas = len(replicas) * settings.max_waiting_requests
        self._admission = Admission(replace(settings, max_waiting_requests=requests_of_all_replicas))
        self._balancer = Balancer(len(replicas))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def send_and_note(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        # A server that follows ASGI 2.4 raises OSError once the client has gone.
        with suppress(ClientDisconnect, OSError):
            try:
                await self._serve(Request(scope, receive), send_and_note)
            except ApiError as error:
                if not has_begun:  # Otherwise the response stays unfinished, which the client sees.
                    await error.response(scope["path"])(scope, receive, send)

    async def _serve(self, request: Request, send: Send) -> None:
        tenant = caller_of(request).tenant
        with closing(Claim(self._admission, tenant)) as claim:
            forwarded, received = await self._receive(request, claim)
            if forwarded.path in FOR_ALL:
                # A change goes on if its client leaves, so that the replicas stay alike.
                return await _send_whole(send, *await self._ask_all(forwarded))
            async with ending_on_disconnect(request.receive):
                keys = await _READERS.run_to_end(claim.size, lambda: _keys_in(received))
                first = self._rank_named_by(request)
                if first is None:
                    first = self._balancer.choose(tenant, keys)
                # Only the replica that has stored a response knows its id. The others say 404, and do no work.
                is_stored = keys.continues_response or forwarded.path.startswith(_STORED_RESPONSES)
                others = [rank for rank in range(len(self._replicas)) if rank != first and is_stored]
                ranks = [first, *others]
                for rank in ranks:
                    if await self._relay(rank, forwarded, send, tenant, keys, may_lack=rank != ranks[-1]):
                        break
            await send({"type": "http.response.body", "body": b""})

    async def _receive(self, request: Request, claim: Claim) -> tuple[Forwarded, RawBody]:
        chunks: list[bytes] = []

        async def receive_and_keep() -> Message:
            message = await request.receive()
            if message.get("body"):
                chunks.append(message["body"])
            return message

        # A request without a body claims no room, so that a full server still answers a probe, and can be resumed.
        received: RawBody = []
        if _has_body(request):
            received = await read_body(Request(request.scope, receive_and_keep), claim, self._settings.client_timeout)
        path = "/" + request.path_params["path"]
        headers = _without(request.scope["headers"], _NOT_PASSED_ON)
        headers.append((b"content-length", b"%d" % sum(map(len, chunks))))
        query = request.scope["query_string"]
        return Forwarded(request.method, path, quote(path).encode(), query, headers, chunks), received

    def _rank_named_by(self, request: Request) -> int | None:
        given = request.headers.get(RANK_HEADER)
        if given is None:
            return None
        if given not in map(str, range(len(self._replicas))):
            raise ApiError(400, f"{RANK_HEADER} must be from 0 to {len(self._replicas) - 1}.", RANK_HEADER)
        return int(given)

    async def _relay(
        self, rank: int, request: Forwarded, send: Send, tenant: str | None, keys: Keys, may_lack: bool
    ) -> bool:
        """Sends a replica's response, all but its end. With `may_lack`, a 404 sends nothing and returns False."""
        self._balancer.remember(tenant, keys, rank, is_served=False)
        self._balancer.requests[rank] += 1
        try:
            async with aclosing(self._replicas[rank](request)) as response:
                async for part in response:
                    if isinstance(part, bytes):
                        await send({"type": "http.response.body", "body": part, "more_body": True})
                        continue
                    if part.status == 404 and may_lack:
                        return False
                    self._balancer.remember(tenant, keys, rank, is_served=part.status == 200)
                    await _send_head(send, part, [(RANK_HEADER.encode(), b"%d" % rank)])
            return True
        finally:
            self._balancer.requests[rank] -= 1

    async def _ask_all(self, request: Forwarded) -> tuple[Head, bytes]:
        async def ask(replica: Replica) -> tuple[Head, bytes]:
            try:
                return await read_whole(replica(request))
            except ApiError as error:
                response = error.response(request.path)
                return Head(error.status, response.raw_headers), bytes(response.body)

        answers = await asyncio.shield(asyncio.gather(*map(ask, self._replicas)))
        failed = [rank for rank, (head, _) in enumerate(answers) if head.status != 200]
        if len(failed) == len(answers):
            return answers[0]
        if failed:
            cause = answers[failed[0]][1].decode(errors="replace")
            raise ApiError(503, f"This has failed on the replicas {failed}, and succeeded on the others. {cause}")
        head, body = answers[0]
        bodies = [body for _, body in answers]
        if request.path == "/metrics":
            body = await _READERS.run(sum(map(len, bodies)), lambda: merge_metrics(bodies))
        elif request.path == "/load":
            body = json.dumps({"server_load": sum(json.loads(one)["server_load"] for one in bodies)}).encode()
        return head, body


def _has_body(request: Request) -> bool:
    return "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > 0


def _keys_in(received: RawBody) -> Keys:
    try:
        return Keys.of(parse(received, lambda size: None))
    except ApiError:  # The replica says what is wrong, if anything is: an upload of audio has no JSON.
        return Keys.of(None)


def _without(headers: Headers, names: set[bytes]) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]


async def _send_head(send: Send, head: Head, added: Headers) -> None:
    headers = _without(head.headers, _NOT_PASSED_BACK) + added
    await send({"type": "http.response.start", "status": head.status, "headers": headers})


async def _send_whole(send: Send, head: Head, body: bytes) -> None:
    await _send_head(send, head, [(b"content-length", b"%d" % len(body))])
    await send({"type": "http.response.body", "body": body})
