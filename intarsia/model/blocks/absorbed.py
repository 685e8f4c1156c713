"""Applies latent attention's `kv_b_proj` by head: its key part to the queries, and its value part to the results."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from intarsia.model.context import LayerContext, Projection


@dataclass(frozen=True)
class Absorbed:
    """The projection, with any adapters beside it. Each head's outputs are its key, and then its value."""

    projection: Projection
    heads: int
    key_dim: int
    context: LayerContext

    def into_queries(self, q: Float[Array, "tokens heads key_dim"]) -> Float[Array, "tokens heads rank"]:
        """Returns the queries whose products with the latents equal those of `q` with the keys."""
        keys = slice(None, self.key_dim)
        if self.projection.lora is None:
            return self._multiply("thk,hkr->thr", q, self._matrices(keys))
        a, b, gains = self._adapters(keys)
        q = (q * gains).astype(q.dtype)
        narrow = self._own_share(self._multiply("thk,nhk->thn", q, b))
        return self._multiply("thk,hkr->thr", q, self._matrices(keys)) + self._multiply("thn,nr->thr", narrow, a)

    def values_of(self, latents: Float[Array, "tokens heads rank"]) -> Float[Array, "tokens heads value_dim"]:
        values = slice(self.key_dim, None)
        y = self._multiply("thr,hvr->thv", latents, self._matrices(values))
        if self.projection.lora is None:
            return y
        a, b, gains = self._adapters(values)
        narrow = self._own_share(self._multiply("thr,nr->thn", latents, a))
        return ((y + self._multiply("thn,nhv->thv", narrow, b)) * gains).astype(y.dtype)

    def _matrices(self, part: slice) -> Float[Array, "heads part rank"]:
        weight = self.projection.weight
        return weight.reshape(self.heads, -1, weight.shape[1])[:, part]

    def _adapters(self, part: slice) -> tuple[Array, Array, Float[Array, "tokens heads part"]]:
        """Returns all slots' factors side by side, as one adapter of a higher rank, and each token's gains."""
        lora = self.projection.lora
        assert lora
        a = jnp.concatenate(lora.a[:, lora.layer])
        b = lora.b[:, lora.layer].reshape(len(a), self.heads, -1)
        gains = jnp.where(lora.slot_of_token[:, None] >= 0, lora.gains[lora.slot_of_token, lora.layer], 0)
        return a, b[:, :, part], 1 + gains.reshape(len(gains), self.heads, -1)[:, :, part]

    def _own_share(self, narrow: Float[Array, "tokens heads slots*lora_rank"]) -> Array:
        lora = self.projection.lora
        assert lora
        slot_of_column = jnp.arange(narrow.shape[2]) // lora.a.shape[2]
        return jnp.where(lora.slot_of_token[:, None, None] == slot_of_column, narrow, 0)

    def _multiply(self, spec: str, x: Array, matrices: Array) -> Array:
        return self.context.tokenwise.multiply_by_head(spec, x, matrices, self.context.live)
