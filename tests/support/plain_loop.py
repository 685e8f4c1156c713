"""Steering, hooks, KV prefixes, latent and soft steps, given positions and beams, as plain loops over transformers."""

import copy
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import torch
import transformers

from tests.support.reference import assert_complete, assert_greedy


class PlainLoop:
    """One sequence, computed from its start at every step."""

    def __init__(self, reference, steering=None, prompt_length=0, hooks=()):
        """`prompt_length` is what negative positions count from. Each of `hooks` runs with its default arguments."""
        self.reference = reference
        self.steering = steering or []
        self.prompt_length = prompt_length
        self.hooks = hooks
        self.prefix = None
        self.start = 0  # the prefix's length, and so the position of the first row
        self.rows = reference.embed([])
        self.ids = []
        self.positions = np.zeros((3, 0), int)
        self.next_position = 0
        self.latent_records = {}
        self.layer_records = {}
        self.before_norm = None

    def __len__(self):
        return self.start + len(self.rows)

    def fork(self):
        return copy.copy(self)

    def feed(self, *parts):
        """Lists of ids, arrays of rows, and the typed parts `latent`, `kv_prefix` and `prompt_embeds`."""
        for part in parts:
            if not isinstance(part, dict):
                self._add(self.reference.rows(part), ids=part if isinstance(part, list) else None)
            elif part["type"] == "latent":
                for _ in range(part["steps"]):
                    self._latent_step(part.get("hook"))
            elif part["type"] == "kv_prefix":
                self.prefix = part
                self.start = self.next_position = part["keys"].shape[2]
            else:
                self._add(part["data"], part.get("position_ids"))
        return self

    def soft_steps(self, count, top_k, temperature):
        for _ in range(count):
            best = self.forward().logits[0, -1].topk(top_k)
            self._add(((best.values / temperature).softmax(0).numpy() @ self.reference.embed(best.indices))[None])
        return self

    def forward(self, **options):
        decoder = self.reference.model.get_decoder()
        changes = [(entry["layer"], partial(self._steer, entry)) for entry in self.steering]
        changes += [(hook.at, partial(self._run_hook, hook)) for hook in self.hooks if isinstance(hook.at, int)]
        with ExitStack() as hooks:
            for layer, change in [(-1, self._note_before_norm), *changes]:
                hooks.enter_context([*decoder.layers, decoder.norm][layer].register_forward_pre_hook(change))
            has_axes = (self.positions != self.positions[0]).any()
            positions = torch.tensor(self.positions[:, None] if has_axes else self.positions[:1])
            # Without a mask, transformers takes a jump in the positions for the start of another sequence.
            mask = torch.ones(1, len(self), dtype=torch.long)
            if self.prefix:
                options["cache"] = as_cache(self.prefix["keys"], self.prefix["values"])
            return self.reference.forward(self.rows, position_ids=positions, attention_mask=mask, **options)

    def states(self):
        return torch.cat(self.forward(output_hidden_states=True).hidden_states).numpy()

    def attention(self, layer):
        """Of the last position. `layer` counts the layers that attend."""
        return self.forward(output_attentions=True).attentions[layer][0, :, -1].numpy()

    def logits(self):
        return self._hooked_logits()[0]

    def logprobs(self):
        return torch.tensor(self.logits()).log_softmax(-1).numpy()

    def records(self, drawn=0):
        """What the hooks record. One on the logits does so only at the last `drawn` positions."""
        _, on_logits = self._hooked_logits()
        on_logits = {name: records[len(records) - drawn :] for name, records in on_logits.items()}
        by_name = self.layer_records | self.latent_records | on_logits
        return {name: _stacked(records) for name, records in by_name.items() if records and records[0] is not None}

    def assert_generates(self, choice, count):
        """Feeds the choice's tokens, but for the last."""
        assert_complete(choice, count)
        assert_greedy(choice, self.feed(choice.token_ids[:-1]).logprobs()[-count:])

    def beam_search(self, width, max_tokens, stop_ids=(), length_penalty=1, allowed=None):
        """The best (tokens, logprob), by vLLM's rules."""
        prompt = dict(vars(self))
        beams = [([], 0.0)]
        ended = []
        for _ in range(max_tokens):
            candidates = []
            for tokens, total in beams:
                logprobs = self.feed(tokens).logprobs()[-1]
                vars(self).update(prompt)
                ranked = [token for token in np.argsort(-logprobs).tolist() if allowed is None or token in allowed]
                for token in ranked[: 2 * width]:
                    (ended if token in stop_ids else candidates).append(([*tokens, token], total + logprobs[token]))
            beams = sorted(candidates, key=lambda beam: -beam[1])[:width]

        def score(beam):
            tokens, total = beam
            return total / (len(self.rows) + len(tokens) - (tokens[-1] in stop_ids)) ** length_penalty

        return sorted(ended + beams, key=score, reverse=True)[:width]

    def _add(self, rows, positions=None, ids=None):
        if not len(rows):
            return
        if positions is None:
            positions = self.next_position + np.arange(len(rows))
        self.rows = np.concatenate([self.rows, rows])
        self.ids = self.ids + (ids or [-1] * len(rows))
        self.positions = np.concatenate([self.positions, np.broadcast_to(positions, (3, len(rows)))], 1)
        self.next_position = np.max(positions) + 1

    def _latent_step(self, hook_name):
        row = self.states()[-1, -1]
        for hook in self.hooks:
            if hook.at == "latent" and hook_name in (None, hook.name):
                row, record = _call(hook, row, len(self), -1)
                earlier = self.latent_records.get(hook.name, [])
                self.latent_records = self.latent_records | {hook.name: [*earlier, record]}
        self._add(row[None])

    def _hooked_logits(self):
        logits = self.forward().logits[0].numpy()
        records = {}
        for hook in self.hooks:
            if hook.at == "logits":
                logits, records[hook.name] = self._at_each_position(hook, logits)
        return logits, records

    def _at_each_position(self, hook, vectors):
        results = [_call(hook, x, self.start + index, self.ids[index]) for index, x in enumerate(vectors)]
        return np.array([changed for changed, _ in results]), [record for _, record in results]

    def _run_hook(self, hook, module, arguments):
        changed, records = self._at_each_position(hook, arguments[0][0].numpy())
        self.layer_records = self.layer_records | {hook.name: records}
        return torch.tensor(changed[None]), *arguments[1:]

    def _note_before_norm(self, module, arguments):
        self.before_norm = arguments[0][0].numpy()

    def _steer(self, entry, module, arguments):
        x = arguments[0].clone()
        rows = torch.tensor(np.atleast_2d(entry["rows"]), dtype=x.dtype)
        for index, position in enumerate(self._steered_positions(entry, len(rows))):
            if self.start <= position < len(self):
                x[0, position - self.start] = _steered(x[0, position - self.start], rows[index % len(rows)], entry)
        return x, *arguments[1:]

    def _steered_positions(self, entry, row_count):
        def from_the_start(position):
            return position + self.prompt_length * (position < 0)

        if "positions" in entry:
            return map(from_the_start, entry["positions"])
        if row_count > 1:
            return range(row_count)
        start = entry.get("start", 0)
        return range(self.prompt_length if start == "generated" else from_the_start(start), len(self))


def as_cache(keys, values):
    """A cache of transformers with one sequence. It keeps the keys that have left a sliding window."""
    cache = transformers.DynamicCache()
    for layer, (own_keys, own_values) in enumerate(zip(keys, values, strict=True)):
        cache.update(torch.as_tensor(own_keys)[None], torch.as_tensor(own_values)[None], layer)
    return cache


def _steered(x, row, entry):
    scale = entry.get("scale", 1)
    if entry.get("mode") == "project":
        return x - scale * row * (x @ row) / (row @ row)
    if entry.get("norm_match"):
        row = row * x.norm() / row.norm()
    return scale * row if entry.get("mode") == "set" else x + scale * row


def _call(hook, x, position, token):
    result = hook.function(hook.weights, x, SimpleNamespace(args=hook.args, position=position, id=token))
    changed, record = result if isinstance(result, tuple) else (result, None)
    return np.asarray(changed, np.float32), record


def _stacked(records):
    return jax.tree.map(lambda *by_position: np.array(by_position), *records)
