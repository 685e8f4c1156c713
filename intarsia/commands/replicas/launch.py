"""Starts the replicas, waits until all serve, and then opens the port. If one of them ends, all do."""

import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from intarsia.commands.flags import SOCKET_FLAGS, TLS_FLAGS
from intarsia.commands.listening import Address
from intarsia.commands.replicas import child
from intarsia.commands.replicas.devices import Share, share_out
from intarsia.commands.serve import exit_on_sigterm, take_uvicorn_logs
from intarsia.server.launcher import TimedServer, dedicate_process
from intarsia.server.replicas.replica import call_socket
from intarsia.server.replicas.router import create_router
from intarsia.server.settings import Settings
from intarsia.serving.config.engine import EngineConfig

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 10  # With no request left, a replica gets this long to end by itself.
_OF_ROUTER = ("host", "port", *TLS_FLAGS)
Processes = Sequence["subprocess.Popen[bytes]"]


def serve_replicas(count: int, options: dict[str, Any], serve_one: Callable[[dict[str, Any]], None]) -> None:
    """Serves until a signal comes. Each replica's process calls `serve_one`, which must be picklable."""
    if count < 1:
        raise ValueError(f"data_parallel_size must be at least 1, got {count}.")
    arguments = dict(options)
    address = Address.take_from(arguments)
    logs = take_uvicorn_logs(arguments)
    settings = Settings.take_from(arguments)
    engine = EngineConfig.of_workers(**{name: value for name, value in arguments.items() if name not in SOCKET_FLAGS})
    shares = share_out(count, engine.tensor_parallel_size)

    exit_on_sigterm()
    # Only this user can enter the folder, so nobody reaches a replica past the router.
    with address.bind() as listener, tempfile.TemporaryDirectory(prefix="intarsia-") as folder:
        paths = [f"{folder}/{rank}" for rank in range(count)]
        runs = [partial(serve_one, _options_of(rank, path, options)) for rank, path in enumerate(paths)]
        with _started(shares, runs) as processes:
            _wait_until_serving(processes, paths)
            router = create_router([partial(call_socket, path) for path in paths], settings)
            server = _RouterServer(processes, router, settings.client_timeout, **logs, **address.tls)
            dedicate_process()
            address.listen(listener, server.config.backlog)
            server.run([listener])
            if server.failure:
                raise OSError(server.failure)


def _options_of(rank: int, path: str, options: dict[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in options.items() if name not in _OF_ROUTER}
    if own.get("seed") is not None:
        own["seed"] += rank  # With one seed, all would draw the same samples.
    return own | {"unix_socket": path, "disable_uvicorn_access_log": True, "use_tqdm_on_load": False}


@contextmanager
def _started(shares: Sequence[Share], runs: Sequence[Callable[[], None]]) -> Iterator[Processes]:
    processes = []
    try:
        for share, run in zip(shares, runs, strict=True):
            # In a session of its own, a replica gets Ctrl-C only through the router.
            process = subprocess.Popen(
                [sys.executable, "-P", child.__file__],
                stdin=subprocess.PIPE,
                env=os.environ | share.environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
            processes.append(process)
            assert process.stdin
            process.stdin.write(pickle.dumps(share.cores) + pickle.dumps(run))
            process.stdin.flush()
        yield processes
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            try:
                process.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


def _wait_until_serving(processes: Processes, paths: Sequence[str]) -> None:
    for rank, path in enumerate(paths):
        while not _is_listening(path):
            if failure := _failure_among(processes):
                raise OSError(failure)
            time.sleep(_POLL_SECONDS)
        logger.info("Replica %d is ready, as process %d", rank, processes[rank].pid)


def _is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0


def _failure_among(processes: Processes) -> str | None:
    for rank, process in enumerate(processes):
        if process.poll() is not None:
            return f"Replica {rank} has ended with the status {process.returncode}, so the server stops."
    return None


class _RouterServer(TimedServer):
    def __init__(self, processes: Processes, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._processes = processes
        self.failure: str | None = None

    async def on_tick(self, counter: int) -> bool:
        if not self.should_exit:
            self.failure = _failure_among(self._processes)
        return await super().on_tick(counter) or bool(self.failure)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Has each replica finish its requests, under its own `shutdown_timeout`."""
        for process in self._processes:
            process.send_signal(signal.SIGTERM)
        await super().shutdown(sockets)
