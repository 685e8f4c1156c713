"""What the host knows of each running request, as arrays by slot, so that a decode step needs no loop over requests."""

import numpy as np
from jaxtyping import Int

from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.step import BASE_WEIGHTS, DRAW, SAMPLED, SAMPLER_ENTRY
from intarsia.serving.engine.request.request import Request


class SlotTable:
    """A slot is a request's place in every table, on the host and on the device. A free slot's entries are stale.

    Take a prompt of 6 tokens, 2 latent steps, 3 tokens and 1 latent step. Its `prompt_len` and `prefill_len` are 12,
    and its `last_chunk_end` is 11. Its `chunk_end` is 6, then 11, then 12. If it is preempted after 4 tokens of output,
    it starts again with a `prefill_len` and a `last_chunk_end` of 16.
    """

    def __init__(self, limits: Limits) -> None:
        self._vocab_size = limits.vocab_size
        self._free = list(reversed(range(limits.slots)))
        self.request = np.full(limits.slots, None, object)
        self.is_live = np.zeros(limits.slots, bool)

        # These count positions.
        self.computed = np.zeros(limits.slots, np.int64)  # It advances when a step is planned, not when it ends.
        self.prompt_len = np.zeros(limits.slots, np.int64)
        self.prefill_len = np.zeros(limits.slots, np.int64)  # Tokens are drawn from here on.
        self.last_chunk_end = np.zeros(limits.slots, np.int64)  # The host supplies no position from here on.

        # Features direct the scheduler by changing these.
        self.chunk_end = np.zeros(limits.slots, np.int64)  # The slot runs in chunks up to here, and then decodes.
        self.decode_end = np.zeros(limits.slots, np.int64)  # It decodes no further than this.
        self.is_unsure = np.zeros(limits.slots, bool)  # If True, `computed` counts a draft that has not been read.
        self.is_ready = np.zeros(limits.slots, bool)  # If False, it sits steps out.
        self.set_aside = np.zeros(limits.slots, np.int64)  # This many free slots are kept for its heirs.

        # The builders read these, and features may change them too.
        self.decode_id = np.full(limits.slots, SAMPLED, np.int32)  # It holds for the next decode only.
        self.rotary_offset = np.zeros(limits.slots, np.int64)  # A decode's rotary position is its index plus this.
        self.weight_set = np.full(limits.slots, BASE_WEIGHTS, np.int32)
        self.sampler_entry = np.zeros(limits.slots, SAMPLER_ENTRY)  # This entry draws the slot's next token.

    def __len__(self) -> int:
        return len(self.request)

    @property
    def free_count(self) -> int:
        """Counts the free slots that are not set aside."""
        if not self._free:
            return 0
        return len(self._free) - int(self.set_aside.sum())

    def take(self) -> int:
        return self._free.pop()

    def occupy(self, slot: int, request: Request, computed: int) -> None:
        prompt = request.prompt
        self.request[slot] = request
        self.is_live[slot] = True
        self.computed[slot] = computed
        self.prompt_len[slot] = len(prompt)
        self.prefill_len[slot] = request.length
        self.last_chunk_end[slot] = request.length if request.output_ids else prompt.given_length
        self.chunk_end[slot] = request.length
        self.decode_end[slot] = len(prompt) + request.max_tokens - 1
        self.is_ready[slot] = True
        self.decode_id[slot] = SAMPLED
        self.rotary_offset[slot] = prompt.rotary_offset_at(len(prompt))
        self.weight_set[slot] = BASE_WEIGHTS
        self.sampler_entry[slot] = self._sampler_entry(request, slot)

    def decode_next(self, slot: int, token: int) -> None:
        """Feeds the one position that the slot lacks as a decode, which is quicker to build than a chunk."""
        self.chunk_end[slot] = self.last_chunk_end[slot] = self.computed[slot]
        self.decode_id[slot] = token

    def vacate(self, slot: int) -> None:
        """Stops the slot from running, but does not free it."""
        self.request[slot] = None
        self.is_live[slot] = False
        self.is_ready[slot] = False
        self.set_aside[slot] = 0

    def release(self, slot: int) -> None:
        self.vacate(slot)
        self._free.append(slot)

    def decoding(self) -> Int[np.ndarray, " decodes"]:
        """Returns the slots that are due for a decode."""
        return np.flatnonzero(self.is_ready & (self.computed >= self.chunk_end) & (self.computed < self.decode_end))

    def _sampler_entry(self, request: Request, slot: int) -> tuple[object, ...]:
        params = request.params
        fields = vars(params) | {
            "is_live": True,
            "token": 0,
            "slot": slot,
            "target": DRAW,
            "wants_logprobs": request.wants_logprobs,
            "is_adjusted": request.constraints.adjusts_logits,
            "ranks_allowed": False,
            "top_k": params.top_k if params.top_k < self._vocab_size else 0,
            "seed_high": request.seed >> 32 & 0xFFFFFFFF,
            "seed_low": request.seed & 0xFFFFFFFF,
            "index": 0,
            "depth": 0,
        }
        return tuple(fields[name] for name in SAMPLER_ENTRY.names or ())
