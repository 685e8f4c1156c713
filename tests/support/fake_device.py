"""A device whose "model" is checksums: each KV group is a layer that sums up what its window sees in its pages.
With recurrent state, one more layer folds each position into a running checksum.

Reading a wrong, stale or unwritten page or state changes the tokens, as does a wrong adapter, steering row,
encoded row or latent row. So comparing with `Solo`, which has no pages, slots or steps, checks the host.
"""

import zlib
from dataclasses import dataclass

import numpy as np

from intarsia.compile_cache.buckets import Ladder
from intarsia.serving.engine.batch.limits import SNAPSHOTS_PER_STEP, Limits
from intarsia.serving.engine.batch.step import (
    DISCARDED,
    DRAW,
    LAST_OF_SLOT,
    LOOKED_UP,
    NO_STATE,
    SAMPLED,
    UPLOADED,
    drafted_id,
)
from intarsia.serving.engine.features.latent_steps import LATENT
from intarsia.serving.engine.features.spec_decode.on_device import DRAFT_ENTRY
from intarsia.serving.engine.features.spec_decode.speculator import DRAFTS_INPUT, SETTLE_ENTRY

VOCAB = 7
ROW = 1000  # a row [x, x] is fed as the value ROW + x
POISON = 1009  # a row that makes its sequence infinite
UNWRITTEN = -1


def make_limits(budget=16, slots=4, page_size=4, pages=32, max_model_len=64, **more):
    return Limits(
        vocab_size=VOCAB,
        hidden_size=2,
        activation_dtype=np.dtype(np.float32),
        max_model_len=max_model_len,
        max_logprobs=0,
        prefix_shape=(len(more.get("kv_windows", [None])), 1, 1),
        slots=min(slots, budget),
        page_size=page_size,
        pages=pages,
        token_buckets=Ladder.up_to(budget, (1, 4)),
        sampler_buckets=Ladder.up_to(min(slots, budget), (1, 4)),
        **more,
    )


def checksum(values):
    return zlib.crc32(np.asarray(values, np.int64).tobytes())


def attend(context, position, last_visible, window):
    first = 0 if window is None else max(position - window + 1, 0)
    return checksum(context[first : last_visible + 1])


def adapted(value, adapter_number):
    return value + 10_000 * adapter_number


def as_row(hidden):
    """Small enough for a float32, and never the poison."""
    return 100 + hidden % 97


def steered(value, amount):
    return value + 1_000_000 * amount


def mixed(hidden, top_k):
    return checksum([hidden, top_k]) if top_k else hidden


def beam_logprobs(hidden):
    """By token. They do not tie."""
    return -np.random.default_rng(hidden).uniform(0, 3, VOCAB)


def encoded_rows(example, count):
    return example[0] + np.arange(count)


class Solo:
    """One sequence, alone."""

    def __init__(self, windows=(None,), adapter_number=0, has_state=False, steering=None):
        """`steering` has an amount by position, and under None the amount for all others."""
        self.steering = steering or {}
        self.state = 0 if has_state else None
        self.windows = windows
        self.adapter_number = adapter_number
        self.inputs_by_layer = [[] for _ in windows]
        self.hidden = []

    def feed(self, values, is_bidirectional=False):
        start = len(self.hidden)
        end = start + len(values)
        values = [adapted(value, self.adapter_number) for value in values]
        amounts = [self.steering.get(at, self.steering.get(None, 0)) for at in range(start, end)]
        values = list(map(steered, values, amounts))
        for window, inputs in zip(self.windows, self.inputs_by_layer, strict=True):
            inputs += values
            values = [attend(inputs, at, end - 1 if is_bidirectional else at, window) for at in range(start, end)]
        for value in values:
            if self.state is not None:
                value = self.state = checksum([self.state, value])
            self.hidden.append(value)

    def take_prefix(self, values):
        """Layer g gets each of the values plus g."""
        for group, inputs in enumerate(self.inputs_by_layer):
            inputs += [value + group for value in values]
        self.hidden += [None] * len(values)

    def latent_step(self, top_k=0):
        self.feed([ROW + as_row(mixed(self.hidden[-1], top_k))])

    def generate(self, count, stop_ids=()):
        tokens = [self.hidden[-1] % VOCAB]
        while len(tokens) < count and tokens[-1] not in stop_ids:
            self.feed(tokens[-1:])
            tokens.append(self.hidden[-1] % VOCAB)
        return tokens


@dataclass
class FakeComputed:
    is_finite: np.ndarray
    hidden: np.ndarray
    drafts: np.ndarray

    def read(self, index):
        return self.drafts

    def finite(self):
        return self.is_finite

    def hidden_states(self):
        return np.repeat(as_row(self.hidden)[:, None], 2, 1).astype(np.float32)


