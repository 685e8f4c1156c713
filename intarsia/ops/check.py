"""A small ragged case on which any back end can be compared with the reference, wherever it runs."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from intarsia.ops.attention import NO_WINDOW, Attention, RaggedBatch
from intarsia.ops.backend import Backend
from intarsia.ops.xla import XlaBackend

_TOKENS = 256
# By step and sequence. The last steps mix decodes, a chunk and an empty slot, past several blocks of keys.
_COUNTS = np.array([[250, 0, 5, 1], [200, 0, 1, 37], [130, 0, 1, 1], [1, 0, 70, 1], [1, 0, 1, 1]], np.int32)
_WINDOWS = np.array([NO_WINDOW, 100, NO_WINDOW, 9, NO_WINDOW], np.int32)


@struct.dataclass
class Heads:
    """The shape of one shard's attention."""

    count: int = struct.field(pytree_node=False)
    kv_count: int = struct.field(pytree_node=False)
    dim: int = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)
    soft_cap: float | None = struct.field(pytree_node=False, default=None)

    @property
    def tolerance(self) -> float:
        """In 16 bits, two roundings by 2^-8 of values that reach 4. A wrong key or page is off by about 1."""
        return 1e-4 if self.dtype == np.float32 else 2 * 4 * 2**-8

    def random_call(self, batch: RaggedBatch, seed: Int[Array, ""] | int, window: Int[Array, ""] | int) -> Attention:
        shape = len(batch.last_visible), self.count + 2 * self.kv_count, self.dim
        qkv = jax.random.normal(jax.random.key(seed), shape, self.dtype)
        q, k, v = jnp.split(qkv, [self.count, self.count + self.kv_count], 1)
        return Attention(batch, self.dim**-0.5, self.soft_cap, q, k, v, jnp.int32(0), jnp.asarray(window, jnp.int32))


def causal_batch(table: Array, kv_lens: Array, counts: Array, tokens: int) -> RaggedBatch:
    starts = jnp.cumulative_sum(counts, include_initial=True)
    return RaggedBatch(table, kv_lens, starts, RaggedBatch(table, kv_lens, starts, jnp.zeros(tokens)).positions)


def largest_error(backend: Backend, heads: Heads) -> Float[Array, ""]:
    """Over shuffled pages that start out as NaN. To be run under `jit`; infinite if the back end gave NaN."""
    reference = XlaBackend(backend.page_size, backend.cache_dtype, backend.on_cpu)
    seqs, pages = _COUNTS.shape[1], -(-int(_COUNTS.sum(0).max()) // backend.page_size)
    table = jnp.asarray(np.random.default_rng(0).permutation(seqs * pages).reshape(seqs, pages), jnp.int32)

    def nan_cache(owner: Backend) -> Array:
        spec = owner.cache_spec(1, seqs * pages, heads.kv_count, heads.dim)
        return jnp.full(spec.shape, jnp.nan, owner.cache_dtype).view(spec.dtype)

    def compare(caches: tuple[Array, Array], step: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        seed, counts, kv_lens, window = step
        call = heads.random_call(causal_batch(table, kv_lens, counts, _TOKENS), seed, window)
        (ours, our_cache), (expected, its_cache) = backend.attend(call, caches[0]), reference.attend(call, caches[1])
        errors = jnp.abs(ours.astype(jnp.float32) - expected)
        return (our_cache, its_cache), jnp.where(jnp.isnan(errors), jnp.inf, errors).max()

    steps = tuple(map(jnp.asarray, (np.arange(len(_COUNTS)), _COUNTS, _COUNTS.cumsum(0), _WINDOWS)))
    return lax.scan(compare, (nan_cache(backend), nan_cache(reference)), steps)[1].max()
