"""Runs the app under uvicorn, with a deadline on every wait for a client, and ends it in good order."""

import asyncio
import gc
import signal
import socket
import sys
from contextlib import suppress
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from intarsia.server.app import create_app
from intarsia.server.settings import Settings
from intarsia.serving.service import Service
from intarsia.serving.thread_pools.off_loop import control_off_loop
from intarsia.serving.types.errors import EngineStoppedError

# Once requests have been ended with a 503, their clients get this long to take it.
_ERROR_RESPONSE_SECONDS = 3
# A thread that wants the interpreter waits this long for one that does not give it up. Python's own 5 ms would be
# paid by the engine many times in each step.
_SWITCH_SECONDS = 0.0005
# At Python's 700, the objects of one response are walked again and again before they are dropped.
_OBJECTS_PER_COLLECTION = 20_000
_ACCEPTS_PER_ROUND = 32


class TimedServer(uvicorn.Server):
    """A uvicorn server that waits for no client for longer than `client_timeout` seconds."""

    def __init__(self, app: ASGIApp, client_timeout: int, **options: Any) -> None:
        protocol = type("Protocol", (_Protocol,), {"client_timeout": client_timeout})
        super().__init__(uvicorn.Config(app, http=protocol, **options))
        self._client_timeout = client_timeout

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # With this, Linux ends a connection whose client has stopped reading. Accepted sockets inherit it.
        for listener in sockets or ():
            if hasattr(socket, "TCP_USER_TIMEOUT") and listener.family != socket.AF_UNIX:
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * self._client_timeout)
        # In each round, uvloop accepts one connection on each socket. /health must not wait that long.
        await super().startup(sockets and [one.dup() for one in sockets for _ in range(_ACCEPTS_PER_ROUND)])


class Server(TimedServer):
    """A uvicorn server that ends requests with a 503 if they may not finish.

    uvicorn itself would cancel them, which gives a 500 and a traceback.
    """

    def __init__(
        self, service: Service, settings: Settings, shutdown_timeout: int | None = None, **options: Any
    ) -> None:
        """Builds the app, and passes `options` on to uvicorn."""
        super().__init__(create_app(service, settings), settings.client_timeout, **options)
        self._service = service
        self._shutdown_timeout = shutdown_timeout
        self._loop: asyncio.AbstractEventLoop | None = None
        self._has_given_up = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._shutdown_timeout is not None:
            asyncio.get_running_loop().call_later(self._shutdown_timeout, self._give_up)
        if self._service.control.is_paused:  # Nobody could resume it once the port has closed.
            with suppress(EngineStoppedError):
                await control_off_loop(self._service.control.resume)
        if self._service.sleep.is_sleeping:  # Nor could anybody wake it, and the device may have no room for that.
            self._give_up()
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Ends the requests at a second Ctrl-C. Only a third ends the server without a word to them."""
        if sig == signal.SIGINT and self.should_exit and self._loop and not self._has_given_up:
            self._loop.call_soon_threadsafe(self._give_up)
        else:
            super().handle_exit(sig, frame)

    def _give_up(self) -> None:
        self._has_given_up = True
        self._service.engine.fail("The server is shutting down.")
        asyncio.get_running_loop().call_later(_ERROR_RESPONSE_SECONDS, self._hang_up)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class ReplicaServer(Server):
    """A server that ends once its engine has failed. It would answer fastest, and so attract a router's requests."""

    async def on_tick(self, counter: int) -> bool:
        has_failed = bool(self._service.engine.stopped)
        return await super().on_tick(counter) or has_failed


class _Protocol(HttpToolsProtocol):
    """Closes a connection that has had no request under way for the client timeout.

    uvicorn itself would wait without end for a request's headers, and for the rest of a body that has been refused.
    """

    client_timeout: int
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._expect_request()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        super().connection_lost(exc)

    def _expect_request(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = self.loop.call_later(self.client_timeout, self._close_unless_busy)

    def _close_unless_busy(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


def dedicate_process() -> None:
    """Tunes a process that does nothing but serve. Call it once the model is loaded."""
    import resource

    # The soft limit is often 1,024 files, and each connection is one.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):  # macOS refuses an unlimited soft limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    sys.setswitchinterval(_SWITCH_SECONDS)
    # Without the freeze, each full collection would stop all threads while it walks JAX and the compiled programs.
    gc.collect()
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
