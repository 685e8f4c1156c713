"""The users' hooks: which weights and arguments the device has for each, and at which tokens a step runs it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from intarsia.serving.engine.batch.results import SamplerResult, StepOutput
from intarsia.serving.engine.batch.scheduler_output import SchedulerOutput
from intarsia.serving.engine.batch.step import DRAW, Forward, Sample, as_words
from intarsia.serving.engine.request.hooks import HookRecords, HookUse, words_of_seed
from intarsia.serving.engine.request.prompt import Prompt
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.request.spans.latent import LatentRows
from intarsia.serving.engine.sched.feature import Feature
from intarsia.serving.engine.sched.manager import RequestManager
from intarsia.serving.types.hook import AT_LATENT

# A step has one of these for each hook and token. Only the sampler reads the id, since the backbone knows it.
HOOK_INPUT = np.dtype([("is_on", "i4"), ("position", "i4"), ("id", "i4"), ("seed", "u4", 2)])


def feature_name(hook_name: str) -> str:
    return f"hook_{hook_name}"


class _Run(NamedTuple):
    """The positions of one request at which a step runs a hook."""

    request: Request
    positions: Int[np.ndarray, " positions"]
    tokens: Int[np.ndarray, " positions"]  # These are their indices in the step.


class _Read(NamedTuple):
    hook_name: str
    runs: list[_Run]
    number: int  # `Computed.read` takes this.


class Hooks(Feature):
    """The device has one set of weights for each hook. A request with others waits until nobody uses that set."""

    def __init__(self, manager: RequestManager) -> None:
        super().__init__(manager.slots)
        self._manager = manager
        self._weights: dict[str, bytes] = {}  # This has the key of each hook's weights on the device.
        self._args: dict[tuple[str, int], bytes] = {}  # This has the key of its arguments, by slot.
        self._in_flight: dict[SchedulerOutput, list[_Read]] = {}

    def restore_weights(self) -> None:
        """Gives the running requests their weights back, after `load` has put others there between two steps."""
        for slot, request in self.subscribers.items():
            self.load(_uses_of(request).values(), slot)

    def _can_load(self, uses: Iterable[HookUse]) -> bool:
        others = {use.name for use in uses if self._weights.get(use.name) != use.weights.key}
        return not others or all(others.isdisjoint(_uses_of(request)) for request in self.subscribers.values())

    def load(self, uses: Iterable[HookUse], slot: int) -> None:
        """Uploads whichever of the weights and the slot's arguments the device lacks."""
        for use in uses:
            name = use.name
            if use.weights.leaves and self._weights.get(name) != use.weights.key:
                self._manager.call(f"set_weights_{feature_name(name)}", use.weights.leaves)
            if use.args.leaves and self._args.get((name, slot)) != use.args.key:
                self._manager.call(f"set_args_{feature_name(name)}", np.int32(slot), use.args.leaves)
            self._weights[name] = use.weights.key
            self._args[name, slot] = use.args.key

    def has_room(self, request: Request) -> bool:
        return request.prompt.hooks is None or self._can_load(_uses_of(request).values())

    def competes(self, request: Request, blocked: Request) -> bool:
        of_blocked = _uses_of(blocked)
        shared = (use for name, use in _uses_of(request).items() if name in of_blocked)
        return any(use.weights.key != of_blocked[use.name].weights.key for use in shared)

    def first_wanted(self, request: Request) -> int:
        records = request.get(HookRecords)
        if records is None or request.prompt.hooks is None:
            return request.length
        firsts = [request.length]
        for use in request.prompt.hooks.recording:
            ranges = _ranges_of(use, request.prompt, records.next_position(use.name), request.length)
            firsts += [positions.start for positions in ranges]
        return min(firsts)

    def attach(self, slot: int, request: Request) -> bool:
        if request.prompt.hooks is None:
            return False
        self.load(_uses_of(request).values(), slot)
        return True

    def finish(self, request: Request, reason: str) -> None:
        if request.error and request.prompt.hooks:
            request.error += f" The request's hooks are: {', '.join(request.prompt.hooks.by_name)}."

    def prepare_forward(self, batch: SchedulerOutput, forward: Forward) -> None:
        reads = []
        for name, runs in self._runs_by_hook(batch).items():
            inputs = np.zeros(len(forward.tokens), HOOK_INPUT)
            for request, positions, tokens in runs:
                inputs["is_on"][tokens] = True
                inputs["position"][tokens] = positions
                if (hooks := request.prompt.hooks) and hooks.is_random:
                    inputs["seed"][tokens] = hooks.seeds_at(positions, request.seed)
            forward.inputs[feature_name(name)] = as_words(inputs)
            if _uses_of(runs[0].request)[name].no_records:
                tokens = np.concatenate([run.tokens for run in runs], dtype=np.int32)
                reads.append(_Read(name, runs, forward.add_read(f"read_{feature_name(name)}", tokens)))
        if reads:
            self._in_flight[batch] = reads

    def complete_sample(self, sample: Sample, owners: Shaped[np.ndarray, " entries"]) -> None:
        entries = sample.entries[: len(owners)]
        for entry in np.flatnonzero(self.is_subscribed[entries["slot"]]).tolist():
            request = owners[entry]
            if request.prompt.hooks.on_logits:
                position = _position_of(entries[entry], request)
                switch_on_for_logits(sample, entry, request.prompt, position, request.token_at(position), request.seed)

    def process_output(self, batch: SchedulerOutput, output: StepOutput) -> None:
        for name, runs, number in self._in_flight.pop(batch, ()):
            assert output.computed
            leaves = output.computed.read(number)
            for request, positions, _ in runs:
                if request.finish_reason is None:
                    request.features[HookRecords].record(name, positions, [leaf[: len(positions)] for leaf in leaves])
                leaves = [leaf[len(positions) :] for leaf in leaves]
        for result in output.samples:
            _record_draws(result)

    def _runs_by_hook(self, batch: SchedulerOutput) -> dict[str, list[_Run]]:
        runs = defaultdict(list)
        offsets = batch.offsets
        for index in self.subscribed_in(batch):
            request = batch.requests[index]
            for name, use in _uses_of(request).items():
                for own in _ranges_of(use, request.prompt, int(batch.starts[index]), int(batch.ends[index])):
                    positions = np.arange(own.start, own.stop)
                    runs[name].append(_Run(request, positions, positions + offsets[index]))
        return runs


