"""Builds the FastAPI app, with its middleware, routes and error handling."""

import logging
import re
import time
from typing import Any

from asgi_correlation_id import CorrelationIdMiddleware, correlation_id
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from intarsia import __version__
from intarsia.server.http.admission import Admission
from intarsia.server.http.errors import ApiError
from intarsia.server.http.load import Load, LoadMiddleware
from intarsia.server.http.middleware import AuthenticationMiddleware, PacingMiddleware
from intarsia.server.http.origins import OriginMiddleware
from intarsia.server.http.root_path import RootPathMiddleware
from intarsia.server.metrics import Metrics
from intarsia.server.openapi import OpenApiDocument
from intarsia.server.protocol import schemas
from intarsia.server.protocol.chat_request import ChatRequest
from intarsia.server.protocol.completion_request import CompletionRequest
from intarsia.server.protocol.fields import IGNORED_HEADER
from intarsia.server.protocol.transcription_request import FINISH_REASON_HEADER, TranscriptionRequest
from intarsia.server.routes.admin import add_control_routes
from intarsia.server.routes.chat import ChatWriter
from intarsia.server.routes.completions import CompletionWriter
from intarsia.server.routes.handler import Handler
from intarsia.server.routes.messages.routes import add_message_routes
from intarsia.server.routes.pooling.embeddings import EmbeddingRequest, EmbeddingWriter
from intarsia.server.routes.pooling.routes import SCORING_ROUTES, Route
from intarsia.server.routes.reply import Reply
from intarsia.server.routes.responses.routes import add_response_routes
from intarsia.server.routes.tokenize import DetokenizeRequest, EmbedTokensRequest, TokenizeRequest
from intarsia.server.routes.trainers.routes import add_trainer_routes
from intarsia.server.routes.transcriptions import TranscriptionReply, TranscriptWriter
from intarsia.server.routes.writers import Writer
from intarsia.server.settings import Settings
from intarsia.server.tracing import TracingMiddleware, exporter_factory
from intarsia.serving.service import Service
from intarsia.serving.types.errors import AsleepError, BusyError, EngineStoppedError, InputError

logger = logging.getLogger(__name__)

_HANDLED_ERRORS = (
    ApiError,
    AsleepError,
    BusyError,
    InputError,
    EngineStoppedError,
    HTTPException,
    RequestValidationError,
    ClientDisconnect,
    Exception,
)
# A client's own X-Request-Id is kept only if it is safe to log.
_LOGGABLE_ID = re.compile(r"[\w.:=-]{1,128}", re.ASCII)
_DESCRIPTION = (
    "An OpenAI-compatible server whose prompts may hold embedding rows. Tensors are the base64 of a tensor file."
)
_COMPLETION_EXAMPLE = {"prompt": "The capital of France is", "max_tokens": 8}
_CHAT_EXAMPLE = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}


def create_app(service: Service, settings: Settings) -> FastAPI:
    app = FastAPI(title="Intarsia", version=__version__, description=_DESCRIPTION)
    service.prepare_for_grammars()
    admission = Admission(settings, service.bytes_from_clients)
    metrics = Metrics(service, settings.served_model_name[0], lambda: admission.held_bytes)
    load = Load()
    app.add_middleware(LoadMiddleware, load=load)
    if settings.otlp_traces_endpoint:
        app.add_middleware(TracingMiddleware, make_exporter=exporter_factory(settings.otlp_traces_endpoint))
    add_guards(app, settings)
    for error_type in _HANDLED_ERRORS:
        app.add_exception_handler(error_type, _handle_error)
    document = OpenApiDocument(app)
    handler = Handler(service, settings, metrics, admission)
    _add_post_routes(app, document, handler)
    add_response_routes(app, document, handler, settings)
    add_message_routes(app, document, handler, settings)
    add_trainer_routes(app, document, handler, service, settings)
    add_control_routes(app, document, service, settings, admission)
    _add_status_routes(app, service, settings, metrics, load)
    return app


def add_guards(app: Starlette, settings: Settings) -> None:
    """Adds the middleware that a router of replicas has too. Each wraps those that were added before it."""
    if settings.api_key:
        open_paths = ("/health", "/metrics", "/load") if settings.public_metrics else ("/health",)
        app.add_middleware(AuthenticationMiddleware, keys=settings.api_key, open_paths=open_paths)
    # CORS goes outside authentication, since a browser's preflight request carries no key.
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[IGNORED_HEADER, FINISH_REASON_HEADER, "X-Request-Id", "Retry-After"],
        )
    app.add_middleware(
        OriginMiddleware, allowed_origins=settings.allowed_origins or [], has_keys=bool(settings.api_key)
    )
    app.add_middleware(CorrelationIdMiddleware, validator=lambda given: bool(_LOGGABLE_ID.fullmatch(given)))
    app.add_middleware(PacingMiddleware)
    if settings.root_path:
        app.add_middleware(RootPathMiddleware, root_path=settings.root_path.rstrip("/"))


