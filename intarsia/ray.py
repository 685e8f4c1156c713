"""Runs Intarsia on Ray, as a stage of Ray Data or as replicas behind Ray Serve. It needs the `ray` extra."""

import json
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

try:
    import ray.data
    from ray import serve
    from ray.exceptions import RayError
except ImportError as error:
    raise ImportError("intarsia.ray needs Ray: install Intarsia with the `ray` extra.") from error

from intarsia.cli import serving_options
from intarsia.server.app import create_app
from intarsia.server.http.errors import ApiError
from intarsia.server.replicas.replica import Forwarded, Head, Response, call_app
from intarsia.server.replicas.router import create_router
from intarsia.server.settings import Settings
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.entrypoints.tables.stage import TableStage
from intarsia.serving.service import Service
from intarsia.serving.types.errors import EngineStoppedError
from intarsia.serving.worker.startup.cpu_fallback import wanted_accelerator

__all__ = ["build_app", "generate"]

# An actor works on several batches at once, so that its engine does not drain between them.
_BATCHES_PER_ACTOR = 4
# Serve's own defaults suit short requests: 5 at once, another replica beyond 2, and 20 s to finish.
_DEPLOYMENT_DEFAULTS = {"max_ongoing_requests": 1024, "graceful_shutdown_timeout_s": 600}
_DEFAULT_TARGET_REQUESTS = 64
_DEPLOYMENT_OPTIONS = (*_DEPLOYMENT_DEFAULTS, "num_replicas", "ray_actor_options", "autoscaling_config")


def generate(
    dataset: ray.data.Dataset, stage: TableStage, *, actors: int = 1, batch_size: int = 256, **remote_args: Any
) -> ray.data.Dataset:
    """Runs a stage over a Ray data set, with one engine in each actor. See docs/batch.md.

    Args:
        dataset: The records to generate from.
        stage: Says which model to run, how to make prompts, and which columns to keep.
        actors: How many actors to start.
        batch_size: Records per batch. An actor works on four batches at once.
        **remote_args: Passed to Ray's `map_batches`. On hosts with accelerators, several actors need `num_gpus=1` or
            `resources={"TPU": chips}`, and refuse to start without.

    Returns:
        A lazy data set with the stage's columns. The order of the records is not kept.

    Raises:
        TypeError: If `stage` is not a `TableStage`.
    """
    if not isinstance(stage, TableStage):
        raise TypeError(f"stage must be an intarsia.TableStage, got {type(stage).__name__}.")
    pool = ray.data.ActorPoolStrategy(
        size=actors,
        max_concurrent_calls_per_actor=_BATCHES_PER_ACTOR,
        max_tasks_in_flight_per_actor=_BATCHES_PER_ACTOR,
        enable_true_multi_threading=True,
    )
    may_contend = actors > 1 and not _reserves_accelerator(remote_args, stage._options)
    # Ray hands work to actors by the block, and repeats whole blocks if an actor dies. So make each one batch.
    blocks = dataset.repartition(target_num_rows_per_block=batch_size)
    return blocks.map_batches(
        _Generate,
        fn_constructor_args=(stage, may_contend),
        batch_size=batch_size,
        batch_format="pyarrow",
        compute=pool,
        **remote_args,
    )


def build_app(args: Mapping[str, Any]) -> Any:
    """Builds a Ray Serve application in which each replica is an Intarsia server with an engine of its own.

    Args:
        args: The options of `intarsia serve`, for one host, with `model` among them. Names may have dashes or
            underscores, and values may be strings, as `serve run` gives them. These go to the Serve deployment:
            `num_replicas`, `ray_actor_options`, `autoscaling_config`, `max_ongoing_requests` (default 1024) and
            `graceful_shutdown_timeout_s` (default 600). `data_parallel_size`, in place of `num_replicas`, puts a router
            before the replicas, which sends a conversation or a uuid back to the one that holds it.

    Returns:
        The application, for `serve run` or `serve.run`.

    Raises:
        ValueError: If an option is unknown, out of range or not supported.
    """
    given = {name.replace("-", "_"): value for name, value in args.items()}
    deployment = _take_deployment_options(given)
    arguments = serving_options(given)
    data_parallel_size = arguments.pop("data_parallel_size", 1)
    settings = Settings.take_from(arguments)
    options = EngineConfig.of_workers(**arguments)
    if data_parallel_size != 1:
        return _build_routed_app(data_parallel_size, options, settings, deployment)

    autoscaling_config = deployment.get("autoscaling_config") or {}
    autoscales = deployment.get("num_replicas") == "auto" or bool(autoscaling_config)
    if autoscales:
        target_requests = options.max_num_seqs or _DEFAULT_TARGET_REQUESTS
        deployment["autoscaling_config"] = {"target_ongoing_requests": target_requests} | autoscaling_config

    as_deployment = serve.deployment(name="intarsia", **deployment)
    as_ingress = serve.ingress()
    replica = as_deployment(as_ingress(_Replica))

    replicas = deployment.get("num_replicas") or 1
    may_be_several = autoscales or replicas > 1
    actor_options = deployment.get("ray_actor_options") or {}
    may_contend = may_be_several and not _reserves_accelerator(actor_options, options)
    return replica.bind(options, settings, may_contend)


