"""Keeps what a stream of inputs holds between two of its pieces."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from intarsia.serving.engine.request.prompt import Prompt
from intarsia.serving.engine.request.request import Request, Retained
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.sampling_params import SamplingParams


class StreamContext:
    """Holds the host's copy of a stream, from which the engine starts again if it has had to give the slot away."""

    def __init__(self, page_size: int) -> None:
        self.request: Request | None = None  # This is the latest piece's request.
        self.first_length = 0  # This is the length of the first piece.
        self._prompt: Prompt | None = None  # It keeps the rows, which an ended request lets go of.
        self._page_size = page_size

    @staticmethod
    def check(params: SamplingParams) -> None:
        if params.n > 1:
            raise InputError("n must be 1 for a stream of inputs.", "n")
        if params.stop:  # The engine would be past them by the time they are found.
            raise InputError("A stream of inputs cannot have stop strings; use stop_token_ids.", "stop")

    def so_far(self) -> Prompt | None:
        """Returns all that has been fed. As in vLLM, that leaves out the last token of each output."""
        if self._prompt is None or self.request is None:
            return None
        fed = np.array(self.request.output_ids[:-1], np.int32)
        has_id = np.concatenate([self._prompt.has_id, np.ones(len(fed), bool)])
        hooks = self._prompt.hooks and self._prompt.hooks.with_seed_until(len(has_id), self.request.seed)
        return replace(self._prompt, ids=np.concatenate([self._prompt.ids, fed]), has_id=has_id, hooks=hooks)

    def known_keys(self) -> Sequence[bytes]:
        """Returns the keys of the pages that `so_far` fills."""
        if self.request is None or self.request.page_keys is None:
            return ()
        keys = self.request.page_keys.extend(self.request.output_ids)
        return keys[: (self.request.length - 1) // self._page_size]

    def go_on_with(self, request: Request) -> None:
        """Makes this the latest piece. It is forked from the one before, and retains its own state for the next."""
        if self.request:
            request.parent = self.request.retained
        request.retained = Retained()
        self.first_length = self.first_length or request.sent_length
        self.request = request
        self._prompt = request.prompt
