"""Requests for the fake device, and what each gives when it is alone."""

import copy
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from intarsia import SamplingParams
from intarsia.model.towers.bucket import Bucket
from intarsia.serving.engine.features.beams import BeamSearch
from intarsia.serving.engine.features.lora import Adapter
from intarsia.serving.engine.features.sessions import OnlyFed
from intarsia.serving.engine.request.constraints import LogitConstraints
from intarsia.serving.engine.request.hidden_states import HiddenStateCollector
from intarsia.serving.engine.request.page_keys import PageKeys
from intarsia.serving.engine.request.prompt import Placement, Prompt, Span
from intarsia.serving.engine.request.request import Request, Retained
from intarsia.serving.engine.request.spans.encoding import EncoderInput, Encoding
from intarsia.serving.engine.request.spans.host_rows import HostRows
from intarsia.serving.engine.request.spans.kv_prefix import KVPrefix
from intarsia.serving.engine.request.spans.latent import LatentRows
from intarsia.serving.engine.request.steering import Factors, Steering
from tests.support.fake_device import ROW, VOCAB, Solo, beam_logprobs, encoded_rows

TILE = Bucket("tiles", 0, rows=3, batch_sizes=(1, 2))


class Bidirectional(tuple):
    """Values of rows that all see each other."""


class Tiles(tuple):
    """Inputs of an encoder, each of which gives `TILE.rows` rows."""


class OnHost(tuple):
    """Values of rows that an encoder on the host makes. Whoever runs the engine must finish `ENCODER_JOBS`."""


class Prefix(tuple):
    """Values of a KV prefix, as `Solo.take_prefix` takes them."""


ENCODER_JOBS = []


def _host_rows(part):
    def encode():
        ENCODER_JOBS.append((Future(), _rows(part)))
        return ENCODER_JOBS[-1][0]

    return HostRows(repr(part).encode(), len(part), 0, "", encode, Future.result, count_updates=lambda: 0)


def values_of(part):
    if isinstance(part, LatentRows | Prefix):
        return [ROW] * len(part)
    if isinstance(part, Tiles):
        return [ROW + row for tile in part for row in encoded_rows([tile], TILE.rows).tolist()]
    return list(part) if isinstance(part, Bidirectional | OnHost) else [part]


def length_of(parts):
    return sum(len(values_of(part)) for part in parts)


def make_prompt(parts, salt=None, latent_steps=0, steering=None, kv_groups=1):
    """A part is `Bidirectional`, `Tiles`, `OnHost`, `Prefix`, `LatentRows` or one value.

    Values from ROW up are rows, and a run of them is one span. `steering` is as `Solo` takes it.
    """
    values = []
    spans = []
    is_in_run = False
    for part in parts:
        is_row = not isinstance(part, tuple | LatentRows) and part >= ROW
        if isinstance(part, Tiles):
            inputs = tuple(EncoderInput.of(TILE, (np.array([tile]),), TILE.rows, cost=1) for tile in part)
            spans.append(Span(len(values), Encoding(inputs, np.arange(len(part) * TILE.rows))))
        elif isinstance(part, Bidirectional):
            spans.append(Span(len(values), _rows(part), Placement(is_bidirectional=True)))
        elif isinstance(part, OnHost):
            spans.append(Span(len(values), _host_rows(part)))
        elif isinstance(part, Prefix):
            by_layer = np.add.outer(part, np.arange(kv_groups))[:, None, :, None, None]
            spans.append(Span(0, KVPrefix(by_layer.repeat(2, axis=1), repr(part).encode())))
        elif isinstance(part, LatentRows):
            spans.append(Span(len(values), replace(part)))
        elif is_row:
            start = spans.pop().start if is_in_run else len(values)
            spans.append(Span(start, _rows([*values[start:], part])))
        is_in_run = is_row
        values += values_of(part)
    if latent_steps:
        spans.append(Span(len(values), LatentRows(latent_steps)))
    values = np.array(values + [ROW] * latent_steps)
    ids = np.where(values < ROW, values, 0).astype(np.int32)
    return Prompt(ids, values < ROW, tuple(spans), cache_salt=salt, steering=_steering(steering) if steering else None)


