"""The routes that only trainers call: rollouts by token id, the server's config, and sleep."""

from functools import partial
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response

from intarsia.server.http.streaming import ending_on_disconnect
from intarsia.server.openapi import OpenApiDocument
from intarsia.server.protocol.admin import NO_NCCL
from intarsia.server.routes.admin import require
from intarsia.server.routes.handler import Handler
from intarsia.server.routes.trainers.generate import GenerateReply, GenerateRequest, GenerateResponse
from intarsia.server.settings import Settings
from intarsia.serving.service import Service
from intarsia.serving.thread_pools.off_loop import load_off_loop
from intarsia.serving.types.errors import InputError

_GENERATE_EXAMPLE = {"token_ids": [1, 2, 3], "sampling_params": {"max_tokens": 8, "logprobs": 0}}
_NCCL_ROUTES = {
    "/get_world_size": "GET",
    "/init_weight_transfer_engine": "POST",
    "/start_weight_update": "POST",
    "/finish_weight_update": "POST",
    "/init_broadcaster": "POST",
}


def add_trainer_routes(
    app: FastAPI, document: OpenApiDocument, handler: Handler, service: Service, settings: Settings
) -> None:
    errors = document.errors()

    @app.post("/inference/v1/generate", **document.route(GenerateRequest, GenerateResponse, _GENERATE_EXAMPLE))
    async def generate(request: Request) -> Response:
        """Continues token ids, rows, or parts that mix them, and returns token ids."""
        return await handler.run_model(request, GenerateRequest, GenerateReply)

    @app.get("/server_info", responses=errors)
    async def server_info() -> dict[str, Any]:
        """Returns the options that trainers check, under vLLM's names. It needs --server-dev-mode."""
        require(settings, "server_dev_mode")
        return {"vllm_config": _vllm_config(service, settings)}

    @app.post("/sleep", responses=errors, response_class=Response)
    async def sleep(request: Request, level: int = 1, mode: str = "abort") -> Response:
        """Frees the cache and moves the weights to the host. It needs --server-dev-mode."""
        require(settings, "server_dev_mode")
        async with ending_on_disconnect(request.receive):
            await load_off_loop(partial(service.sleep.sleep, level, mode))
        return Response()

    @app.post("/wake_up", responses=errors, response_class=Response)
    async def wake_up(tags: Annotated[list[str] | None, Query()] = None) -> Response:
        """Takes back the weights, the kv_cache, or by default both. It needs --server-dev-mode."""
        require(settings, "server_dev_mode")
        await load_off_loop(partial(service.sleep.wake_up, tags))
        return Response()

    @app.get("/is_sleeping", responses=errors)
    async def is_sleeping() -> dict[str, bool]:
        """Says whether the weights or the cache are asleep. It needs --server-dev-mode."""
        require(settings, "server_dev_mode")
        return {"is_sleeping": service.sleep.is_sleeping}

    async def refuse_nccl() -> Response:
        raise InputError(NO_NCCL)

    for path, method in _NCCL_ROUTES.items():
        app.add_api_route(path, refuse_nccl, methods=[method], include_in_schema=False)


def _vllm_config(service: Service, settings: Settings) -> dict[str, Any]:
    options = service.options
    lora_config = {"max_lora_rank": options.max_lora_rank, "max_loras": options.max_loras}
    return {
        "model_config": {
            "served_model_name": settings.served_model_name[0],
            "max_model_len": service.limits.max_model_len,
            "dtype": f"torch.{service.limits.activation_dtype.name}",
            "quantization": options.quantization,
            "logprobs_mode": options.logprobs_mode,
            "return_sampling_mask": False,
        },
        "lora_config": lora_config if options.enable_lora else None,
        # Behind one port, every replica gets each adapter. So a trainer may treat them as one engine.
        "parallel_config": {"data_parallel_size": 1, "tensor_parallel_size": options.tensor_parallel_size},
        "weight_transfer_config": None,
    }
