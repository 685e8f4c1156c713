"""Widens decodes into drafts, and keeps the host's books as it learns how much of each was right.

The device judges a draft, and the next step is launched before the host has heard. So that step is planned as if all
of the draft were right. The device moves it back by the tokens that were wrong, and the host does the same once it has
read them.
"""

import time
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Int, Shaped

from intarsia.serving.config.speculative import NGRAM
from intarsia.serving.engine.batch.draws import Draws
from intarsia.serving.engine.batch.results import StepOutput
from intarsia.serving.engine.batch.scheduler_output import Chunk, SchedulerOutput
from intarsia.serving.engine.batch.step import DISCARDED, DRAW, Computed, Forward, Sample, as_words
from intarsia.serving.engine.features.spec_decode.draft_counts import DraftCounts
from intarsia.serving.engine.features.spec_decode.ngram import NgramProposer
from intarsia.serving.engine.features.spec_decode.on_device import DeviceProposer
from intarsia.serving.engine.features.spec_decode.proposer import Proposer
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.sched.feature import Feature
from intarsia.serving.engine.sched.manager import RequestManager

NAME = "drafts"
# The backbone gets one of these for each token.
DRAFTS_INPUT = np.dtype(
    [
        ("is_unsure", "i4"),  # If set, the token is moved back by the wrong tokens of its slot's last draft.
        ("is_blank", "i4"),  # If set on the first token, the drafter caches zeros for the whole step.
    ]
)
# `settle` gets one of these for each draft of the last step.
SETTLE_ENTRY = np.dtype(
    [
        ("slot", "i4"),  # In padding, it is past the last slot.
        ("token", "i4"),  # This is the index in the step of the token before the draft.
        ("drafted", "i4"),
        ("was_judged", "i4"),
        ("state", "i4"),  # The recurrent states after that token and each of the draft's lie in the entries from here.
    ]
)
_NEVER = 2**62
# A draft model sits out only after this many steps without drafts. Each position that it misses makes it guess worse.
_STEPS_BEFORE_SKIPPING = 6


@dataclass
class _Round:
    """One slot's draft in one step."""

    request: Request
    draft: list[int]
    token: int = 0
    state: int = 0
    was_judged: bool = False  # This stays False if the slot draws nothing in that step, as when its mask is late.
    kept: range = range(0)  # Once the step has been read, these are the positions that stand.


@dataclass
class _Step:
    rounds: dict[int, _Round] = field(default_factory=dict)  # These are by slot, and go when it is detached.
    count: int = 0  # The drafts were to have this many tokens.
    was_held_back: bool = False  # It was not planned until the step before it had been read.
    is_blank: bool = False
    follows_blank: bool = False
    planned_at: float = 0
    read_of_drafts: int = 0  # `Computed.read` takes this.


