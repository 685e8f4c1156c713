"""What LoRA adapters add to a projection, in a step whose tokens use different adapters."""

from dataclasses import replace
from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from intarsia.ops.matmul.linear import Stacked, linear


@struct.dataclass
class LoraBatch(Stacked):
    """The factors of one projection, for every adapter slot."""

    a: Float[Array, "slots layers rank in"]
    b: Float[Array, "slots layers rank out"]
    slot_of_token: Int[Array, " tokens"]  # -1 for the base model
    # False on a GPU, where the host would have to read the length of each loop and so wait for the device.
    may_loop: bool = struct.field(pytree_node=False)
    layer: Int[Array, ""] | None = None

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        return replace(self, layer=layer)

    def add(self, x: Float[Array, "tokens in"], y: Float[Array, "tokens out"]) -> Float[Array, "tokens out"]:
        return self._add_each_used(x, y) if self.may_loop else self._add_all_slots(x, y)

    def _add_each_used(self, x: Array, y: Array) -> Array:
        """One pass for each adapter that the step uses, and none if it uses none."""
        slots = len(self.a)
        is_used = (self.slot_of_token == jnp.arange(slots)[:, None]).any(1)
        used = jnp.flatnonzero(is_used, size=slots)

        def add_one(turn: Array, y: Array) -> Array:
            slot = used[turn]
            change = linear(linear(x, self.a[slot, self.layer]), self.b[slot, self.layer].T)
            return jnp.where((self.slot_of_token == slot)[:, None], y + change, y)

        return lax.fori_loop(0, is_used.sum(), add_one, y)

    def _add_all_slots(self, x: Array, y: Array) -> Array:
        """The slots side by side are one adapter of a higher rank, of which each token keeps its own slot's share."""
        slots, _, rank, _ = self.a.shape
        a = self.a[:, self.layer].reshape(slots * rank, -1)
        b = self.b[:, self.layer].reshape(slots * rank, -1)
        is_own = self.slot_of_token[:, None] == jnp.arange(slots * rank) // rank
        return y + linear(jnp.where(is_own, linear(x, a), 0), b.T)
