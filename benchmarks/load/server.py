"""The fake device's server in a process of its own, and a client that costs as little as it can."""

import asyncio
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.load.fake_device import STEP_SECONDS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 2**16
# The sizes that an accelerator has by default.
_FLAGS = ["--max-num-seqs=256", "--max-num-batched-tokens=2048", "--num-gpu-blocks-override=65536", "--block-size=16"]
_FLAGS += ["--load-format=dummy", f'--hf-overrides={{"max_position_embeddings": {CONTEXT}, "num_hidden_layers": 1}}']
_FLAGS += ["--port=0", "--disable-uvicorn-access-log"]
ENDLESS = {"prompt": "Hi", "max_tokens": 30_000, "ignore_eos": True, "stream": True}


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    log: Path

    def totals(self) -> dict[str, float]:
        print(file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    async def until_idle(self) -> None:
        while True:
            before = self.totals()
            await asyncio.sleep(20 * STEP_SECONDS)
            after = self.totals()
            if after["steps"] == before["steps"] and after["cpu_seconds"] - before["cpu_seconds"] < 2 * STEP_SECONDS:
                return


@contextmanager
def serving(*flags: str) -> Iterator[Server]:
    """It starts under the usual soft limit of 1,024 files."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    command = [sys.executable, "-m", "benchmarks.load.fake_device", "serve", MODEL, *_FLAGS, *flags]
    with tempfile.NamedTemporaryFile("w") as file:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most_files))
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=file, text=True)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        log = Path(file.name)
        try:
            while not (address := re.search(r"Serving on \S+:(\d+)\n", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield Server(process, int(address[1]), log)
            assert "Traceback" not in log.read_text(), log.read_text()[-4000:]
        finally:
            process.kill()
            process.communicate()


def request_of(route: str, body: dict[str, Any] | None = None, missing_bytes: int = 0) -> bytes:
    content = json.dumps(body).encode() if body else b""
    head = f"{'POST' if body else 'GET'} {route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(content) + missing_bytes}\r\n\r\n".encode() + content


async def exchange(port: int, request: bytes) -> AsyncIterator[bytes]:
    """Yields the response as it comes, headers and all."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**20)
    try:
        writer.write(request)
        while received := await reader.read(2**20):
            yield received
    finally:
        writer.transport.abort()


async def status_of(port: int, request: bytes) -> int:
    """Once the whole response has come."""
    status = 0
    async for received in exchange(port, request):
        status = status or int(received.split(None, 2)[1])
    return status
