"""Chooses how many tokens to draft, from how often drafts have been right and how long steps have taken."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

# Until it is measured, a draft token is taken to be right this often. The guess weighs enough to outlast an unlucky
# start, since a drafter that sits out gets few chances to show that it is better.
_FIRST_GUESS = 0.7
_WEIGHT_OF_GUESS = 8
_WEIGHT_OF_OTHERS = 16  # For one request, the rate of all requests weighs as much as this many trials of its own.
_OWN_MEMORY = 0.95  # A request's earlier trials keep this share of their weight at each draft.
_COMMON_MEMORY = 0.995  # All trials keep this share at each step, so that drafting is tried again in time.
_TIMES_KEPT = 5
_FIRST_COUNT = 2  # This is timed first, since it is seldom far from the best.
_SHARE_FOR_TRIALS = 0.015  # This share of the time may be lost on counts that seem worse, to keep their times fresh.
_LEAST_LOSS = 0.25  # A trial is charged at least this share of its step.


class DraftCounts:
    def __init__(self, slots: int) -> None:
        # Each pair counts the draft tokens that were right, and those that were judged: up to the first wrong one.
        self._of_all = np.zeros(2)
        self._by_slot = np.zeros((slots, 2))
        # These are by the class of a batch's size, and then by the count.
        self._seconds: defaultdict[int, dict[int, deque[float]]] = defaultdict(dict)
        self._seconds_for_trials = 0.0
        self._trials = 0
        self.is_trying = False  # This says whether the last count was chosen only to be timed.

    def start(self, slot: int) -> None:
        self._by_slot[slot] = 0

    def note_acceptance(self, slot: int, drafted: int, accepted: int) -> None:
        trials = np.array([accepted, min(accepted + 1, drafted)])
        self._by_slot[slot] = _OWN_MEMORY * self._by_slot[slot] + trials
        self._of_all += trials

    def note_time(self, batch_size: int, count: int, seconds: float) -> None:
        self._seconds[_class_of(batch_size)].setdefault(count, deque(maxlen=_TIMES_KEPT)).append(seconds / batch_size)
        self._seconds_for_trials = min(self._seconds_for_trials + _SHARE_FOR_TRIALS * seconds, 2 * seconds)
        self._of_all *= _COMMON_MEMORY
        if count == 0:  # A request's own misses fade too, since it may have left the passage that was hard to guess.
            self._by_slot *= _OWN_MEMORY

    def choose(self, slots: Sequence[int], batch_size: int, most: int) -> int:
        """Returns the count, up to `most`, that promises the most tokens a second. Now and then it tries another."""
        self.is_trying = False
        timed = self._seconds[_class_of(batch_size)]
        if not any(timed):
            return min(_FIRST_COUNT, most)
        if 0 not in timed:
            return 0
        seconds = batch_size * _for_every_count(
            {count: statistics.median_low(own) for count, own in timed.items()}, most
        )
        rates = (batch_size + self._accepted_by_count(slots, most)) / seconds
        best = int(rates.argmax())

        rivals = sorted({0, max(best - 1, 0), min(best + 1, most)} - {best})
        rival = rivals[self._trials % len(rivals)]
        loss = seconds[rival] * max(1 - rates[rival] / rates[best], _LEAST_LOSS)
        if best == 0:  # A drafter that has sat out is seldom right at once.
            loss = max(loss, seconds[rival] - seconds[0])
        if loss > self._seconds_for_trials:
            return best
        self._seconds_for_trials -= loss
        self._trials += 1
        self.is_trying = True
        return rival

    def _accepted_by_count(self, slots: Sequence[int], most: int) -> Float[np.ndarray, " most+1"]:
        """Returns how many draft tokens these slots can expect to be right together, for each length of draft."""
        right, judged = self._of_all
        common_rate = (right + _WEIGHT_OF_GUESS * _FIRST_GUESS) / (judged + _WEIGHT_OF_GUESS)
        right, judged = self._by_slot[list(slots)].T
        rates = (right + _WEIGHT_OF_OTHERS * common_rate) / (judged + _WEIGHT_OF_OTHERS)
        by_depth = (rates[:, None] ** np.arange(1, most + 1)).sum(0)
        return np.concatenate([[0], by_depth.cumsum()])


def _for_every_count(measured: dict[int, float], most: int) -> Float[np.ndarray, " most+1"]:
    """Fills in the times between those that were measured. Beyond them, each draft token adds the mean so far."""
    counts = sorted(measured)
    last = counts[-1]
    per_token = max(measured[last] - measured[0], 0) / last
    beyond = np.maximum(np.arange(most + 1) - last, 0)
    return np.interp(range(most + 1), counts, [measured[count] for count in counts]) + per_token * beyond


def _class_of(batch_size: int) -> int:
    """Groups the sizes that lie within a factor of about 1.4, since their steps take about as long per request."""
    return math.ceil(2 * math.log2(batch_size))
