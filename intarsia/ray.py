"""Intarsia on Ray: a stage of Ray Data, and replicas behind Ray Serve. It needs the `ray` extra."""

import json
import logging
from collections.abc import Mapping
from typing import Any

try:
    import ray.data
    from ray import serve
except ImportError as error:
    raise ImportError("intarsia.ray needs Ray: install Intarsia with the `ray` extra.") from error

from intarsia.cli import serving_options
from intarsia.server.app import create_app
from intarsia.server.settings import Settings
from intarsia.serving.api.tables.stage import TableStage
from intarsia.serving.config import EngineConfig
from intarsia.serving.device.cpu_fallback import wanted_accelerator
from intarsia.serving.errors import EngineStoppedError
from intarsia.serving.service import Service

__all__ = ["build_app", "generate"]

logger = logging.getLogger(__name__)

_BATCHES_PER_ACTOR = 4  # so that one batch's last rows share their steps with the next one's first
# Serve's own defaults suit short requests: 5 at once, another replica beyond 2, and 20 s to finish.
_DEPLOYMENT = {"max_ongoing_requests": 1024, "graceful_shutdown_timeout_s": 600}
_DEPLOYMENT_OPTIONS = (*_DEPLOYMENT, "num_replicas", "ray_actor_options", "autoscaling_config")


def generate(
    dataset: ray.data.Dataset, stage: TableStage, *, actors: int = 1, batch_size: int = 256, **remote_args: Any
) -> ray.data.Dataset:
    """The data set with the stage's columns, from one engine in each actor. `remote_args` are such as `num_gpus`."""
    if not isinstance(stage, TableStage):
        raise TypeError(f"stage must be an intarsia.TableStage, got {type(stage).__name__}.")
    pool = ray.data.ActorPoolStrategy(
        size=actors,
        max_concurrent_calls_per_actor=_BATCHES_PER_ACTOR,
        max_tasks_in_flight_per_actor=_BATCHES_PER_ACTOR,
        enable_true_multi_threading=True,
    )
    contends = actors > 1 and not _reserves_accelerator(remote_args, stage._options)
    # A block is what one actor gets, and what is done again if it dies.
    return dataset.repartition(target_num_rows_per_block=batch_size).map_batches(
        _Generate,
        fn_constructor_args=(stage, contends),
        batch_size=batch_size,
        batch_format="pyarrow",
        compute=pool,
        **remote_args,
    )


def build_app(args: Mapping[str, Any]) -> Any:
    """An application for `serve run`, from the options of `intarsia serve` and those of a Serve deployment."""
    given = {name.replace("-", "_"): value for name, value in args.items()}
    deployment: dict[str, Any] = dict(_DEPLOYMENT)
    for name in given.keys() & _DEPLOYMENT_OPTIONS:
        value = given.pop(name)
        deployment[name] = json.loads(value) if isinstance(value, str) and value != "auto" else value
    arguments = serving_options(given)
    settings, options = Settings.take_from(arguments), EngineConfig.of_workers(**arguments)
    autoscales = deployment.get("num_replicas") == "auto" or bool(deployment.get("autoscaling_config"))
    if autoscales:
        target = {"target_ongoing_requests": options.max_num_seqs or 64}
        deployment["autoscaling_config"] = target | (deployment.get("autoscaling_config") or {})
    replica = serve.deployment(name="intarsia", **deployment)(serve.ingress()(_Replica))
    are_several = autoscales or (deployment.get("num_replicas") or 1) > 1
    contends = are_several and not _reserves_accelerator(deployment.get("ray_actor_options") or {}, options)
    return replica.bind(options, settings, contends)


def _reserves_accelerator(actor_options: Mapping[str, Any], options: EngineConfig) -> bool:
    """Whether Ray sets aside what an engine takes. An actor that asks for no accelerator sees all of its host's."""
    if (actor_options.get("resources") or {}).get("TPU"):
        return True
    return (actor_options.get("num_gpus") or 0) >= options.gpu_memory_utilization


def _warn_of_contention() -> None:
    """Runs in the actor, since the driver's host may have no accelerator."""
    platform = wanted_accelerator()
    if platform == "gpu":
        remedy = "Give each num_gpus=1, or a fraction that is no less than gpu_memory_utilization."
    elif platform == "tpu":
        remedy = 'Give each resources={"TPU": chips}.'
    else:
        return
    logger.warning("Ray has not reserved a %s for each engine, so two may fight over one. %s", platform.upper(), remedy)


class _Generate:
    def __init__(self, stage: TableStage, contends: bool) -> None:
        if contends:
            _warn_of_contention()
        self._stage = stage
        stage._started()  # before Ray sends it rows that another actor could take

    def __call__(self, batch: Any) -> Any:
        try:
            return self._stage(batch)
        except EngineStoppedError:  # Ray would end the whole job; the stage starts another engine
            return self._stage(batch)


class _Replica:
    def __init__(self, options: EngineConfig, settings: Settings, contends: bool) -> None:
        if contends:
            _warn_of_contention()
        self._service = Service(options)
        self._settings = settings

    def __serve_build_asgi_app__(self) -> Any:
        return create_app(self._service, self._settings)

    def check_health(self) -> None:
        self._service.thread.check()
