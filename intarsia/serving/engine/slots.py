"""What the host knows of each running request, as arrays by slot, so that a decode step needs no loop over requests."""

import numpy as np
from jaxtyping import Int

from intarsia.serving.engine.limits import Limits
from intarsia.serving.engine.request import Request
from intarsia.serving.engine.step import DRAW, NO_ADAPTER, SAMPLER_ENTRY


class SlotTable:
    """A slot is a request's place in every table, on the host and on the device. A free slot's entries are stale."""

    def __init__(self, limits: Limits) -> None:
        self._vocab_size = limits.vocab_size
        self._free = list(reversed(range(limits.slots)))
        self.request = np.full(limits.slots, None, object)
        self.is_live = np.zeros(limits.slots, bool)

        # Counts of positions. `computed` advances when a step is planned, not when it ends.
        self.computed = np.zeros(limits.slots, np.int64)
        self.prompt_len = np.zeros(limits.slots, np.int64)
        self.prefill_len = np.zeros(limits.slots, np.int64)  # what the host could feed at admission
        self.max_len = np.zeros(limits.slots, np.int64)  # what is computed by the time of the last token
        self.to_replay = np.zeros(limits.slots, np.int64)  # accepted draft tokens that the recurrent state lacks

        self.needs_setup = np.zeros(limits.slots, bool)  # until its first chunk is planned
        self.adapter = np.full(limits.slots, NO_ADAPTER, np.int32)  # the adapter's own slot
        self.head = np.full(limits.slots, NO_ADAPTER, np.int32)  # the same, if that adapter has its own head
        self.rotary_offset = np.zeros(limits.slots, np.int64)  # of generated positions
        self.tap = np.zeros(limits.slots, np.int32)
        self.reads_hidden_states = np.zeros(limits.slots, bool)
        self.sampler_entry = np.zeros(limits.slots, SAMPLER_ENTRY)  # that draws its next token

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free)

    def occupy(self, request: Request, cached: int, adapter_slot: int) -> int:
        slot = self._free.pop()
        self.request[slot] = request
        self.is_live[slot] = True
        self.computed[slot] = cached
        self.prompt_len[slot] = len(request.prompt)
        self.prefill_len[slot] = request.length
        self.max_len[slot] = len(request.prompt) + request.max_tokens - 1
        self.to_replay[slot] = 0
        self.needs_setup[slot] = True
        self.adapter[slot] = adapter_slot
        self.head[slot] = adapter_slot if request.adapter and request.adapter.has_own_head else NO_ADAPTER
        offsets = request.prompt.rotary_offsets
        self.rotary_offset[slot] = 0 if offsets is None else offsets[-1, 0]
        self.tap[slot] = request.tap or 0
        self.reads_hidden_states[slot] = request.hidden_states is not None or request.latent.pending > 0
        self.sampler_entry[slot] = self._sampler_entry(request, slot)
        return slot

    def release(self, slot: int) -> None:
        self.request[slot] = None
        self.is_live[slot] = False
        self._free.append(slot)

    def adapters_in_use(self) -> set[int]:
        return set(self.adapter[self.is_live].tolist())

    def decoding(self) -> Int[np.ndarray, " decodes"]:
        """The slots that are past their prefill and short of their end."""
        return np.flatnonzero(self.is_live & (self.computed >= self.prefill_len) & (self.computed < self.max_len))

    def _sampler_entry(self, request: Request, slot: int) -> tuple[object, ...]:
        params = request.params
        fields = vars(params) | {
            "is_live": True,
            "token": 0,
            "slot": slot,
            "target": DRAW,
            "wants_logprobs": request.wants_logprobs,
            "is_adjusted": request.constraints.adjusts_logits,
            "has_mask": request.constraints.has_mask,
            "top_k": params.top_k if params.top_k < self._vocab_size else 0,
            "seed_high": request.seed >> 32 & 0xFFFFFFFF,
            "seed_low": request.seed & 0xFFFFFFFF,
            "index": 0,
        }
        return tuple(fields[name] for name in SAMPLER_ENTRY.names or ())
