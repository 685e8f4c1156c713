"""Runs steps on a JAX device, by calling compiled executables and nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.stages import Compiled
from jaxtyping import Bool, Float, Int, Shaped

from intarsia.model.weights import Weights
from intarsia.serving.engine.step import Encode, Forward, PlaceAdapter, Sample, SlotPages, program_of


@dataclass(frozen=True)
class _Computed:
    arrays: tuple[Array, Array, Array]

    def finite(self) -> Bool[np.ndarray, " seqs"]:
        return np.asarray(self.arrays[0])

    def states(self, tapped: bool) -> Float[np.ndarray, "tokens hidden"]:
        return np.asarray(self.arrays[1 + tapped])


@dataclass(frozen=True)
class _Sampled:
    arrays: tuple[Array, ...]

    def tokens(self) -> Int[np.ndarray, " rows"]:
        return np.asarray(self.arrays[0])

    def logprobs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        ranks, best, values = map(np.asarray, self.arrays[1:])
        return ranks, best, values


class JaxDevice:
    def __init__(self, weights: Weights[Any], encoders: Mapping[str, Any], programs: Mapping[str, Compiled]) -> None:
        self._weights, self._encoders, self._programs = weights, encoders, programs
        self.backbone, self.sampler, self._no_embeds, self._no_bans = programs["allocate"]()

    def encode(self, step: Encode) -> Array:
        program, weights = (
            self._programs[program_of(step.bucket, len(step.destinations))],
            self._encoders[step.bucket.encoder],
        )
        self.backbone, rows = program(weights, self.backbone, step.destinations, step.inputs)
        return rows

    def look_up(self, ids: Int[np.ndarray, " ids"]) -> Array:
        return self._programs["look_up"](self._weights, ids)

    def forward(self, step: Forward) -> _Computed:
        for setup in step.setups:
            if isinstance(setup, PlaceAdapter):
                self.backbone = self._programs["set_adapter"](self.backbone, np.int32(setup.index), setup.factors)
            elif isinstance(setup, SlotPages):
                self.backbone = self._programs["set_pages"](self.backbone, np.int32(setup.slot), setup.pages)
            else:
                self.sampler = self._programs["set_options"](
                    self.sampler, np.int32(setup.slot), setup.history, setup.bias, setup.listed
                )
        size = len(step.tokens)
        embeds = self._no_embeds[size] if step.embeds is None else step.embeds
        self.backbone, results = self._programs[f"backbone_{size}"](
            self._weights,
            self.backbone,
            self.sampler.last_token,
            _words(step.tokens),
            _words(step.sequences),
            embeds,
        )
        return _Computed(results)

    def sample(self, step: Sample) -> _Sampled:
        size = len(step.rows)
        bans = self._no_bans[size] if step.bans is None else step.bans
        self.sampler, results = self._programs[f"sampler_{size}"](
            self._weights, self.sampler, self.backbone.hidden, _words(step.rows), bans
        )
        results[0].copy_to_host_async()
        return _Sampled(results)

    def wait(self) -> None:
        jax.block_until_ready((self.backbone, self.sampler))


def _words(records: Shaped[np.ndarray, " records"]) -> Int[np.ndarray, "records fields"]:
    return records.view(np.int32).reshape(len(records), -1)
