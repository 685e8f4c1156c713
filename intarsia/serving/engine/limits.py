from dataclasses import dataclass

import numpy as np

from intarsia.compile_cache.buckets import Ladder
from intarsia.serving.engine.speculation import Speculation


@dataclass(frozen=True)
class Limits:
    """The sizes that host and device agree on, fixed at start-up."""

    vocab_size: int
    hidden_size: int
    activation_dtype: np.dtype
    max_model_len: int
    max_logprobs: int
    slots: int
    page_size: int
    pages: int
    token_buckets: Ladder
    row_buckets: Ladder
    # Rows per call of the vision tower, if one is loaded; rows in the encoder cache; and patches per step.
    encoder_buckets: tuple[int, ...] = ()
    encoder_rows: int = 0
    encoder_budget: int = 0
    adapter_slots: int = 0
    adapter_rank: int = 0
    layers: int = 1
    speculation: Speculation | None = None

    @property
    def token_budget(self) -> int:
        return self.token_buckets.top

    @property
    def pages_per_request(self) -> int:
        return self.pages_for(self.max_model_len)

    @property
    def ban_words(self) -> int:
        """32-bit words in a mask with one bit per token."""
        return -(-self.vocab_size // 32)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def sequences_in(self, token_bucket: int) -> int:
        return min(token_bucket, self.slots)
