"""A small ragged case on which any attention kernel can be compared with the reference, wherever it runs."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from intarsia.ops.attention.contract import NO_WINDOW, AttentionCall, RaggedBatch
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.attention.xla import XlaAttention

_TOKENS = 256
# By step and sequence. The last steps mix decodes, a chunk and an empty slot, past several blocks of keys.
_COUNTS = np.array([[250, 0, 5, 1], [200, 0, 1, 37], [130, 0, 1, 1], [1, 0, 70, 1], [1, 0, 1, 1]], np.int32)
_WINDOWS = np.array([NO_WINDOW, 100, NO_WINDOW, 9, NO_WINDOW], np.int32)


@struct.dataclass
class AttentionShape:
    """The shape of one shard's attention."""

    heads: int = struct.field(pytree_node=False)
    kv_heads: int = struct.field(pytree_node=False)
    head_dim: int = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)
    soft_cap: float | None = struct.field(pytree_node=False, default=None)

    @property
    def tolerance(self) -> float:
        """In 16 bits, two roundings by 2^-8 of values that reach 4. A wrong key or page is off by about 1."""
        return 1e-4 if self.dtype == np.float32 else 2 * 4 * 2**-8

    def random_call(
        self, batch: RaggedBatch, seed: Int[Array, ""] | int, window: Int[Array, ""] | int
    ) -> AttentionCall:
        shape = len(batch.last_visible), self.heads + 2 * self.kv_heads, self.head_dim
        qkv = jax.random.normal(jax.random.key(seed), shape, self.dtype)
        q, k, v = jnp.split(qkv, [self.heads, self.heads + self.kv_heads], 1)
        return AttentionCall(
            batch, self.head_dim**-0.5, self.soft_cap, q, k, v, jnp.int32(0), jnp.asarray(window, jnp.int32)
        )


def causal_batch(table: Array, kv_lens: Array, counts: Array, tokens: int) -> RaggedBatch:
    starts = jnp.cumulative_sum(counts, include_initial=True)
    return RaggedBatch(table, kv_lens, starts, RaggedBatch(table, kv_lens, starts, jnp.zeros(tokens)).positions)


def largest_error(kernel: AttentionKernel, shape: AttentionShape) -> Float[Array, ""]:
    """Over shuffled pages that start out as NaN. To be run under `jit`; infinite if the kernel gave NaN."""
    reference = XlaAttention(kernel.page_size, kernel.cache_dtype, kernel.on_cpu)
    seqs, pages = _COUNTS.shape[1], -(-int(_COUNTS.sum(0).max()) // kernel.page_size)
    table = jnp.asarray(np.random.default_rng(0).permutation(seqs * pages).reshape(seqs, pages), jnp.int32)

    def nan_cache(owner: AttentionKernel) -> Array:
        spec = owner.cache_spec(1, seqs * pages, shape.kv_heads, shape.head_dim)
        return jnp.full(spec.shape, jnp.nan, owner.cache_dtype).view(spec.dtype)

    def compare(caches: tuple[Array, Array], step: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        seed, counts, kv_lens, window = step
        call = shape.random_call(causal_batch(table, kv_lens, counts, _TOKENS), seed, window)
        (ours, our_cache), (expected, its_cache) = kernel.attend(call, caches[0]), reference.attend(call, caches[1])
        errors = jnp.abs(ours.astype(jnp.float32) - expected)
        return (our_cache, its_cache), jnp.where(jnp.isnan(errors), jnp.inf, errors).max()

    steps = tuple(map(jnp.asarray, (np.arange(len(_COUNTS)), _COUNTS, _COUNTS.cumsum(0), _WINDOWS)))
    return lax.scan(compare, (nan_cache(kernel), nan_cache(reference)), steps)[1].max()
