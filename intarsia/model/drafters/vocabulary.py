"""Defines a drafter's two ends. Each is the target's, unless the drafter has one of its own."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.vocabulary import Embedding, Head
from intarsia.model.context import LayerContext
from intarsia.model.params import Param, Role, Tree
from intarsia.model.spec import ModelSpec
from intarsia.ops.matmul.linear import Matrix

ROW_MAP = "row_map"  # No checkpoint has this module. It is fitted as the drafter loads.
OFFSETS = "d2t"  # A draft vocabulary's token j is the target's token j plus the offset at j.
OWN_EMBEDDING = "model.embed_tokens.weight"
OWN_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class DraftVocabulary:
    """Its weights get the target's two matrices beside them, under `target_embedding` and `target_head`."""

    target_embedding: Embedding
    target_head: Head
    embedding: Embedding | None = None
    head: Embedding | None = None  # This declares the head's matrix. If it equals `embedding`, the two are tied.
    finish: Head | None = None  # This turns the own head's products into logits.
    maps_rows: bool = False  # If True, the target's rows pass through a linear map on their way in.
    has_offsets: bool = False

    @classmethod
    def of(cls, target: ModelSpec, **own: Any) -> "DraftVocabulary":
        return cls(target.embedding, target.head.without_weights(), **own)

    def params(self) -> Tree:
        params: dict[str, Tree] = {}
        if self.embedding:
            params["embedding"] = self.embedding.params()
        if self.head and self.head != self.embedding:
            params["head"] = self.head.params()
        if self.embedding and self.maps_rows:
            sizes = self.embedding.hidden_size, self.target_embedding.hidden_size
            params[ROW_MAP] = Linear.of(ROW_MAP).replicated(*sizes)
        if self.head and self.has_offsets:
            params[OFFSETS] = Param.of(OFFSETS, (self.head.vocab_size,), Role.VECTOR)
        return params

    def embed(self, weights: Tree, ids: Int[Array, " tokens"], shards: int) -> Float[Array, "tokens hidden"]:
        if self.embedding:
            return self.embedding(weights["embedding"], ids, shards)
        return self.target_embedding(weights["target_embedding"], ids, shards)

    def adopt(
        self,
        weights: Tree,
        rows: Float[Array, "tokens hidden"],
        is_token: Bool[Array, " tokens"],
        context: LayerContext,
    ) -> Float[Array, "tokens own_hidden"]:
        """Returns the drafter's rows for those that have entered the target."""
        if self.embedding is None:
            return rows
        assert context.ids is not None
        if self.maps_rows:
            rows = context.linear(weights[ROW_MAP], rows)
        has_own_row = is_token & (context.ids < self.embedding.vocab_size)
        return jnp.where(
            has_own_row[:, None], self.embed(weights, context.ids, context.shards).astype(rows.dtype), rows
        )

    def head_matrix(self, weights: Tree) -> Matrix:
        if self.head is None:
            return weights["target_head"]
        return weights["embedding" if self.head == self.embedding else "head"]

    def logits(
        self, weights: Tree, hidden: Float[Array, "tokens hidden"], context: LayerContext
    ) -> Float[Array, "tokens vocab"]:
        count = (self.head or self.target_embedding).vocab_size
        head = self.finish or self.target_head
        logits = head(self.head_matrix(weights), hidden, context.shards, context.live)[:, :count]
        if self.has_offsets:
            return self.spread(logits, jnp.arange(count) + weights[OFFSETS].astype(jnp.int32))
        missing = max(self.target_embedding.split.count - count, 0)
        padded = jnp.pad(logits, [(0, 0), (0, missing)], constant_values=-jnp.inf)
        return padded[:, : self.target_embedding.split.count]

    def spread(
        self, logits: Float[Array, "tokens some"], ids: Int[Array, "*tokens some"]
    ) -> Float[Array, "tokens vocab"]:
        """Puts the logits of some of the target's tokens in their places, and rules all others out."""
        nowhere = jnp.full((len(logits), self.target_embedding.split.count), -jnp.inf, jnp.float32)
        if ids.ndim == 1:
            return nowhere.at[:, ids].set(logits)
        return nowhere.at[jnp.arange(len(logits))[:, None], ids].set(logits)
