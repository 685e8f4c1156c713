"""Times the first token for a new picture or clip, for repeats of it, and in the peers."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

ROUNDS = 9
# Long enough for the last engine's threads to stop spinning.
PAUSE_SECONDS = 0.3

Run = Callable[[Any], None]


def compare(
    first: Run,
    repeats: Mapping[str, Run],
    peers: Mapping[str, Run],
    make_input: Callable[[int], Any],
    rounds: int = ROUNDS,
) -> None:
    """Each round has a new input, which the runs get in turn. One more round goes first, to warm up."""
    runs = {"Intarsia": first, **{f"Repeated, {name}": run for name, run in repeats.items()}, **peers}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(1 + rounds):
        given = make_input(turn)
        for name, run in runs.items():
            time.sleep(PAUSE_SECONDS)
            start = time.perf_counter()
            run(given)
            seconds[name].append(time.perf_counter() - start)

    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    for name, times in seconds.items():
        spread = f"{min(times[1:]):.3f} to {max(times[1:]):.3f}"
        print(f"{name:<28}{medians[name]:7.3f} s ({spread}), {medians[name] / medians['Intarsia']:.0%} of the first")
    print(f"Speed over the fastest peer: {min(medians[name] for name in peers) / medians['Intarsia']:.2f} x")
