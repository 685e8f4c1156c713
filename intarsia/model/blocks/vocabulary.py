"""Defines the two ends of a language model: from ids to rows, and from hidden states to logits.

Each shard holds a stretch of the vocabulary. The last is padded: no id names the padding, and its logits are cut off.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from intarsia.model.block import Block
from intarsia.model.blocks.norm import RMSNorm, UnitNorm
from intarsia.model.blocks.quantized import quantized
from intarsia.model.params import Param, Role, Split, Tree
from intarsia.model.sharding import join_shards, shard_index, sum_shards
from intarsia.ops.matmul.linear import CustomMatrix, Matrix, linear, take_rows
from intarsia.ops.quantization import Scheme
from intarsia.ops.sampling import ABSENT_LOGIT


@dataclass(frozen=True)
class Embedding:
    vocab_size: int
    hidden_size: int
    tensor: str = "model.embed_tokens.weight"
    scale: float = 1.0  # Only looked-up rows are scaled. A user's rows are taken to have the scale already.
    added_tokens: int = 0  # This is room for adapters' tokens, which the base model has as padding.

    @classmethod
    def of(cls, hf: Any, **differences: Any) -> "Embedding":
        return cls(hf.vocab_size, hf.hidden_size, **differences)

    @property
    def split(self) -> Split:
        return Split(self.vocab_size + self.added_tokens, uneven="pad")

    def params(self) -> Param:
        return self.matrix_named(self.tensor)

    def matrix_named(self, tensor: str) -> Param:
        return Param.of(tensor, (self.vocab_size, self.hidden_size), Role.MATRIX, split=self.split)

    def __call__(self, matrix: Matrix, ids: Int[Array, " tokens"], shards: int) -> Float[Array, "tokens hidden"]:
        owner, local_ids = jnp.divmod(ids, self.split.units_per_shard(shards))
        rows = jnp.where(owner[:, None] == shard_index(shards), take_rows(matrix, local_ids), 0)
        rows = sum_shards(rows, shards)
        if self.scale == 1:
            return rows
        # The scale is rounded as transformers rounds it, so that a text and its rows are the same input.
        scale = np.array(self.scale, rows.dtype).astype(np.float32)
        stored = jnp.finfo(rows.dtype)
        return lax.reduce_precision(rows.astype(jnp.float32) * scale, stored.nexp, stored.nmant)


@dataclass(frozen=True)
class Head:
    norm: Block  # This is the model's final norm.
    is_tied: bool  # If True, the embedding's matrix serves as the head's.
    tensor: str = "lm_head.weight"
    soft_cap: float | None = None
    scheme: Scheme | None = None
    scale: float = 1.0  # This multiplies the logits.
    has_bias: bool = False
    size: int | None = None  # If this is set, only this many of the first tokens can be generated.

    @classmethod
    def of(cls, hf: Any, norm: Block | None = None, **differences: Any) -> "Head":
        is_tied = bool(getattr(hf, "tie_word_embeddings", False))
        return cls(norm or RMSNorm.of(hf, "model.norm"), is_tied, **differences)

    def without_weights(self) -> "Head":
        """Returns only what turns hidden states into logits, so that heads which do that alike are equal."""
        return replace(self, norm=UnitNorm(0.0), is_tied=False, tensor="", scheme=None)

    def params(self, embedding: Embedding) -> Tree:
        size = self.size or embedding.vocab_size
        matrix = Param.of(self.tensor, (size, embedding.hidden_size), Role.MATRIX, split=embedding.split)
        matrix = quantized({self.tensor: self.scheme} if self.scheme else {}, matrix)
        params = {"norm": self.norm.params(), "weight": None if self.is_tied else matrix}
        if self.has_bias:
            name = self.tensor.removesuffix("weight") + "bias"
            params["bias"] = Param.of(name, (size,), Role.VECTOR, split=embedding.split)
        return params

    def __call__(
        self, matrix: Matrix, hidden: Float[Array, "tokens hidden"], shards: int, live: Array | None
    ) -> Float[Array, "tokens padded_vocab"]:
        logits = join_shards(linear(hidden, matrix, live=live, dtype=jnp.float32), shards)
        if self.scale != 1:
            logits *= self.scale
        if self.soft_cap:
            logits = self.soft_cap * jnp.tanh(logits / self.soft_cap)
        return jnp.where(jnp.arange(logits.shape[1]) < self.size, logits, ABSENT_LOGIT) if self.size else logits


@struct.dataclass
class BiasedMatrix(CustomMatrix):
    """A head's matrix and its bias, which go everywhere together."""

    matrix: Any
    bias: Any

    def multiply(self, x: Float[Array, "tokens in"], live: Array | None) -> Float[Array, "tokens out"]:
        return linear(x, self.matrix, live=live, dtype=jnp.float32) + self.bias

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        raise TypeError("A head has no layers.")
