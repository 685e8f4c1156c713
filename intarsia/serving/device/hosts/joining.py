"""Finds the other hosts, through `jax.distributed`, and opens a connection from each to host 0."""

import functools
import hmac
import importlib.util
import ipaddress
import json
import logging
import os
import secrets
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from intarsia.serving.config import EngineConfig
from intarsia.serving.device.hosts.group import Group

logger = logging.getLogger(__name__)

JOIN_SECONDS, HEARTBEAT_SECONDS = 300, 30
_GREETING_SECONDS, _INVITATION_BYTES = 5, 512


class Place(NamedTuple):
    rank: int = 0
    hosts: int = 1
    first_host: str = ""  # as this host reaches it, if it knows


def join(options: EngineConfig) -> Place:
    """Waits for the other hosts, if there are any. Must come before JAX starts its back end."""
    if options.nnodes > 1:
        return _join_named(options.master_addr, options.master_port, options.nnodes, options.node_rank)
    return _join_slice() if 0 < _attached_tpus() < options.tensor_parallel_size else Place()


def connect(place: Place) -> Group:
    if len(set(counts := [len(jax.local_devices(host)) for host in range(place.hosts)])) > 1:
        raise ValueError(f"The hosts have {', '.join(map(str, counts))} devices; all need as many.")
    if place.rank:
        address, port, key = _from_first_host(None)
        with socket.create_connection((place.first_host or address, port), JOIN_SECONDS) as link:
            link.sendall(key.encode() + place.rank.to_bytes(4))
            return Group(place.rank, {0: _framed(link)})
    links: dict[int, Connection] = {}
    with _listen(place.first_host, 0) as listener:
        _from_first_host([place.first_host, listener.getsockname()[1], key := secrets.token_hex()])
        listener.settimeout(JOIN_SECONDS)
        while len(links) < place.hosts - 1:
            with listener.accept()[0] as link, suppress(OSError):  # whatever else knocks is turned away
                link.settimeout(_GREETING_SECONDS)
                with link.makefile("rb", 0) as stream:
                    greeting = stream.read(len(key) + 4) or b""
                if hmac.compare_digest(greeting[:-4], key.encode()):
                    links[int.from_bytes(greeting[-4:])] = _framed(link)
    return Group(0, links)


@functools.cache
def _join_named(address: str, port: int, count: int, rank: int) -> Place:
    where = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
    if rank == 0:
        try:
            _listen(address, port).close()  # JAX would crash
        except OSError as error:
            raise OSError(f"Cannot listen on {where} ({error}). Choose another master_port.") from None
    logger.info("Host %d of %d is waiting for the others at %s, for up to %d s", rank, count, where, JOIN_SECONDS)
    _initialize(
        coordinator_address=where,
        num_processes=count,
        process_id=rank,
        coordinator_bind_address=where if _is_loopback(address) else f"[::]:{port}",
        cluster_detection_method="deactivate",  # which would ask a cloud's metadata service
    )
    return Place(rank, count, address)


@functools.cache
def _join_slice() -> Place:
    _initialize()
    # JAX numbers a slice's hosts by their place in it, and Kubernetes by their pods' names.
    rank = int(os.environ.get("TPU_WORKER_ID") or jax.process_index())
    logger.info("This is host %d of a TPU slice of %d", rank, jax.process_count())
    address = socket.gethostbyname(name := socket.gethostname())
    return Place(rank, jax.process_count(), "" if rank else name if _is_loopback(address) else address)


def _initialize(**where: object) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    (alarm := threading.Timer(JOIN_SECONDS, _give_up)).start()  # at its own time-out, JAX aborts
    try:
        jax.distributed.initialize(
            initialization_timeout=JOIN_SECONDS + HEARTBEAT_SECONDS,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=HEARTBEAT_SECONDS,
            **where,  # type: ignore[arg-type]
        )
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"The hosts cannot be joined: {error} See nnodes and master_addr.") from None
    finally:
        alarm.cancel()


def _give_up() -> None:
    logger.error("Not all hosts have joined in %d s. Check nnodes, node_rank, master_addr and its port.", JOIN_SECONDS)
    os._exit(1)


def _attached_tpus() -> int:
    """Chips, by their device files, since asking JAX would start the back end."""
    files = [*Path("/dev").glob("accel[0-9]*"), *Path("/dev/vfio").glob("[0-9]*")]
    may_use = "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu") and importlib.util.find_spec("libtpu")
    return len(files) if may_use else 0


def _from_first_host(invitation: list[object] | None) -> tuple[str, int, str]:
    text = np.frombuffer(json.dumps(invitation).encode().ljust(_INVITATION_BYTES), np.uint8)
    shared = multihost_utils.broadcast_one_to_all(text, is_source=invitation is not None)
    address, port, key = json.loads(shared.astype(np.uint8).tobytes())
    return address, port, key


def _listen(address: str, port: int) -> socket.socket:
    """On every interface, since a host's own name may lead elsewhere on itself than on the others."""
    if _is_loopback(address):
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    both = socket.has_dualstack_ipv6()
    return socket.create_server(("", port), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both)


def _is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return address == "localhost"


def _framed(link: socket.socket) -> Connection:
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.settimeout(None)
    return Connection(link.detach())
