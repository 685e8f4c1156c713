"""A device whose "model" is a checksum of all that a sequence's pages hold.

Reading a wrong, stale or unwritten page changes the tokens, so comparing with `expected_tokens` checks the host.
"""

import zlib
from dataclasses import dataclass

import numpy as np

from intarsia.compile_cache.buckets import Ladder
from intarsia.serving.engine.limits import Limits
from intarsia.serving.engine.step import DRAW, LOOKED_UP, SAMPLED, SlotPages

VOCAB = 7
POISON = 1009  # a row that makes its sequence infinite


def make_limits(budget=16, slots=4, page_size=4, pages=32, max_model_len=64):
    return Limits(
        vocab_size=VOCAB,
        hidden_size=2,
        activation_dtype=np.dtype(np.float32),
        max_model_len=min(max_model_len, pages * page_size),
        max_logprobs=0,
        slots=min(slots, budget),
        page_size=page_size,
        pages=pages,
        token_buckets=Ladder.up_to(budget, (1, 4)),
        row_buckets=Ladder.up_to(min(slots, budget), (1, 4)),
    )


def checksum(values):
    return zlib.crc32(np.asarray(values, np.int64).tobytes())


def fed_values(prompt):
    values = prompt.ids.tolist()
    for span in prompt.spans:
        values[span.start : span.end] = (1000 + span.rows[:, 0].astype(int)).tolist()
    return values


def expected_tokens(values, count, stop_ids):
    tokens = []
    while len(tokens) < count and not (tokens and tokens[-1] in stop_ids):
        tokens.append(checksum(values + tokens) % VOCAB)
    return tokens


@dataclass
class Finite:
    flags: np.ndarray

    def finite(self):
        return self.flags


@dataclass
class Result:
    chosen: np.ndarray
    sums: np.ndarray

    def tokens(self):
        return self.chosen

    def logprobs(self):
        return np.ones_like(self.chosen), np.zeros((len(self.chosen), 0), int), self.sums[:, None]


class FakeDevice:
    def __init__(self, limits):
        self.limits = limits
        self.cache = np.full((limits.pages, limits.page_size), -1)
        self.page_table = np.zeros((limits.slots, limits.pages_per_request), int)
        self.last_token = np.zeros(limits.slots, int)
        self.calls, self.computed = [], 0

    def forward(self, step):
        self.calls.append("forward")
        count, size = step.sequences["tokens"].sum(), self.limits.page_size
        assert 0 < count <= len(step.tokens) <= self.limits.token_budget
        assert len(step.tokens) in self.limits.token_buckets.sizes
        self.computed += count
        for setup in step.setups:
            if isinstance(setup, SlotPages):
                self.page_table[setup.slot] = setup.pages
        for index, token in enumerate(step.tokens[:count]):
            self.page_table[token["slot"], token["page_index"]] = token["page"]
            value = self.last_token[token["slot"]] if token["id"] == SAMPLED else token["id"]
            self.cache[token["page"], token["position"][0] % size] = (
                value if token["source"] == LOOKED_UP else 1000 + step.embeds[index, 0]
            )
        self.hidden, finite = [], []
        for slot, kv_len, tokens in step.sequences.tolist():
            context = self.cache[self.page_table[slot]].ravel()
            finite.append(POISON not in context[:kv_len])
            for at in range(kv_len - tokens, kv_len) if not finite[-1] else ():  # it spoils its whole chunk
                self.cache[self.page_table[slot, at // size], at % size] = POISON
            self.hidden += [checksum(context[: end + 1]) for end in range(kv_len - tokens, kv_len)]
        return Finite(np.array(finite))

    def sample(self, step):
        self.calls.append("sample")
        assert len(step.rows) in self.limits.row_buckets.sizes
        sums, draws = np.array(self.hidden)[step.rows["token"]], step.rows["target"] == DRAW
        self.last_token[step.rows["slot"][draws]] = sums[draws] % VOCAB
        return Result(np.where(draws, sums % VOCAB, step.rows["target"]), sums)
