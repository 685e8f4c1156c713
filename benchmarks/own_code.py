"""What a session's step, hooks and ablation cost, each against plain decoding at the same batch."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np

from intarsia import LLM, Hook, SamplingParams, Session

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_LENGTH = 128
STEPS = 32
BATCHES = (1, 4, 16)


def hooks_for(hidden_size: int, layer: int) -> list[Hook]:
    """Makes a hook for each kind of place: a probe, a projection between latent steps, and a clamp on the logits."""
    matrix = np.random.default_rng(0).normal(0, 0.01, (hidden_size, hidden_size))
    return [
        Hook(name="probe", at=layer, function=lambda weights, x, at: (x, x @ weights), weights=matrix[0]),
        Hook(name="project", at="latent", function=lambda weights, x, at: x @ weights, weights=matrix),
        Hook(name="clamp", at="logits", function=lambda weights, x, at: jnp.minimum(x, at.args), args=20.0),
    ]


def prompts_of(batch: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(100, 10_000, (batch, PROMPT_LENGTH)).tolist()


def decode_seconds(llm: LLM, batch: int) -> float:
    """Times `STEPS` decode steps of `generate`, from the last first token to the last token."""
    params = SamplingParams(temperature=0, max_tokens=STEPS + 1, ignore_eos=True)
    outputs = llm.generate(prompts_of(batch), params, use_tqdm=False)
    return max(one.metrics.last_token_ts for one in outputs) - max(one.metrics.first_token_ts for one in outputs)


def session_seconds(llm: LLM, batch: int, step: Callable[[Session], None]) -> float:
    with llm.session(prompts_of(batch)) as session:
        start = time.perf_counter()
        for _ in range(STEPS):
            step(session)
        return time.perf_counter() - start


def feed_rows(session: Session) -> None:
    session.feed(0.1 * session.hidden[:, None])


def feed_likeliest(session: Session) -> None:
    session.feed(session.logits().argmax(1))


def fork_and_feed_likeliest(session: Session) -> None:
    session.select(np.arange(len(session)) // 2)
    feed_likeliest(session)


def request_seconds(llm: LLM, batch: int, **options: object) -> float:
    """Times whole requests, with their prefill."""
    llm.reset_prefix_cache()
    params = SamplingParams(temperature=0, max_tokens=2 * STEPS, ignore_eos=True, **options)
    start = time.perf_counter()
    llm.generate(prompts_of(batch), params, use_tqdm=False)
    return time.perf_counter() - start


def compare(name: str, ours: Callable[[], float], plain: Callable[[], float], turns: int) -> None:
    """Prints the median ratio of their times, and its quartiles. Each goes first in every other turn."""
    plain()
    ratios = []
    for turn in range(turns):
        seconds = {work: work() for work in [ours, plain][:: 1 if turn % 2 else -1]}
        ratios.append(seconds[ours] / seconds[plain])
    low, median, high = statistics.quantiles(ratios)
    print(f"{name}: {median:.3f} x ({low:.2f} to {high:.2f})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    turns = parser.parse_args().turns

    plain = LLM(MODEL)
    for batch in BATCHES:
        decode = partial(decode_seconds, plain, batch)
        for step in (feed_rows, feed_likeliest, fork_and_feed_likeliest):
            compare(
                f"{batch} in a session, {step.__name__}", partial(session_seconds, plain, batch, step), decode, turns
            )

    direction = np.random.default_rng(0).normal(size=plain.embed_tokens([0]).shape[1])
    ablation = [{"layer": layer, "rows": direction, "mode": "project"} for layer in range(31)]
    hooked = LLM(MODEL, hooks=hooks_for(len(direction), layer=15))
    for batch in BATCHES[:2]:
        request = partial(request_seconds, plain, batch)
        beside_hooks = partial(request_seconds, hooked, batch)
        compare(f"{batch} with ablation at every layer", partial(request, steering=ablation), request, turns)
        compare(f"{batch} beside unused hooks", beside_hooks, request, 3 * turns)
        compare(f"{batch} with a probe", partial(beside_hooks, hooks=["probe"]), request, turns)
        compare(f"{batch} with a hook on the logits", partial(beside_hooks, hooks=["clamp"]), request, turns)


if __name__ == "__main__":
    main()
