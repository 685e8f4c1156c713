"""The tokens that a step is about to draw, in the form in which features may change them."""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Int, Shaped

from intarsia.serving.engine.batch.slots import SlotTable
from intarsia.serving.engine.batch.step import LAST_OF_SLOT
from intarsia.serving.engine.request.request import Request


@dataclass
class Draws:
    entries: Shaped[np.ndarray, " entries"]  # Each is a `SAMPLER_ENTRY`.
    owners: Shaped[np.ndarray, " entries"]  # Each entry belongs to the request at its index.
    # These are by the name of a device feature. A request's array goes with each of its draws, and others get zeros.
    inputs: dict[str, dict[Request, np.ndarray]] = field(default_factory=dict)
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
