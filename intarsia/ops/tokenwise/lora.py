"""Applies adapters to a projection, experts, a norm or an embedding, in a step whose tokens use different adapters."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from intarsia.ops.dtypes import precision_for
from intarsia.ops.experts.contract import Pairs, Tiles
from intarsia.ops.integers import ceil_div
from intarsia.ops.matmul.linear import CustomMatrix, Matrix, Stacked, linear, take_rows


@struct.dataclass
class LoraBatch(Stacked):
    """The factors of one projection, for every adapter slot."""

    a: Float[Array, "slots layers rank in"]
    b: Float[Array, "slots layers rank out"]
    gains: Float[Array, "slots layers out"]  # DoRA multiplies the sum by 1 plus these.
    slot_of_token: Int[Array, " tokens"]  # This is -1 for the base model.
    # This is False on a GPU, where the host would have to read the length of each loop and so wait for the device.
    may_loop: bool = struct.field(pytree_node=False)
    layer: Int[Array, ""] | None = None

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        return replace(self, layer=layer)

    def add(self, x: Float[Array, "tokens in"], y: Float[Array, "tokens out"]) -> Float[Array, "tokens out"]:
        return self._add_each_used(x, y) if self.may_loop else self._add_all_slots(x, y)

    def _add_each_used(self, x: Array, y: Array) -> Array:
        """Makes one pass for each adapter that the step uses, and none if it uses none."""
        slots = len(self.a)
        is_used = (self.slot_of_token == jnp.arange(slots)[:, None]).any(1)
        used = jnp.flatnonzero(is_used, size=slots)

        def add_one(turn: Array, y: Array) -> Array:
            slot = used[turn]
            change = linear(linear(x, self.a[slot, self.layer]), self.b[slot, self.layer].T)
            return jnp.where(
                (self.slot_of_token == slot)[:, None], _gained(y + change, self.gains[slot, self.layer]), y
            )

        return lax.fori_loop(0, is_used.sum(), add_one, y)

    def _add_all_slots(self, x: Array, y: Array) -> Array:
        """Treats the slots side by side as one adapter of a higher rank. Each token keeps its own slot's share."""
        slots, _, rank, _ = self.a.shape
        a = self.a[:, self.layer].reshape(slots * rank, -1)
        b = self.b[:, self.layer].reshape(slots * rank, -1)
        is_own = self.slot_of_token[:, None] == jnp.arange(slots * rank) // rank
        y += linear(jnp.where(is_own, linear(x, a), 0), b.T)
        return _gained(y, _by_token(self.gains[:, self.layer], self.slot_of_token))


