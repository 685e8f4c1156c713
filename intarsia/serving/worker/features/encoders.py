"""Runs the towers, keeps their rows in a table, and feeds them from there, so that they never visit the host."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Spec
from jaxtyping import Bool, Float, Int

from intarsia.compile_cache.programs import Program
from intarsia.model.params import Tree
from intarsia.model.towers.bucket import Bucket
from intarsia.model.towers.tower import Encoded, Tower, batched
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.step import BASE_WEIGHTS, Call
from intarsia.serving.engine.features.encoders.cache import READ_ROWS
from intarsia.serving.engine.features.encoders.on_device import NAME
from intarsia.serving.worker.feature import BackboneStep, DeviceFeature, Handler, Layer, Rows
from intarsia.serving.worker.programs.records import ints
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.state import BackboneState, Resident

Table = Float[Array, "encoder_rows hidden+added_width"]


@dataclass(frozen=True)
class Encoders(DeviceFeature):
    """A token whose `source` is 0 or more is fed that row of the table.

    A row may be wider than the model, as Qwen3-VL's are. The rest of it is added at the layers from the second on.
    The inputs have that rest for the rows that were uploaded.
    """

    name = NAME
    starts_as_zeros = False
    model: ServedModel = field(repr=False)

    def state(self, limits: Limits) -> Spec | None:
        if not limits.encoder_rows:
            return None
        return Spec((limits.encoder_rows, limits.hidden_size + limits.added_width), limits.activation_dtype)

    def inputs(self, limits: Limits, tokens: int) -> Spec | None:
        if not limits.added_width:
            return None
        return Spec((tokens, limits.added_width), limits.activation_dtype)

    def programs(self, limits: Limits, state: BackboneState) -> Iterator[Program]:
        if self.model.towers:
            yield Program("read_encoded", read_encoded, (), (self.state(limits), ints(READ_ROWS)))
        for tower in self.model.towers:
            weights = tower.weight_specs()
            for bucket, inputs in tower.buckets.items():
                for size in bucket.batch_sizes:
                    yield Program(
                        bucket.program_name(size),
                        encode,
                        static=(tower,),
                        arguments=(weights, self.state(limits), ints(size, bucket.rows), batched(inputs, size)),
                        donated=(1,),
                        uses_cublas=True,
                    )

    def handlers(self) -> dict[str, Handler]:
        return {"encode": _run_tower, "read_encoded": _read_table}

    def warm_up_calls(self, limits: Limits) -> Iterator[Call]:
        """Yields a call of each tower's programs, the largest first. Their rows are dropped."""
        calls = [
            (bucket, size, specs)
            for tower in self.model.towers
            for bucket, specs in tower.buckets.items()
            for size in bucket.batch_sizes
        ]
        for bucket, size, specs in sorted(calls, key=lambda call: call[0].rows * call[1], reverse=True):
            # An input's length is then 1, so attention has little to do.
            inputs = tuple(np.ones(spec.shape, spec.dtype) for spec in batched(specs, size))
            nowhere = np.full((size, bucket.rows), limits.encoder_rows, np.int32)
            yield Call("encode", (bucket, inputs, nowhere, BASE_WEIGHTS))
        if self.model.towers:
            yield Call("read_encoded", (np.zeros(READ_ROWS, np.int32),))

    def prepare_inputs(self, step: BackboneStep) -> Float[Array, "added_layers tokens hidden"] | None:
        if step.inputs is None:
            return None
        spec = self.model.spec
        rows = step.inputs
        if step.state is not None:
            source = step.tokens["source"]
            rows = jnp.where(source[:, None] >= 0, step.state[source, spec.hidden_size :], rows)
        return rows.reshape(len(rows), -1, spec.hidden_size).swapaxes(0, 1)

    def embed(self, step: BackboneStep, carry: None, x: Rows) -> tuple[None, Rows]:
        if step.state is None:
            return carry, x
        source = step.tokens["source"]
        return carry, jnp.where(source[:, None] >= 0, step.state[source, : x.shape[1]], x)

    def layers_entered(self, step: BackboneStep) -> Bool[Array, " layers+1"] | None:
        if step.inputs is None:
            return None
        layers = jnp.arange(len(self.model.spec.layers.layers) + 1)
        return (layers >= 1) & (layers <= len(step.inputs))

    def enter_layer(self, step: BackboneStep, carry: Any, x: Rows, layer: Layer) -> tuple[Any, Rows]:
        gets_rows = (layer.index >= 1) & (layer.index <= len(step.inputs))
        return carry, jnp.where(gets_rows, x + step.inputs[layer.index - 1], x)


def encode(
    tower: Tower, weights: Tree, table: Table, destinations: Int[Array, "batch rows"], inputs: tuple[Array, ...]
) -> tuple[Table, Encoded]:
    """Runs a tower, and writes its rows into the table. Destinations past the table's end are dropped."""
    rows, scores = tower(weights, *inputs)
    rows = rows.astype(table.dtype)
    # Where the vision tower's rows are wider, any other tower's add nothing at the layers.
    widened = jnp.pad(rows, [(0, 0), (0, 0), (0, table.shape[1] - rows.shape[2])])
    return table.at[destinations].set(widened, mode="drop"), Encoded(rows, scores)


def read_encoded(table: Table, places: Int[Array, " rows"]) -> Encoded:
    """Reads rows back for a caller, as a batch of one."""
    return Encoded(table[places][None], None)


def _read_table(resident: Resident, places: Int[np.ndarray, " rows"]) -> Encoded:
    return resident.programs["read_encoded"](resident.backbone.features[NAME], places)


def _run_tower(
    resident: Resident,
    bucket: Bucket,
    inputs: tuple[np.ndarray, ...],
    destinations: Int[np.ndarray, "batch rows"],
    weight_set: int,
) -> Encoded:
    program = resident.programs[bucket.program_name(len(destinations))]
    weights = resident.weight_sets[weight_set].towers[bucket.tower]
    table, encoded = program(weights, resident.backbone.features[NAME], destinations, inputs)
    resident.set_feature_state(NAME, table)
    return encoded
