"""Checks API keys, and paces the start of requests."""

import asyncio
import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from intarsia.server.http.errors import ApiError, speaks_anthropic
from intarsia.serving.inputs.caller import ANONYMOUS, Caller

_STARTS_PER_ROUND = 8


class AuthenticationMiddleware:
    """Requires an API key on every path but the open ones, and notes whose it is. Each key is a tenant."""

    def __init__(self, app: ASGIApp, keys: list[str], open_paths: Collection[str] = ("/health",)) -> None:
        self._app = app
        self._keys = [key.encode() for key in keys]
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._needs_key(scope):
            await self._app(scope, receive, send)
        elif tenant := self._tenant_of(scope):
            scope["caller"] = Caller(tenant)
            await self._app(scope, receive, send)
        else:
            await _unauthorized(scope["path"])(scope, receive, send)

    def _needs_key(self, scope: Scope) -> bool:
        if scope["type"] != "http":
            return False
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        return path not in self._open_paths

    def _tenant_of(self, scope: Scope) -> str | None:
        for given in _keys_given(Headers(scope=scope)):
            for index, key in enumerate(self._keys):
                if hmac.compare_digest(given.encode("latin-1"), key):
                    return f"key-{index}"
        return None


def _keys_given(headers: Headers) -> list[str]:
    """Returns the bearer token and the x-api-key header, whichever are there. Anthropic's clients may send both."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer = [token] if scheme.lower() == "bearer" else []
    return bearer + headers.getlist("x-api-key")[:1]


def _unauthorized(path: str) -> Response:
    if speaks_anthropic(path):
        return ApiError(401, "A valid API key is needed, as x-api-key or as a bearer token.").response(path)
    return JSONResponse({"error": "Unauthorized"}, 401)


def caller_of(request: Request) -> Caller:
    return request.scope.get("caller", ANONYMOUS)


class PacingMiddleware:
    """Lets only a few POSTs begin in each round of the event loop, so that streams go on while thousands come."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._turnstile = asyncio.Semaphore(_STARTS_PER_ROUND)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["method"] == "POST":
            async with self._turnstile:
                await asyncio.sleep(0)
        await self._app(scope, receive, send)
