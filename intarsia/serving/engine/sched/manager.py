"""Takes each request through its statuses: into the queue, into a slot, and out again."""

import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.slots import SlotTable
from intarsia.serving.engine.batch.step import Call
from intarsia.serving.engine.kv_cache.manager import CacheManager, PrefixHit
from intarsia.serving.engine.request.request import Request, Retained
from intarsia.serving.engine.request.status import RequestStatus
from intarsia.serving.engine.sched.feature_set import FeatureSet
from intarsia.serving.engine.sched.policy import Policy
from intarsia.serving.engine.sched.unfinished import UnfinishedRequests

_QUEUED = (RequestStatus.WAITING, RequestStatus.WAITING_FOR_ROOM)


class RequestManager:
    """It owns all that a request can hold. The scheduler and the features act on requests through it."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.slots = SlotTable(limits)
        self.calls: list[Call] = []  # The device must run these before its next step.
        self.cache = CacheManager(limits, self.calls)
        self.policy = Policy(limits)
        self.features = FeatureSet()
        self.unfinished = UnfinishedRequests()

        # These three give each one's slot, oldest first.
        self.running: dict[Request, int] = {}
        self.prefilling: dict[Request, int] = {}  # A request is here until the step with its last chunk has ended.
        self.retained: OrderedDict[Retained, int] = OrderedDict()
        self.awaiting_input: set[Request] = set()
        # Another thread calls this when a request's input is there. It must have `resume` called on the engine's.
        self.wake: Callable[[Request, str | None], None] = lambda request, error: None
        self.counts = dict.fromkeys(("prompt_tokens", "cache_queries", "cached_tokens", "preemptions"), 0)

    def call(self, program: str, *arguments: Any) -> None:
        """Has the device run one of its small programs before its next step."""
        self.calls.append(Call(program, arguments))

    def start(self, request: Request, is_first: bool = False) -> None:
        """Sets a new request going: in a feature's hands, from its parent's state, or at the end of the queue."""
        if not self.features.take_over(request):
            self._fork_or_queue(request, is_first)

    def resume(self, request: Request, error: str | None) -> None:
        """Lets a request go on whose input is there, unless it has been aborted meanwhile."""
        if request not in self.awaiting_input:
            return
        if error:
            self.finish(request, "error", error)
            return
        self.awaiting_input.remove(request)
        self._fork_or_queue(request, is_first=True)

    def look_up(self, request: Request) -> PrefixHit:
        return self.cache.lookup(request, self.features.first_wanted(request))

    def features_have_room(self, request: Request) -> bool:
        """Returns True if the features have room for a queued request, and it would starve none that is blocked."""
        if any(self.features.compete(request, blocked) for blocked in self.policy.blocked_ahead_of(request)):
            return False
        return self.features.have_room(request)

    def block(self, request: Request) -> None:
        self.policy.block(request)
        request.move_to(RequestStatus.WAITING_FOR_ROOM)

    def await_input(self, request: Request, start: int) -> bool:
        """Sets the request aside and returns True, if its positions from `start` on need another thread's work."""
        pending = self.features.pending_input(request, start)
        if pending is None:
            return False
        if request.status in _QUEUED:
            self.policy.remove(request)
        request.move_to(RequestStatus.WAITING_FOR_INPUT)
        self.awaiting_input.add(request)

        def wake(done: "Future[str | None]") -> None:
            self.wake(request, done.result())

        pending.add_done_callback(wake)
        return True

    def admit(self, request: Request, hit: PrefixHit) -> bool:
        """Gives a queued request a slot. Returns False if there is none, or if its whole prefill has no room."""
        while self.slots.free_count <= 0 or not self.cache.has_pages_for(request, hit, self._promised_pages()):
            if not self.evict_retained():
                return False
        self.policy.remove(request)
        slot = self.slots.take()
        self.cache.attach(slot, request, hit)
        self.slots.occupy(slot, request, hit.length)
        self._run(slot, request)
        return True

    def allocate(self, slot: int, length: int) -> bool:
        """Gets pages for the slot's positions up to `length`. Returns False if running requests leave too few."""
        while not self.cache.allocate(slot, length):
            if not self.evict_retained():
                return False
        return True

    def preempt(self, oldest_first: Collection[Request]) -> None:
        """Takes the slot and the pages of whichever of these requests the policy picks."""
        self._requeue(self.policy.victim(oldest_first))
        self.counts["preemptions"] += 1

    def finish(self, request: Request, reason: str, error: str | None = None) -> None:
        """Ends a request wherever it is, unless it has ended already.

        The features hear of it before its status changes, and may start and finish other requests meanwhile.
        """
        if request.status is RequestStatus.FINISHED:
            return
        if request.status is RequestStatus.RUNNING:
            slot = self._stop(request)
            if not (reason in ("stop", "length") and self._retain(request, slot)):
                self._free(slot)
        elif request.status in _QUEUED:
            self.policy.remove(request)
        self.awaiting_input.discard(request)
        self._leave_parent(request)

        request.error = error
        for feature in self.features:
            feature.finish(request, reason)
        self.policy.forget_if_idle(request.tenant)
        self.unfinished.remove(request)
        request.finish(reason)

    def release(self, retained: Retained) -> None:
        """Frees retained state, if it is still there."""
        if retained in self.retained:
            self._free(self.retained.pop(retained))

    def evict_retained(self) -> bool:
        """Frees the oldest retained state. Returns False if there is none."""
        if not self.retained:
            return False
        self.release(next(iter(self.retained)))
        return True

    def forget_results(self) -> None:
        """Makes sure that no later prompt reuses what has been computed. Running requests go on."""
        self.cache.reset()
        for feature in self.features:
            feature.forget_results()

    def start_over(self) -> None:
        """Frees every slot. Running requests are recomputed from their prompts and the tokens that they have."""
        while self.evict_retained():
            pass
        for request in reversed(list(self.running)):
            self._requeue(request)

    def _promised_pages(self) -> int:
        """Counts the pages that the prefills under way have yet to take."""
        if not self.prefilling:
            return 0
        return self.cache.pages_lacking(self.slots.last_chunk_end * self.slots.is_live)

    def _fork_or_queue(self, request: Request, is_first: bool) -> None:
        parent = request.parent
        if parent and parent in self.retained:
            if self.await_input(request, request.start):
                return
            self._fork(parent, request)
        self._leave_parent(request)
        if request.status is not RequestStatus.RUNNING:
            self._queue(request, is_first)

    def _fork(self, parent: Retained, child: Request) -> None:
        """Starts the child on its parent's state, if there is room. Otherwise it must count on the prefix cache."""
        needs_last_hidden = child.prompt.resume_before(child.start) < child.start
        if (needs_last_hidden and not parent.has_last_hidden) or not self.features.have_room(child):
            return
        if parent.heirs == 1:
            slot = self.retained.pop(parent)
        elif self.slots.free_count > 0 and self.cache.can_fork(child.start):
            slot = self.slots.take()
            self.cache.fork(self.retained[parent], slot, child.start)
        else:
            return
        self.cache.go_on(slot, child)
        self.slots.occupy(slot, child, child.start)
        if child.start == child.length - 1 and (token := child.token_at(child.start)) >= 0:
            self.slots.decode_next(slot, token)
        self._run(slot, child)

    def _leave_parent(self, request: Request) -> None:
        if parent := request.parent:
            request.parent = None
            parent.heirs -= 1
            if not parent.heirs:
                self.release(parent)

    def _retain(self, request: Request, slot: int) -> bool:
        """Keeps the slot for the request's heirs, if it has any. Returns False if the slot is to be freed."""
        if request.retained is None:
            return False
        # A step that ran ahead has fed the last token. An heir overwrites its keys, but cannot undo a recurrent state.
        has_overshot = bool(self.slots.computed[slot] > request.fed_length)
        if has_overshot and self.limits.has_state:
            return False
        request.retained.has_last_hidden = not has_overshot
        self.retained[request.retained] = slot
        return True

    def _queue(self, request: Request, is_first: bool) -> None:
        request.move_to(RequestStatus.WAITING)
        self.policy.add(request, is_first)

    def _requeue(self, request: Request) -> None:
        self._free(self._stop(request))
        self._queue(request, is_first=True)

    def _run(self, slot: int, request: Request) -> None:
        computed = int(self.slots.computed[slot])
        request.move_to(RequestStatus.RUNNING)
        self.running[request] = slot
        if computed < self.slots.last_chunk_end[slot]:
            self.prefilling[request] = slot
        self.policy.count_running(request, +1)
        self.features.attach(slot, request)
        if request.cached_tokens is None:
            self._count_first_run(request, cached=computed)

    def _stop(self, request: Request) -> int:
        """Takes a running request out of its slot, and returns the slot with its pages still in it."""
        slot = self.running.pop(request)
        self.prefilling.pop(request, None)
        self.policy.count_running(request, -1)
        self.features.detach(slot)
        self.slots.vacate(slot)
        return slot

    def _free(self, slot: int) -> None:
        self.cache.free(slot)
        self.slots.release(slot)

    def _count_first_run(self, request: Request, cached: int) -> None:
        request.cached_tokens = cached
        request.times.scheduled_ts = time.monotonic()
        self.counts["prompt_tokens"] += len(request.prompt)
        self.counts["cached_tokens"] += cached
        if request.page_keys:
            self.counts["cache_queries"] += len(request.prompt)
