"""The routes."""

import hmac
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from intarsia import __version__
from intarsia.server.chat import ChatWriter
from intarsia.server.completions import CompletionWriter
from intarsia.server.errors import ApiError
from intarsia.server.metrics import Metrics
from intarsia.server.reply import respond
from intarsia.server.settings import Settings
from intarsia.serving.errors import EngineStoppedError, InputError
from intarsia.serving.service import Service


def create_app(service: Service, settings: Settings) -> FastAPI:
    app = FastAPI(title="Intarsia", version=__version__)
    metrics, started = Metrics(service, settings.model_names[0]), int(time.time())
    if settings.api_keys:
        app.add_middleware(_RequireKey, keys=settings.api_keys)

    async def refuse(_: Request, error: Exception) -> Response:
        return Response(status_code=499) if isinstance(error, ClientDisconnect) else ApiError.of(error).response()

    for kind in (ApiError, InputError, EngineStoppedError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await respond(request, CompletionWriter, service, settings, metrics)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await respond(request, ChatWriter, service, settings, metrics)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        card = {
            "object": "model",
            "created": started,
            "owned_by": "intarsia",
            "root": service.model_config.model,
            "parent": None,
            "max_model_len": service.model_config.max_model_len,
            "permission": [],
        }
        return {"object": "list", "data": [{"id": name} | card for name in settings.model_names]}

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=503 if service.thread.stopped else 200)

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return app


class _RequireKey:
    """Guards every route but /health."""

    def __init__(self, app: ASGIApp, keys: list[str]) -> None:
        self._app, self._keys = app, [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] != "/health":
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not any(hmac.compare_digest(key.encode("latin-1"), k) for k in self._keys):
                app = JSONResponse({"error": "Unauthorized"}, 401)
        await app(scope, receive, send)
