"""Counts what an engine holds on each device, from shapes alone."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import jax

from intarsia.compile_cache.targets import GIB
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.worker.buffers import buffer_specs, recurrent_specs
from intarsia.serving.worker.features.encoders import Encoders
from intarsia.serving.worker.features.hidden_states import Taps
from intarsia.serving.worker.features.lora import Lora
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.sizing.temporaries import reserve_for_temporaries

PART_NAMES = {
    "weights": "weights",
    "tower_weights": "encoders' weights",
    "drafter_weights": "drafter's weights",
    "adapters": "adapter slots",
    "kv_cache": "KV cache",
    "state": "recurrent state",
    "snapshots": "snapshots of that state",
    "encoder_cache": "encoder cache",
    "sampler": "penalties and biases",
    "taps": "hidden states to return",
    "other": "other buffers",
    "temporaries": "reserve for temporaries",
}


@dataclass(frozen=True)
class MemoryPlan:
    """The bytes that each part of an engine takes on one device."""

    weights: int
    tower_weights: int
    drafter_weights: int
    adapters: int
    kv_cache: int
    state: int
    snapshots: int
    encoder_cache: int
    sampler: int
    taps: int
    other: int
    temporaries: int

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    @property
    def parts(self) -> dict[str, int]:
        """Returns the sizes by their fields' names, without those that the engine lacks."""
        return {name: size for name, size in asdict(self).items() if size}

    @property
    def working(self) -> int:
        """Returns what the steps work in, which holds neither the model nor any request's past."""
        return self.encoder_cache + self.sampler + self.taps + self.other + self.temporaries

    def table(self, usable: int | None) -> str:
        """Returns a line for each part, their total, and the bytes that are `usable`, if that is known."""
        lines = {PART_NAMES[name]: size for name, size in self.parts.items()} | {"total": self.total}
        if usable:
            lines["usable"] = usable
        return "\n".join(f"  {name:<26}{size / GIB:>8.2f} GiB" for name, size in lines.items())


def plan_memory(model: ServedModel, limits: Limits) -> MemoryPlan:
    buffers = buffer_specs(model, limits)
    backbone = buffers.backbone
    snapshots = limits.state_snapshots * state_bytes(model)
    adapters = backbone.features.get(Lora.name)
    encoded = backbone.features.get(Encoders.name)
    taps = backbone.features[Taps.name]
    named = adapters, backbone.caches, backbone.recurrent, encoded, taps, buffers.sampler
    return MemoryPlan(
        weights=size_in_bytes(model.weight_specs()),
        tower_weights=size_in_bytes([tower.weight_specs() for tower in model.towers]),
        drafter_weights=size_in_bytes(model.drafter_specs()),
        adapters=size_in_bytes(adapters) + limits.adapter_slots * (limits.adapter_room.weight_bytes or 0),
        kv_cache=size_in_bytes(backbone.caches),
        state=size_in_bytes(backbone.recurrent) - snapshots,
        snapshots=snapshots,
        encoder_cache=size_in_bytes(encoded),
        sampler=size_in_bytes(buffers.sampler),
        taps=size_in_bytes(taps),
        other=size_in_bytes(buffers) - size_in_bytes(named),
        temporaries=reserve_for_temporaries(model, limits),
    )


def size_in_bytes(specs: Any) -> int:
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in jax.tree.leaves(specs))


def weight_bytes(model: ServedModel) -> int:
    """Returns what the language model's weights, the drafter's and the towers' take on one device."""
    return size_in_bytes(
        [model.weight_specs(), model.drafter_specs(), [tower.weight_specs() for tower in model.towers]]
    )


def state_bytes(model: ServedModel) -> int:
    """Returns what one request's recurrent state takes on one device."""
    return size_in_bytes(recurrent_specs(model, entries=1))


def page_bytes(model: ServedModel, limits: Limits) -> int:
    """Returns what one page of the KV cache takes on one device."""
    return size_in_bytes(buffer_specs(model, limits).backbone.caches) // limits.pages
