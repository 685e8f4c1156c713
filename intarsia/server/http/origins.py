"""Keeps web pages from making the server act.

CORS alone would not: a browser sends a form or plain text to any address, and only hides the answer from the page.
"""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from intarsia.server.http.errors import ApiError

_OPAQUE_ORIGIN = "null"  # A sandboxed frame or a local file has this origin.


class OriginMiddleware:
    """Refuses a request that a browser has sent for a page, unless that page is allowed or is the server's own."""

    def __init__(self, app: ASGIApp, allowed_origins: list[str], has_keys: bool) -> None:
        self._app = app
        self._allowed_origins = allowed_origins
        self._has_keys = has_keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self._is_allowed(Headers(scope=scope)):
            refusal = ApiError(403, "The web page that sent this request is not among --allowed-origins.", "Origin")
            await refusal.response(scope["path"])(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _is_allowed(self, headers: Headers) -> bool:
        origin = headers.get("origin")
        if origin is None or origin in self._allowed_origins or "*" in self._allowed_origins:
            return True
        scheme, _, address = origin.lower().partition("://")
        if scheme not in ("http", "https"):  # An installed program or an extension has sent it.
            return origin != _OPAQUE_ORIGIN
        if address != headers.get("host", "").lower():
            return False
        # Any site can point its own name at this machine. Its page then has neither our certificate nor a key.
        return scheme == "https" or self._has_keys or _needs_no_dns(address)


def _needs_no_dns(address: str) -> bool:
    try:
        host = urlsplit(f"//{address}").hostname or ""
        return host == "localhost" or bool(ipaddress.ip_address(host))
    except ValueError:
        return False
