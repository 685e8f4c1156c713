"""Keeps the table of steering rows, and applies them at the layers and tokens that a step names."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax import ShapeDtypeStruct as Spec
from jaxtyping import Bool, Float, Int

from intarsia.compile_cache.programs import Program
from intarsia.ops.tokenwise.xla import Tokenwise
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.step import Call
from intarsia.serving.engine.features.steering import NAME, ROWS_PER_UPLOAD
from intarsia.serving.engine.request.steering import Factors
from intarsia.serving.worker.feature import BackboneStep, DeviceFeature, Handler, Layer, Rows
from intarsia.serving.worker.programs.records import ints
from intarsia.serving.worker.state import BackboneState


class Table(NamedTuple):
    rows: Float[Array, "rows hidden"]
    factors: Float[Array, "rows 4"]


@dataclass(frozen=True)
class Steering(DeviceFeature):
    name = NAME
    starts_as_zeros = False
    turns: int  # A layer has this many lanes.
    may_branch: bool  # If False, every layer takes all its turns.
    tokenwise: Tokenwise

    def state(self, limits: Limits) -> Table:
        return _table_spec(limits, limits.steering_rows)

    def inputs(self, limits: Limits, tokens: int) -> Spec:
        return ints(limits.steering_lanes, tokens)

    def programs(self, limits: Limits, state: BackboneState) -> Iterator[Program]:
        arguments = self.state(limits), ints(ROWS_PER_UPLOAD), *_table_spec(limits, ROWS_PER_UPLOAD)
        yield Program("set_steering", set_steering, (), arguments, donated=(0,))

    def handlers(self) -> dict[str, Handler]:
        return {"set_steering": self.updater("set_steering")}

    def warm_up_calls(self, limits: Limits) -> Iterator[Call]:
        block = (np.zeros(spec.shape, spec.dtype) for spec in _table_spec(limits, ROWS_PER_UPLOAD))
        yield Call("set_steering", (np.zeros(ROWS_PER_UPLOAD, np.int32), *block))

    def prepare_inputs(self, step: BackboneStep) -> Int[Array, "layers+1 turns tokens"]:
        return step.inputs.reshape(-1, self.turns, step.inputs.shape[1])

    def layers_entered(self, step: BackboneStep) -> Bool[Array, " layers+1"]:
        return step.inputs.any(axis=(1, 2))

    def enter_layer(self, step: BackboneStep, carry: Any, x: Rows, layer: Layer) -> tuple[Any, Rows]:
        places = step.inputs[layer.index]

        def take_turn(turn: Int[Array, ""], x: Rows) -> Rows:
            return self._steered(x, step.state, places[turn])

        if not self.may_branch:
            return carry, lax.fori_loop(0, self.turns, take_turn, x, unroll=True)
        used_turns = (places.any(axis=1) * jnp.arange(1, self.turns + 1)).max()
        return carry, lax.fori_loop(0, used_turns, take_turn, x)

    def _steered(self, x: Rows, table: Table, places: Int[Array, " tokens"]) -> Rows:
        """Applies each token's row. A place is 0 for none, or else an index into the table plus 1."""
        index = jnp.maximum(places - 1, 0)
        rows = table.rows[index].astype(jnp.float32)
        factors: Any = Factors(*table.factors[index].T[:, :, None])
        state = x.astype(jnp.float32)
        norm = jnp.sqrt(self.tokenwise.total(state * state))
        product = self.tokenwise.total(state * rows)
        amount = factors.added + factors.by_norm * norm + factors.by_product * product
        steered = factors.kept * state + amount * rows
        return jnp.where(places[:, None] > 0, steered.astype(x.dtype), x)


def set_steering(
    table: Table, places: Int[Array, " some"], rows: Float[Array, "some hidden"], factors: Float[Array, "some 4"]
) -> Table:
    return Table(table.rows.at[places].set(rows), table.factors.at[places].set(factors))


def _table_spec(limits: Limits, count: int) -> Any:
    rows: Any = Spec((count, limits.hidden_size), limits.activation_dtype)
    factors: Any = Spec((count, len(Factors._fields)), np.float32)
    return Table(rows, factors)
