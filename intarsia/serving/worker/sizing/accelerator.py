"""Sizes an engine to an accelerator's memory.

The weights come first. While the steps' working memory is larger than what it leaves for the requests, or leaves too
little for one useful context, the default that frees the most is halved. Recurrent state then takes its shares of the
rest, and the KV cache takes all that remains. Without a KV cache, the state takes it all. What an option sets is never
changed.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.engine.batch.limits import AdapterRoom, Limits
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.sizing import sizes as sizing
from intarsia.serving.worker.sizing.memory import MemoryPlan, plan_memory, state_bytes, weight_bytes
from intarsia.serving.worker.sizing.refusal import explain_shortage
from intarsia.serving.worker.sizing.sizes import SNAPSHOT_SHARE, SNAPSHOTS_PER_SLOT, STATE_SHARE, Sizes

# Defaults shrink until the cache holds the first of these. A model for which it cannot hold the second is refused.
_USEFUL_CONTEXT = 8192
_LEAST_CONTEXT = 1024
_HALVED = ("token_budget", "slots", "tapped_layers", "picture_rows")


def fit_to_accelerator(options: EngineConfig, model: ServedModel, room: AdapterRoom, usable: int) -> Limits:
    trial = _first_trial(options, model, room, usable)
    while not trial.is_roomy:
        candidates = [smaller for name in _HALVED if (smaller := trial.with_less(name))]
        if not candidates:
            break
        trial = max(candidates, key=lambda smaller: smaller.spare)
    trial = trial.with_shares_for_state()

    least = replace(trial.limits, pages=trial.pages_for(_LEAST_CONTEXT))
    if plan_memory(model, least).total > usable:
        raise ValueError(explain_shortage(options, model, least, usable))
    pages = trial.pages_asked_for
    if pages is None:
        pages = 1 + (usable - trial.memory.total) // trial.page_bytes
    return sizing.with_pages(options, model, trial.limits, pages)


def _first_trial(options: EngineConfig, model: ServedModel, room: AdapterRoom, usable: int) -> "_Trial":
    sizes = sizing.default_sizes(options, model)
    each = state_bytes(model)
    sizes = replace(sizes, snapshots=sizing.snapshots_asked_for(options, each) or 0)
    if each and not options.max_num_seqs:  # Tables and samplers for more slots than this would go unused.
        state_share, _ = _shares(model)
        most_slots = int(state_share * (usable - weight_bytes(model))) // each
        sizes = replace(sizes, slots=min(sizes.slots, max(most_slots, 1)))
    return _Trial(options, model, room, usable, sizes)


def _shares(model: ServedModel) -> tuple[float, float]:
    """Returns the shares of the spare memory for running requests' recurrent state, and for its snapshots."""
    if model.cache_layout.has_kv_cache:
        return STATE_SHARE, SNAPSHOT_SHARE
    both = STATE_SHARE + SNAPSHOT_SHARE
    return STATE_SHARE / both, SNAPSHOT_SHARE / both


@dataclass(frozen=True)
class _Trial:
    """One choice of sizes, with a KV cache of one page."""

    options: EngineConfig
    model: ServedModel
    room: AdapterRoom
    usable: int
    sizes: Sizes

    @cached_property
    def limits(self) -> Limits:
        return sizing.limits_for_one_page(self.options, self.model, self.room, self.sizes)

    @cached_property
    def memory(self) -> MemoryPlan:
        return plan_memory(self.model, self.limits)

    @property
    def page_bytes(self) -> int:
        return self.memory.kv_cache

    @property
    def pages_asked_for(self) -> int | None:
        return sizing.pages_asked_for(self.options, self.limits, self.page_bytes)

    @property
    def spare(self) -> int:
        """Returns the bytes that are left for the KV cache, and for the recurrent state that no option asks for."""
        optional_slots = 0 if self.options.max_num_seqs else self.sizes.slots - 1
        return self.usable - self.memory.total + self.page_bytes + optional_slots * state_bytes(self.model)

    @property
    def spare_beside_context(self) -> int:
        return self.spare - self.pages_for(_USEFUL_CONTEXT) * self.page_bytes

    @property
    def is_roomy(self) -> bool:
        return self.spare_beside_context >= 0 and self.spare >= self.memory.working

    def pages_for(self, default_context: int) -> int:
        """Returns the pages that the options ask for, or else those that hold a context of this length."""
        if self.pages_asked_for is not None:
            return self.pages_asked_for
        # A picture may fill three quarters of the context.
        with_picture = -(-4 * sizing.picture_rows_asked_for(self.options, self.model) // 3)
        context = self.options.max_model_len or max(default_context, with_picture)
        return self.limits.pages_to_hold(min(context, self.limits.max_model_len))

    def with_less(self, name: str) -> "_Trial | None":
        """Halves one of the sizes until that frees some memory. Returns None if it cannot."""
        least = getattr(sizing.least_sizes(self.options, self.model), name)
        size = getattr(self.sizes, name)
        while size > least:
            size = max(size // 2, least)
            smaller = replace(self, sizes=replace(self.sizes, **{name: size}))
            if smaller.spare > self.spare:
                return smaller
        return None

    def with_shares_for_state(self) -> "_Trial":
        each = state_bytes(self.model)
        if not each:
            return self
        state_share, snapshot_share = _shares(self.model)
        # The shares are of less than all that is spare, if they would cut into a useful context.
        shared = max(min(self.spare, self.spare_beside_context / (state_share + snapshot_share)), 0)
        slots = self.sizes.slots
        if not self.options.max_num_seqs:
            slots = min(slots, 1 + int(state_share * shared) // each)
        snapshots = sizing.snapshots_asked_for(self.options, each)
        if snapshots is None:
            snapshots = min(int(snapshot_share * shared) // each, SNAPSHOTS_PER_SLOT * slots)
        return replace(self, sizes=replace(self.sizes, slots=slots, snapshots=snapshots))
