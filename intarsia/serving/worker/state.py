"""What stays on the device from one step to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct
from jax import Array
from jax.stages import Compiled
from jaxtyping import Float, Int

from intarsia.model.cache_layout import KVShape
from intarsia.model.context import SlotState
from intarsia.model.params import Tree


class RecurrentPools(NamedTuple):
    conv_inputs: Float[Array, "layers entries width-1 channels"]
    matrices: Float[Array, "layers entries heads key_dim value_dim"] | None


@struct.dataclass
class BackboneState:
    caches: dict[KVShape, Array]
    recurrent: dict[SlotState, RecurrentPools]
    page_table: Int[Array, "kv_groups slots max_pages"]
    # This has one size for every bucket, so that samplers need not be compiled for each.
    hidden: Float[Array, "budget hidden"]
    ids: Int[Array, " budget"]  # The last step was fed these.
    last_hidden: Float[Array, "slots hidden"]
    features: dict[str, Any]  # Each device feature has its state here, under its name.


@struct.dataclass
class SamplerState:
    """Each slot's last token, and what `set_options` sent for it."""

    last_token: Int[Array, " slots"]
    last_depth: Int[Array, " slots"]  # This many draft tokens were right before it in its step.
    history: Int[Array, "slots vocab"]
    bias: Float[Array, "slots vocab"]
    listed_ids: Int[Array, "slots listed"]


class WeightSet(NamedTuple):
    """The weights outside the layers. An adapter may have its own."""

    embedding: Tree
    head: Tree
    head_size: Array | None  # The head may generate this many tokens. It is None in an engine without adapters.
    towers: Mapping[str, Tree]


@dataclass
class Resident:
    """All that a device holds. A program gets its state donated, so its result must be put back here."""

    programs: Mapping[str, Compiled]
    backbone: BackboneState
    sampler: SamplerState
    backbone_weights: Tree
    weight_sets: dict[int, WeightSet]
    latest_drafts: Int[Array, "slots drafts"] | None = None

    def set_feature_state(self, name: str, state: Any) -> None:
        self.backbone = replace(self.backbone, features=self.backbone.features | {name: state})


def placed_like(array: np.ndarray, like: Array) -> Array:
    """Puts an array on the devices, sharded as another is. Each host places its own shards."""
    return jax.make_array_from_callback(array.shape, like.sharding, lambda index: array[index or ...])
