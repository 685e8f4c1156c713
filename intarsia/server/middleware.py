"""What happens around every route."""

import hmac
import re
import uuid

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class RequireKey:
    """Guards every route but /health."""

    def __init__(self, app: ASGIApp, keys: list[str]) -> None:
        self._app, self._keys = app, [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"].removeprefix(scope.get("root_path", "")) != "/health":
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not any(hmac.compare_digest(key.encode("latin-1"), k) for k in self._keys):
                app = JSONResponse({"error": "Unauthorized"}, 401)
        await app(scope, receive, send)


class NameRequests:
    """Gives each request an id, the client's X-Request-Id if that is fit for a log, and returns it in that header."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        name = scope["request_id"] = given if re.fullmatch(r"[\w.:=-]{1,128}", given, re.ASCII) else uuid.uuid4().hex

        async def send_named(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), (b"x-request-id", name.encode())]}
            await send(message)

        await self._app(scope, receive, send_named)
