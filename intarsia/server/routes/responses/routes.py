"""Adds POST /v1/responses, and the routes that read and delete what it has stored."""

from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

from intarsia.server.http.middleware import caller_of
from intarsia.server.http.streaming import PacedResponse
from intarsia.server.openapi import OpenApiDocument
from intarsia.server.protocol import schemas
from intarsia.server.routes.handler import Handler
from intarsia.server.routes.responses.dialects import VERSION_HEADER
from intarsia.server.routes.responses.reply import ResponseReply
from intarsia.server.routes.responses.request import ResponseRequest
from intarsia.server.routes.responses.store import ResponseStore
from intarsia.server.settings import Settings
from intarsia.serving.types.errors import InputError


def add_response_routes(app: FastAPI, document: OpenApiDocument, handler: Handler, settings: Settings) -> None:
    store = ResponseStore(settings.max_stored_response_bytes)
    example = {"input": "Hello", "max_output_tokens": 8}

    @app.post("/v1/responses", **document.route(ResponseRequest, schemas.ModelResponse, example))
    async def responses(request: Request) -> Response:
        """Answers text, rows, pictures or audio, and can go on from an earlier answer."""
        make_reply = partial(ResponseReply, store, VERSION_HEADER in request.headers)
        return await handler.run_model(request, ResponseRequest, make_reply)

    @app.get("/v1/responses/{response_id}", responses=document.errors() | {200: {"model": schemas.ModelResponse}})
    async def stored_response(request: Request, response_id: str, stream: bool = False) -> Response:
        """Returns a response that has ended and is still held."""
        if stream:
            raise InputError("A stored response cannot be streamed.", "stream")
        stored = store.get(caller_of(request).tenant, response_id)
        return PacedResponse(stored.response, "application/json", {}, on_end=lambda: None)

    @app.delete("/v1/responses/{response_id}", responses=document.errors())
    async def delete_response(request: Request, response_id: str) -> dict[str, Any]:
        """Deletes a stored response. Later ones that went on from it keep their own copies of its messages."""
        store.delete(caller_of(request).tenant, response_id)
        return {"id": response_id, "object": "response.deleted", "deleted": True}