def switch_on_for_logits(sample: Sample, entry: int, prompt: Prompt, position: int, token: int, seed: int) -> None:
    """Has the sampler pass one entry's logits through the prompt's hooks."""
    for use in prompt.hooks.on_logits if prompt.hooks else ():
        name = feature_name(use.name)
        if name not in sample.inputs:
            sample.inputs[name] = as_words(np.zeros(len(sample.entries), HOOK_INPUT))
        # Logits are never kept, so forks and samples each draw from their own seed, even at a position that they share.
        sample.inputs[name].view(HOOK_INPUT)[entry, 0] = (True, position, token, words_of_seed(seed))


def _uses_of(request: Request) -> dict[str, HookUse]:
    return request.prompt.hooks.by_name if request.prompt.hooks else {}


def _ranges_of(use: HookUse, prompt: Prompt, start: int, end: int) -> Iterator[range]:
    """Yields the positions within `start:end` at which the backbone runs a hook."""
    if use.is_at_layer:
        yield range(start, end)
    elif use.at == AT_LATENT and prompt.hooks:
        for span, first, last in prompt.overlaps(start, end):
            if isinstance(span.rows, LatentRows) and prompt.hooks.for_steps(span.rows) is use:
                yield range(first, last)


def _position_of(entry: np.void, request: Request) -> int:
    """Returns the position whose logits a sampler entry reads."""
    before_index = len(request.prompt) if entry["target"] == DRAW else 0
    return before_index + int(entry["index"]) - 1


def _record_draws(result: SamplerResult) -> None:
    for entry, request in enumerate(result.owners):
        hooks = request.prompt.hooks
        if hooks is None or request.finish_reason or result.entries["target"][entry] != DRAW:
            continue
        for use in hooks.on_logits:
            if use.no_records:
                leaves = [leaf[entry : entry + 1] for leaf in result.records(feature_name(use.name))]
                position = _position_of(result.entries[entry], request)
                request.features[HookRecords].record(use.name, np.array([position]), leaves)
