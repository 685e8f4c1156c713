"""How much of the host's memory this process may use."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_ROOT = Path("/")


def host_memory_bytes() -> int:
    """The machine's memory, or the limit of the container if that is lower."""
    return min([psutil.virtual_memory().total, *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    memberships = _ROOT / "proc/self/cgroup"
    if not memberships.exists():
        return
    for line in memberships.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount = _ROOT / "sys/fs/cgroup"
            name = "memory.max"
        elif "memory" in controllers.split(","):  # cgroup v1
            mount = _ROOT / "sys/fs/cgroup/memory"
            name = "memory.limit_in_bytes"
        else:
            continue
        # Every ancestor's limit applies too. A container often sees only its own group, as the root.
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            try:
                limit = (mount / group / name).read_text().strip()
            except (FileNotFoundError, PermissionError):
                continue
            if limit != "max":
                yield int(limit)
