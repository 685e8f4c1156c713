"""A step as plain values. They are the only way in which the device's state changes.

Tokens, sequences and sampler rows are NumPy records of 32-bit fields, so each kind is one upload.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped, UInt32
from numpy.typing import ArrayLike

from intarsia.serving.engine.encoding import Bucket

TOKEN = np.dtype(
    [
        ("id", "i4"),  # SAMPLED stands for the slot's last token, which the host may not have seen yet
        ("source", "i4"),  # of what is fed: a row of the encoder cache, or LOOKED_UP, UPLOADED or LATENT
        ("adapter", "i4"),  # its place on the device, or -1
        ("tap", "i4"),  # the layer whose input to keep
        ("position", "i4", 3),  # for the rotary embedding, which may have three axes
        ("last_visible", "i4"),
        ("slot", "i4"),  # past the last slot in padding
        ("page_index", "i4"),  # these two keep the device's page table up to date
        ("page", "i4"),
    ]
)
SEQUENCE = np.dtype([("slot", "i4"), ("kv_len", "i4"), ("tokens", "i4")])
ROW = np.dtype(
    [
        ("is_live", "i4"),
        ("token", "i4"),  # whose hidden state to read, as an index into the step
        ("slot", "i4"),
        ("target", "i4"),  # an id to score, or DRAW
        ("wants_logprobs", "i4"),
        ("is_adjusted", "i4"),  # whether the slot's penalties and bias apply
        ("has_bans", "i4"),
        ("repetition_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("presence_penalty", "f4"),
        ("temperature", "f4"),
        ("top_k", "i4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("seed_high", "u4"),
        ("seed_low", "u4"),
        ("index", "i4"),
    ]
)
SAMPLED = DRAW = -1
LOOKED_UP, UPLOADED, LATENT = -1, -2, -3
LOOK_UP_IDS = 256
# In place of a token in a result.
NOT_FINITE, NONE_ALLOWED = -1, -2


@dataclass(frozen=True)
class SlotPages:
    """A prefix-cache hit: pages that the slot reads but whose tokens it never sends."""

    slot: int
    pages: Int[np.ndarray, " max_pages"]


@dataclass(frozen=True)
class SlotOptions:
    """Options as wide as the vocabulary, sent once, and only for a request that uses them."""

    slot: int
    history: Int[np.ndarray, " vocab"]  # 2 x the times generated, plus 1 if in the prompt
    bias: Float[np.ndarray, " vocab"]
    listed: Int[np.ndarray, " listed"]


@dataclass(frozen=True)
class PlaceAdapter:
    index: int
    factors: dict[str, tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Encode:
    """One call of an encoder, and where in the encoder cache its rows go. Places past the cache's end are dropped."""

    bucket: Bucket
    inputs: tuple[np.ndarray, ...]
    destinations: Int[np.ndarray, "batch rows"]


def program_of(bucket: Bucket, batch: int) -> str:
    return f"encoder_{bucket.encoder}_{bucket.number}x{batch}"


@dataclass(frozen=True)
class Forward:
    setups: list[SlotPages | SlotOptions | PlaceAdapter]
    tokens: Shaped[np.ndarray, " tokens"]
    sequences: Shaped[np.ndarray, " seqs"]
    embeds: Float[np.ndarray, "tokens hidden"] | None  # None when the step has no rows


@dataclass(frozen=True)
class Sample:
    """Positions of the last `Forward` to sample or score."""

    rows: Shaped[np.ndarray, " rows"]
    bans: UInt32[np.ndarray, "rows words"] | None


class Computed(Protocol):
    """A `Forward`'s result. Reading it waits for the device."""

    def finite(self) -> Bool[np.ndarray, " seqs"]:
        """Whether each sequence's hidden states were."""

    def states(self, tapped: bool) -> Float[np.ndarray, "tokens hidden"]:
        """Each token's, after the final norm or at its tap."""


class Sampled(Protocol):
    """A `Sample`'s result. Reading it waits for the device."""

    def tokens(self) -> Int[np.ndarray, " rows"]: ...

    def logprobs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As `ops.sampling.logprobs` gives them."""


class Device(Protocol):
    """Calls return at once and run in order. The caller never touches a value again after passing it."""

    def encode(self, step: Encode) -> ArrayLike:
        """The rows too. Making them a NumPy array waits for the device."""

    def look_up(self, ids: Int[np.ndarray, " LOOK_UP_IDS"]) -> ArrayLike: ...

    def forward(self, step: Forward) -> Computed: ...

    def sample(self, step: Sample) -> Sampled: ...
