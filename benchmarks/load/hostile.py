"""What a bystander notices beside each request that is legal, and as costly as we know how to make it."""

import asyncio
import multiprocessing
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import psutil
import uvloop

from benchmarks.load.server import ENDLESS, Server, exchange, request_of, serving, status_of
from intarsia.client import encode_rows, multipart_body

SECONDS = 6  # then the hostile client hangs up
_GRAMMAR = "start: e\ne: e e | /[a-z ]/"
_SMALL_LIMIT = 2**28
_FLAGS = {"stalled-upload": [f"--max-waiting-bytes={_SMALL_LIMIT}"]}
_WORDS = "lorem ipsum dolor sit amet "


def _completion(**fields: Any) -> bytes:
    return request_of("/v1/completions", {"prompt": "Hi", "ignore_eos": True} | fields)


def _chat(content: Any = "Hi", role: str = "user", **fields: Any) -> bytes:
    messages = [{"role": role, "content": content}]
    return request_of("/v1/chat/completions", {"messages": messages, "ignore_eos": True} | fields)


def _echo(n: int) -> list[bytes]:
    options = {"continue_final_message": True, "add_generation_prompt": False, "truncate_prompt_tokens": 8}
    return [_chat(_WORDS * 40_000, "assistant", echo=True, n=n, max_tokens=1, **options)]


def _form(fields: int) -> bytes:
    content, headers = multipart_body({"prompt": "Hi", "max_tokens": 1, "unused": [b""] * fields})
    head = request_of("/v1/completions", {"a": 1}).partition(b"Content-Length")[0]
    return (
        head + f"Content-Type: {headers['Content-Type']}\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content
    )


def _ids(count: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(1000, 9000, count).tolist()


def _schema(fields: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"field_{number}": {"type": "string"} for number in range(fields)}}


# The requests that are sent at once. Those that generate leave some slots free: a full server has a queue by design.
CASES: dict[str, Callable[[], list[bytes]]] = {
    "nothing": lambda: [],
    "echo": lambda: _echo(400),
    "larger-echo": lambda: _echo(2048),
    "logprob-streams": lambda: [_chat(logprobs=True, top_logprobs=20, stream=True, max_tokens=9000)] * 250,
    "logprob-answers": lambda: [_chat(logprobs=True, top_logprobs=20, max_tokens=200)] * 250,
    "prompt-logprobs": lambda: [_completion(prompt=_ids(30_000), prompt_logprobs=20, max_tokens=1)],
    "hidden-states": lambda: [_completion(prompt=_ids(60_000), return_hidden_states="all", max_tokens=1)],
    "long-texts": lambda: [_completion(prompt=f"{at} {_WORDS * 5200}", max_tokens=1) for at in range(200)],
    "many-choices": lambda: [_completion(prompt=_ids(30_000), n=4096, max_tokens=1, stream=True)],
    "many-prompts": lambda: [_completion(prompt=[_ids(1000, seed) for seed in range(1024)], max_tokens=1)],
    "rows": lambda: [_completion(prompt=None, prompt_embeds=encode_rows(np.ones((60_000, 576), "f4")), max_tokens=1)],
    "json-values": lambda: [_completion(unused=[0] * 16_000_000, max_tokens=1)],
    "form-fields": lambda: [_form(30_000)] * 4,
    "grammar": lambda: [_completion(structured_outputs={"grammar": _GRAMMAR}, n=8, max_tokens=9000)],
    "schema": lambda: [_completion(structured_outputs={"json": _schema(1000)}, max_tokens=9000)],
    "bad-words": lambda: [_completion(bad_words=["q" * length for length in range(1, 1000)], n=64, max_tokens=9000)],
    "stop-strings": lambda: [_completion(stop=[f"{' the' * 250}{at}" for at in range(256)], n=64, max_tokens=9000)],
    "tokenize": lambda: [request_of("/tokenize", {"prompt": _WORDS * 80_000, "return_token_strs": True})],
    "stalled-upload": lambda: [
        request_of("/v1/completions", {"prompt": " " * (_SMALL_LIMIT - 2**17)}, missing_bytes=1)
    ],
    "connections": lambda: [_completion(max_tokens=1)] * 2000,
}


def report(names: list[str]) -> None:
    print("Case: a stream's worst gap | /health | a new short request | memory | idle again after | statuses")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as hostile_client:
        hostile_client.submit(_attack, "nothing", 0, 0).result()
        for name in names:
            with serving(*_FLAGS.get(name, ())) as server:
                print(f"{name}: {uvloop.run(_watch(server, name, hostile_client))}", flush=True)


def _attack(name: str, port: int, seconds: float) -> dict[int | str, int]:
    async def send(request: bytes) -> int | str:
        try:
            return await asyncio.wait_for(status_of(port, request), seconds)
        except TimeoutError:
            return "left"
        except ConnectionError:
            return "reset"

    async def send_all(requests: list[bytes]) -> dict[int | str, int]:
        return dict(Counter(await asyncio.gather(*map(send, requests))))

    return uvloop.run(send_all(CASES[name]()))


async def _watch(server: Server, name: str, hostile_client: ProcessPoolExecutor) -> str:
    process = psutil.Process(server.process.pid)
    memory = [process.memory_info().rss]
    worst = dict.fromkeys(("gap", "health", "short"), 0.0)
    refusals: Counter[int] = Counter()

    async def stream() -> None:
        last = None
        async for _ in exchange(server.port, request_of("/v1/completions", ENDLESS)):
            now = time.perf_counter()
            worst["gap"] = max(worst["gap"], now - (last or now))
            last = now
        raise AssertionError("The bystander's stream was ended.")

    async def keep_asking(kind: str, request: bytes) -> None:
        while not watched.done() or kind not in asked:
            started = time.perf_counter()
            if (status := await status_of(server.port, request)) != 200:
                refusals[status] += 1
            worst[kind] = max(worst[kind], time.perf_counter() - started)
            memory.append(process.memory_info().rss)
            asked.add(kind)
            await asyncio.sleep(0.05)

    async def attack() -> dict[int | str, int]:
        await asyncio.sleep(0.3)
        statuses = await asyncio.wrap_future(hostile_client.submit(_attack, name, server.port, SECONDS))
        await asyncio.sleep(1)  # since cleaning up takes work too
        return statuses

    asked: set[str] = set()
    async with asyncio.TaskGroup() as tasks:
        bystander = tasks.create_task(stream())
        watched = tasks.create_task(attack())
        await asyncio.gather(
            keep_asking("health", request_of("/health")), keep_asking("short", _completion(max_tokens=1))
        )
        bystander.cancel()
    ended = time.perf_counter()
    await server.until_idle()
    figures = [f"{seconds:.2f} s" for seconds in worst.values()]
    figures += f"{(max(memory) - memory[0]) / 2**20:+.0f} MiB", f"{time.perf_counter() - ended:.1f} s"
    return " | ".join([*figures, str(watched.result())]) + (f"; the bystander got {dict(refusals)}" if refusals else "")
