"""A step as plain values. They are the only way in which the device's state changes.

Tokens, sequences and sampler entries are NumPy records of 32-bit fields, so each kind is one upload.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

# A token with this `id` is the slot's last sampled token, which the host may not have seen yet.
SAMPLED = -1
# In place of an entry of recurrent state, this means to start from zeros, or to write nothing.
NO_STATE = -1
# This weight set has the model's own embedding, head and towers. An adapter may bring another.
BASE_WEIGHTS = -1
# A token's `source` says where its row comes from. Features give meanings to other values.
LOOKED_UP = -1
UPLOADED = -2
# A sampler entry with this `target` draws a token. Any other target is a token to score.
DRAW = -1
# A sampler entry with this `token` reads the slot's last hidden state, which an earlier step left.
LAST_OF_SLOT = -1
# These stand in a result in place of a token.
NOT_FINITE = -1
NONE_ALLOWED = -2
DISCARDED = -3  # The entry came after a wrong draft token.

LOOK_UP_IDS = 256  # One call of `look_up` takes this many ids.


def drafted_id(depth: int) -> int:
    """Returns the `id` of a token that is the slot's draft token at this depth, which only the device knows."""
    return SAMPLED - 1 - depth


@cache
def token_record(kv_groups: int) -> np.dtype:
    return np.dtype(
        [
            ("id", "i4"),
            ("source", "i4"),
            ("position", "i4", 3),  # The rotary embedding may have three axes.
            ("last_visible", "i4"),
            ("state_write", "i4"),  # This entry gets the recurrent state after the token.
            ("slot", "i4"),  # In padding, it is past the last slot.
            ("page_index", "i4"),  # These two keep the device's page tables up to date.
            ("pages", "i4", (kv_groups,)),
        ]
    )


SEQUENCE = np.dtype([("slot", "i4"), ("kv_len", "i4"), ("tokens", "i4"), ("state_read", "i4")])
SAMPLER_ENTRY = np.dtype(
    [
        ("is_live", "i4"),
        ("token", "i4"),  # The entry reads the hidden state at this index of the step.
        ("slot", "i4"),
        ("target", "i4"),
        ("wants_logprobs", "i4"),
        ("is_adjusted", "i4"),  # If set, the slot's penalties and bias apply.
        ("ranks_allowed", "i4"),  # If set, the likeliest tokens are picked among those that are allowed.
        ("repetition_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("presence_penalty", "f4"),
        ("temperature", "f4"),
        ("top_k", "i4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("seed_high", "u4"),
        ("seed_low", "u4"),
        ("index", "i4"),  # This is a drawn token's place in the output, or a scored one's in the prompt.
        ("depth", "i4"),  # The entries before this one hold the draws before this many draft tokens of its slot.
    ]
)


def as_words(records: Shaped[np.ndarray, " records"]) -> Int[np.ndarray, "records fields"]:
    """Returns a view of records in the form in which they are uploaded."""
    return records.view(np.int32).reshape(len(records), -1)


class Call(NamedTuple):
    """Asks the device to run one of its small programs. The engine itself makes five:

    - `set_pages(slot, pages)` gives a slot pages whose tokens it never sends, as after a prefix hit.
    - `fork(slots, pages, entries)` copies what two slots cannot share. Each argument has a source and a target.
    - `set_options(slot, history, bias, listed_ids)` uploads the sampling options that are as wide as the vocabulary.
    - `look_up(ids, weight_set)` returns the rows of some tokens.
    - `logits(sample, hidden)` returns the logits of some hidden states, with an entry of the `Sample` for each.
    """

    program: str
    arguments: tuple[Any, ...]


@dataclass
class Forward:
    """One call of the backbone."""

    tokens: Shaped[np.ndarray, " tokens"]
    sequences: Shaped[np.ndarray, " seqs"]
    embeds: Float[np.ndarray, "tokens hidden"] | None = None  # This is None when the step uploads no rows.
    # These are by the name of a device feature. One that is left out gets zeros, which stay on the device.
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    reads: list[Call] = field(default_factory=list)

    def add_read(self, program: str, *arguments: Any) -> int:
        """Has a small program run right after the backbone, and returns the index for `Computed.read`."""
        self.reads.append(Call(program, arguments))
        return len(self.reads) - 1


@dataclass(frozen=True)
class Sample:
    """One call of the sampler, on positions of the last `Forward`."""

    entries: Shaped[np.ndarray, " entries"]
    inputs: dict[str, np.ndarray] = field(default_factory=dict)  # These are as in `Forward`.
    weight_set: int = BASE_WEIGHTS  # The head is this set's.


class Computed(Protocol):
    """A `Forward`'s result. Reading it waits for the device."""

    def finite(self) -> Bool[np.ndarray, " seqs"]:
        """Returns True for each sequence whose hidden states are all finite."""

    def hidden_states(self) -> Float[np.ndarray, "tokens hidden"]:
        """Returns what the final norm gave."""

    def read(self, index: int) -> Any:
        """Returns the result of one of `Forward.reads`."""


class Sampled(Protocol):
    """A `Sample`'s result. Reading it waits for the device."""

    def tokens(self) -> Int[np.ndarray, " entries"]: ...

    def logprobs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the ranks, the best ids and the logprobs, as `ops.sampling.logprobs` gives them."""

    def records(self, feature: str) -> list[np.ndarray]:
        """Returns the arrays by entry that a device feature has made of the logits."""


# A device that sleeps has given up one or both of these. The calls "sleep" and "wake_up" each take one.
WEIGHTS_TAG = "weights"
SLEEP_TAGS = (WEIGHTS_TAG, "kv_cache")


class Device(Protocol):
    """Calls return at once and run in order. The caller never touches a value again after passing it."""

    def call(self, call: Call) -> Any: ...

    def forward(self, step: Forward) -> Computed: ...

    def sample(self, step: Sample) -> Sampled: ...

    def write_weights(self, write: Any) -> None:
        """Writes one block of new weights. Unlike the other methods, it waits for the steps before it."""