def _steering(amounts):
    positions = sorted(at for at in amounts if at is not None)
    rows = _rows([ROW + amounts[at] for at in [None, *positions] if at in amounts])
    factors = np.array([Factors(added=1)] * len(rows), np.float32)
    starts = np.zeros(len(rows) - len(positions), np.int64)
    return Steering(rows, factors, np.zeros(len(rows), np.int64), starts, np.array(positions, np.int64))


def make_request(
    limits,
    parts,
    max_tokens=4,
    stop_ids=(),
    cached=True,
    salt=None,
    adapter_number=0,
    steering=None,
    priority=0,
    tenant="",
    **params,
):
    params = SamplingParams(**params)
    prompt = make_prompt(parts, salt, params.latent_steps, steering, limits.kv_groups)
    constraints = LogitConstraints(params, VOCAB, stop_ids)
    adapter = Adapter(bytes([adapter_number]), adapter_number, VOCAB) if adapter_number else None
    keys = PageKeys.of(prompt, limits.page_size, adapter.key if adapter else b"") if cached else None
    features = {
        Adapter: adapter,
    }
    if params.return_hidden_states:
        features[HiddenStateCollector] = HiddenStateCollector(params, len(prompt), prompt.prefix_length)
    features = {kind: entry for kind, entry in features.items() if entry}
    return Request(
        prompt, params, constraints, max_tokens, page_keys=keys, features=features, priority=priority, tenant=tenant
    )


def as_piece(request, earlier=None, **changes):
    """A piece of a stream. Its prompt must begin with all that the earlier piece has been fed."""
    piece = replace(request, features=dict(request.features), retained=Retained(), **changes)
    if earlier:
        piece.parent = earlier.retained
        piece.start = earlier.fed_length
    return piece


def as_fed(piece, forks):
    """A step of a session, from which this many others may go on."""
    piece.features[OnlyFed] = OnlyFed()
    piece.max_tokens = 1
    piece.retained.heirs = forks
    return piece


def prefilled(parts, windows=(None,), adapter_number=0, latent_steps=0, has_state=False, steering=None):
    solo = Solo(windows, adapter_number, has_state, steering)
    for part in parts:
        if isinstance(part, LatentRows):
            for _ in range(len(part)):
                solo.latent_step(part.top_k)
        elif isinstance(part, Prefix):
            solo.take_prefix(part)
        else:
            solo.feed(values_of(part), isinstance(part, Bidirectional))
    for _ in range(latent_steps):
        solo.latent_step()
    return solo


def as_search(request, width):
    """The requests that get the results of a beam search."""
    results = [replace(request, features=dict(request.features), output_ids=[], logprobs=[]) for _ in range(width)]
    search = BeamSearch(results, length_penalty=1)
    for result in results:
        result.features[BeamSearch] = search
    return results


def beam_search(solo, width, max_tokens, stop_ids, prompt_length):
    """The best outputs, with a copy of the whole model for each beam."""
    beams = [(0.0, [], solo)]
    ended = []
    for _ in range(max_tokens):
        candidates = []
        for total, tokens, model in beams:
            logprobs = beam_logprobs(model.hidden[-1])
            for token in np.argsort(-logprobs)[: 2 * width].tolist():
                (ended if token in stop_ids else candidates).append((total + logprobs[token], [*tokens, token], model))
        beams = [(*beam, copy.deepcopy(model)) for *beam, model in sorted(candidates, key=lambda one: -one[0])[:width]]
        for _, tokens, model in beams:
            model.feed(tokens[-1:])
    found = sorted(ended + beams, key=lambda one: -one[0] / (prompt_length + len(one[1]) - (one[1][-1] in stop_ids)))
    return [tokens for _, tokens, _ in found[:width]]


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
