"""Runs steps on a JAX device, by calling compiled executables and nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from jax.stages import Compiled
from jaxtyping import Bool, Float, Int, Shaped

from intarsia.model.params import Tree
from intarsia.model.spec import ModelSpec
from intarsia.serving.engine.step import Encode, Forward, Sample, SetAdapter, SetOptions, SetPages, Setup


@dataclass(frozen=True)
class _Computed:
    is_finite: Array
    final: Array
    tapped: Array

    def finite(self) -> Bool[np.ndarray, " seqs"]:
        return np.asarray(self.is_finite)

    def hidden_states(self, tapped: bool) -> Float[np.ndarray, "tokens hidden"]:
        return np.asarray(self.tapped if tapped else self.final)


@dataclass(frozen=True)
class _Sampled:
    chosen: Array
    ranks: Array
    best_ids: Array
    values: Array

    def tokens(self) -> Int[np.ndarray, " entries"]:
        return np.asarray(self.chosen)

    def logprobs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return np.asarray(self.ranks), np.asarray(self.best_ids), np.asarray(self.values)


class JaxDevice:
    def __init__(
        self, spec: ModelSpec, weights: Tree, tower_weights: Mapping[str, Tree], programs: Mapping[str, Compiled]
    ) -> None:
        self._weights = weights
        self._head_matrix = spec.head_matrix(weights)
        self._tower_weights = tower_weights
        self._programs = programs
        self.backbone, self.sampler, self._no_embeds, self._no_masks = programs["allocate"]()

    def encode(self, step: Encode) -> Array:
        program = self._programs[step.bucket.program_name(len(step.destinations))]
        weights = self._tower_weights[step.bucket.tower]
        self.backbone, rows = program(weights, self.backbone, step.destinations, step.inputs)
        return rows

    def look_up(self, ids: Int[np.ndarray, " ids"]) -> Array:
        return self._programs["look_up"](self._weights, ids)

    def forward(self, step: Forward) -> _Computed:
        for setup in step.setups:
            self._apply(setup)
        size = len(step.tokens)
        embeds = self._no_embeds[size] if step.embeds is None else step.embeds
        self.backbone, results = self._programs[f"backbone_{size}"](
            self._weights, self.backbone, self.sampler.last_token, _words(step.tokens), _words(step.sequences), embeds
        )
        return _Computed(*results)

    def sample(self, step: Sample) -> _Sampled:
        size = len(step.entries)
        masks = self._no_masks[size] if step.token_masks is None else step.token_masks
        self.sampler, results = self._programs[f"sampler_{size}"](
            self._head_matrix, self.sampler, self.backbone.hidden, _words(step.entries), masks
        )
        sampled = _Sampled(*results)
        sampled.chosen.copy_to_host_async()
        return sampled

    def wait(self) -> None:
        jax.block_until_ready((self.backbone, self.sampler))

    def _apply(self, setup: Setup) -> None:
        match setup:
            case SetAdapter(adapter_slot, factors):
                self.backbone = self._programs["set_adapter"](self.backbone, np.int32(adapter_slot), factors)
            case SetPages(slot, pages):
                self.backbone = self._programs["set_pages"](self.backbone, np.int32(slot), pages)
            case SetOptions(slot, history, bias, listed_ids):
                self.sampler = self._programs["set_options"](self.sampler, np.int32(slot), history, bias, listed_ids)


def _words(records: Shaped[np.ndarray, " records"]) -> Int[np.ndarray, "records fields"]:
    return records.view(np.int32).reshape(len(records), -1)