@struct.dataclass
class ExpertLoraBatch:
    """The factors of one projection in every expert of every layer, for every adapter slot."""

    a: Float[Array, "slots matrices rank in"]
    b: Float[Array, "slots matrices rank out"]
    gains: Float[Array, "slots matrices out"]
    slot_of_token: Int[Array, " tokens"]
    may_branch: bool = struct.field(pytree_node=False)  # This is as `LoraBatch.may_loop`.

    def add(
        self, x: Float[Array, "pairs in"], y: Float[Array, "pairs out"], first: Int[Array, ""], pairs: Pairs
    ) -> Float[Array, "pairs out"]:
        """Adds each pair's LoRA. The layer's experts have the matrices from `first` on."""
        adapted = partial(self._add_by_tiles, x, first=first, pairs=pairs)
        if not self.may_branch:
            return adapted(y)
        return lax.cond((self.slot_of_token >= 0).any(), adapted, lambda y: y, y)

    def by_pair(self, first: Int[Array, ""], pairs: Pairs) -> LoraBatch:
        """Returns a batch whose tokens are the pairs, and in which each matrix of each slot is a slot of its own."""
        slots, matrices, _ = self.gains.shape
        slot = self._slot_of_pair(pairs)
        own = jnp.where(slot >= 0, slot * matrices + first + pairs.expert, -1)
        a, b, gains = (one.reshape(slots * matrices, 1, *one.shape[2:]) for one in (self.a, self.b, self.gains))
        return LoraBatch(a, b, gains, own, self.may_branch, layer=jnp.int32(0))

    def _add_by_tiles(self, x: Array, y: Array, first: Array, pairs: Pairs) -> Array:
        """Multiplies each tile of one expert's pairs by that expert's factors in all slots, in one batched matmul.

        Each pair keeps its own slot's share. A tile is as large as the mean group, so there are at most two an expert.
        """
        size = ceil_div(len(x), len(pairs.group_sizes))
        tiles = Tiles.of(pairs.group_sizes, len(x), size)
        pair_in_tile = jnp.minimum(tiles.start[:, None] + jnp.arange(size), len(x) - 1)
        slot = self._slot_of_pair(pairs)
        is_own = slot[pair_in_tile][:, :, None] == jnp.arange(len(self.a))

        def of_tiles(factors: Float[Array, "slots matrices rank size"]) -> Float[Array, "slots tiles rank size"]:
            # XLA may transpose all the factors to gather along any axis but the first.
            slots, matrices, rank, width = factors.shape
            return factors.reshape(-1, rank, width)[jnp.arange(slots)[:, None] * matrices + first + tiles.expert]

        multiply = partial(jnp.einsum, precision=precision_for(x.dtype), preferred_element_type=jnp.float32)
        inner = multiply("tpi,stri->tpsr", x[pair_in_tile], of_tiles(self.a))
        inner = jnp.where(is_own[..., None], inner, 0).astype(x.dtype)
        change = multiply("tpsr,stro->tpo", inner, of_tiles(self.b))

        # A group's last tile is padded, which moves the pairs of all later groups back.
        padding = -pairs.group_sizes % size
        place = jnp.arange(len(x)) + (jnp.cumsum(padding) - padding)[pairs.expert]
        adapted = _gained(y + change.reshape(-1, y.shape[1])[place], self.gains[slot, first + pairs.expert])
        return jnp.where(slot[:, None] >= 0, adapted, y)

    def _slot_of_pair(self, pairs: Pairs) -> Int[Array, " pairs"]:
        """Returns -1 for the base model, and for the pairs that are in no group."""
        is_grouped = jnp.arange(len(pairs.token)) < pairs.group_sizes.sum()
        return jnp.where(is_grouped, self.slot_of_token[pairs.token], -1)


@struct.dataclass
class VectorBatch(Stacked):
    """A norm's scale or bias, and what each adapter slot adds to it."""

    base: Float[Array, "layers size"]
    changes: Float[Array, "slots layers size"]
    slot_of_token: Int[Array, " tokens"]

    def at_layer(self, layer: Int[Array, ""]) -> Any:
        """Returns each token's vector in this layer, as (tokens, size)."""
        return self.base[layer] + _by_token(self.changes[:, layer], self.slot_of_token)


@struct.dataclass
class TableBatch(CustomMatrix):
    """An embedding, and each adapter slot's. Those that leave it alone have the same arrays as the base model."""

    base: Matrix
    by_slot: list[Matrix]
    slot_of_token: Int[Array, " tokens"]
    may_branch: bool = struct.field(pytree_node=False)  # This is as `LoraBatch.may_loop`.

    def take(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        def with_own(slot: int, rows: Array) -> Array:
            return jnp.where((self.slot_of_token == slot)[:, None], take_rows(self.by_slot[slot], ids), rows)

        rows = take_rows(self.base, ids)
        for slot in range(len(self.by_slot)):
            if self.may_branch:
                rows = lax.cond((self.slot_of_token == slot).any(), partial(with_own, slot), lambda rows: rows, rows)
            else:
                rows = with_own(slot, rows)
        return rows

    def multiply(self, x: Array, live: Array | None) -> Array:
        raise TypeError("An adapter's head is applied by a sampler call of its own.")

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        raise TypeError("An embedding has no layers.")


def _by_token(by_slot: Float[Array, "slots size"], slot_of_token: Int[Array, " tokens"]) -> Float[Array, "tokens size"]:
    return jnp.where(slot_of_token[:, None] >= 0, by_slot[slot_of_token], 0)


def _gained(y: Array, gains: Array) -> Array:
    return (y * (1 + gains)).astype(y.dtype)
