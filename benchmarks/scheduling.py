"""With a device that takes no time: the padding of some ladders, and how the host's cost grows with the work."""

import time

import numpy as np

from benchmarks.host import InstantDevice
from intarsia import SamplingParams
from intarsia.compile_cache.buckets import Ladder
from intarsia.serving.engine.constraints import LogitConstraints
from intarsia.serving.engine.limits import Limits
from intarsia.serving.engine.loop import Engine
from intarsia.serving.engine.page_keys import PageKeys
from intarsia.serving.engine.request import Request
from intarsia.serving.intake.draft import Draft, Piece

HIDDEN, FLOAT = 576, np.dtype(np.float32)
RULES = LogitConstraints(PARAMS := SamplingParams(), 1000)
random = np.random.default_rng(0)


def engine_with(ladder: Ladder, slots: int) -> Engine:
    return Engine(
        Limits(1000, HIDDEN, FLOAT, 2**16, 0, slots, 16, 2**17, ladder, Ladder.up_to(slots, (16,))), InstantDevice()
    )


def request_of(length: int, output: int, spans: int = 0) -> Request:
    pieces = [Piece("", random.integers(0, 1000, length))]
    pieces += [Piece("", np.ones(4, int)), Piece("", rows=np.ones((4, HIDDEN), FLOAT))] * spans
    prompt = Draft(pieces, FLOAT, None, None).build()
    return Request(prompt, PARAMS, RULES, output, page_keys=PageKeys.of(prompt, 16))


def padding_share(ladder: Ladder, slots: int) -> float:
    """Log-normal prompts (median 400) and outputs (median 100), arriving for 10%, 50% and 100% of the slots."""
    engine = engine_with(ladder, slots)
    for load in (0.1, 0.5, 1):
        for _ in range(2000):
            for _ in range(random.poisson(load * slots / 130)):
                engine.add(request_of(int(random.lognormal(6, 1)) % 8192 + 1, int(random.lognormal(4.6, 0.7)) + 1))
            engine.step()
    counts = engine.counters
    return counts.padding_tokens / (counts.padding_tokens + counts.prompt_tokens + counts.generated_tokens)


def host_seconds(requests: int = 64, length: int = 500, output: int = 50, spans: int = 0) -> float:
    times = []
    for _ in range(3):
        engine, start = engine_with(Ladder.for_tokens(512, on_cpu=True), 64), time.perf_counter()
        for _ in range(requests):
            engine.add(request_of(length, output, spans))
        while engine.has_work:
            engine.step()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    for budget, slots, on_cpu in ((512, 64, True), (2048, 256, False)):
        for ladder in dict.fromkeys(
            [Ladder.for_tokens(budget, on_cpu), Ladder.up_to(budget, (1, 4, 16)[2 * (not on_cpu) :])]
        ):
            print(f"{padding_share(ladder, slots):.1%} padding with {ladder.sizes}")
    for name, usual, rest in (
        ("length", 2000, {"output": 1}),
        ("spans", 50, {"output": 1, "length": 1}),
        ("output", 200, {"length": 1}),
        ("requests", 500, {"length": 50}),
    ):
        ratio = host_seconds(**rest, **{name: 10 * usual}) / host_seconds(**rest, **{name: usual})
        print(f"{name}: {10 * usual} take {ratio:.1f} x the host time of {usual}")


if __name__ == "__main__":
    main()
