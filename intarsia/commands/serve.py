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

_LAST_WORDS_SECONDS = 5


class _Server(uvicorn.Server):
    """When the time to drain is up, requests end with a 503. uvicorn would cancel them, which gives a 500."""

    def __init__(self, config: uvicorn.Config, service: Service, patience: int | None) -> None:
        super().__init__(config)
        self._service, self._patience = service, patience

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._patience is not None:
            reason = "The server is shutting down."
            asyncio.get_running_loop().call_later(self._patience, self._service.thread.fail, reason)
        await super().shutdown(sockets)


def run(
    host: str = "127.0.0.1",
    port: int = 8000,
    uvicorn_log_level: str = "info",
    disable_uvicorn_access_log: bool = False,
    shutdown_timeout: int | None = None,
    **arguments: Any,
) -> None:
    settings, options = Settings.take_from(arguments), EngineConfig.from_arguments(**arguments)
    run_worker_unless_first(options)
    # Bound before the model loads, so that a port in use shows at once; it accepts only when all is compiled.
    with _bind(host, port) as listener:
        config = uvicorn.Config(
            create_app(service := Service(options), settings),
            log_level=uvicorn_log_level,
            access_log=not disable_uvicorn_access_log,
            timeout_graceful_shutdown=None if shutdown_timeout is None else shutdown_timeout + _LAST_WORDS_SECONDS,
        )
        # uvicorn drains on SIGTERM, and then raises the signal again for this handler.
        signal.signal(signal.SIGTERM, _exit)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.listen(config.backlog)
        logger.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, listener.getsockname()[1])
        _Server(config, service, shutdown_timeout).run([listener])


def _exit(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one would break into Python's clean-up
    sys.exit(0)


def _bind(host: str, port: int) -> socket.socket:
    # With the protocol named, asyncio switches Nagle's algorithm off, which would delay each streamed token.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    # SO_REUSEADDR gets past the last server's closing connections, but also lets two starting servers share a port.
    for reuse in (0, 1):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
        try:
            listener.bind((host, port))
            return listener
        except (OSError, OverflowError) as error:
            cause = str(error)
    listener.close()
    raise OSError(f"Cannot listen on {host}:{port} ({cause}). Choose another --host or --port.")
