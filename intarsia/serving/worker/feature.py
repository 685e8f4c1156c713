"""The interface through which a feature takes part in the device's programs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from jax import Array
from jaxtyping import Bool, Float, Int

from intarsia.compile_cache.programs import Program
from intarsia.model.cache_layout import KVShape
from intarsia.model.params import Tree
from intarsia.model.sharding import REPLICATED
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.step import Call
from intarsia.serving.worker.state import BackboneState, Resident

Rows = Float[Array, "tokens hidden"]
# A handler gets what the device holds, and then the arguments of a `Call`.
# That of a read returns a function, which waits for the result.
Handler = Callable[..., Any]


class BackboneStep(NamedTuple):
    """What a feature sees of one call of the backbone."""

    state: Any  # This is the feature's own.
    inputs: Any  # These are what its host side has put into `Forward.inputs`, or else zeros.
    tokens: dict[str, Array]  # These are the fields of `token_record`.
    sequences: dict[str, Array]  # These are the fields of `SEQUENCE`.
    last_hidden: Float[Array, "slots hidden"]


@dataclass(frozen=True)
class Layer:
    """The layer that is being entered. The final norm counts as one more, after the last."""

    index: Int[Array, ""]
    candidates: tuple[int, ...]  # The index is one of these, since equal layers share their traced code.


class SamplerStep(NamedTuple):
    """What a feature sees of some entries of the sampler."""

    state: Any  # The sampler cannot change it.
    inputs: Any  # These are what its host side has put into `Draws.inputs`, by entry, or else zeros.
    entries: dict[str, Array]  # These are the fields of `SAMPLER_ENTRY`.


@dataclass(frozen=True)
class DeviceFeature:
    """A feature overrides the methods that it needs. Its repr is a part of the programs' keys in the compile cache.

    An engine's features are fixed at its start, and every step passes through all of them. So a feature must change
    nothing where its inputs are zeros.
    """

    partition: ClassVar[Any] = REPLICATED  # This says how its state is sharded.
    starts_as_zeros: ClassVar[bool] = True  # If False, a CPU gives its state no memory until that is written.

    # These describe it, with shapes that are those of one shard.

    @property
    def name(self) -> str:
        """Returns the key of its state and its inputs. Most features set it as a constant of their class."""
        raise NotImplementedError

    @property
    def singled_out(self) -> frozenset[int]:
        """Returns the layers at which it runs code that no other layer needs."""
        return frozenset()

    def state(self, limits: Limits) -> Any:
        """Returns the shapes of what it keeps between steps."""
        return None

    def state_by_page(self, limits: Limits) -> dict[KVShape, Any]:
        """Returns the shapes of any arrays that it keeps beside the KV cache's. Their second axis is the page."""
        return {}

    def inputs(self, limits: Limits, tokens: int) -> Any:
        """Returns the shape of what a backbone of this bucket takes for it, or None."""
        return None

    def sampler_inputs(self, limits: Limits, entries: int) -> Any:
        """Returns the shape of what a sampler of this bucket takes for it. If None, it takes no part in sampling."""
        return None

    def backbone_weights(self, limits: Limits, weights: Tree) -> Tree:
        """Returns the backbone's weights with any that it adds. They may be arrays or shapes."""
        return weights

    def programs(self, limits: Limits, state: BackboneState) -> Iterable[Program]:
        """Lists its own programs, given the shapes of the state."""
        return ()

    def handlers(self) -> Mapping[str, Handler]:
        """Returns what to do for each `Call` that its host side makes, by the call's `program`."""
        return {}

    def warm_up_calls(self, limits: Limits) -> Iterable[Call]:
        """Lists calls that run its programs and change nothing."""
        return ()

    def updater(self, program: str) -> Handler:
        """Returns the handler for a program that takes the feature's state and a call's arguments, and updates it."""

        def update(resident: Resident, *arguments: Any) -> None:
            state = resident.backbone.features[self.name]
            resident.set_feature_state(self.name, resident.programs[program](state, *arguments))

        return update

    # The backbone traces these, in this order.

    def revise(self, step: BackboneStep) -> BackboneStep:
        """Returns the step with the tokens and sequences that the model and all features are to see."""
        return step

    def prepare_inputs(self, step: BackboneStep) -> Any:
        """Returns what the other methods get as `step.inputs`. Work that all layers share belongs here."""
        return step.inputs

    def adapt_weights(self, step: BackboneStep, weights: Tree) -> Tree:
        return weights

    def begin_step(self, step: BackboneStep) -> Any:
        """Returns its carry: the arrays that it changes on the way through the model."""
        return None

    def embed(self, step: BackboneStep, carry: Any, x: Rows) -> tuple[Any, Rows]:
        """Sees the rows that were looked up or uploaded, and returns the new carry and what enters the model."""
        return carry, x

    def layers_entered(self, step: BackboneStep) -> Bool[Array, " layers+1"] | None:
        """Marks the layers for which this step needs `enter_layer`, which others may skip. None means never."""
        return None

    def enter_layer(self, step: BackboneStep, carry: Any, x: Rows, layer: Layer) -> tuple[Any, Rows]:
        """Sees what a layer is about to get, and returns the new carry and what the layer gets instead."""
        return carry, x

    def see_queries(
        self, step: BackboneStep, carry: Any, q: Array, sinks: Float[Array, " heads"] | None, layer: Int[Array, ""]
    ) -> Any:
        """Sees the queries of a layer that attends, and returns the new carry."""
        return carry

    def leave_model(self, step: BackboneStep, carry: Any, weights: Tree, hidden: Rows, context: Any) -> Any:
        """Sees the final hidden states, and returns the new carry. It may change the caches in the `PagedContext`."""
        return carry

    def end_step(self, step: BackboneStep, carry: Any) -> Any:
        """Returns its new state."""
        return step.state

    # The sampler traces these.

    def leave_head(
        self, step: SamplerStep, logits: Float[Array, "entries vocab"]
    ) -> tuple[Float[Array, "entries vocab"], list[Array]]:
        """Returns what count as the model's own logits, and any arrays by entry for `Sampled.records`."""
        return logits, []

    def changes_logits(self, step: SamplerStep) -> Bool[Array, " entries"]:
        """Marks the entries that need `logits`. If no entry needs any change, the sampler skips them all."""
        return step.entries["is_live"] == 1

    def logits(self, step: SamplerStep, logits: Float[Array, "entries vocab"]) -> Float[Array, "entries vocab"]:
        """Returns the logits to draw from, given those that have had their penalties and biases."""
        return logits
