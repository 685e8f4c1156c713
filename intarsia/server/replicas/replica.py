"""The ways to reach a replica: over a Unix socket, or by calling its app in this process."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import NamedTuple

import httpcore
from starlette.types import ASGIApp, Message

from intarsia.server.http.errors import ApiError

Headers = list[tuple[bytes, bytes]]


class Forwarded(NamedTuple):
    """A request that has arrived whole. Its path is without any prefix under which the router is served."""

    method: str
    path: str
    raw_path: bytes
    query: bytes
    headers: Headers
    chunks: list[bytes]


class Head(NamedTuple):
    status: int
    headers: Headers


# A response is its head, and then the pieces of its body. Closing it early makes the replica abort the request.
Response = AsyncGenerator[Head | bytes, None]
Replica = Callable[[Forwarded], Response]


async def call_socket(socket_path: str, request: Forwarded) -> Response:
    async def body() -> AsyncIterator[bytes]:
        for chunk in request.chunks:
            yield chunk

    target = request.raw_path + (b"?" + request.query if request.query else b"")
    url = httpcore.URL(scheme=b"http", host=b"localhost", target=target)
    # Each request has its own connection. That costs little on a Unix socket, and no pool has to be searched.
    try:
        async with (
            httpcore.AsyncHTTPConnection(url.origin, uds=socket_path) as connection,
            connection.stream(request.method, url, headers=request.headers, content=body()) as response,
        ):
            yield Head(response.status, response.headers)
            async for piece in response.aiter_stream():
                yield piece
    except (httpcore.NetworkError, httpcore.RemoteProtocolError):
        raise ApiError(503, "The replica that was to serve this request has stopped.") from None


async def call_app(app: ASGIApp, request: Forwarded) -> Response:
    """Runs the request through an app, at the pace at which the response is read."""
    received: asyncio.Queue[Message] = asyncio.Queue()
    for chunk in (*request.chunks, b""):
        received.put_nowait({"type": "http.request", "body": chunk, "more_body": bool(chunk)})
    sent: asyncio.Queue[Head | bytes | None] = asyncio.Queue(maxsize=1)
    scope = {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "1.1",
        "scheme": "http",
        "method": request.method,
        "path": request.path,
        "raw_path": request.raw_path,
        "query_string": request.query,
        "headers": request.headers,
    }

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            await sent.put(Head(message["status"], list(message["headers"])))
        elif message.get("body"):
            await sent.put(message["body"])

    async def run() -> None:
        try:
            await app(scope, received.get, send)
        finally:
            if not running.cancelling():
                await sent.put(None)

    running = asyncio.create_task(run())
    try:
        while (part := await sent.get()) is not None:
            yield part
        await running
    finally:
        running.cancel()


async def read_whole(response: Response) -> tuple[Head, bytes]:
    async with aclosing(response):
        head = await anext(response)
        assert isinstance(head, Head)
        return head, b"".join([piece async for piece in response if isinstance(piece, bytes)])
