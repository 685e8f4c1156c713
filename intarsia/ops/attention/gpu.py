"""Holds what the Triton and the Mosaic back end share for attention on a GPU.

A layer writes its keys and values, and then launches three kernels: one for the splits of the decodes and the short
chunks, one that merges those, and one for the prefills' tiles.

A program takes one group of query heads. Ordinarily those are all that share a KV head. A latent is shared by more
heads than a program's registers hold, so they form several groups, each of which reads the same latents.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from intarsia.ops.attention.contract import AttentionCall, HeadShape, RaggedBatch, scale_scores
from intarsia.ops.attention.gpu_plan import BlockSizes, GpuPlan, plan_step
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.dtypes import FP8, raw_bits, widened
from intarsia.ops.gpu_chip import GpuChip

LOG2_E = math.log2(math.e)
# A token with its drafts may see no key of a split. Dividing by at least this, it gets zeros there, and not NaN.
LEAST_TOTAL = 1e-30


class Attended(NamedTuple):
    """The results of one kernel. They are undefined for a token that the kernel had no work for."""

    out: Float[Array, "n heads head_dim"]
    log_total: Float[Array, "n heads"]  # This is the logarithm of the softmax's total, in base 2.


@dataclass(frozen=True)
class GpuAttention(AttentionKernel):
    chip: GpuChip = field(default_factory=GpuChip.of)

    @property
    def held_dtype(self) -> np.dtype:
        """Returns the cache array's type. FP8 is held as its bits, since Ampere's kernels have no such type."""
        return raw_bits(FP8) if self.cache_dtype == FP8 else self.cache_dtype

    @abstractmethod
    def block_sizes(self, shape: HeadShape) -> BlockSizes: ...

    @abstractmethod
    def write(self, call: AttentionCall, cache: Array, plan: GpuPlan) -> Array: ...

    @abstractmethod
    def decode(self, call: AttentionCall, cache: Array, plan: GpuPlan) -> Attended:
        """Attends for the tokens whose keys are split, and returns the results by token."""

    @abstractmethod
    def prefill(self, call: AttentionCall, cache: Array, plan: GpuPlan) -> Attended:
        """Attends for the tokens in wide tiles, and returns the results by token."""

    def plan(self, batch: RaggedBatch, window: Int[Array, ""], shape: HeadShape) -> GpuPlan:
        return plan_step(batch, window, self.block_sizes(shape))

    def attend(self, call: AttentionCall, cache: Array) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
        plan = call.plan or self.plan(call.batch, call.window, call.head_shape)
        cache = self.write(call, cache, plan)
        out, log_total = self.decode(call, cache, plan)
        if plan.tiles is not None:
            prefill = self.prefill(call, cache, plan)
            out = jnp.where(plan.is_split[:, None, None], out, prefill.out)
            log_total = jnp.where(plan.is_split[:, None], log_total, prefill.log_total)
        if call.sinks is not None:
            share_of_keys = jax.nn.sigmoid(log_total / LOG2_E - call.sinks)
            out = (out * share_of_keys[..., None]).astype(out.dtype)
        return jnp.where(plan.tokens.is_live[:, None, None], out, 0), cache


def heads_per_group(shape: HeadShape, tile_queries: int) -> int:
    """Returns how many query heads one program takes. A latent's form the fewest equal groups that fit a tile."""
    if not shape.is_latent:
        return shape.group_size
    return max(size for size in range(1, tile_queries + 1) if shape.heads % size == 0)


def from_cache(held: Array, dtype: np.dtype, chip: GpuChip) -> Array:
    """Converts keys or values, as the cache holds them, to the queries' type."""
    if held.dtype == raw_bits(FP8):
        held = widened(held, FP8, chip.has_fp8)
    return held.astype(dtype)


def base_2_scores(products: Array, scale: float, soft_cap: float | None) -> Array:
    """Returns scores for a softmax in powers of 2, which a GPU computes in one instruction."""
    return scale_scores(products, scale * LOG2_E, soft_cap and soft_cap * LOG2_E)