def _build_routed_app(count: int, options: EngineConfig, settings: Settings, deployment: dict[str, Any]) -> Any:
    """Makes each replica a deployment of its own, since Serve lets a caller choose a deployment but not a replica."""
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"data_parallel_size must be a whole number of at least 1, got {count!r}.")
    if scaling := deployment.keys() & {"num_replicas", "autoscaling_config"}:
        raise ValueError(f"data_parallel_size fixes the number of replicas, so leave {scaling.pop()} out.")
    may_contend = not _reserves_accelerator(deployment.get("ray_actor_options") or {}, options)
    replicas = []
    for rank in range(count):
        own = options if options.seed is None else replace(options, seed=options.seed + rank)
        replica = serve.deployment(name=f"intarsia-{rank}", **deployment)(_RoutedReplica)
        replicas.append(replica.bind(own, settings, may_contend))
    of_router = {"max_ongoing_requests": count * deployment["max_ongoing_requests"], "ray_actor_options": {}}
    return serve.deployment(name="intarsia", **deployment | of_router)(serve.ingress()(_Router)).bind(
        replicas, settings
    )


def _take_deployment_options(given: dict[str, Any]) -> dict[str, Any]:
    """Removes Serve's options from `given`, and returns them on top of our defaults."""
    deployment: dict[str, Any] = dict(_DEPLOYMENT_DEFAULTS)
    for name in _DEPLOYMENT_OPTIONS:
        if name not in given:
            continue
        value = given.pop(name)
        if isinstance(value, str) and value != "auto":
            value = json.loads(value)  # From the command line, every value is a string.
        deployment[name] = value
    return deployment


def _reserves_accelerator(actor_options: Mapping[str, Any], options: EngineConfig) -> bool:
    """Returns True if Ray sets aside as much as an engine takes.

    An actor that asks for no accelerator sees all on its host.
    """
    resources = actor_options.get("resources") or {}
    if resources.get("TPU"):
        return True
    gpus = actor_options.get("num_gpus") or 0
    return gpus >= options.gpu_memory_utilization


def _refuse_contention() -> None:
    """Raises if this host has an accelerator. Call it in the actor, since the driver's host may have none."""
    platform = wanted_accelerator()
    if platform == "gpu":
        remedy = "Give each num_gpus=1, or a fraction that is no less than gpu_memory_utilization."
    elif platform == "tpu":
        remedy = 'Give each resources={"TPU": chips}.'
    else:
        return
    raise ValueError(
        f"Ray has not reserved a {platform.upper()} for each engine, so all would take the first. {remedy}"
    )


class _Generate:
    """An actor of Ray Data."""

    def __init__(self, stage: TableStage, may_contend: bool) -> None:
        if may_contend:
            _refuse_contention()
        self._stage = stage
        # Start the engine now. Otherwise Ray would send batches here that a ready actor could have taken.
        stage._started()

    def __call__(self, batch: Any) -> Any:
        try:
            return self._stage(batch)
        except EngineStoppedError:
            # Ray would end the whole job. Try once more, for which the stage starts another engine.
            return self._stage(batch)


class _Replica:
    """A replica of Ray Serve."""

    def __init__(self, options: EngineConfig, settings: Settings, may_contend: bool) -> None:
        if may_contend:
            _refuse_contention()
        self._service = Service(options)
        self._settings = settings

    def __serve_build_asgi_app__(self) -> Any:
        return create_app(self._service, self._settings)

    def check_health(self) -> None:
        self._service.engine.check()


class _RoutedReplica:
    """A replica that gets its requests from `_Router`."""

    def __init__(self, options: EngineConfig, settings: Settings, may_contend: bool) -> None:
        self._replica = _Replica(options, settings, may_contend)
        self._app = self._replica.__serve_build_asgi_app__()

    async def __call__(self, request: Forwarded) -> AsyncIterator[Head | bytes]:
        async with aclosing(call_app(self._app, request)) as response:
            async for part in response:
                yield part

    def check_health(self) -> None:
        self._replica.check_health()


class _Router:
    def __init__(self, handles: Sequence[Any], settings: Settings) -> None:
        self._replicas = [partial(_call_handle, handle.options(stream=True)) for handle in handles]
        self._settings = settings

    def __serve_build_asgi_app__(self) -> Any:
        return create_router(self._replicas, self._settings)


async def _call_handle(handle: Any, request: Forwarded) -> Response:
    response = handle.remote(request)
    try:
        async for part in response:
            yield part
    except RayError:
        raise ApiError(503, "The replica that was to serve this request has stopped.") from None
    finally:
        response.cancel()
