"""`intarsia serve`."""

import asyncio
import logging
import signal
import socket
import sys
from typing import Any

import uvicorn

from intarsia.server.app import create_app
from intarsia.server.settings import Settings
from intarsia.serving.config import EngineConfig
from intarsia.serving.device.startup import run_worker_unless_first
from intarsia.serving.service import Service

logger = logging.getLogger(__name__)

# After the shutdown timeout, uvicorn waits this much longer, so that the 503s can be sent.
_ERROR_RESPONSE_SECONDS = 5


class _Server(uvicorn.Server):
    """When the shutdown timeout is up, requests end with a 503. uvicorn would cancel them, which gives a 500."""

    def __init__(self, config: uvicorn.Config, service: Service, shutdown_timeout: int | None) -> None:
        super().__init__(config)
        self._service = service
        self._shutdown_timeout = shutdown_timeout

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._shutdown_timeout is not None:
            loop = asyncio.get_running_loop()
            loop.call_later(self._shutdown_timeout, self._service.thread.fail, "The server is shutting down.")
        await super().shutdown(sockets)


def run(
    host: str = "127.0.0.1",
    port: int = 8000,
    uvicorn_log_level: str = "info",
    disable_uvicorn_access_log: bool = False,
    shutdown_timeout: int | None = None,
    **arguments: Any,
) -> None:
    settings = Settings.take_from(arguments)
    engine_config = EngineConfig.from_arguments(**arguments)
    run_worker_unless_first(engine_config)
    uvicorn_timeout = None if shutdown_timeout is None else shutdown_timeout + _ERROR_RESPONSE_SECONDS

    # Bind before the model loads, so that a port in use shows at once. Listen only when everything is compiled.
    with _bind(host, port) as listener:
        service = Service(engine_config)
        uvicorn_config = uvicorn.Config(
            create_app(service, settings),
            log_level=uvicorn_log_level,
            access_log=not disable_uvicorn_access_log,
            timeout_graceful_shutdown=uvicorn_timeout,
        )
        # On SIGTERM, uvicorn lets the requests finish, and then raises the signal again for this handler.
        signal.signal(signal.SIGTERM, _exit_on_sigterm)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.listen(uvicorn_config.backlog)
        url_host = f"[{host}]" if _is_ipv6(host) else host
        bound_port = listener.getsockname()[1]
        logger.info("Serving on http://%s:%d", url_host, bound_port)
        _Server(uvicorn_config, service, shutdown_timeout).run([listener])


def _exit_on_sigterm(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second signal would interrupt Python's clean-up
    sys.exit(0)


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if _is_ipv6(host) else socket.AF_INET
    # Nagle's algorithm would delay each streamed token. asyncio switches it off only if the protocol is named.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    # SO_REUSEADDR gets past the last server's closing connections, but also lets two starting servers share a port.
    # So try without it first.
    for reuse_address in (0, 1):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse_address)
        try:
            listener.bind((host, port))
            return listener
        except (OSError, OverflowError) as error:
            cause = str(error)
    listener.close()
    raise OSError(f"Cannot listen on {host}:{port} ({cause}). Choose another --host or --port.")


def _is_ipv6(host: str) -> bool:
    return ":" in host
