"""Steering, latent and soft steps, given positions and beams, as plain loops over transformers."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from tests.support.reference import assert_complete, assert_greedy


class PlainLoop:
    """One sequence, computed from its start at every step."""

    def __init__(self, reference, steering=None, prompt_length=0):
        """`prompt_length` is what negative positions count from."""
        self.reference = reference
        self.steering = steering or []
        self.prompt_length = prompt_length
        self.rows = reference.embed([])
        self.positions = np.zeros((3, 0), int)
        self.next_position = 0

    def feed(self, *parts):
        """Lists of ids, arrays of rows, and the typed parts `latent` and `prompt_embeds`."""
        for part in parts:
            if not isinstance(part, dict):
                self._add(self.reference.rows(part))
            elif part["type"] == "latent":
                for _ in range(part["steps"]):
                    self._add(self.states()[-1, -1:])
            else:
                self._add(part["data"], part.get("position_ids"))
        return self

    def soft_steps(self, count, top_k, temperature):
        for _ in range(count):
            best = self.forward().logits[0, -1].topk(top_k)
            self._add(((best.values / temperature).softmax(0).numpy() @ self.reference.embed(best.indices))[None])
        return self

    def forward(self, **options):
        with ExitStack() as hooks:
            for entry in self.steering:
                layer = self.reference.model.get_decoder().layers[entry["layer"]]
                hooks.enter_context(layer.register_forward_pre_hook(partial(self._steer, entry)))
            has_axes = (self.positions != self.positions[0]).any()
            positions = torch.tensor(self.positions[:, None] if has_axes else self.positions[:1])
            # Without a mask, transformers takes a jump in the positions for the start of another sequence.
            mask = torch.ones(1, len(self.rows), dtype=torch.long)
            return self.reference.forward(self.rows, position_ids=positions, attention_mask=mask, **options)

    def states(self):
        return torch.cat(self.forward(output_hidden_states=True).hidden_states).numpy()

    def attention(self, layer):
        """Of the last position. `layer` counts the layers that attend."""
        return self.forward(output_attentions=True).attentions[layer][0, :, -1].numpy()

    def logprobs(self):
        return self.forward().logits[0].log_softmax(-1).numpy()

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

    def _add(self, rows, positions=None):
        if not len(rows):
            return
        if positions is None:
            positions = self.next_position + np.arange(len(rows))
        self.rows = np.concatenate([self.rows, rows])
        self.positions = np.concatenate([self.positions, np.broadcast_to(positions, (3, len(rows)))], 1)
        self.next_position = np.max(positions) + 1

    def _steer(self, entry, module, arguments):
        x = arguments[0].clone()
        rows = entry.get("scale", 1) * torch.tensor(np.atleast_2d(entry["rows"]))
        if "positions" not in entry:
            x += rows
        for index, position in enumerate(entry.get("positions", ())):
            position += self.prompt_length if position < 0 else 0
            if position < x.shape[1]:
                x[0, position] += rows[index % len(rows)]
        return x, *arguments[1:]
