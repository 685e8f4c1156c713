"""This machine: what its processor can do, and where compiled things are kept."""

import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import platformdirs

_FORMAT = b"intarsia cache entry 1\n"
_ABANDONED_SECONDS = 3600


def check_system() -> None:
    if platform.system() == "Windows":
        raise OSError("Intarsia runs models on Linux and macOS. On Windows, install it in WSL 2.")


@functools.cache
def processor() -> str:
    """Differs between machines that cannot run each other's native code."""
    details = platform.processor()
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        first_core = cpuinfo.read_text().split("\n\n")[0].splitlines()
        details = str([line for line in first_core if line.startswith(("flags", "Features", "model", "CPU part"))])
    elif platform.system() == "Darwin":
        details = subprocess.getoutput("sysctl -n machdep.cpu.brand_string")
    return f"{platform.system()} {platform.machine()} {platform.libc_ver()} {details}"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def cache_dir() -> Path:
    return Path(os.environ.get("INTARSIA_CACHE_DIR") or platformdirs.user_cache_dir("intarsia")).expanduser()


def read_entry(name: str) -> bytes | None:
    """None if there is no such entry. Raises OSError if it is unreadable, damaged or of another format."""
    try:
        stored = (cache_dir() / name).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    content = stored[: -len(_seal(name, b""))]
    if stored[len(content) :] != _seal(name, content):
        raise OSError(f"{cache_dir() / name} is damaged or was written by another version")
    return content


def write_entry(name: str, content: bytes) -> None:
    """Writes all or nothing, so that a kill or a second process leaves no half entry."""
    # Entries are code that this user will run, so nobody else may write here.
    cache_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
    for draft in cache_dir().glob(".writing-*"):
        with suppress(OSError):  # another process may be as quick
            if draft.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                shutil.rmtree(draft)
    with tempfile.TemporaryDirectory(dir=cache_dir(), prefix=".writing-") as folder:
        draft = Path(folder, name)
        draft.write_bytes(content + _seal(name, content))
        draft.replace(cache_dir() / name)


def _seal(name: str, content: bytes) -> bytes:
    """Goes after the content, where a shared library's loader does not look."""
    return _FORMAT + hashlib.sha256(name.encode() + content).digest()
