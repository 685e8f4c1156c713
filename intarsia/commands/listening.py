"""Opens the socket on which `intarsia serve` listens."""

import logging
import socket
from dataclasses import dataclass, field
from typing import Any

import uvicorn

from intarsia.commands.flags import TLS_FLAGS

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Address:
    host: str = "127.0.0.1"
    port: int = 8000
    unix_socket: str | None = None  # A replica listens here, and not on a port.
    tls: dict[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def take_from(cls, arguments: dict[str, Any]) -> "Address":
        """Removes its options from `arguments`."""
        tls = {name: arguments.pop(name) for name in TLS_FLAGS if name in arguments}
        _check_tls(tls)
        return cls(
            **{name: arguments.pop(name) for name in ("host", "port", "unix_socket") if name in arguments}, tls=tls
        )

    def bind(self) -> socket.socket:
        """Takes the port, so that one in use shows before the model loads. Connections are refused until `listen`."""
        if self.unix_socket:
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(self.unix_socket)
            return listener
        # Nagle's algorithm would delay each streamed token. asyncio switches it off only if the protocol is named.
        listener = socket.socket(socket.AF_INET6 if self._is_ipv6 else socket.AF_INET, proto=socket.IPPROTO_TCP)
        # SO_REUSEADDR gets past the last server's closing connections, but also lets two starting servers share a port.
        # So try without it first.
        for reuse_address in (0, 1):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse_address)
            try:
                listener.bind((self.host, self.port))
                return listener
            except (OSError, OverflowError) as error:
                cause = str(error)
        listener.close()
        raise OSError(f"Cannot listen on {self.host}:{self.port} ({cause}). Choose another --host or --port.")

    def listen(self, listener: socket.socket, backlog: int) -> None:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.listen(backlog)
        if not self.unix_socket:
            host = f"[{self.host}]" if self._is_ipv6 else self.host
            logger.info("Serving on %s://%s:%d", "https" if self.tls else "http", host, listener.getsockname()[1])

    @property
    def _is_ipv6(self) -> bool:
        return ":" in self.host


def _check_tls(options: dict[str, Any]) -> None:
    """Checks the TLS options before the model loads. A key without a certificate must not leave the server open."""
    if not options:
        return
    if not options.get("ssl_certfile"):
        raise ValueError(f"--{next(iter(options)).replace('_', '-')} needs --ssl-certfile.")
    try:
        uvicorn.Config(lambda: None, interface="asgi3", log_config=None, **options).load()
    except OSError as error:
        raise ValueError(f"The certificate or the key for TLS cannot be used: {error}") from None
