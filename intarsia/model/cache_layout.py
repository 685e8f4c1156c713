"""Decides where each layer keeps its keys and values, or its recurrent state.

Layers are put into KV groups of about equal size, each with one window. A group has a page table of its own, so that a
sliding window's old pages can be freed while full attention keeps its own. All groups draw on one pool of pages: a page
holds some positions of one group's layers. There is one cache array for each shape of keys, and they share page ids.

If no layer attends, there is no cache array, and one group whose pages hold nothing. The prefix cache still keeps their
keys, and so sees how far a prompt repeats an earlier one, which is where a snapshot of recurrent state pays.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from intarsia.model.context import PagedKV, SlotState, State

KVShape = tuple[int, int]  # This is the number of KV heads on one shard, and their size.
_MAX_GROUPS = 8  # Each group costs the host a page table, and a step one number per token.
_EMPTY_GROUP_WINDOW = 2  # This is the shortest window with which a prefix hit needs its last page to be known.


@dataclass(frozen=True)
class CacheLayout:
    windows: tuple[int | None, ...]  # Each group has one window.
    depths: dict[KVShape, int]  # This is the length of each cache array's layer axis.
    recurrent_depths: dict[SlotState, int]  # This is the same length for each pool of recurrent state.
    # These map a layer's index to its cache array and its group, if it attends, and to its place on the layer axis.
    shape_of: dict[int, KVShape]
    group_of: dict[int, int]
    place_of: dict[int, int]

    @classmethod
    def of(cls, states: Sequence[State | None], shards: int) -> "CacheLayout":
        attending = {index: kv for index, kv in enumerate(states) if isinstance(kv, PagedKV) and not kv.is_shared}
        layer_counts = Counter(state.window for state in attending.values())
        group_size = _choose_group_size(layer_counts)
        windows = [window for window, count in layer_counts.items() for _ in range(-(-count // group_size))]

        shape_of = {index: (kv.shard_kv_heads(shards), kv.head_dim) for index, kv in attending.items()}
        depths: dict[KVShape, int] = {}
        group_of = {}
        place_of = {}
        dealt: Counter[tuple[int | None, KVShape]] = Counter()
        for index, state in attending.items():
            # The layers of one window and shape are dealt out to that window's groups in turn.
            shape = shape_of[index]
            place, group = divmod(dealt[state.window, shape], windows.count(state.window))
            dealt[state.window, shape] += 1
            group_of[index] = windows.index(state.window) + group
            place_of[index] = place
            depths[shape] = max(depths.get(shape, 0), place + 1)

        recurrent_depths: Counter[SlotState] = Counter()
        for index, other in enumerate(states):
            if isinstance(other, SlotState):
                place_of[index] = recurrent_depths[other]
                recurrent_depths[other] += 1
            elif other and other.is_shared:
                owner = max(one for one, kv in attending.items() if one < index and kv.window == other.window)
                shape_of[index] = shape_of[owner]
                group_of[index] = group_of[owner]
                place_of[index] = place_of[owner]
        return cls(
            tuple(windows or [_EMPTY_GROUP_WINDOW]), depths, dict(recurrent_depths), shape_of, group_of, place_of
        )

    @property
    def has_kv_cache(self) -> bool:
        return bool(self.depths)

    def from_layer(self, first: int) -> "CacheLayout":
        """Returns the layout as the layers from this one on see it, which count themselves from 0."""

        def renumbered(by_layer: dict[int, Any]) -> dict[int, Any]:
            return {index - first: value for index, value in by_layer.items() if index >= first}

        return replace(
            self,
            shape_of=renumbered(self.shape_of),
            group_of=renumbered(self.group_of),
            place_of=renumbered(self.place_of),
        )


def _choose_group_size(layer_counts: Counter[int | None]) -> int:
    """Returns the largest of the sizes that leave the fewest places unused. The counts are by window.

    Full attention comes first, since its unused places grow with the context.
    """

    def groups(size: int) -> int:
        return sum(-(-count // size) for count in layer_counts.values())

    sizes = range(max(layer_counts.values(), default=1), 0, -1)
    allowed = [size for size in sizes if groups(size) <= max(_MAX_GROUPS, len(layer_counts))]
    return min(allowed, key=lambda size: (-layer_counts[None] % size, size * groups(size)))
