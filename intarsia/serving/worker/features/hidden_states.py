"""Keeps the inputs of the layers that a step taps, each in a lane of one buffer, and reads tokens from there."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from jax import Array, lax
from jax import ShapeDtypeStruct as Spec
from jaxtyping import Bool, Float, Int

from intarsia.compile_cache.programs import Program
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.features.hidden_states import NAME
from intarsia.serving.worker.feature import BackboneStep, DeviceFeature, Handler, Layer, Rows
from intarsia.serving.worker.programs.records import ints
from intarsia.serving.worker.state import BackboneState, Resident

Lanes = Float[Array, "lanes budget hidden"]
_READS_PER_CALL = 64


@dataclass(frozen=True)
class Taps(DeviceFeature):
    """The inputs give each layer's lane. Where a layer is entered and not tapped, it writes to lane 0."""

    name = NAME
    starts_as_zeros = False

    def state(self, limits: Limits) -> Spec:
        return Spec((1 + limits.tapped_layers, limits.token_budget, limits.hidden_size), limits.activation_dtype)

    def inputs(self, limits: Limits, tokens: int) -> Spec:
        return ints(limits.layers + 1)

    def programs(self, limits: Limits, state: BackboneState) -> Iterator[Program]:
        yield Program("read_taps", read_taps, (), (self.state(limits), ints(_READS_PER_CALL, 2)))

    def handlers(self) -> dict[str, Handler]:
        return {"read_taps": _start_reading}

    def begin_step(self, step: BackboneStep) -> Lanes:
        return step.state

    def layers_entered(self, step: BackboneStep) -> Bool[Array, " layers+1"]:
        return step.inputs > 0

    def enter_layer(self, step: BackboneStep, carry: Lanes, x: Rows, layer: Layer) -> tuple[Lanes, Rows]:
        return lax.dynamic_update_slice(carry, x[None], (step.inputs[layer.index], 0, 0)), x

    def end_step(self, step: BackboneStep, carry: Lanes) -> Lanes:
        return carry


def read_taps(lanes: Lanes, reads: Int[Array, "reads 2"]) -> Float[Array, "reads hidden"]:
    return lanes[reads[:, 0], reads[:, 1]]


def _start_reading(resident: Resident, reads: Int[np.ndarray, "reads 2"]) -> Callable[[], np.ndarray]:
    """Launches the reads, each of which has a lane and a token."""
    padded = np.pad(reads, [(0, -len(reads) % _READS_PER_CALL), (0, 0)])
    lanes = resident.backbone.features[NAME]
    blocks = [resident.programs["read_taps"](lanes, block) for block in padded.reshape(-1, _READS_PER_CALL, 2)]
    return lambda: np.concatenate(blocks)
