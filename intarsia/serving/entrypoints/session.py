"""Defines `Session`, in which the caller's own loop decides what each sequence is fed next."""

import queue
import random
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from intarsia.serving.engine.client import EngineClient
from intarsia.serving.engine.features.sessions import OnlyFed
from intarsia.serving.engine.request.hidden_states import HiddenStateCollector
from intarsia.serving.engine.request.hooks import HookRecords
from intarsia.serving.engine.request.request import Request, Retained
from intarsia.serving.entrypoints.arguments import as_prompts, generations_of, params_for_each
from intarsia.serving.entrypoints.calls.generating import outputs_of
from intarsia.serving.entrypoints.calls.logits import logits_after
from intarsia.serving.entrypoints.collecting import Keeper
from intarsia.serving.inputs.processor import naming
from intarsia.serving.inputs.sessions import FedSequence
from intarsia.serving.inputs.tensors.conversion import to_array
from intarsia.serving.service import Service
from intarsia.serving.types.display import as_call
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.lora_request import LoRARequest
from intarsia.serving.types.outputs import RequestOutput
from intarsia.serving.types.sampling_params import SamplingParams


class Session:
    """Holds some sequences in the engine's cache, for a loop that reads their states and feeds them.

    `LLM.session` opens one. Its calls block, and are for one thread at a time. Closing it or dropping it frees what it
    holds. A call that raises or is interrupted leaves the sequences as they were. See docs/sessions.md.
    """

    def __init__(
        self, service: Service, keeper: Keeper, prompts: Any, params: SamplingParams, lora: LoRARequest | None
    ) -> None:
        self._service = service
        self._keeper = keeper
        self._lora = lora
        # Each sequence's prompt carries its steering and its hooks from here on.
        self._params = replace(params, steering=None, hooks=None, seed=0)
        self._sequences: list[FedSequence] = []
        self._held: set[Retained] = set()
        self._close = weakref.finalize(self, _release_all, service.engine, self._held)
        self._weight_updates = service.engine.weight_updates

        generations = generations_of(service, list(as_prompts(prompts)), params, lora, None, None, final_only=True)
        requests = [generation.requests[0] for generation in generations]
        if params.seed is not None:
            for index, request in enumerate(requests):
                request.seed += index
        self._seeds_of_forks = random.Random(requests[0].seed if requests else 0)
        self._run([FedSequence.of(request) for request in requests])

    def __repr__(self) -> str:
        return as_call(self, {"lengths": self.lengths} if self._close.alive else {"closed": True})

    def __len__(self) -> int:
        return len(self._sequences)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Gives back the slots and the pages. Later calls raise ValueError."""
        self._close()
        self._sequences = []

    @property
    def lengths(self) -> list[int]:
        """Returns how many positions each sequence has."""
        return [len(sequence.prompt) for sequence in self._sequences]

    @property
    def hidden(self) -> Float[np.ndarray, "*layers sequences hidden"]:
        """Returns each sequence's hidden state at its last position, as float32 of shape (sequences, hidden).

        It is that after the final norm, unless the session has a `hidden_states_layer`. A list of layers adds a
        leading axis.
        """
        self._catch_up()
        layers = self._params.hidden_states_layer
        if layers is None:
            states = [sequence.request.features[OnlyFed].hidden for sequence in self._sequences]
        else:
            states = [sequence.request.features[HiddenStateCollector].result(1) for sequence in self._sequences]
        layer_axis = (len(layers),) if isinstance(layers, list) else ()
        by_sequence = np.array(states, np.float32).reshape(len(states), *layer_axis, self._service.limits.hidden_size)
        return np.ascontiguousarray(np.moveaxis(by_sequence, 0, -2))

    @property
    def hooks(self) -> list[dict[str, Any]]:
        """Returns for each sequence what the hooks have recorded at its positions, as `CompletionOutput.hooks` does."""
        self._catch_up()
        collectors = [(one.request.get(HookRecords), len(one.prompt)) for one in self._sequences]
        return [records.result(length) if records else {} for records, length in collectors]

    def logits(self) -> Float[np.ndarray, "sequences vocabulary"]:
        """Returns each sequence's logits at its last position, after any hooks on them.

        Returns:
            A float32 array of shape (sequences, vocabulary).

        Raises:
            EngineStoppedError: If the engine has failed or has been closed.
        """
        while True:
            self._catch_up()
            logits = logits_after(self._service, self._sequences)
            if self._weight_updates == self._service.engine.weight_updates:
                return logits

    def feed(self, items: Any) -> None:
        """Appends an item to each sequence, and returns once they are all computed.

        Args:
            items: One for each sequence: an id, a list of ids, a row, (N, hidden) rows, a text, any other part of
                `prompt_parts`, or None to sit this step out. An array has the sequences along its first axis.

        Raises:
            InputError: If an item is bad, or if a sequence's states stop being finite. No sequence has changed then.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        self._check_open()
        inputs = self._service.sessions
        pairs = enumerate(zip(self._sequences, _one_for_each(items, len(self)), strict=True))
        self._service.multimodal.expect_training()
        self._run([inputs.fed(sequence, item, self._params, f"items[{index}]") for index, (sequence, item) in pairs])

    def select(self, indices: Any) -> None:
        """Makes the sequences these, in this order. Nothing is copied until a fork is fed, and then no full page.

        Args:
            indices: Places among the sequences. One that is repeated forks, and one that is left out is freed. A mask
                of booleans keeps the sequences at which it is true.

        Raises:
            InputError: If an index is out of range.
        """
        self._check_open()
        selected = []
        seen = set()
        for index in _as_indices(indices, len(self)):
            sequence = self._sequences[index]
            selected.append(replace(sequence, seed=self._seeds_of_forks.getrandbits(64)) if index in seen else sequence)
            seen.add(index)
        self._become(selected)

    def generate(
        self, sampling_params: SamplingParams | Sequence[SamplingParams] | None = None, *, use_tqdm: Any = False
    ) -> list[RequestOutput]:
        """Samples from where each sequence stands, with no second prefill. The sequences stay as they are.

        Args:
            sampling_params: One for all sequences, or one for each. The session's adapter, steering and hooks apply.
                Default: `LLM.get_default_sampling_params()`.
            use_tqdm: Whether to show a progress bar, or a callable like `tqdm` that makes one.

        Returns:
            One output per sequence, in order, whose prompt is all that the sequence has been fed.

        Raises:
            InputError: If an argument is bad, or if a sequence fills the context.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        self._catch_up()
        service = self._service
        all_params = params_for_each(
            service.default_params() if sampling_params is None else sampling_params, len(self)
        )
        generations = []
        for index, (sequence, params) in enumerate(zip(self._sequences, all_params, strict=True)):
            with naming(index):
                generations.append(service.prepare_after(sequence, params, self._lora))
            generations[-1].index = index

        requests = [request for generation in generations for request in generation.requests]
        # Where slots are too few for both, the samples take the session's, and it then counts on the prefix cache.
        has_room = len(self._held) + len(requests) <= service.limits.slots
        _count_heirs(requests, still_needed=self._held if has_room else ())
        with self._giving_back_on_error():
            return outputs_of(service, self._keeper, generations, use_tqdm)

    def _run(self, sequences: list[FedSequence]) -> None:
        """Computes the sequences that are new, and then makes these the session's."""
        engine = self._service.engine
        new = {index: one.request for index, one in enumerate(sequences) if one.request.finish_reason is None}
        requests = list(new.values())
        _count_heirs(requests, still_needed={one.retained for one in sequences if one.request.finish_reason})
        with self._giving_back_on_error(requests):
            self._held.update(sequence.retained for sequence in sequences)
            _run_to_end(engine, requests)
            for index, request in new.items():
                if request.finish_reason != "length":
                    raise InputError(f"Sequence {index}: {request.error or 'A pause has aborted it.'}", "items")
            self._become(sequences)

    def _become(self, sequences: list[FedSequence]) -> None:
        kept = {sequence.retained for sequence in sequences}
        for retained in self._held - kept:
            if retained.heirs:  # Otherwise its last heir has taken it.
                self._service.engine.release(retained)
        self._held.intersection_update(kept)
        self._sequences = sequences

    def _catch_up(self) -> None:
        """Computes the sequences again if the model has got new weights."""
        self._check_open()
        while (updates := self._service.engine.weight_updates) != self._weight_updates:
            self._run([self._service.sessions.recomputed(sequence, self._params) for sequence in self._sequences])
            self._weight_updates = updates

    @contextmanager
    def _giving_back_on_error(self, requests: Sequence[Request] = ()) -> Iterator[None]:
        """Frees all that the session holds if the block raises. Its next step then starts from the prefix cache."""
        try:
            yield
        except BaseException:
            for request in requests:
                self._service.engine.abort(request)
            _release_all(self._service.engine, self._held)
            raise

    def _check_open(self) -> None:
        if not self._close.alive:
            raise ValueError("The session has been closed.")


