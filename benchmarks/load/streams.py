"""What 256 streams cost, against the same requests without streaming."""

import asyncio
from collections import Counter
from statistics import median

import uvloop

from benchmarks.load.fake_device import STEP_SECONDS
from benchmarks.load.server import ENDLESS, Server, exchange, request_of, serving

STREAMS = 256
SECONDS = 5
TURNS = 3
_BODIES = {
    "/v1/completions": ENDLESS,
    "/v1/chat/completions": ENDLESS | {"prompt": None, "messages": [{"role": "user", "content": "Hi"}]},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 30_000, "ignore_eos": True, "stream": True},
}


def report() -> None:
    print(f"{STREAMS} streams: tokens delivered | CPU an event | tokens an event | a step | the host's part of it")
    with serving() as server:
        for route, body in _BODIES.items():
            turns = [uvloop.run(_compare(server, route, body)) for _ in range(TURNS)]
            share, cpu, per_event, step, host, host_ms = map(median, zip(*turns, strict=True))
            print(f"{route}: {share:.1%} | {cpu * 1e6:.0f} µs | {per_event:.1f} | {step:.2f} x | ", end="")
            print(f"{host:.2f} x, {host_ms:.2f} ms", flush=True)


async def _compare(server: Server, route: str, body: dict) -> tuple[float, ...]:
    plain = await _measure(server, request_of(route, body | {"stream": False}))
    ours = await _measure(server, request_of(route, body))

    def per_step(seconds: str) -> float:
        return (ours[seconds] / ours["steps"]) / (plain[seconds] / plain["steps"])

    return (
        ours["tokens"] / (STREAMS * ours["seconds"] / STEP_SECONDS),
        (ours["cpu_seconds"] - plain["cpu_seconds"]) / ours["events"],
        ours["tokens"] / ours["events"],
        per_step("step_seconds"),
        per_step("host_seconds"),
        1000 * ours["host_seconds"] / ours["steps"],
    )


async def _measure(server: Server, request: bytes) -> dict[str, float]:
    received: Counter[str] = Counter(events=0, tokens=0)

    async def read() -> None:
        async for data in exchange(server.port, request):
            received["events"] += data.count(b"data: ")
            received["tokens"] += data.count(b" the")

    readers = [asyncio.create_task(read()) for _ in range(STREAMS)]
    await asyncio.sleep(1.5)
    before = server.totals() | received
    await asyncio.sleep(SECONDS)
    after = server.totals() | received
    for reader in readers:
        reader.cancel()
    await server.until_idle()
    during = {name: after[name] - before[name] for name in after}
    return during | {"host_seconds": during["step_seconds"] - during["waited_seconds"]}
