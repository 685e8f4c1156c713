"""The sizes that host and device agree on, fixed at start-up."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from intarsia.compile_cache.buckets import Ladder
from intarsia.serving.config.speculative import SpeculativeConfig

# A step writes at most this many snapshots from the middle of chunks. Skipping more costs only a later hit.
SNAPSHOTS_PER_STEP = 32
_MOST_DRAFTING = 64  # A larger batch leaves no arithmetic over for drafts.


@dataclass(frozen=True)
class AdapterRoom:
    """What adapters may change, beyond LoRA and DoRA on the language model's dense projections."""

    norms: tuple[str, ...] = ()  # These are the names of the norms' tensors within a layer.
    added_tokens: int = 0
    weight_bytes: int | None = 0  # A slot's embedding, head and towers get this much on each device, or None for any.
    expert_rank: int = 0  # With 0, experts have no room for LoRA.


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    hidden_size: int
    activation_dtype: np.dtype
    max_model_len: int
    max_logprobs: int
    slots: int
    page_size: int
    pages: int  # All KV groups share one pool of this many.
    token_buckets: Ladder
    sampler_buckets: Ladder
    kv_windows: tuple[int | None, ...] = (None,)  # Each KV group has a sliding window, or None.
    has_state: bool = False  # This is True if some layers are recurrent.
    state_snapshots: int = 0  # The prefix cache can hold this many copies of that state.
    pad_id: int | None = None  # If the model reads an id beside each row, a row without one gets this.
    vision_buckets: tuple[int, ...] = ()  # A call of the vision tower makes one of these counts of rows.
    added_width: int = 0  # A row of the vision tower is this much wider than `hidden_size`.
    encoder_rows: int = 0  # The encoder cache holds this many.
    encoder_budget: int = 0  # A step encodes this many patches.
    adapter_slots: int = 0
    adapter_rank: int = 0
    adapter_room: AdapterRoom = AdapterRoom()
    layers: int = 1
    speculation: SpeculativeConfig | None = None
    draft_block: int = 1  # One pass of the drafter takes this many positions of each sequence.
    # A step without drafts may leave the drafter out, and so save about this share of its time. With 0, it may not.
    skippable_share: float = 0
    processes_logprobs: bool = False  # If True, logprobs are those that tokens are drawn from.
    steering_rows: int = 0  # All running requests share one table of this many.
    steering_turns: int = 1  # A layer applies this many rows to one position, one after another.
    tapped_layers: int = 0  # One step can keep the inputs of this many layers.
    heads_by_layer: tuple[int, ...] = ()  # A layer that does not attend has 0.
    prefix_shape: tuple[int, int, int] = (1, 1, 1)  # A KV prefix has this many layers, KV heads and numbers in a head.
    prefix_refusal: str = ""  # If the model takes no KV prefix, this says why.
    max_positions: int = 2**30  # This is the model's own context, which bounds `position_ids`.
    has_position_axes: bool = False  # This is True if rotary positions have three axes.

    @property
    def token_budget(self) -> int:
        return self.token_buckets.top

    @property
    def base_vocab_size(self) -> int:
        """Returns the vocabulary's size without the tokens that only adapters have."""
        return self.vocab_size - self.adapter_room.added_tokens

    @property
    def has_adapter_embeddings(self) -> bool:
        return self.adapter_slots > 0 and self.adapter_room.weight_bytes != 0

    @property
    def kv_groups(self) -> int:
        return len(self.kv_windows)

    @property
    def page_table_width(self) -> int:
        return self.pages_for(self.max_model_len)

    @property
    def state_entries(self) -> int:
        """Counts the recurrent states: those of the slots, the snapshots and two steps' drafts, and a spare."""
        return self.first_draft_state + 2 * self.draft_states + 1

    @property
    def first_draft_state(self) -> int:
        return self.slots + self.state_snapshots

    @property
    def draft_states(self) -> int:
        """Returns how many recurrent states one step's drafts may take: one after each token."""
        if not (self.has_state and self.speculation):
            return 0
        return min(self.draft_buckets.top * (1 + self.most_drafts), SNAPSHOTS_PER_STEP)

    @property
    def most_drafts(self) -> int:
        return self.speculation.num_speculative_tokens if self.speculation else 0

    @property
    def draft_buckets(self) -> Ladder:
        """Returns the numbers of sequences that the programs for drafts take. No step drafts for more."""
        asked = self.speculation.disable_by_batch_size if self.speculation else None
        most = min(self.slots, asked or _MOST_DRAFTING, max(self.token_budget // 2, 1))
        if self.has_state:
            most = min(most, SNAPSHOTS_PER_STEP // 2)
        return Ladder((*(size for size in (1, 4, 16) if self.token_buckets.sizes[0] <= size < most), most))

    @property
    def spare_slot(self) -> int:
        """Returns the index after the last slot, which no request has."""
        return self.slots

    @property
    def steering_lanes(self) -> int:
        """Counts the turns of all layers, and of the final norm."""
        return (self.layers + 1) * self.steering_turns

    @property
    def mask_words(self) -> int:
        """Counts the 32-bit words of a mask with one bit for each token."""
        return -(-self.vocab_size // 32)

    def sequences_in(self, token_bucket: int) -> int:
        return min(token_bucket, self.slots)

    def pages_for(self, positions: int) -> int:
        """Returns how many pages of one KV group these positions take."""
        return -(-positions // self.page_size)

    def window_pages(self, window: int | None, chunk: int) -> int:
        """Returns the most pages that a KV group needs at once, for steps of `chunk` positions."""
        if window is None:
            return self.page_table_width
        # Neither end of a window need fall on a page's edge.
        return self.pages_for(window + chunk) + 2

    def pages_to_hold(self, length: int, chunk: int | None = None) -> int:
        """Returns the pages that one request needs in all KV groups. By default its steps take the whole budget."""
        whole = self.pages_for(length)
        chunk = self.token_budget if chunk is None else chunk
        return sum(min(whole, self.window_pages(window, chunk)) for window in self.kv_windows)

    def longest_that_fits(self, pages: int) -> int:
        """Returns the longest request, up to max_model_len, that can run in a pool of this size."""
        return bisect_right(range(1, self.max_model_len + 1), pages, key=self.pages_to_hold)
