"""The routes with which a client changes the server. Each gives 404 until its flag is set."""

from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from intarsia.server.http.admission import Admission, Claim
from intarsia.server.http.body import parse, read_body
from intarsia.server.http.errors import ApiError
from intarsia.server.http.middleware import caller_of
from intarsia.server.http.streaming import ending_on_disconnect
from intarsia.server.openapi import OpenApiDocument
from intarsia.server.protocol import admin
from intarsia.server.settings import Settings
from intarsia.serving.service import Service
from intarsia.serving.thread_pools.off_loop import control_off_loop, load_off_loop
from intarsia.serving.updates.control import check_pause_options

_CHANGES: dict[str, tuple[type[admin.ChangeRequest], str, dict[str, Any]]] = {
    "/v1/load_lora_adapter": (
        admin.LoadAdapterRequest,
        "Loads an adapter, which requests then name as their model.",
        {"lora_name": "sql", "lora_path": "path/to/adapter"},
    ),
    "/v1/unload_lora_adapter": (admin.UnloadAdapterRequest, "Removes an adapter.", {"lora_name": "sql"}),
    "/v1/load_soft_prompt": (
        admin.LoadSoftPromptRequest,
        "Loads a soft prompt, which parts then name.",
        {"name": "legal", "path": "path/to/rows.npy"},
    ),
    "/v1/unload_soft_prompt": (admin.UnloadSoftPromptRequest, "Removes a soft prompt.", {"name": "legal"}),
    "/update_weights_from_disk": (
        admin.UpdateWeightsRequest,
        "Replaces the weights, once running requests have finished.",
        {"model_path": "path/to/model"},
    ),
    "/update_weights": (
        admin.PrimeUpdateWeightsRequest,
        "Replaces the weights, as prime-rl asks for it.",
        {"weight_dir": "path/to/model"},
    ),
    "/load_lora_adapter": (
        admin.PrimeLoadAdapterRequest,
        "Loads an adapter in place of any of that name, as prime-rl asks for it.",
        {"lora_name": "policy", "lora_path": "path/to/adapter"},
    ),
}


def add_control_routes(
    app: FastAPI, document: OpenApiDocument, service: Service, settings: Settings, admission: Admission
) -> None:
    def route_for(body_type: type[admin.ChangeRequest]) -> Callable[[Request], Awaitable[Response]]:
        async def change(request: Request) -> Response:
            require(settings, body_type.needs)
            with closing(Claim(admission, caller_of(request).tenant)) as claim:
                received = await read_body(request, claim, settings.client_timeout)
                # A client that has left must change nothing later.
                async with ending_on_disconnect(request.receive):
                    body = await load_off_loop(
                        lambda: body_type.parse(parse(received, claim.hold_fields), service, settings)
                    )
                    content = await load_off_loop(partial(body.apply, service, settings, partial(claim.reserve, 1)))
            response_type = PlainTextResponse if isinstance(content, str) else JSONResponse
            return response_type(content, headers=body.response_headers())

        return change

    for path, (body_type, about, example) in _CHANGES.items():
        options = document.route(body_type, body_type.response_type, example)
        description = f"{about} It needs {_flag(body_type.needs)}."
        app.post(path, name=path.rpartition("/")[2], description=description, **options)(route_for(body_type))

    errors = document.errors()

    @app.post("/pause", responses=errors)
    async def pause(request: Request, mode: str = "abort", clear_cache: bool = True) -> dict[str, str]:
        """Holds new requests back. The mode is abort, wait or keep. It needs --server-dev-mode."""
        require(settings, "server_dev_mode")
        check_pause_options(request.query_params.keys() - {"mode", "clear_cache"})
        async with ending_on_disconnect(request.receive):
            await control_off_loop(partial(service.control.pause, mode, clear_cache))
        return {"status": "paused"}

    @app.post("/resume", responses=errors)
    async def resume() -> dict[str, str]:
        """Ends a pause. It needs --server-dev-mode."""
        require(settings, "server_dev_mode")
        await control_off_loop(service.control.resume)
        return {"status": "resumed"}

    @app.get("/is_paused", responses=errors)
    async def is_paused() -> dict[str, bool]:
        """Says whether the engine is paused. It needs --server-dev-mode."""
        require(settings, "server_dev_mode")
        return {"is_paused": service.control.is_paused}

    @app.post("/reset_prefix_cache", responses=errors)
    @app.post("/reset_encoder_cache", include_in_schema=False)
    @app.post("/reset_mm_cache", include_in_schema=False)
    async def reset_prefix_cache() -> dict[str, bool]:
        """Keeps later prompts from reusing what has been computed so far. It needs --server-dev-mode."""
        require(settings, "server_dev_mode")
        await control_off_loop(service.control.reset_caches)
        return {"success": True}


def require(settings: Settings, setting: str) -> None:
    if not getattr(settings, setting):
        raise ApiError(404, f"This route needs {_flag(setting)}.")


def _flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")
