"""Lines queries and outputs up with a padded cache, for the kernels that read it in whole tiles of columns."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from intarsia.ops.attention.contract import HeadShape
from intarsia.ops.integers import round_up


class PaddedColumns(NamedTuple):
    """The columns of a cache that a kernel multiplies with.

    A key and its value may share a tile. The kernel then reads the value's start with the key, where the query has
    zeros, and the key's end with the value, where the output is dropped. A latent is read whole, with all its padding.
    """

    shape: HeadShape
    held_dim: int  # The cache pads a key, a value or half a latent to this width.
    tile_columns: int

    @property
    def width(self) -> int:
        """Returns the width of the kernel's queries and outputs."""
        if self.shape.is_latent:
            return 2 * self.held_dim
        return round_up(self.held_dim, self.tile_columns)

    def pad_queries(self, q: Float[Array, "tokens heads query_dim"]) -> Float[Array, "tokens heads width"]:
        if not self.shape.is_latent:
            return pad_heads(q, self.width)
        halves = q.reshape(*q.shape[:-1], 2, self.shape.head_dim)
        return pad_heads(halves, self.held_dim).reshape(*q.shape[:-1], self.width)

    def unpad_output(self, out: Float[Array, "*queries width"]) -> Float[Array, "*queries query_dim"]:
        head_dim = self.shape.head_dim
        values = out[..., -self.held_dim :][..., :head_dim]
        if not self.shape.is_latent:
            return values
        return jnp.concatenate([out[..., :head_dim], values], axis=-1)


def pad_heads(x: Float[Array, "*heads head_dim"], width: int) -> Float[Array, "*heads width"]:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])
