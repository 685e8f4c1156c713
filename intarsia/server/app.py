"""The routes."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from intarsia import __version__
from intarsia.server import schemas
from intarsia.server.admission import Admission, Claim
from intarsia.server.body import parse, read_body
from intarsia.server.chat import ChatWriter
from intarsia.server.chat_request import ChatRequest
from intarsia.server.completion_request import CompletionRequest
from intarsia.server.completions import CompletionWriter
from intarsia.server.embeddings import EmbeddingRequest, EmbeddingWriter
from intarsia.server.errors import ApiError
from intarsia.server.fields import IGNORED_HEADER
from intarsia.server.metrics import Metrics
from intarsia.server.middleware import NameRequests, RequireKey
from intarsia.server.reply import Reply
from intarsia.server.settings import Settings
from intarsia.server.tokens import DetokenizeRequest, EmbedTokensRequest, TokenizeRequest
from intarsia.server.writers import Writer
from intarsia.serving.errors import BusyError, EngineStoppedError, InputError
from intarsia.serving.intake.images.urls import MOST_FETCHES
from intarsia.serving.service import Service

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
# Twice as many as may wait for URLs.
_READERS = ThreadPoolExecutor(2 * MOST_FETCHES, "intarsia-reader")
_ABOUT = "An OpenAI-compatible server whose prompts may hold embedding rows. Tensors are the base64 of a tensor file."


def create_app(service: Service, settings: Settings) -> FastAPI:
    app = FastAPI(title="Intarsia", version=__version__, description=_ABOUT)
    metrics, admission = Metrics(service, settings.served_model_name[0]), Admission(service, settings)
    document, started = schemas.Document(app), int(time.time())
    if settings.api_key:
        app.add_middleware(RequireKey, keys=settings.api_key)
    if settings.allowed_origins:  # outside the key's check, since a browser's preflight carries none
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[IGNORED_HEADER, "X-Request-Id", "Retry-After"],
        )
    app.add_middleware(NameRequests)
    for kind in (ApiError, BusyError, InputError, EngineStoppedError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)

    async def generate(request: Request, writer: type[Writer[Any]]) -> Response:
        with admission.claim() as claim:
            name = request.scope["request_id"]
            reply = await _read(request, claim, lambda body: Reply(body, writer, service, settings, name, claim))
            reply.start(lambda: _hang_up(request), metrics)
        if reply.streams:
            return StreamingResponse(reply.events(), headers=reply.body.headers(), media_type="text/event-stream")
        return await _as_json(await reply.whole(), reply.body.headers())

    async def convert(
        request: Request, kind: type[TokenizeRequest | DetokenizeRequest | EmbedTokensRequest]
    ) -> Response:
        def answer(content: Any) -> tuple[dict[str, Any], dict[str, str]]:
            body = kind.parse(content, service, settings)
            return body.answer(service, settings), body.headers()

        with admission.claim() as claim:
            content, headers = await _read(request, claim, answer)
        return await _as_json(content, headers)

    example: dict[str, Any] = {"prompt": "The capital of France is", "max_tokens": 8}
    messages = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}

    @app.post("/v1/completions", **document.route(CompletionRequest, schemas.Completion, example))
    async def completions(request: Request) -> Response:
        """Continues text, token ids, rows, or parts that mix them."""
        return await generate(request, CompletionWriter)

    @app.post("/v1/chat/completions", **document.route(ChatRequest, schemas.ChatCompletion, messages))
    async def chat_completions(request: Request) -> Response:
        """Answers messages, whose parts may be text, rows, pictures or image embeddings."""
        return await generate(request, ChatWriter)

    @app.post("/v1/embeddings", **document.route(EmbeddingRequest, schemas.Embeddings, {"input": "Hello"}))
    async def embeddings(request: Request) -> Response:
        """Pools the final hidden states of text, ids or rows."""
        return await generate(request, EmbeddingWriter)

    @app.post("/v1/embed_tokens", **document.route(EmbedTokensRequest, schemas.Embeds, {"input": "Hello"}))
    async def embed_tokens(request: Request) -> Response:
        """The rows that stand for a text or for ids. Needs --enable-embed-tokens."""
        return await convert(request, EmbedTokensRequest)

    @app.post("/tokenize", **document.route(TokenizeRequest, schemas.Tokens, {"prompt": "Hello"}))
    async def tokenize(request: Request) -> Response:
        """The ids of a text, or of messages after the chat template."""
        return await convert(request, TokenizeRequest)

    @app.post("/detokenize", **document.route(DetokenizeRequest, schemas.Text, {"tokens": [72, 105]}))
    async def detokenize(request: Request) -> Response:
        """The text of some ids, special tokens included."""
        return await convert(request, DetokenizeRequest)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        """The names that requests may use."""
        card = {"object": "model", "created": started, "owned_by": "intarsia", "parent": None, "permission": []}
        card |= {"root": service.model_config.model, "max_model_len": service.model_config.max_model_len}
        cards = [{"id": name} | card for name in settings.served_model_name]
        for name, path in service.adapters.paths.items():
            cards.append({"id": name} | card | {"root": str(path), "parent": settings.served_model_name[0]})
        return {"object": "list", "data": cards}

    @app.get("/version")
    async def version() -> dict[str, str]:
        """Intarsia's."""
        return {"version": __version__}

    @app.get("/health", response_class=Response)
    @app.api_route("/ping", methods=["GET", "POST"], include_in_schema=False)
    async def health() -> Response:
        """200, or 503 once the engine has failed. It needs no key."""
        return Response(status_code=503 if service.thread.stopped else 200)

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        """Under vLLM's names."""
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return app


async def _read(request: Request, claim: Claim, use: Callable[[Any], Result]) -> Result:
    """Parsing, decoding and checking are work for a thread, not for the event loop."""
    chunks = await read_body(request, claim)
    return await asyncio.get_running_loop().run_in_executor(_READERS, lambda: use(parse(chunks)))


async def _as_json(content: Any, headers: dict[str, str]) -> Response:
    return Response(await asyncio.to_thread(to_json, content), headers=headers, media_type="application/json")


async def _hang_up(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)
    refusal = ApiError.of(error)
    # Not the message, which may quote a schema or a host.
    logger.info("Request %s: refused with %d (%.64r)", request.scope.get("request_id"), refusal.status, refusal.param)
    return refusal.response()
