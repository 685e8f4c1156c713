"""Runs steps on a JAX device, by calling compiled executables and nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array
from jax.stages import Compiled
from jaxtyping import Bool, Int, Shaped

from intarsia.model.weights import Weights
from intarsia.serving.step import Encode, Forward, Sample, SlotPages


@dataclass(frozen=True)
class _Computed:
    array: Array

    def finite(self) -> Bool[np.ndarray, " seqs"]:
        return np.asarray(self.array)


@dataclass(frozen=True)
class _Sampled:
    arrays: tuple[Array, ...]

    def tokens(self) -> Int[np.ndarray, " rows"]:
        return np.asarray(self.arrays[0])

    def logprobs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        ranks, best, values = map(np.asarray, self.arrays[1:])
        return ranks, best, values


class JaxDevice:
    def __init__(self, weights: Weights[Any], tower: Any, programs: Mapping[str, Compiled]) -> None:
        self._weights, self._tower, self._programs = weights, tower, programs
        self.backbone, self.sampler, self._no_embeds, self._no_bans = programs["allocate"]()

    def encode(self, step: Encode) -> Array:
        program = self._programs[f"encoder_{len(step.destinations)}"]
        self.backbone, rows = program(self._tower, self.backbone, step.destinations, step.inputs)
        return rows

    def forward(self, step: Forward) -> _Computed:
        for setup in step.setups:
            slot = np.int32(setup.slot)
            if isinstance(setup, SlotPages):
                self.backbone = self._programs["set_pages"](self.backbone, slot, setup.pages)
            else:
                self.sampler = self._programs["set_options"](
                    self.sampler, slot, setup.history, setup.bias, setup.listed
                )
        size = len(step.tokens)
        embeds = self._no_embeds[size] if step.embeds is None else step.embeds
        self.backbone, finite = self._programs[f"backbone_{size}"](
            self._weights,
            self.backbone,
            self.sampler.last_token,
            _words(step.tokens),
            _words(step.sequences),
            embeds,
        )
        return _Computed(finite)

    def sample(self, step: Sample) -> _Sampled:
        size = len(step.rows)
        bans = self._no_bans[size] if step.bans is None else step.bans
        self.sampler, results = self._programs[f"sampler_{size}"](
            self._weights, self.sampler, self.backbone.hidden, _words(step.rows), bans
        )
        results[0].copy_to_host_async()
        return _Sampled(results)


def _words(records: Shaped[np.ndarray, " records"]) -> Int[np.ndarray, "records fields"]:
    return records.view(np.int32).reshape(len(records), -1)