class Speculator(Feature):
    """In an engine that speculates, every slot is subscribed."""

    def __init__(self, manager: RequestManager) -> None:
        super().__init__(manager.slots)
        self._manager = manager
        self._limits = manager.limits
        self._cache = manager.cache
        self._config = config = manager.limits.speculation
        if config:
            self._proposer: Proposer = NgramProposer(config) if config.method == NGRAM else DeviceProposer(manager)
        self._draft_counts = DraftCounts(len(self.slots))
        self._next_count = 0  # For drafts that the host makes, the count is chosen a step early.
        # A slot drafts once it has computed this much.
        self._first_drafted = np.full(len(self.slots), _NEVER, np.int64)
        self._planned = _Step()
        self._unread: dict[SchedulerOutput, _Step] = {}
        self._unsettled = _Step()
        self._uncommitted: dict[int, _Round] = {}
        self._steps_with_drafts = 0
        self._steps_without_drafts = 0  # This counts the latest in a row. A trial of drafts does not end them.
        self._last_read_at = 0.0
        self._counts = {"drafts": 0, "draft_tokens": 0, "accepted_draft_tokens": 0}
        self._accepted_by_depth = np.zeros(config.num_speculative_tokens if config else 0, np.int64)

    def attach(self, slot: int, request: Request) -> bool:
        if self._config is None:
            return False
        self._first_drafted[slot] = _first_drafted(request)
        self._draft_counts.start(slot)
        self._proposer.attach(slot, request)
        return True

    def before_schedule(self) -> None:
        self._settle()
        self.slots.is_unsure[:] = False
        for step in self._unread.values():
            self.slots.is_unsure[list(step.rounds)] = True

    def complete_batch(self, batch: SchedulerOutput) -> SchedulerOutput:
        """Turns decodes into chunks of the last token and its draft, with the budget and pages that are left over."""
        slots = self._ready_to_draft(batch.decodes)
        most = self._longest_draft(len(slots), len(batch.decodes), self._limits.token_budget - batch.token_count)
        if self._proposer.drafts_on_host:
            count = min(self._next_count, most)
        else:
            count = self._choose_count(slots, len(batch.decodes), most)
        drafts = {slot: draft for slot in slots if count and (draft := self._draft(slot, count))}
        if not drafts:
            self._steps_without_drafts += bool(len(batch.decodes))
        elif not self._draft_counts.is_trying:
            self._steps_without_drafts = 0
        is_idle = not drafts and self._steps_without_drafts > _STEPS_BEFORE_SKIPPING
        has_prompt = batch.chunks or batch.is_in_prompt.any()
        is_blank = bool(self._limits.skippable_share and is_idle and not has_prompt)
        self._planned = _Step(
            rounds={slot: _Round(self.subscribers[slot], draft) for slot, draft in drafts.items()},
            count=max(map(len, drafts.values()), default=0),
            was_held_back=self._next_count > 0,
            is_blank=is_blank,
            follows_blank=self._planned.is_blank,
            planned_at=time.monotonic(),
        )
        if not drafts:
            return batch

        self._proposer.launch(drafts)
        chunks = []
        for slot, draft in drafts.items():
            start = int(self.slots.computed[slot])
            chunks.append(Chunk(self.subscribers[slot], slot, start, start + 1 + len(draft), tentative=len(draft)))
        return SchedulerOutput(self.slots, batch.decodes[~np.isin(batch.decodes, list(drafts))], chunks + batch.chunks)

    def prepare_forward(self, batch: SchedulerOutput, forward: Forward) -> None:
        step = self._unread[batch] = self._unsettled = self._planned
        is_unsure = self.slots.is_unsure[batch.slots]
        if step.is_blank or is_unsure.any():
            inputs = np.zeros(len(forward.tokens), DRAFTS_INPUT)
            inputs["is_unsure"][: batch.token_count] = np.repeat(is_unsure, batch.ends - batch.starts)
            inputs["is_blank"] = step.is_blank
            forward.inputs[NAME] = as_words(inputs)
        if step.rounds:
            self._fill_in_drafts(step, batch, forward)
        if any(one.request.constraints.has_mask and one.draft[0] < 0 for one in step.rounds.values()):
            step.read_of_drafts = forward.add_read("read_drafts")

    def prepare_sample(self, batch: SchedulerOutput, draws: Draws) -> None:
        """Adds a draw before each draft token."""
        while self._uncommitted:
            self._commit(*self._uncommitted.popitem())
        step = self._unread.get(batch)
        if not (step and step.rounds):
            return
        rounds = [step.rounds.get(slot) for slot in draws.entries["slot"].tolist()]
        counts = [1 + len(one.draft) if one else 1 for one in rounds]
        draws.entries = np.repeat(draws.entries, counts)
        draws.owners = np.repeat(draws.owners, counts)
        ends = np.repeat(np.cumsum(counts), counts)
        from_end = ends - 1 - np.arange(len(draws.entries))
        draws.entries["token"] -= from_end
        draws.entries["index"] -= from_end
        draws.entries["depth"] = np.repeat(counts, counts) - 1 - from_end
        draws.draft_of = lambda slot: _tokens_of_draft(step, slot, draws.computed)

    def complete_sample(self, sample: Sample, owners: Shaped[np.ndarray, " entries"]) -> None:
        for slot in sample.entries["slot"][sample.entries["depth"] == 1].tolist():
            self._planned.rounds[slot].was_judged = True

    def holds_back(self, batch: SchedulerOutput) -> bool:
        """Gives up running ahead only if the host may have a draft for the next step, and that is likely to pay."""
        assert self._config
        self._next_count = 0
        if not (self._proposer.drafts_on_host and self._config.most_drafts_for(len(batch.slots))):
            return False
        slots = [
            slot
            for slot in self._ready_to_draft(batch.slots[self.is_subscribed[batch.slots]])
            if slot in self._planned.rounds or self._proposer.may_draft_next(slot, self.subscribers[slot])
        ]
        most = self._longest_draft(len(slots), len(batch.slots), self._limits.token_budget - len(batch.slots))
        self._next_count = self._choose_count(slots, len(batch.slots), most)
        return self._next_count > 0

    def process_output(self, batch: SchedulerOutput, output: StepOutput) -> None:
        step = self._unread.pop(batch, None)
        if step is None:
            return
        self._note_time(step, batch)
        if not step.rounds:
            return
        tokens_by_slot: dict[int, list[int]] = {}
        for result in output.samples:
            for entry, token in zip(result.entries[: len(result.owners)], result.tokens, strict=False):
                if entry["target"] == DRAW and token != DISCARDED:
                    tokens_by_slot.setdefault(int(entry["slot"]), []).append(token)
        for slot, own in step.rounds.items():
            tokens = tokens_by_slot.get(slot, [])
            accepted = max(len(tokens) - 1, 0)
            self._move_back(slot, len(own.draft) - accepted)
            self._count(slot, step, accepted)
            if min(tokens, default=0) >= 0:  # After a failure, its pages may hold NaN.
                start = int(batch.starts[batch.index_of(slot)])
                own.kept = range(start, start + 1 + accepted)
                self._uncommitted[slot] = own

    def detach(self, slot: int) -> None:
        if own := self._uncommitted.pop(slot, None):
            self._commit(slot, own)
        for step in (self._planned, self._unsettled, *self._unread.values()):
            step.rounds.pop(slot, None)
        self.slots.is_unsure[slot] = False
        self._proposer.detach(slot)

    def statistics(self) -> dict[str, object]:
        return self._counts | {"accepted_by_depth": self._accepted_by_depth.tolist()}

    def _ready_to_draft(self, slots: Int[np.ndarray, " some"]) -> list[int]:
        return [slot for slot in slots.tolist() if self._least_computed(slot) >= self._first_drafted[slot]]

    def _least_computed(self, slot: int) -> int:
        """Returns how many positions the slot has computed if all of an unread draft was wrong."""
        unread = sum(len(step.rounds[slot].draft) for step in self._unread.values() if slot in step.rounds)
        return int(self.slots.computed[slot]) - unread

    def _longest_draft(self, drafts: int, batch_size: int, spare_tokens: int) -> int:
        """Returns how many tokens the options and the limits allow in each of this many drafts."""
        assert self._config
        limits = self._limits
        if not 0 < drafts <= limits.draft_buckets.top:
            return 0
        most = min(self._config.most_drafts_for(batch_size), spare_tokens // drafts, limits.sampler_buckets.top - 1)
        if limits.has_state:
            most = min(most, limits.draft_states // drafts - 1)
        return max(most, 0)

    def _choose_count(self, slots: list[int], batch_size: int, most: int) -> int:
        assert self._config
        if most == 0 or self._config.num_speculative_tokens_per_batch_size:
            return most
        return self._draft_counts.choose(slots, batch_size, most)

    def _draft(self, slot: int, count: int) -> list[int]:
        """Proposes the tokens that follow the slot's last one, and gets pages for them."""
        position = int(self.slots.computed[slot])
        reachable = min(self._cache.reachable_length(slot), self._limits.max_model_len)
        count = min(count, min(reachable, int(self.slots.decode_end[slot])) - position - 1)
        if count <= 0 or position + self._proposer.positions_written(count) > reachable:
            return []
        draft = self._proposer.draft(slot, self.subscribers[slot], count)
        if draft:
            self._cache.allocate(slot, position + self._proposer.positions_written(len(draft)))
        return draft

    def _fill_in_drafts(self, step: _Step, batch: SchedulerOutput, forward: Forward) -> None:
        """Names the draft tokens. The recurrent state after each gets an entry, since any may be the last right one."""
        # Two sets of entries take turns, so that a step's are still there when the host has read it.
        self._steps_with_drafts += 1
        state = self._limits.first_draft_state + self._steps_with_drafts % 2 * self._limits.draft_states
        for chunk, offset in batch.chunks_with_offsets():
            if own := step.rounds.get(chunk.slot):
                tokens = forward.tokens[offset : offset + chunk.size]
                tokens["id"][1:] = own.draft
                own.token = offset
                own.state = state
                state += chunk.size
                if self._limits.has_state:
                    tokens["state_write"] = np.arange(own.state, state)

    def _settle(self) -> None:
        """Has the device bring each slot of the last step to the last draft token that was right."""
        rounds = self._unsettled.rounds
        self._unsettled = _Step()
        if rounds:
            entries = np.zeros(self._limits.draft_buckets.fit(len(rounds)), SETTLE_ENTRY)
            entries["slot"] = self._limits.spare_slot
            for index, (slot, own) in enumerate(rounds.items()):
                entries[index] = slot, own.token, len(own.draft), own.was_judged, own.state
            self._manager.call("settle", as_words(entries))

    def _move_back(self, slot: int, rejected: int) -> None:
        self.slots.computed[slot] -= rejected
        for batch in self._unread:
            batch.move_back(slot, rejected)

    def _commit(self, slot: int, own: _Round) -> None:
        """Commits the positions that stand. Their tokens must have been appended, since they are in the pages' keys."""
        end = min(own.kept.stop, own.request.fed_length)
        self._cache.commit_draft(slot, own.request, own.kept.start, end, own.state)

    def _count(self, slot: int, step: _Step, accepted: int) -> None:
        drafted = len(step.rounds[slot].draft)
        self._counts["drafts"] += 1
        self._counts["draft_tokens"] += drafted
        self._counts["accepted_draft_tokens"] += accepted
        self._accepted_by_depth[:accepted] += 1
        if not step.follows_blank:  # A drafter that has missed the last token tells nothing of what it can do.
            self._draft_counts.note_acceptance(slot, drafted, accepted)

    def _note_time(self, step: _Step, batch: SchedulerOutput) -> None:
        now = time.monotonic()
        has_prompt = not all(chunk.tentative for chunk in batch.chunks) or batch.is_in_prompt.any()
        if not has_prompt and (step.count or not step.was_held_back):
            seconds = now - max(step.planned_at, self._last_read_at)
            if not (step.count or step.is_blank):  # If drafting stopped for long, the drafter would sit out.
                seconds *= 1 - self._limits.skippable_share
            self._draft_counts.note_time(len(batch.slots), step.count, seconds)
        self._last_read_at = now


def _first_drafted(request: Request) -> int:
    """Returns the first position from which a request's steps need nothing that depends on where exactly they lie."""
    prompt = request.prompt
    # These collect results before drafts are judged, or leave state behind for others.
    if request.params.return_hidden_states or request.retained:
        return _NEVER
    if prompt.hooks and (prompt.hooks.recording or prompt.hooks.on_logits):
        return _NEVER
    if prompt.kv_prefix:  # It has no keys and values for a drafter's layers.
        return _NEVER
    if prompt.steering is None:
        return len(prompt)
    return max(len(prompt), *prompt.steering.starts[-1:], *(prompt.steering.positions[-1:] + 1))


def _tokens_of_draft(step: _Step, slot: int, computed: Computed | None) -> list[int]:
    """Returns a slot's draft, and waits for the drafter if the device makes it. The backbone runs meanwhile."""
    draft = step.rounds[slot].draft if slot in step.rounds else []
    if draft and draft[0] < 0:
        assert computed
        return computed.read(step.read_of_drafts)[slot, : len(draft)].tolist()
    return draft