def _add_post_routes(app: FastAPI, document: OpenApiDocument, handler: Handler) -> None:
    async def run(request: Request, writer_type: type[Writer[Any]], reply_type: type[Reply] = Reply) -> Response:
        def make_reply(content: Any, *rest: Any) -> Reply:
            return reply_type(content, writer_type, *rest)

        return await handler.run_model(request, writer_type.body_type, make_reply)

    @app.post("/v1/completions", **document.route(CompletionRequest, schemas.Completion, _COMPLETION_EXAMPLE))
    async def completions(request: Request) -> Response:
        """Continues text, token ids, rows, or parts that mix them."""
        return await run(request, CompletionWriter)

    @app.post("/v1/chat/completions", **document.route(ChatRequest, schemas.ChatCompletion, _CHAT_EXAMPLE))
    async def chat_completions(request: Request) -> Response:
        """Answers messages, whose parts may be text, rows, pictures, audio, or the embeddings of those."""
        return await run(request, ChatWriter)

    @app.post("/v1/embeddings", **document.route(EmbeddingRequest, schemas.Embeddings, {"input": "Hello"}))
    async def embeddings(request: Request) -> Response:
        """Pools the final hidden states of text, ids or rows."""
        return await run(request, EmbeddingWriter)

    def add_scoring_route(name: str, route: Route) -> None:
        async def respond(request: Request) -> Response:
            return await run(request, route.writer_type)

        described = document.route(route.writer_type.body_type, route.response_type, route.example)
        for path in route.paths:
            app.post(path, name=name, description=route.description, **described)(respond)

    for name, route in SCORING_ROUTES.items():
        add_scoring_route(name, route)

    @app.post("/v1/audio/transcriptions", **document.route(TranscriptionRequest, schemas.Transcription, {}))
    async def transcriptions(request: Request) -> Response:
        """Writes down the speech in an audio file."""
        return await run(request, TranscriptWriter, TranscriptionReply)

    @app.post("/v1/embed_tokens", **document.route(EmbedTokensRequest, schemas.Embeds, {"input": "Hello"}))
    async def embed_tokens(request: Request) -> Response:
        """Returns the rows that stand for a text or for ids. It needs --enable-embed-tokens."""
        return await handler.convert_tokens(request, EmbedTokensRequest)

    @app.post("/tokenize", **document.route(TokenizeRequest, schemas.Tokens, {"prompt": "Hello"}))
    async def tokenize(request: Request) -> Response:
        """Returns the ids of a text, or of messages after the chat template."""
        return await handler.convert_tokens(request, TokenizeRequest)

    @app.post("/detokenize", **document.route(DetokenizeRequest, schemas.Text, {"tokens": [72, 105]}))
    async def detokenize(request: Request) -> Response:
        """Returns the text of some ids, special tokens included."""
        return await handler.convert_tokens(request, DetokenizeRequest)


def _add_status_routes(app: FastAPI, service: Service, settings: Settings, metrics: Metrics, load: Load) -> None:
    started_at = int(time.time())

    def model_card(name: str, root: str, parent: str | None) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started_at,
            "owned_by": "intarsia",
            "parent": parent,
            "permission": [],
            "root": root,
            "max_model_len": service.limits.max_model_len,
            "encoders": [
                {"name": name, "takes": own.encoder.takes} for name, own in service.multimodal.encoders.items()
            ],
            "hooks": [{"name": name, "at": use.at} for name, use in service.hooks.by_name.items()],
            "soft_prompts": [
                {"name": name, "rows": len(one.rows)} for name, one in service.soft_prompts.by_name.copy().items()
            ],
        }

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        """Lists the names that requests may use for the model and its adapters, encoders, hooks and soft prompts."""
        cards = [model_card(name, service.model_name, parent=None) for name in settings.served_model_name]
        for name, path in service.adapters.paths.items():
            cards.append(model_card(name, path or name, parent=settings.served_model_name[0]))
        return {"object": "list", "data": cards}

    @app.get("/tokenizer_info")
    def tokenizer_info() -> dict[str, Any]:
        """Returns the tokenizer's config, its special tokens, and the chat template that is in use."""
        if service.tokenizer is None:
            raise InputError("No tokenizer is loaded.")
        return service.tokenizer.info() | {"chat_template": service.chat_template}

    @app.get("/version")
    async def version() -> dict[str, str]:
        """Returns the version of Intarsia."""
        return {"version": __version__}

    @app.get("/health", response_class=Response)
    @app.api_route("/ping", methods=["GET", "POST"], include_in_schema=False)
    async def health() -> Response:
        """Answers 200, or 503 once the engine has failed. It needs no key."""
        return Response(status_code=503 if service.engine.stopped else 200)

    @app.get("/load")
    async def server_load() -> dict[str, int]:
        """Returns how many POST requests are under way, as `server_load`."""
        return {"server_load": load.requests}

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        """Returns Prometheus metrics, under vLLM's names."""
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)
    api_error = ApiError.of(error)
    request_id = correlation_id.get()
    # The message stays out of the log, since it may quote the client's schema or the host of a URL.
    logger.info("Request %s: refused with %d (%.64r)", request_id, api_error.status, api_error.param)
    return api_error.response(request.url.path)
