"""Gives layers their context while serving: a ragged batch over the paged KV cache and the recurrent state."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from intarsia.model.cache_layout import CacheLayout, KVShape
from intarsia.model.context import LayerContext, PagedKV, SlotState, State
from intarsia.ops.attention.contract import NO_WINDOW, AttentionCall, RaggedBatch
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.recurrent.contract import RecurrentInputs, StateRoutes
from intarsia.ops.recurrent.kernel import RecurrentKernel
from intarsia.serving.engine.batch.limits import SNAPSHOTS_PER_STEP
from intarsia.serving.worker.feature import Layer
from intarsia.serving.worker.programs.step_features import Carries, StepFeatures
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.state import RecurrentPools


class PagedState(NamedTuple):
    caches: dict[KVShape, Array]
    recurrent: dict[SlotState, RecurrentPools]
    carries: Carries


def seen_by(kv: PagedKV, batch: RaggedBatch) -> RaggedBatch:
    """Returns the batch as this kind of layer attends over it."""
    return replace(batch, last_visible=jnp.minimum(batch.last_visible, batch.positions)) if kv.is_causal else batch


def attention_plans(model: ServedModel, states: Iterable[State | None], batch: RaggedBatch) -> dict[PagedKV, Any]:
    """Makes a plan for each kind of attention layer, once for all layers of that kind."""
    plans = {}
    for kv in states:
        if isinstance(kv, PagedKV) and kv not in plans:
            window = jnp.int32(kv.window or NO_WINDOW)
            plans[kv] = model.attention.plan(seen_by(kv, batch), window, model.head_shape(kv))
    return plans


@dataclass(kw_only=True)
class PagedContext(LayerContext):
    state: PagedState
    kernel: AttentionKernel
    recurrent_kernel: RecurrentKernel
    layout: CacheLayout
    batch: RaggedBatch  # Its page table has a leading axis of KV groups.
    plans: dict[PagedKV, Any]  # The attention kernel has made these.
    routes: StateRoutes
    features: StepFeatures

    def enter_layer(self, x: Array) -> Array:
        assert self.layer
        return self._enter(x, Layer(self.layer.index, self.layer.indices))

    def leave_layers(self, x: Array, count: int) -> Array:
        return self._enter(x, Layer(jnp.int32(count), (count,)))

    def attend(self, q: Array, k: Array, v: Array, sinks: Array | None = None) -> Array:
        assert self.layer
        kv = self.kv
        carries = self.features.see_queries(self.state.carries, q, sinks, self.layer.index)
        batch = replace(
            seen_by(kv, self.batch), page_table=self.batch.page_table[self.layer.pick(self.layout.group_of)]
        )
        window = jnp.int32(kv.window or NO_WINDOW)
        # A layer that shares its cache writes the same keys and values once more, which spares every kernel a mode.
        call = AttentionCall(batch, kv.scale, kv.soft_cap, q, k, v, self._place, window, sinks, self.plans[kv])
        shape = self.layout.shape_of[self.layer.indices[0]]
        out, cache = self.kernel.attend(call, self.state.caches[shape])
        self.state = self.state._replace(caches=self.state.caches | {shape: cache}, carries=carries)
        return out

    def convolve(self, x: Array, filters: Array) -> Array:
        max_writes = min(len(x), len(self.routes.reads) + SNAPSHOTS_PER_STEP)
        pool = self._pools.conv_inputs
        out, pool = self.recurrent_kernel.convolve(x, filters, self.routes, max_writes, self._place, pool)
        self._set_pools(self._pools._replace(conv_inputs=pool))
        return out

    def recur(self, inputs: RecurrentInputs) -> Array:
        assert self._pools.matrices is not None
        out, pool = self.recurrent_kernel.recur(inputs, self.routes, self._place, self._pools.matrices)
        self._set_pools(self._pools._replace(matrices=pool))
        return out

    def _enter(self, x: Array, layer: Layer) -> Array:
        carries, x = self.features.enter_layer(self.state.carries, x, layer)
        self.state = self.state._replace(carries=carries)
        return x

    @property
    def _place(self) -> Int[Array, ""]:
        """Returns the current layer's index on the layer axis of its cache or its pools."""
        assert self.layer
        return self.layer.pick_at_run_time(self.layout.place_of)

    @property
    def _pools(self) -> RecurrentPools:
        return self.state.recurrent[self._slot_state]

    def _set_pools(self, pools: RecurrentPools) -> None:
        self.state = self.state._replace(recurrent=self.state.recurrent | {self._slot_state: pools})

    @property
    def _slot_state(self) -> SlotState:
        assert self.layer and isinstance(self.layer.state, SlotState), "a recurrent block must declare a SlotState"
        return self.layer.state