def _count_heirs(requests: Iterable[Request], still_needed: Iterable[Retained]) -> None:
    """Tells each retained state how many will go on from it. Where the session still needs it, that is one more."""
    heirs = Counter(request.parent for request in requests if request.parent)
    heirs.update(still_needed)
    for retained, count in heirs.items():
        retained.heirs = count


def _run_to_end(engine: EngineClient, requests: Sequence[Request]) -> None:
    news: queue.SimpleQueue[None] = queue.SimpleQueue()
    wake: Callable[[], None] = partial(news.put, None)
    for request in requests:
        request.notify = lambda: wake
    engine.add_requests(requests)
    for request in requests:
        while request.finish_reason is None:
            news.get()
            engine.check()


def _release_all(engine: EngineClient, held: set[Retained]) -> None:
    while held:
        engine.release(held.pop())


def _one_for_each(items: Any, count: int) -> list[Any]:
    if hasattr(items, "shape"):
        items = np.atleast_1d(to_array(items, "items"))
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InputError(f"items must be a list with an item for each sequence, got {type(items).__name__}.", "items")
    items = list(items)
    if len(items) != count:
        raise InputError(f"items has {len(items)} items for {count} sequences; give None for one that waits.", "items")
    return items


def _as_indices(given: Any, count: int) -> list[int]:
    indices = np.atleast_1d(
        to_array(given if hasattr(given, "shape") or isinstance(given, Integral) else list(given), "indices")
    )
    if indices.dtype == bool and indices.shape == (count,):
        return np.flatnonzero(indices).tolist()
    if not indices.size:
        return []
    if indices.ndim != 1 or indices.dtype.kind not in "iu" or not -count <= indices.min() <= indices.max() < count:
        raise InputError(f"indices must be a flat list of integers below {count}, or a mask of that length.", "indices")
    return (indices % count).tolist()
