"""The hosts of one model, which agree at start-up and end together."""

import atexit
import logging
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum, auto
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

import jax

from intarsia.serving.errors import EngineStoppedError

logger = logging.getLogger(__name__)
Value = TypeVar("Value")

_TELLING_CLIENTS_SECONDS = 3
_SAME_FAULT_SECONDS = 1  # in which this host may report what made the other one exit


class Notice(Enum):
    DRAIN = auto()  # to host 0, from a host that was told to stop
    START = auto()
    GOODBYE = auto()


class Group:
    """Host 0 has a link to each other host, and those have one to it. A host that is alone has none."""

    def __init__(self, rank: int, links: Mapping[int, Connection]) -> None:
        self.rank, self.sent_bytes = rank, 0
        self.on_end: Callable[[str], None] = lambda reason: None
        self._links, self.has_started = dict(sorted(links.items())), False
        self._inboxes: dict[int, queue.SimpleQueue[Any]] = {other: queue.SimpleQueue() for other in self._links}
        self._sending, self._ending = threading.RLock(), threading.Lock()
        for other in links:
            threading.Thread(target=self._listen, args=(other,), name="intarsia-link", daemon=True).start()
        if links:
            atexit.register(self._leave)

    @property
    def is_alone(self) -> bool:
        return not self._links

    def send(self, message: Any) -> None:
        content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending:
            for other, link in self._links.items():
                try:
                    link.send_bytes(content)
                except OSError:
                    raise EngineStoppedError(_lost(other)) from None
                self.sent_bytes += len(content)

    def receive(self) -> Any:
        """From host 0."""
        return self._inboxes[0].get()

    def gather(self, own: Value) -> list[Value]:
        """Every host's value, in order, on every host."""
        if self.rank:
            self.send(own)
            return self.receive()
        self.send(values := [own, *(inbox.get() for inbox in self._inboxes.values())])
        return values

    def check_same(self, facts: Mapping[str, object]) -> None:
        """Hosts that differ would hang in a collective, or compute nonsense."""
        first, *others = self.gather({name: repr(fact) for name, fact in facts.items()})
        for rank, theirs in enumerate(others, 1):
            for name in (name for name in first if theirs.get(name) != first[name]):
                values = f" ({first[name]} and {theirs.get(name)})" if len(first[name]) < 40 else ""
                raise ValueError(
                    f"Hosts 0 and {rank} differ in {name}{values}. All need the same model, options and versions."
                )

    def start(self) -> None:
        """Waits until every host is ready. One that exits before this takes the others with it."""
        self.gather(None)
        if self.rank:
            self.receive()
        else:
            self.has_started = True
            self.send(Notice.START)

    def abort(self, reason: str) -> NoReturn:
        """Without Python's clean-up, in which JAX would wait for all hosts, and the engine for its collective."""
        self._ending.acquire()
        logger.error("%s Exiting.", reason)
        self.on_end(reason)
        for link in self._links.values():
            with suppress(OSError), socket.socket(fileno=os.dup(link.fileno())) as same:
                same.shutdown(socket.SHUT_WR)  # closing would not do, while another thread reads it
        time.sleep(0 if self.rank else _TELLING_CLIENTS_SECONDS)
        _exit_now()

    def _listen(self, other: int) -> None:
        message = None
        while message is not Notice.GOODBYE:
            try:
                message = self._links[other].recv()
            except (EOFError, OSError):
                self.abort(_lost(other))
            except BaseException as error:  # without this thread, the host would wait for ever
                self.abort(f"Host {self.rank} cannot read what host {other} sent: {error!r:.500}.")
            self.has_started |= message is Notice.START
            if message is Notice.DRAIN:
                os.kill(os.getpid(), signal.SIGTERM)
            elif message is Notice.GOODBYE and not self.has_started:
                self._give_up(other)
            else:
                self._inboxes[other].put(message)

    def _give_up(self, other: int) -> NoReturn:
        time.sleep(_SAME_FAULT_SECONDS)
        self._say_goodbye()
        logger.error("Host %d has exited before the start; its log says why. Exiting.", other)
        jax.distributed.shutdown()  # which that host is waiting for
        _exit_now()

    def _leave(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # all hosts are often told at once
        self._say_goodbye()

    def _say_goodbye(self) -> None:
        self._ending.acquire()  # for good: only one thread may end the process
        for link in self._links.values():
            with self._sending, suppress(OSError):
                link.send(Notice.GOODBYE)


def _exit_now() -> NoReturn:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(1)


def _lost(rank: int) -> str:
    return f"Host {rank} has failed or cannot be reached."
