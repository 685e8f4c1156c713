"""Compares any attention kernel with the reference on a small ragged case, wherever it runs."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from intarsia.ops.attention.contract import NO_WINDOW, AttentionCall, RaggedBatch
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.attention.xla import XlaAttention
from intarsia.ops.integers import ceil_div

_TOKENS = 256
# These count the new tokens, by step and sequence. The last steps mix decodes, a prefill chunk and an empty slot. By
# then the first sequence spans several blocks of keys, which a kernel may split: for a token with drafts, and alone.
_COUNTS = np.array(
    [[250, 0, 5, 1], [200, 0, 1, 37], [130, 0, 1, 1], [1, 0, 70, 1], [7, 0, 2, 1], [1, 0, 1, 1]], np.int32
)
_WINDOWS = np.array([NO_WINDOW, 100, NO_WINDOW, 9, NO_WINDOW, NO_WINDOW], np.int32)  # Each step has one.
# An accelerator has time to begin with this many more chunks, so that a decode has more splits than merge at once.
_LONG_STEPS = 8
_LAYERS = 2  # Only the last is used.


@struct.dataclass
class AttentionShape:
    """The shape of one shard's attention."""

    heads: int = struct.field(pytree_node=False)
    kv_heads: int = struct.field(pytree_node=False)
    head_dim: int = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)
    soft_cap: float | None = struct.field(pytree_node=False, default=None)
    has_sinks: bool = struct.field(pytree_node=False, default=False)
    is_latent: bool = struct.field(pytree_node=False, default=False)  # If True, `head_dim` is half a latent's width.

    def tolerance(self, kernel: AttentionKernel) -> float:
        """Returns the largest error of a correct kernel. A wrong key or page gives an error of about 1."""
        if self.dtype == np.float32 and not kernel.rounds_float32:
            return 1e-4
        # In 16 bits there are two roundings, each by up to 2^-8, of values that reach 4.
        return 2 * 4 * 2**-8

    def random_call(
        self, batch: RaggedBatch, seed: Int[Array, ""] | int, window: Int[Array, ""] | int
    ) -> AttentionCall:
        tokens = len(batch.last_visible)
        query_parts = 2 * self.heads if self.is_latent else self.heads
        shape = (tokens, query_parts + 2 * self.kv_heads, self.head_dim)
        qkv = jax.random.normal(jax.random.key(seed), shape, self.dtype)
        q, k, v = jnp.split(qkv, [query_parts, query_parts + self.kv_heads], axis=1)
        q = q.reshape(tokens, self.heads, -1)
        scale = q.shape[2] ** -0.5
        sinks = jnp.linspace(-2, 6, self.heads) if self.has_sinks else None
        return AttentionCall(batch, scale, self.soft_cap, q, k, v, jnp.int32(0), jnp.asarray(window, jnp.int32), sinks)


def causal_batch(table: Array, kv_lens: Array, counts: Array, tokens: int) -> RaggedBatch:
    """Returns a batch in which each token sees up to its own position."""
    query_starts = jnp.cumulative_sum(counts, include_initial=True)
    positions = RaggedBatch(table, kv_lens, query_starts, last_visible=jnp.zeros(tokens)).positions
    return RaggedBatch(table, kv_lens, query_starts, last_visible=positions)


def largest_error(kernel: AttentionKernel, shape: AttentionShape, cache_bytes: int = 0) -> Float[Array, ""]:
    """Compares the kernel with the reference, over shuffled pages that start out as NaN.

    The pages are the last of a cache of about `cache_bytes`, since past 4 GiB a kernel needs wider offsets.
    Run it under `jit`. The error is infinite if the kernel gave NaN.
    """
    reference = XlaAttention(kernel.page_size, kernel.cache_dtype, kernel.on_cpu)
    long_steps = 0 if kernel.on_cpu else _LONG_STEPS
    counts_by_step = np.concatenate([np.tile(_COUNTS[0], (long_steps, 1)), _COUNTS])
    windows = np.concatenate([np.tile(_WINDOWS[0], long_steps), _WINDOWS])
    steps, seqs = counts_by_step.shape
    kv_lens_by_step = counts_by_step.cumsum(0, np.int32)
    pages_per_seq = ceil_div(int(kv_lens_by_step.max()), kernel.page_size)
    pages = seqs * pages_per_seq
    shuffled_pages = np.random.default_rng(0).permutation(pages)
    table = jnp.asarray(shuffled_pages.reshape(seqs, pages_per_seq), jnp.int32)

    one_page = kernel.cache_spec(_LAYERS, 1, shape.kv_heads, shape.head_dim)
    unused_pages = max(cache_bytes // (math.prod(one_page.shape) * one_page.dtype.itemsize) - pages, 0)

    def nan_cache(owner: AttentionKernel, pages: int) -> Array:
        spec = owner.cache_spec(_LAYERS, pages, shape.kv_heads, shape.head_dim)
        return jnp.full(spec.shape, jnp.nan, owner.cache_dtype).view(spec.dtype)

    def compare_step(caches: tuple[Array, Array], step: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        cache, reference_cache = caches
        seed, counts, kv_lens, window = step
        batch = causal_batch(table, kv_lens, counts, _TOKENS)
        call = replace(shape.random_call(batch, seed, window), layer=jnp.int32(_LAYERS - 1))
        actual, cache = kernel.attend(replace(call, batch=replace(batch, page_table=table + unused_pages)), cache)
        expected, reference_cache = reference.attend(call, reference_cache)
        errors = jnp.abs(actual.astype(jnp.float32) - expected)
        errors = jnp.where(jnp.isnan(errors), jnp.inf, errors)
        return (cache, reference_cache), errors.max()

    inputs = tuple(jnp.asarray(x) for x in (np.arange(steps), counts_by_step, kv_lens_by_step, windows))
    _, errors = lax.scan(compare_step, (nan_cache(kernel, unused_pages + pages), nan_cache(reference, pages)), inputs)
    return errors.max()
