"""Runs `intarsia serve`, which binds the port, loads the model and serves it over HTTP."""

import logging
import signal
import sys
from typing import Any

from asgi_correlation_id import CorrelationIdFilter

from intarsia.commands.listening import Address
from intarsia.server.launcher import ReplicaServer, Server, dedicate_process
from intarsia.server.settings import Settings
from intarsia.server.tracing import exporter_factory
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.service import Service
from intarsia.serving.worker.startup.bootstrap import run_worker_unless_first


def run(shutdown_timeout: int | None = None, **arguments: Any) -> None:
    address = Address.take_from(arguments)
    logs = take_uvicorn_logs(arguments)
    settings = Settings.take_from(arguments)
    engine_config = EngineConfig.of_server(**arguments)
    if settings.otlp_traces_endpoint:
        exporter_factory(settings.otlp_traces_endpoint)
    run_worker_unless_first(engine_config)

    with address.bind() as listener:
        service = Service(engine_config)
        server_type = ReplicaServer if address.unix_socket else Server
        server = server_type(service, settings, shutdown_timeout, **logs, **address.tls)
        dedicate_process()
        exit_on_sigterm()
        address.listen(listener, server.config.backlog)
        server.run([listener])
        # After a signal, that call raises. It returns when a replica's engine has failed.
        if service.engine.stopped:
            raise OSError(service.engine.stopped)


def take_uvicorn_logs(arguments: dict[str, Any]) -> dict[str, Any]:
    """Removes the options of uvicorn's log from `arguments`, and returns them as uvicorn takes them.

    uvicorn's lines then go into our log, and each line that is written for a request has that request's id.
    """
    for handler in logging.getLogger().handlers:
        handler.addFilter(CorrelationIdFilter())
    if endpoints := arguments.pop("disable_access_log_for_endpoints", None):
        _silence_access_log(endpoints, arguments.get("root_path") or "")
    return {
        "log_config": None,
        "log_level": arguments.pop("uvicorn_log_level", "info"),
        "access_log": not arguments.pop("disable_uvicorn_access_log", False),
    }


def _silence_access_log(endpoints: str, root_path: str) -> None:
    paths = {path.strip() for path in endpoints.split(",") if path.strip()}
    if not all(path.startswith("/") for path in paths):
        raise ValueError(f"--disable-access-log-for-endpoints takes paths such as /health,/metrics, got {endpoints!r}.")
    paths |= {root_path.rstrip("/") + path for path in paths}

    def is_logged(record: Any) -> bool:
        _client, _method, target, *_ = record.args
        return target.partition("?")[0] not in paths

    logging.getLogger("uvicorn.access").addFilter(is_logged)


def exit_on_sigterm() -> None:
    """Sets the handler for which uvicorn raises the signal again, once it has let the requests finish."""

    def exit_quietly(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second signal would interrupt Python's clean-up.
        sys.exit(0)

    signal.signal(signal.SIGTERM, exit_quietly)
