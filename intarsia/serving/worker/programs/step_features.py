"""Lets the features see and change what enters the model and what passes through its layers."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from intarsia.model.params import Tree
from intarsia.serving.worker.feature import BackboneStep, DeviceFeature, Layer, Rows

Carries = dict[str, Any]  # Each feature has its carry here, under its name.


class StepFeatures:
    def __init__(self, steps: Sequence[tuple[DeviceFeature, BackboneStep]], may_branch: bool) -> None:
        """Finds the layers that some feature enters.

        Without `may_branch`, every layer is entered. On a GPU, a branch would cost more than that work.
        """
        self._steps = steps
        self._entering = []
        entered = []
        for feature, step in steps:
            if (layers := feature.layers_entered(step)) is not None:
                self._entering.append((feature, step))
                entered.append(layers)
        self._turns = None
        if may_branch and entered:
            self._turns = jnp.stack(entered).any(axis=0).astype(jnp.int32)

    def begin(self) -> Carries:
        return {feature.name: feature.begin_step(step) for feature, step in self._steps}

    def embed(self, carries: Carries, x: Rows) -> tuple[Carries, Rows]:
        carries = dict(carries)
        for feature, step in self._steps:
            carries[feature.name], x = feature.embed(step, carries[feature.name], x)
        return carries, x

    def enter_layer(self, carries: Carries, x: Rows, layer: Layer) -> tuple[Carries, Rows]:
        def enter(_turn: int, both: tuple[Carries, Rows]) -> tuple[Carries, Rows]:
            own, x = both
            own = dict(own)
            for feature, step in self._entering:
                own[feature.name], x = feature.enter_layer(step, own[feature.name], x, layer)
            return own, x

        own = {feature.name: carries[feature.name] for feature, _ in self._entering}
        if self._turns is None:
            own, x = enter(0, (own, x))
        else:  # This is a loop of one turn or none, since a conditional would copy what it leaves as it is.
            own, x = lax.fori_loop(0, self._turns[layer.index], enter, (own, x))
        return carries | own, x

    def see_queries(self, carries: Carries, q: Array, sinks: Array | None, layer: Int[Array, ""]) -> Carries:
        return {
            feature.name: feature.see_queries(step, carries[feature.name], q, sinks, layer)
            for feature, step in self._steps
        }

    def leave_model(self, carries: Carries, weights: Tree, hidden: Rows, context: Any) -> Carries:
        return {
            feature.name: feature.leave_model(step, carries[feature.name], weights, hidden, context)
            for feature, step in self._steps
        }

    def end(self, carries: Carries) -> dict[str, Any]:
        """Returns each feature's new state."""
        return {feature.name: feature.end_step(step, carries[feature.name]) for feature, step in self._steps}
