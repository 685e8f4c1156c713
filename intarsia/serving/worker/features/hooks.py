"""Runs the users' hooks at a layer, before a latent step or on the logits. Each hook is a feature of its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax import ShapeDtypeStruct as Spec
from jaxtyping import Bool, Float, Int

from intarsia.compile_cache.programs import Program
from intarsia.ops.sampling import ABSENT_LOGIT
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.step import LOOKED_UP, Call
from intarsia.serving.engine.features.hooks import HOOK_INPUT, feature_name
from intarsia.serving.types.hook import AT_LATENT, AT_LOGITS
from intarsia.serving.worker.feature import BackboneStep, DeviceFeature, Handler, Layer, Rows, SamplerStep
from intarsia.serving.worker.programs.records import ints, unpack, words_of, zeros
from intarsia.serving.worker.state import BackboneState, Resident
from intarsia.serving.worker.traced_hook import Leaves, Positions, TracedHook

_READS_PER_CALL = 16
# A GPU runs a hook with no loop and fewer weights than this in every step, since a branch would cost more.
_LEAST_BYTES_TO_BRANCH = 2**24


class HookState(NamedTuple):
    weights: Leaves
    args: Leaves  # Each has an entry for each slot, and a spare.
    records: Leaves  # Each has an entry for each token of the last step.


@dataclass(frozen=True)
class _Hooked(DeviceFeature):
    """The inputs have a `HOOK_INPUT` for each token or entry."""

    hook: TracedHook
    on_gpu: bool

    @property
    def name(self) -> str:
        return feature_name(self.hook.name)

    def state(self, limits: Limits) -> HookState:
        return HookState(self.hook.weight_specs, _stacked(self.hook.arg_specs, limits.slots + 1), [])

    def programs(self, limits: Limits, state: BackboneState) -> Iterator[Program]:
        own = self.state(limits)
        if own.weights:
            yield Program(f"set_weights_{self.name}", set_weights, (), (own, own.weights), donated=(0,))
        if own.args:
            yield Program(f"set_args_{self.name}", set_args, (), (own, ints(), self.hook.arg_specs), donated=(0,))

    def handlers(self) -> dict[str, Handler]:
        return {program: self.updater(program) for program in (f"set_weights_{self.name}", f"set_args_{self.name}")}

    def warm_up_calls(self, limits: Limits) -> Iterator[Call]:
        if args := [np.zeros(spec.shape, spec.dtype) for spec in self.hook.arg_specs]:
            yield Call(f"set_args_{self.name}", (np.int32(limits.slots), args))

    def _apply(
        self, state: HookState, inputs: dict[str, Array], slots: Array, x: Float[Array, "positions width"]
    ) -> tuple[Float[Array, "positions width"], Leaves]:
        is_on = inputs["is_on"] == 1
        # The other positions repeat one that has the hook on, since a loop in it might never end on what they hold.
        sources = jnp.where(is_on, jnp.arange(len(x)), is_on.argmax())
        args = [by_slot[slots[sources]] for by_slot in state.args]
        positions = Positions(args, inputs["position"][sources], inputs["id"][sources], inputs["seed"][sources])
        changed, records = self.hook(state.weights, x[sources], positions)
        return jnp.where(is_on[:, None], changed, x), jax.tree.leaves(records)


@dataclass(frozen=True)
class _InBackbone(_Hooked):
    def state(self, limits: Limits) -> HookState:
        return super().state(limits)._replace(records=_stacked(self.hook.record_specs, limits.token_budget))

    def inputs(self, limits: Limits, tokens: int) -> Spec:
        return words_of(tokens, HOOK_INPUT)

    def programs(self, limits: Limits, state: BackboneState) -> Iterator[Program]:
        yield from super().programs(limits, state)
        if records := self.state(limits).records:
            yield Program(f"read_{self.name}", read_records, (), (records, ints(_READS_PER_CALL)))

    def handlers(self) -> dict[str, Handler]:
        return super().handlers() | {f"read_{self.name}": self._start_reading}

    def prepare_inputs(self, step: BackboneStep) -> dict[str, Array]:
        # The host may not have seen a token that was just drawn.
        ids = jnp.where(step.tokens["source"] == LOOKED_UP, step.tokens["id"], -1)
        inputs = unpack(step.inputs, HOOK_INPUT)
        # Nor may it know that a draft before the token was wrong.
        return inputs | {"id": ids, "position": jnp.minimum(inputs["position"], step.tokens["last_visible"])}

    def begin_step(self, step: BackboneStep) -> Leaves:
        return step.state.records

    def end_step(self, step: BackboneStep, carry: Leaves) -> HookState:
        return step.state._replace(records=carry)

    def _run(self, step: BackboneStep, records: Leaves, x: Rows, is_due: Array | None) -> tuple[Leaves, Rows]:
        """Runs the hook if some token wants it. `is_due` is None where this code is reached only once a step."""

        def run(_turn: Any, both: tuple[Leaves, Rows]) -> tuple[Leaves, Rows]:
            buffers, x = both
            x, new = self._apply(step.state, step.inputs, step.tokens["slot"], x)
            return [lax.dynamic_update_slice_in_dim(*pair, 0, 0) for pair in zip(buffers, new, strict=True)], x

        weight_bytes = sum(spec.size * spec.dtype.itemsize for spec in self.hook.weight_specs)
        is_cheap = weight_bytes < _LEAST_BYTES_TO_BRANCH and not self.hook.has_loop
        if is_due is None and self.on_gpu and is_cheap:
            return run(0, (records, x))
        is_needed = step.inputs["is_on"].any() & (True if is_due is None else is_due)
        return lax.fori_loop(0, is_needed.astype(jnp.int32), run, (records, x))

    def _start_reading(self, resident: Resident, tokens: Int[np.ndarray, " reads"]) -> Callable[[], Leaves]:
        padded = np.pad(tokens, (0, -len(tokens) % _READS_PER_CALL)).reshape(-1, _READS_PER_CALL)
        read = partial(resident.programs[f"read_{self.name}"], resident.backbone.features[self.name].records)
        blocks = [read(block) for block in padded]
        return lambda: [np.concatenate(of_leaf) for of_leaf in zip(*blocks, strict=True)]


@dataclass(frozen=True)
class LayerHook(_InBackbone):
    layers: int

    @property
    def singled_out(self) -> frozenset[int]:
        return frozenset([int(self.hook.at)])

    def layers_entered(self, step: BackboneStep) -> Bool[Array, " layers+1"]:
        return (jnp.arange(self.layers + 1) == self.hook.at) & step.inputs["is_on"].any()

    def enter_layer(self, step: BackboneStep, carry: Leaves, x: Rows, layer: Layer) -> tuple[Leaves, Rows]:
        if self.hook.at not in layer.candidates:
            return carry, x
        return self._run(step, carry, x, layer.index == self.hook.at if len(layer.candidates) > 1 else None)


@dataclass(frozen=True)
class LatentHook(_InBackbone):
    def embed(self, step: BackboneStep, carry: Leaves, x: Rows) -> tuple[Leaves, Rows]:
        return self._run(step, carry, x, is_due=None)


@dataclass(frozen=True)
class LogitsHook(_Hooked):
    def sampler_inputs(self, limits: Limits, entries: int) -> Spec:
        return words_of(entries, HOOK_INPUT)

    def changes_logits(self, step: SamplerStep) -> Bool[Array, " entries"]:
        return jnp.zeros(len(step.inputs), bool)

    def leave_head(
        self, step: SamplerStep, logits: Float[Array, "entries vocab"]
    ) -> tuple[Float[Array, "entries vocab"], Leaves]:
        inputs = unpack(step.inputs, HOOK_INPUT)

        def run(_turn: Any, both: tuple[Array, Leaves]) -> tuple[Array, Leaves]:
            given, _ = both
            changed, records = self._apply(step.state, inputs, step.entries["slot"], given)
            return jnp.where(inputs["is_on"][:, None] == 1, _as_the_sampler_takes(changed, given), given), records

        no_records = zeros(_stacked(self.hook.record_specs, len(logits)))
        return lax.fori_loop(0, inputs["is_on"].any().astype(jnp.int32), run, (logits, no_records))


def hook_feature(hook: TracedHook, on_gpu: bool, layers: int) -> DeviceFeature:
    if hook.at == AT_LOGITS:
        return LogitsHook(hook, on_gpu)
    if hook.at == AT_LATENT:
        return LatentHook(hook, on_gpu)
    return LayerHook(hook, on_gpu, layers)


def set_weights(state: HookState, weights: Leaves) -> HookState:
    return state._replace(weights=weights)


def set_args(state: HookState, slot: Int[Array, ""], args: Leaves) -> HookState:
    return state._replace(args=[by_slot.at[slot].set(own) for by_slot, own in zip(state.args, args, strict=True)])


def read_records(records: Leaves, tokens: Int[Array, " reads"]) -> Leaves:
    return [by_token[tokens] for by_token in records]


def _as_the_sampler_takes(
    changed: Float[Array, "entries vocab"], given: Float[Array, "entries vocab"]
) -> Float[Array, "entries vocab"]:
    """Makes a ruled-out token's logit finite, and keeps absent tokens absent. With no token left, it gives NaN."""
    is_out = (changed <= ABSENT_LOGIT) | (given == ABSENT_LOGIT)
    return jnp.where(is_out.all(axis=1, keepdims=True), jnp.nan, jnp.where(is_out, ABSENT_LOGIT, changed))


def _stacked(specs: Leaves, count: int) -> Leaves:
    return [Spec((count, *spec.shape), spec.dtype) for spec in specs]