@dataclass
class FakeSampled:
    chosen: np.ndarray
    hidden: np.ndarray
    is_beam: np.ndarray

    def tokens(self):
        return self.chosen

    def logprobs(self):
        """Any entry but a beam's has its hidden state as its logprob."""
        best_ids = np.zeros((len(self.chosen), VOCAB), int)
        values = np.repeat(self.hidden[:, None], 1 + VOCAB, 1).astype(float)
        for entry in np.flatnonzero(self.is_beam):
            logprobs = beam_logprobs(self.hidden[entry])
            best_ids[entry] = np.argsort(-logprobs)
            values[entry] = logprobs[[self.chosen[entry], *best_ids[entry]]]
        return np.ones_like(self.chosen), best_ids, values


class FakeDevice:
    def __init__(self, limits):
        self.limits = limits
        self.cache = np.full((limits.pages, limits.page_size), UNWRITTEN)
        self.page_table = np.zeros((limits.slots, limits.kv_groups, limits.page_table_width), int)
        self.encoded = np.full(limits.encoder_rows + 1, UNWRITTEN)  # the last takes what is dropped
        self.states = np.full(limits.state_entries, UNWRITTEN)
        self.adapter_numbers = {-1: 0}  # by adapter slot
        self.last_token = np.zeros(limits.slots, int)
        self.last_hidden = np.zeros(limits.slots, int)
        self.last_depth = np.zeros(limits.slots, int)
        self.rejected = np.zeros(limits.slots, int)
        self.drafts = np.zeros((limits.slots, limits.most_drafts), int)
        self.guessed_state = np.zeros(limits.slots, int)
        self.steering = np.full(limits.steering_rows, UNWRITTEN)
        self.calls = []
        self.computed = 0

    def call(self, call):
        getattr(self, call.program)(*call.arguments)

    def encode(self, bucket, inputs, destinations, weight_set):
        self.calls.append("encode")
        assert len(destinations) in bucket.batch_sizes
        for example, places in zip(inputs[0], destinations, strict=True):
            self.encoded[places] = encoded_rows(example, bucket.rows)

    def set_pages(self, slot, pages):
        self.page_table[slot] = pages

    def write_page(self, pages, page):
        self.cache[pages] = page[:, 0, :, 0, 0].T

    def set_adapter(self, adapter_slot, weights):
        self.adapter_numbers[adapter_slot] = weights

    def set_steering(self, places, rows, factors):
        self.steering[places] = rows[:, 0]

    def set_options(self, *_):
        """The fake sampler has no penalties or biases."""

    def fork(self, slots, pages, entries):
        for array, (source, target) in [(self.last_hidden, slots), (self.cache, pages), (self.states, entries)]:
            array[target] = array[source]

    def mix_embeddings(self, entries, weight_set):
        for slot, top_k, _ in entries[entries["top_k"] > 0].tolist():
            self.last_hidden[slot] = mixed(self.last_hidden[slot], top_k)

    def settle(self, words):
        entries = words.view(SETTLE_ENTRY)[:, 0]
        assert len(entries) in self.limits.draft_buckets.sizes
        for slot, token, drafted, was_judged, state in entries[entries["slot"] < self.limits.slots].tolist():
            accepted = self.last_depth[slot] * was_judged
            self.rejected[slot] = drafted - accepted
            self.last_hidden[slot] = self.hidden[token + accepted]
            if self.limits.has_state:
                self.states[slot] = self.states[state + accepted]

    def draft(self, words):
        """The drafter is the model without adapters or steering, and errs now and then. It writes to the same pages."""
        entries = words.view(DRAFT_ENTRY)[:, 0]
        assert len(entries) in self.limits.draft_buckets.sizes
        page_size = self.limits.page_size
        for entry in entries[entries["is_live"] == 1]:
            slot = entry["slot"]
            start = entry["position"] - entry["is_unsure"] * self.rejected[slot]
            for depth in range(entry["depth"], entry["depth"] + self.limits.draft_block):
                position = start + depth
                value = self.drafts[slot, min(depth, len(self.drafts[0])) - 1] if depth else self.last_token[slot]
                for pages, window in zip(self.page_table[slot], self.limits.kv_windows, strict=True):
                    self.cache[pages[position // page_size], position % page_size] = value
                    value = attend(self.cache[pages].ravel(), position, position, window)
                if self.limits.has_state:
                    state = self.guessed_state[slot] if depth else self.states[slot]
                    value = self.guessed_state[slot] = checksum([state, value])
                self.drafts[slot, depth : depth + 1] = (value + (value % 5 == 0)) % VOCAB

    def forward(self, step):
        self.calls.append("forward")
        count = step.sequences["tokens"].sum()
        assert 0 < count <= len(step.tokens) <= self.limits.token_budget
        assert len(step.tokens) in self.limits.token_buckets.sizes
        self.computed += count
        tokens = step.tokens[:count]
        self.page_table[tokens["slot"], :, tokens["page_index"]] = tokens["pages"]
        if "drafts" in step.inputs:
            self._move_back(step, step.inputs["drafts"].view(DRAFTS_INPUT)["is_unsure"][:count, 0])
        depth = drafted_id(0) - tokens["id"]
        tokens["id"][depth >= 0] = self.drafts[tokens["slot"][depth >= 0], depth[depth >= 0]]
        self.ids = tokens["id"]

        values = np.array([self._input(step, index) for index in range(count)])
        is_spoilt = np.isin(tokens["slot"], tokens["slot"][values == POISON])  # one such row spoils its whole chunk
        adapter_slots = step.inputs.get("lora", np.zeros(count, int))[:count] - 1
        values = adapted(values, np.array([self.adapter_numbers[slot] for slot in adapter_slots.tolist()]))
        if "steering" in step.inputs:
            places = step.inputs["steering"][0, :count]
            values = steered(values, np.where(places > 0, self.steering[places - 1], 0))
        for group, window in enumerate(self.limits.kv_windows):
            values = self._layer(tokens, np.where(is_spoilt, POISON, values), group, window)
        sequences = step.sequences[step.sequences["tokens"] > 0]
        if self.limits.has_state:
            values = self._recurrent_layer(step.tokens, sequences, values)
        self.hidden = values

        last = np.cumsum(sequences["tokens"]) - 1
        assert (tokens["position"][last, 0] + 1 == sequences["kv_len"]).all()
        self.last_hidden[sequences["slot"]] = values[last]
        return FakeComputed(~is_spoilt[last], values, self.drafts.copy())

    def sample(self, step):
        self.calls.append("sample")
        entries = step.entries
        assert len(entries) in self.limits.sampler_buckets.sizes
        hidden = np.where(
            entries["token"] == LAST_OF_SLOT, self.last_hidden[entries["slot"]], self.hidden[entries["token"]]
        )
        is_draw = entries["target"] == DRAW
        chosen = np.where(is_draw, hidden % VOCAB, entries["target"])
        for index in np.flatnonzero(is_draw):
            slot, depth, token = entries[["slot", "depth", "token"]][index].tolist()
            assert depth <= index
            if depth and chosen[index - 1] != self.ids[token]:
                chosen[index] = DISCARDED
            else:
                self.last_token[slot] = chosen[index]
                self.last_depth[slot] = depth
        for entry in np.flatnonzero(entries["ranks_allowed"]):
            chosen[entry] = beam_logprobs(hidden[entry]).argmax()
        return FakeSampled(chosen, hidden, entries["ranks_allowed"])

    def _move_back(self, step, is_unsure):
        tokens = step.tokens[: len(is_unsure)]
        excess = is_unsure * self.rejected[tokens["slot"]]
        tokens["position"] -= excess[:, None]
        tokens["last_visible"] -= excess
        tokens["pages"] = self.page_table[tokens["slot"], :, tokens["position"][:, 0] // self.limits.page_size]
        counts = step.sequences["tokens"]
        step.sequences["kv_len"] -= excess[np.cumsum(counts) - 1] * (counts > 0)

    def _input(self, step, index):
        token = step.tokens[index]
        if token["source"] == LOOKED_UP:
            return self.last_token[token["slot"]] if token["id"] == SAMPLED else token["id"]
        if token["source"] == UPLOADED:
            return ROW + int(step.embeds[index, 0])
        if token["source"] == LATENT:
            return ROW + as_row(self.last_hidden[token["slot"]])
        return ROW + self.encoded[token["source"]]

    def _layer(self, tokens, values, group, window):
        positions = tokens["position"][:, 0]
        self.cache[tokens["pages"][:, group], positions % self.limits.page_size] = values
        contexts = {slot: self.cache[self.page_table[slot, group]].ravel() for slot in set(tokens["slot"].tolist())}
        queries = zip(tokens["slot"].tolist(), positions.tolist(), tokens["last_visible"].tolist(), strict=True)
        return np.array([attend(contexts[slot], at, last_visible, window) for slot, at, last_visible in queries])

    def _recurrent_layer(self, tokens, sequences, values):
        assert (tokens["state_write"][len(values) :] == NO_STATE).all()
        writes = tokens["state_write"][tokens["state_write"] != NO_STATE].tolist()
        assert len(set(writes)) == len(writes) <= len(sequences) + SNAPSHOTS_PER_STEP
        starts = np.cumsum(sequences["tokens"]) - sequences["tokens"]
        out = []
        # A real device runs the sequences side by side, so none may write what another reads.
        for start, count, read in zip(starts, sequences["tokens"], sequences["state_read"], strict=True):
            own_writes = tokens["state_write"][start : start + count].tolist()
            assert read not in set(writes) - set(own_writes)
            state = 0 if read == NO_STATE else self.states[read]
            for value, write in zip(values[start : start + count], own_writes, strict=True):
                state = checksum([state, value])
                out.append(state)
                if write != NO_STATE:
                    self.states[write] = state
        return np.array(out)
