"""Servers on loopback, in this process or in their own."""

import asyncio
import re
import socket
import subprocess
import threading
import time
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from intarsia import AsyncLLM
from intarsia.server.launcher import Server


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return result


def wait_until_nothing_is_held(llm):
    """A session that closes tells the engine, but does not wait for it."""
    manager = llm._service.engine.core.manager
    wait_for(lambda: manager.slots.free_count == manager.limits.slots, 10)
    wait_for(lambda: not any(llm._service.statistics()[name] for name in ("cache_usage", "row_bytes")), 10)


def as_async(llm):
    """An `AsyncLLM` on the same engine."""
    engine = AsyncLLM.__new__(AsyncLLM)
    engine._service, engine._streams = llm._service, {}
    return engine


def answers_of(llm, pieces, params, between=lambda: None):
    """Each piece's whole output. A piece is sent only once the one before has been answered."""

    async def converse():
        queue = asyncio.Queue()

        async def sent():
            for piece in pieces:
                yield piece
                await queue.get()

        answers = []
        outputs = [None]
        async for output in as_async(llm).generate(sent(), params):
            outputs.append(output)
            if output.outputs[0].finish_reason and not output.finished:
                answers.append(output)
                between()
                queue.put_nowait(None)
        assert [output.finished for output in outputs[1:]] == [False] * (len(outputs) - 2) + [True]
        return answers

    return asyncio.run(converse())


@contextmanager
def slowed(llm):
    """Each step takes 20 ms, so that a test can act while a request runs."""
    device = llm._service.engine.core.device
    forward = device.forward
    device.forward = lambda step: time.sleep(0.02) or forward(step)
    try:
        yield
    finally:
        del device.forward


def read_metrics(url):
    """Samples by name; a finish reason, if any, follows the name after a slash."""
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", timeout=60).text)
    return {
        "/".join(filter(None, (sample.name, sample.labels.get("finished_reason")))): sample.value
        for family in families
        for sample in family.samples
    }


def serve_in_thread(service, settings):
    # Configuring logging would close absl's handler, and with it pytest's captured stderr.
    return running(Server(service, settings, log_config=None, log_level="warning"))


@contextmanager
def running(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_for(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(30)


@contextmanager
def serve_in_process(command, log, **how):
    with server_process(command, log, **how) as (url, _):
        yield url


@contextmanager
def server_process(command, log, **how):
    with log.open("w") as file:
        process = subprocess.Popen([*command, "--port", "0"], stdout=file, stderr=file, **how)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"Serving on (\S+)\n", log.read_text())

    try:
        yield wait_for(address, 300)[1], process
    finally:
        process.terminate()
        process.wait(30)
