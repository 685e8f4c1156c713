"""Adds POST /v1/messages and its count of tokens."""

from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

from intarsia.server.openapi import OpenApiDocument
from intarsia.server.protocol.base import RequestBody
from intarsia.server.routes.handler import Handler
from intarsia.server.routes.messages.reply import MessageReply
from intarsia.server.routes.messages.request import CountRequest, MessageRequest
from intarsia.server.routes.messages.schemas import MessageError, ModelMessage, TokenCount
from intarsia.server.settings import Settings

_EXAMPLE = {"messages": [{"role": "user", "content": "Hello"}]}


def add_message_routes(app: FastAPI, document: OpenApiDocument, handler: Handler, settings: Settings) -> None:
    def described(body_type: type[RequestBody], response_type: type[BaseModel], **example: Any) -> dict[str, Any]:
        arguments = document.route(body_type, response_type, _EXAMPLE | example)
        for status in document.errors():
            arguments["responses"][status]["model"] = MessageError
        return arguments

    @app.post("/v1/messages", **described(MessageRequest, ModelMessage, max_tokens=8))
    async def messages(request: Request) -> Response:
        """Answers messages in Anthropic's format, whose blocks may also be rows or any other part of a chat."""
        return await handler.run_model(request, MessageRequest, MessageReply)

    @app.post("/v1/messages/count_tokens", **described(CountRequest, TokenCount))
    async def count_tokens(request: Request) -> Response:
        """Counts the tokens and rows of a message's prompt."""
        return await handler.convert_tokens(request, CountRequest)
