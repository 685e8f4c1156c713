"""Feeds any number of prompts to the engine, a bounded share at a time, and yields their outputs."""

import itertools
import queue
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from intarsia.serving.errors import InputError
from intarsia.serving.generation import Generation
from intarsia.serving.intake import naming
from intarsia.serving.outputs import RequestOutput
from intarsia.serving.prompt_forms import Tokenization
from intarsia.serving.sampling_params import SamplingParams
from intarsia.serving.service import Service

# What may be in the engine at once: enough to keep it full, in prompts for each slot and in bytes of rows.
_PER_SLOT, _ROW_BYTES = 4, 2**30


class Feed:
    def __init__(
        self,
        service: Service,
        prompts: Iterable[Any],
        each: Iterable[SamplingParams],
        loras: Iterable[Any],
        how: Tokenization,
    ) -> None:
        """A list is checked to its end now. Of any other iterable, only the first share is."""
        self._service, self._how = service, how
        self.total = len(prompts) if isinstance(prompts, Sequence) else None
        self._most = _PER_SLOT * service.limits.slots
        self._live: dict[int, Generation] = {}
        self._bytes = 0
        numbered = enumerate(_paired(prompts, each, loras))
        if isinstance(prompts, Sequence):
            self._source = self._checked(list(numbered))
        else:
            self._source = (self._prepare(index, *pair) for index, pair in numbered)
        self._unsent = list(self._take())

    def outputs(self) -> Generator[RequestOutput, None, None]:
        """As they come. A prompt that fails later raises once those before it have finished."""
        ready: queue.SimpleQueue[int] = queue.SimpleQueue()
        failure = None
        try:
            while self._live:
                if unsent := self._unsent:
                    indices, self._unsent = [generation.index for generation in unsent], []
                    self._service.submit(unsent, partial(_put, ready, indices))
                    del unsent
                generation = self._live.get(ready.get())
                self._service.thread.check()
                if not generation or not (output := generation.poll()):
                    continue
                yield output
                if output.finished:
                    self._bytes -= self._live.pop(generation.index).row_bytes
                    try:
                        for new in self._take():
                            self._unsent.append(new)
                    except Exception as error:  # of the prompt, or of the caller's iterator
                        failure = error
        finally:
            for generation in self._live.values():
                generation.abort()
        if failure:
            raise failure

    def _take(self) -> Iterator[Generation]:
        while len(self._live) < self._most and self._bytes < _ROW_BYTES and (generation := next(self._source, None)):
            self._live[generation.index] = generation
            self._bytes += generation.row_bytes
            yield generation

    def _checked(self, numbered: list[tuple[int, tuple[Any, SamplingParams, Any]]]) -> Iterator[Generation]:
        """Keeps what it prepared while that fits the budget, and prepares the rest again when their turn comes."""
        kept, size = [], 0
        for index, pair in numbered:
            generation = self._prepare(index, *pair)
            if size < _ROW_BYTES:
                kept.append(generation)
                size += generation.row_bytes
        rest = (self._prepare(index, *pair) for index, pair in numbered[len(kept) :])
        kept.reverse()
        return itertools.chain((kept.pop() for _ in range(len(kept))), rest)

    def _prepare(self, index: int, prompt: Any, params: SamplingParams, lora: Any) -> Generation:
        with naming(None if self.total == 1 else index):
            [generation] = self._service.prepare([prompt], params, self._how, lora=lora)
        generation.index = index
        return generation


def _put(ready: "queue.SimpleQueue[int]", indices: list[int], position: int) -> None:
    ready.put(indices[position])


def _paired(
    prompts: Iterable[Any], each: Iterable[SamplingParams], loras: Iterable[Any]
) -> Iterator[tuple[Any, SamplingParams, Any]]:
    options = zip(each, loras, strict=False)
    for prompt in prompts:
        if (own := next(options, None)) is None:
            raise InputError(
                "sampling_params and lora_request must each be one, or one for each prompt.", "sampling_params"
            )
        yield prompt, *own
