"""Requests for the fake device, and what each gives when it is alone."""

import numpy as np

from intarsia import SamplingParams
from intarsia.model.towers.bucket import Bucket
from intarsia.serving.engine.adapter_slots import Adapter
from intarsia.serving.engine.constraints import LogitConstraints
from intarsia.serving.engine.encoding import EncoderInput, Encoding
from intarsia.serving.engine.latent import LatentRows
from intarsia.serving.engine.page_keys import PageKeys
from intarsia.serving.engine.prompt import Placement, Prompt, Span
from intarsia.serving.engine.request import Request
from intarsia.serving.engine.speculation.ngram import make_proposer
from tests.support.fake_device import ROW, VOCAB, Solo, encoded_rows

TILE = Bucket("tiles", 0, rows=3, batch_sizes=(1, 2))


class Bidirectional(tuple):
    """Values of rows that all see each other."""


class Tiles(tuple):
    """Inputs of an encoder, each of which gives `TILE.rows` rows."""


def values_of(part):
    if isinstance(part, Tiles):
        return [ROW + row for tile in part for row in encoded_rows([tile], TILE.rows).tolist()]
    return list(part) if isinstance(part, Bidirectional) else [part]


def length_of(parts):
    return sum(len(values_of(part)) for part in parts)


def make_prompt(parts, salt=None, latent_steps=0):
    """A part is `Bidirectional`, `Tiles` or one value. Values from ROW up are rows, and a run of them is one span."""
    values = []
    spans = []
    is_in_run = False
    for part in parts:
        is_row = not isinstance(part, tuple) and part >= ROW
        if isinstance(part, Tiles):
            inputs = tuple(EncoderInput.of(TILE, (np.array([tile]),), TILE.rows, cost=1) for tile in part)
            spans.append(Span(len(values), Encoding(inputs, np.arange(len(part) * TILE.rows))))
        elif isinstance(part, Bidirectional):
            spans.append(Span(len(values), _rows(part), Placement(is_bidirectional=True)))
        elif is_row:
            start = spans.pop().start if is_in_run else len(values)
            spans.append(Span(start, _rows([*values[start:], part])))
        is_in_run = is_row
        values += values_of(part)
    if latent_steps:
        spans.append(Span(len(values), LatentRows(latent_steps, 2, np.dtype(np.float32))))
    values = np.array(values + [ROW] * latent_steps)
    return Prompt(np.where(values < ROW, values, 0).astype(np.int32), values < ROW, tuple(spans), cache_salt=salt)


def make_request(limits, parts, max_tokens=4, stop_ids=(), cached=True, salt=None, adapter_number=0, **params):
    params = SamplingParams(**params)
    prompt = make_prompt(parts, salt, params.latent_steps)
    constraints = LogitConstraints(params, VOCAB, stop_ids)
    adapter = Adapter(bytes([adapter_number]), adapter_number, VOCAB) if adapter_number else None
    keys = PageKeys.of(prompt, limits.page_size, adapter.key if adapter else b"") if cached else None
    proposer = make_proposer(limits.speculation, prompt, params, constraints)
    return Request(prompt, params, constraints, max_tokens, page_keys=keys, adapter=adapter, proposer=proposer)


def prefilled(parts, windows=(None,), adapter_number=0, latent_steps=0, has_state=False):
    solo = Solo(windows, adapter_number, has_state)
    for part in parts:
        solo.feed(values_of(part), isinstance(part, Bidirectional))
    for _ in range(latent_steps):
        solo.latent_step()
    return solo


def run(engine, *requests):
    for request in requests:
        engine.add(request)
    for _ in range(20_000):
        if not engine.has_work:
            return requests
        engine.step()
    raise AssertionError("requests never finished")


def _rows(values):
    return np.repeat(np.array(values)[:, None] - ROW, 2, 1).astype(np.float32)
