"""Token masks, for grammars and bans. The costly ones are made on other threads, while the backbone runs.

A request whose mask is late draws no token in this step, and the others go on. Its hidden state stays on the device,
and it draws from that in the first step that finds the mask there.
"""

import copy
import logging
import time
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Self

import numpy as np
from jaxtyping import UInt32

from intarsia.serving.engine.batch.draws import Draws
from intarsia.serving.engine.batch.scheduler_output import SchedulerOutput
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.sched.feature import Feature
from intarsia.serving.engine.sched.manager import RequestManager

logger = logging.getLogger(__name__)

NAME = "masks"
# A mask has a set bit for each token that may not come next. It is None if any may.
TokenMask = UInt32[np.ndarray, " words"] | None

_PATIENCE_SECONDS = 0.02  # A step waits this long for all its masks together.
# After a mask that took more of the processor than this, no step waits for the request's next.
_SLOW_SECONDS = 0.003
# Slow masks have threads of their own, so that quick ones never queue behind them.
_QUICK_THREADS = ThreadPoolExecutor(4, thread_name_prefix="intarsia-mask")
_SLOW_THREADS = ThreadPoolExecutor(1, thread_name_prefix="intarsia-slow-mask")


class Grammar:
    """One request's progress through its structured output. This base class allows every token."""

    @property
    def failure(self) -> str | None:
        """Returns why the grammar can no longer be followed, if that is so."""
        return None

    def token_mask(self, output_ids: list[int]) -> TokenMask:
        """Returns the mask for the next token. It is never called twice at once, but not always on one thread."""
        return None

    def fork(self) -> Self:
        """Returns a copy that can go on through draft tokens, and leaves this one where it is."""
        return copy.copy(self)


class TokenMasks(Feature):
    def __init__(self, manager: RequestManager) -> None:
        super().__init__(manager.slots)
        self._words = manager.limits.mask_words
        self._is_late = np.zeros(len(self.slots), bool)  # The slot's next token is due, but its mask is not there.
        # These are by request and not by slot, since a mask may still be in the making after a preemption.
        self._pending: dict[Request, Future[tuple[list[TokenMask], float]]] = {}
        self._slow: set[Request] = set()

    def attach(self, slot: int, request: Request) -> bool:
        return request.constraints.has_mask

    def finish(self, request: Request, reason: str) -> None:
        self._pending.pop(request, None)
        self._slow.discard(request)

    def prepare_sample(self, batch: SchedulerOutput, draws: Draws) -> None:
        """Adds the draws that earlier steps have put off, and puts off those whose masks are late."""
        if self._is_late.any():
            if not batch.token_count:
                self._wait_for_any()
            draws.add_from_last_hidden(self.slots, np.flatnonzero(self._is_late))
        is_masked = self.is_subscribed[draws.entries["slot"]]
        masked = draws.owners[is_masked].tolist()
        masked_slots = draws.entries["slot"][is_masked]
        slot_of = dict(zip(masked, masked_slots.tolist(), strict=True))
        masks = self._masks_of({request: draws.draft_of(slot) for request, slot in slot_of.items()})
        draws.inputs[NAME] = dict(masks)

        is_late = np.zeros(len(is_masked), bool)
        is_late[is_masked] = [request not in masks for request in masked]
        self._is_late[masked_slots] = is_late[is_masked]
        self.slots.is_ready[masked_slots] = ~is_late[is_masked]
        draws.keep(~is_late)

    def detach(self, slot: int) -> None:
        self._is_late[slot] = False

    def _wait_for_any(self) -> None:
        """Waits for a mask when the engine has nothing else to do, but briefly, since commands may have come."""
        late = self.slots.request[self._is_late]
        wait([self._pending[request] for request in late if request in self._pending], _SLOW_SECONDS, FIRST_COMPLETED)

    def _masks_of(self, drafts: Mapping[Request, list[int]]) -> dict[Request, list[TokenMask]]:
        """Returns each request's masks for its next token, and after each draft token. Late ones are left out."""
        masks = {}
        awaited = []
        for request, draft in drafts.items():
            if not request.constraints.has_costly_mask:
                masks[request] = self._make_along(request, draft)
            elif request in self._slow and request not in self._pending:
                self._pending[request] = _SLOW_THREADS.submit(self._make_timed, request, draft)
            elif request not in self._pending:
                self._pending[request] = _QUICK_THREADS.submit(self._make_timed, request, draft)
                awaited.append(self._pending[request])
        if awaited:
            wait(awaited, _PATIENCE_SECONDS)
        for request in drafts:
            if request in self._pending and self._pending[request].done():
                masks[request], seconds = self._pending.pop(request).result()
                self._slow.discard(request)
                if seconds > _SLOW_SECONDS:
                    self._slow.add(request)
        return masks

    def _make_timed(self, request: Request, draft: list[int]) -> tuple[list[TokenMask], float]:
        """Returns the masks, and the seconds that each took."""
        count = 1 + len(draft)
        if request.finish_reason:
            return [None] * count, 0
        started = time.thread_time()
        try:
            masks = self._make_along(request, draft)
        except Exception:
            logger.exception("A token mask could not be made")
            masks = [np.full(self._words, 2**32 - 1, np.uint32)] * count  # This ends that request alone.
        return masks, (time.thread_time() - started) / count

    def _make_along(self, request: Request, draft: list[int]) -> list[TokenMask]:
        grammar = request.get(Grammar)
        masks = [self._make(request, grammar, request.output_ids)]
        if grammar and draft:
            grammar = grammar.fork()
        for depth, token in enumerate(draft, 1):
            if (last := masks[-1]) is not None and last[token // 32] >> token % 32 & 1:
                return masks + [None] * (1 + len(draft) - depth)  # The draws after a wrong token are discarded.
            masks.append(self._make(request, grammar, request.output_ids + draft[:depth]))
        return masks

    def _make(self, request: Request, grammar: Grammar | None, output_ids: list[int]) -> TokenMask:
        mask = grammar.token_mask(output_ids) if grammar else None
        banned_ids = request.constraints.banned_ids(request.prompt, output_ids)
        if mask is None and not len(banned_ids):
            return None
        joined = np.zeros(self._words, np.uint32)
        if mask is not None:
            joined[:] = mask[: self._words]
        np.bitwise_or.at(joined, banned_ids // 32, np.uint32(1) << banned_ids % 32)
        return joined
