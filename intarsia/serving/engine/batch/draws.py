"""The tokens that a step is about to draw, in the form in which features may change them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Int, Shaped

from intarsia.serving.engine.batch.slots import SlotTable
from intarsia.serving.engine.batch.step import LAST_OF_SLOT, Computed
from intarsia.serving.engine.request.request import Request


@dataclass
class Draws:
    entries: Shaped[np.ndarray, " entries"]  # Each is a `SAMPLER_ENTRY`.
    owners: Shaped[np.ndarray, " entries"]  # Each entry belongs to the request at its index.
    computed: Computed | None = None  # This is the step's backbone, which is still running.
    # These are by the name of a device feature. A request's array goes with each of its draws, and others get zeros.
    # In place of an array, a list has one or None for each depth of the request's draft.
    inputs: dict[str, dict[Request, np.ndarray | list[np.ndarray | None]]] = field(default_factory=dict)
    draft_of: Callable[[int], list[int]] = lambda slot: []  # This gives a slot's draft tokens in this step.
    heads: Int[np.ndarray, " slots"] | None = None  # If this is set, each slot's logits come from that weight set.

    def keep(self, is_kept: Bool[np.ndarray, " entries"]) -> None:
        self.entries = self.entries[is_kept]
        self.owners = self.owners[is_kept]

    def add_from_last_hidden(self, table: SlotTable, slots: Int[np.ndarray, " some"]) -> None:
        """Adds a draw for each of these slots, whose last position an earlier step has computed."""
        entries = table.sampler_entry[slots]
        entries["token"] = LAST_OF_SLOT
        entries["index"] = table.computed[slots] - table.prompt_len[slots]
        self.entries = np.concatenate([self.entries, entries])
        self.owners = np.concatenate([self.owners, table.request[slots]])
