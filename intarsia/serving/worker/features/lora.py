"""Applies each token's adapter.

What an adapter does inside the layers is in a slot beside the weights. Its embedding, head and towers are merged on
the host, and become a weight set, which the same programs get in place of the base model's.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Spec
from jaxtyping import Int

from intarsia.compile_cache.programs import Program
from intarsia.model.adapters.replaced import Leaves
from intarsia.model.adapters.slots import SlotWeights, slot_specs, with_adapters
from intarsia.model.params import Tree
from intarsia.model.sharding import REPLICATED, SHARDED
from intarsia.ops.tokenwise.lora import TableBatch
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.step import BASE_WEIGHTS
from intarsia.serving.engine.features.lora import NAME
from intarsia.serving.worker.feature import BackboneStep, DeviceFeature, Handler
from intarsia.serving.worker.programs.records import ints
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.state import BackboneState, Resident, WeightSet, placed_like

_EMBEDDINGS = "adapter_embeddings"  # The backbone's weights have a list of them under this key, by adapter slot.


class AdapterWeights(NamedTuple):
    slot: SlotWeights
    embedding: Leaves
    head: Leaves
    head_size: int  # The adapter may generate this many tokens.
    towers: dict[str, Leaves]  # These are the towers that it changes, by name.


@dataclass(frozen=True)
class Lora(DeviceFeature):
    name = NAME
    partition = SHARDED
    model: ServedModel = field(repr=False)

    def state(self, limits: Limits) -> SlotWeights:
        one = adapter_specs(self.model, limits)
        return jax.tree.map(lambda spec: Spec((limits.adapter_slots, *spec.shape), spec.dtype), one)

    def inputs(self, limits: Limits, tokens: int) -> Spec:
        return ints(tokens)

    def backbone_weights(self, limits: Limits, weights: Tree) -> Tree:
        if not limits.has_adapter_embeddings:
            return weights
        return weights | {_EMBEDDINGS: [weights["embedding"]] * limits.adapter_slots}

    def programs(self, limits: Limits, state: BackboneState) -> Iterator[Program]:
        yield Program(
            "set_adapter",
            set_adapter,
            static=(),
            arguments=(self.state(limits), ints(), adapter_specs(self.model, limits)),
            donated=(0,),
            inputs=(SHARDED, REPLICATED, SHARDED),
            outputs=SHARDED,
        )

    def handlers(self) -> dict[str, Handler]:
        return {"set_adapter": self._load}

    def adapt_weights(self, step: BackboneStep, weights: Tree) -> Tree:
        slot_of_token = step.inputs - 1
        may_loop = not self.model.on_gpu
        of_model = {name: weights[name] for name in self.model.weight_specs()}
        weights = weights | with_adapters(self.model.spec, of_model, step.state, slot_of_token, may_loop=may_loop)
        embeddings = weights.get(_EMBEDDINGS, [])
        return weights | {"embedding": TableBatch(weights["embedding"], embeddings, slot_of_token, may_loop)}

    def _load(self, resident: Resident, adapter_slot: int, adapter: AdapterWeights) -> None:
        self.updater("set_adapter")(resident, np.int32(adapter_slot), adapter.slot)
        base = resident.weight_sets[BASE_WEIGHTS]
        _set_weight_set(resident, adapter_slot, base)  # This frees the last adapter's memory first.
        towers = dict(base.towers)
        for name, leaves in adapter.towers.items():
            towers[name] = _with_leaves(towers[name], leaves)
        embedding = _with_leaves(base.embedding, adapter.embedding)
        head = _with_leaves(base.head, adapter.head)
        head_size = placed_like(np.array(adapter.head_size, np.int32), resident.sampler.last_token)
        _set_weight_set(resident, adapter_slot, WeightSet(embedding, head, head_size, towers))


def adapter_specs(model: ServedModel, limits: Limits) -> SlotWeights:
    room = limits.adapter_room
    return slot_specs(
        model.spec, model.shards, limits.adapter_rank, room.expert_rank, limits.activation_dtype, room.norms
    )


def set_adapter(slots: SlotWeights, adapter_slot: Int[Array, ""], weights: SlotWeights) -> SlotWeights:
    return jax.tree.map(lambda all_slots, new: all_slots.at[adapter_slot].set(new), slots, weights)


def _set_weight_set(resident: Resident, adapter_slot: int, weights: WeightSet) -> None:
    resident.weight_sets[adapter_slot] = weights
    if _EMBEDDINGS in resident.backbone_weights:
        resident.backbone_weights[_EMBEDDINGS][adapter_slot] = weights.embedding


def _with_leaves(tree: Tree, replacements: Leaves) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    for index, array in replacements.items():
        leaves[index] = placed_like(array, leaves[index])
    return jax.tree.unflatten(structure, leaves)
