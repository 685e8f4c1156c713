"""Runs steps on a JAX device, by calling compiled executables and nothing else."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.stages import Compiled
from jaxtyping import Bool, Float, Int

from intarsia.model.params import Tree
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.step import BASE_WEIGHTS, WEIGHTS_TAG, Call, Forward, Sample, as_words
from intarsia.serving.worker.buffers import Zeros
from intarsia.serving.worker.feature import Handler
from intarsia.serving.worker.features import device_features
from intarsia.serving.worker.features.drafts import DRAFTER_WEIGHTS
from intarsia.serving.worker.offload import offloaded, restored
from intarsia.serving.worker.programs.sampler import Records
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.state import Resident, WeightSet, placed_like
from intarsia.serving.worker.weight_writer import WeightWriter
from intarsia.serving.worker.weight_writes import Finish, Write


@dataclass(frozen=True)
class _Computed:
    is_finite: Array
    final: Array
    reads: list[Callable[[], Any]]

    def finite(self) -> Bool[np.ndarray, " seqs"]:
        return np.asarray(self.is_finite)

    def hidden_states(self) -> Float[np.ndarray, "tokens hidden"]:
        return np.asarray(self.final)

    def read(self, index: int) -> Any:
        return self.reads[index]()


@dataclass(frozen=True)
class _Sampled:
    by_feature: Records
    chosen: Array
    ranks: Array
    best_ids: Array
    values: Array

    def records(self, feature: str) -> list[np.ndarray]:
        return [np.asarray(leaf) for leaf in self.by_feature[feature]]

    def tokens(self) -> Int[np.ndarray, " entries"]:
        return np.asarray(self.chosen)

    def logprobs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return np.asarray(self.ranks), np.asarray(self.best_ids), np.asarray(self.values)


class JaxDevice:
    def __init__(
        self,
        model: ServedModel,
        limits: Limits,
        weights: Tree,
        tower_weights: Mapping[str, Tree],
        programs: Mapping[str, Compiled],
        drafter_weights: Tree = None,
    ) -> None:
        self._model = model
        self._limits = limits
        self._drafter_weights = drafter_weights
        self.features = device_features(model, limits)
        self._handlers = dict(_HANDLERS)
        for feature in self.features:
            self._handlers.update(feature.handlers())

        backbone, sampler, self._zeros = programs["allocate"]()
        self.resident = Resident(programs, backbone, sampler, backbone_weights={}, weight_sets={})
        self._writer = WeightWriter(model, weights, tower_weights)
        self._sleeping: set[str] = set()
        self._use_weights()

    def call(self, call: Call) -> Any:
        own: dict[str, Handler] = {"logits": self._logits, "sleep": self._sleep, "wake_up": self._wake_up}
        if call.program in own:
            return own[call.program](*call.arguments)
        return self._handlers[call.program](self.resident, *call.arguments)

    def forward(self, step: Forward) -> _Computed:
        resident = self.resident
        size = len(step.tokens)
        embeds = self._zeros.embeds[size] if step.embeds is None else step.embeds
        resident.backbone, (is_finite, final) = resident.programs[f"backbone_{size}"](
            resident.backbone_weights,
            resident.backbone,
            resident.sampler.last_token,
            as_words(step.tokens),
            as_words(step.sequences),
            embeds,
            self._zeros.inputs[size] | step.inputs,
        )
        return _Computed(is_finite, final, [self.call(read) for read in step.reads])

    def sample(self, step: Sample) -> _Sampled:
        resident = self.resident
        resident.sampler, (results, records) = resident.programs[f"sampler_{len(step.entries)}"](
            resident.weight_sets[step.weight_set].head,
            resident.sampler,
            resident.backbone.hidden,
            resident.backbone.ids,
            resident.backbone.last_hidden,
            *self._arguments_of(step),
        )
        sampled = _Sampled(records, *results)
        sampled.chosen.copy_to_host_async()
        return sampled

    def wait(self) -> None:
        jax.block_until_ready((self.resident.backbone, self.resident.sampler))

    def write_weights(self, write: Write) -> None:
        """Writes one block of new weights. After the last, only the base model's weight set is left."""
        self.wait()
        self._writer.write(write)
        if isinstance(write, Finish) and not self._sleeping:
            self._use_weights()

    def _sleep(self, tag: str) -> None:
        """Moves the weights to the host, or else drops the caches and moves the rest of the state there."""
        self.wait()
        self._sleeping.add(tag)
        self.resident.weight_sets, self.resident.backbone_weights = {}, {}
        if tag == WEIGHTS_TAG:
            self._move_weights(offloaded)
        else:
            self._zeros = Zeros({}, {}, {})
            self.resident.backbone = replace(self.resident.backbone, caches={}, recurrent={})
            self._move_state(offloaded)

    def _wake_up(self, tag: str) -> bool:
        """Returns False, with nothing changed, if the device lacks the memory."""
        try:
            if tag == WEIGHTS_TAG:
                self._move_weights(restored)
            else:
                self._allocate_again()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return False
        self._sleeping.remove(tag)
        if not self._sleeping:
            self._use_weights()
        return True

    def _allocate_again(self) -> None:
        backbone, sampler, zeros = jax.block_until_ready(self.resident.programs["allocate"]())
        caches, recurrent = backbone.caches, backbone.recurrent
        del backbone, sampler  # The state that was kept takes their room.
        self._move_state(restored)
        self.resident.backbone = replace(self.resident.backbone, caches=caches, recurrent=recurrent)
        self._zeros = zeros

    def _move_weights(self, move: Callable[[Tree], Tree]) -> None:
        writer = self._writer
        writer.weights, writer.towers, self._drafter_weights = move(
            (writer.weights, writer.towers, self._drafter_weights)
        )

    def _move_state(self, move: Callable[[Tree], Tree]) -> None:
        resident = self.resident
        resident.backbone, resident.sampler, resident.latest_drafts = move(
            (resident.backbone, resident.sampler, resident.latest_drafts)
        )

    def _logits(self, step: Sample, hidden: Float[np.ndarray, "entries hidden"]) -> Float[Array, "entries vocab"]:
        head = self.resident.weight_sets[step.weight_set].head
        logits, _ = self.resident.programs[f"logits_{len(hidden)}"](head, hidden, *self._arguments_of(step))
        return logits

    def _arguments_of(self, step: Sample) -> tuple[Any, ...]:
        """Returns the last arguments of the programs that apply the head."""
        inputs = self._zeros.sampler_inputs[len(step.entries)] | step.inputs
        states = {name: self.resident.backbone.features[name] for name in inputs}
        return as_words(step.entries), self.resident.weight_sets[step.weight_set].head_size, states, inputs

    def _use_weights(self) -> None:
        limits = self._limits
        weights = self._writer.weights
        head_size = None
        if limits.adapter_slots:
            head_size = placed_like(np.array(limits.base_vocab_size, np.int32), self.resident.sampler.last_token)
        base = WeightSet(weights["embedding"], self._model.spec.head_matrix(weights), head_size, self._writer.towers)
        self.resident.weight_sets = {BASE_WEIGHTS: base}
        if self._drafter_weights:
            weights = weights | {DRAFTER_WEIGHTS: self._drafter_weights}
        for feature in self.features:
            weights = feature.backbone_weights(limits, weights)
        self.resident.backbone_weights = dict(weights)


def _set_pages(resident: Resident, *arguments: Any) -> None:
    resident.backbone = resident.programs["set_pages"](resident.backbone, *arguments)


def _fork(resident: Resident, *arguments: Any) -> None:
    resident.backbone = resident.programs["fork"](resident.backbone, *arguments)


def _set_options(resident: Resident, *arguments: Any) -> None:
    resident.sampler = resident.programs["set_options"](resident.sampler, *arguments)


def _look_up(resident: Resident, ids: Int[np.ndarray, " ids"], weight_set: int = BASE_WEIGHTS) -> Array:
    return resident.programs["look_up"]({"embedding": resident.weight_sets[weight_set].embedding}, ids)


_HANDLERS: dict[str, Handler] = {
    "set_pages": _set_pages,
    "fork": _fork,
    "set_options": _set_options,
    "look_up": _look_up,
}
