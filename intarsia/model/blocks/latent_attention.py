"""Defines multi-head latent attention (MLA), which caches one latent for each position in place of keys and values.

A latent is a compressed vector, and then one rotated key that all heads share. The checkpoint's `kv_b_proj` would
expand it into each head's key and value. Here its key part is applied to the queries and its value part to the
results, so the heads attend over the latents themselves.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.absorbed import Absorbed
from intarsia.model.blocks.attention import FULL
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.norm import RMSNorm
from intarsia.model.blocks.rope import PairwiseRope, Rope
from intarsia.model.context import LayerContext, PagedKV, Projection
from intarsia.model.params import Param, Role, Split, Tree

_NORM_EPS = 1e-6  # The two inner norms do not read the config's rms_norm_eps.


@dataclass(frozen=True)
class LatentAttention(Block):
    module: str
    hidden_size: int
    heads: int
    q_rank: int | None  # The queries pass through this width. With None, one matrix makes them.
    kv_rank: int
    plain_dim: int  # A head's query has this many elements that are not rotated, and then those that are.
    value_dim: int
    bias: bool
    scale: float
    rope: Rope
    q_norm: Block | None
    kv_norm: Block
    query_scale: Block | None = None

    @classmethod
    def of(cls, hf: Any, module: str = "self_attn", has_pairwise_rope: bool = True) -> Self:
        parameters = hf.rope_parameters
        # A config may give the rotated width as a share of a wider head.
        head_dim = round(hf.qk_rope_head_dim / parameters.get("partial_rotary_factor", 1))
        rope = Rope.of(hf, head_dim, FULL, is_partial=True)
        scale = (hf.qk_nope_head_dim + hf.qk_rope_head_dim) ** -0.5
        if rope.rope_type != "default" and (strength := parameters.get("mscale_all_dim")):
            scale *= (1 + 0.1 * strength * math.log(max(rope.factor, 1))) ** 2
        return cls(
            module=module,
            hidden_size=hf.hidden_size,
            heads=hf.num_attention_heads,
            q_rank=hf.q_lora_rank,
            kv_rank=hf.kv_lora_rank,
            plain_dim=hf.qk_nope_head_dim,
            value_dim=hf.v_head_dim,
            bias=hf.attention_bias,
            scale=scale,
            rope=PairwiseRope.like(rope) if has_pairwise_rope else rope,
            q_norm=RMSNorm(f"{module}.q_a_layernorm", hf.q_lora_rank, _NORM_EPS) if hf.q_lora_rank else None,
            kv_norm=RMSNorm(f"{module}.kv_a_layernorm", hf.kv_lora_rank, _NORM_EPS),
        )

    def __post_init__(self) -> None:
        if self.latent_size % 2:
            raise ValueError(f"An odd kv_lora_rank ({self.kv_rank}) is not supported.")

    @property
    def query_dim(self) -> int:
        return self.plain_dim + self.rope.head_dim

    @property
    def latent_size(self) -> int:
        return self.kv_rank + self.rope.head_dim

    def linear(self, name: str, bias: bool = False) -> Linear:
        return Linear.of(f"{self.module}.{name}", bias=bias)

    def params(self) -> Tree:
        by_head = Split(self.heads, self.plain_dim + self.value_dim)
        shape = by_head.length, self.kv_rank
        return {
            **super().params(),
            **self.query_params(),
            "kv_down": self.linear("kv_a_proj_with_mqa", self.bias).replicated(self.latent_size, self.hidden_size),
            "kv_up": Projection(Param.of(f"{self.module}.kv_b_proj.weight", shape, Role.BY_HEAD, split=by_head)),
            "out": self.linear("o_proj", self.bias).row_parallel(Split(self.heads, self.value_dim), self.hidden_size),
        }

    def query_params(self) -> dict[str, Tree]:
        queries = Split(self.heads, self.query_dim)
        if not self.q_rank:
            return {"q_up": self.linear("q_proj").column_parallel(self.hidden_size, queries)}
        return {
            "q_down": self.linear("q_a_proj", self.bias).replicated(self.q_rank, self.hidden_size),
            "q_up": self.linear("q_b_proj").column_parallel(self.q_rank, queries),
        }

    def state(self) -> PagedKV:
        return PagedKV(self.heads, kv_heads=1, head_dim=self.latent_size // 2, scale=self.scale, is_latent=True)

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        source = self.q_norm(weights["q_norm"], context.linear(weights["q_down"], x), context) if self.q_norm else x
        q = context.linear(weights["q_up"], source).reshape(len(x), -1, self.query_dim)
        return context.linear(weights["out"], self.attend(weights, q, x, context).reshape(len(x), -1))

    def attend(
        self, weights: Tree, q: Float[Array, "tokens heads query_dim"], x: Array, context: LayerContext
    ) -> Float[Array, "tokens heads value_dim"]:
        kv_up = Absorbed(weights["kv_up"], q.shape[1], self.plain_dim, context)
        if self.query_scale:
            q = self.query_scale(weights["query_scale"], q, context)
        plain, rotated = jnp.split(q, [self.plain_dim], axis=2)
        q = jnp.concatenate([kv_up.into_queries(plain), self.rope(None, rotated, context)], axis=2)

        first_half, second_half = jnp.split(self._latents(weights, x, context), 2, axis=2)
        return kv_up.values_of(context.attend(q, first_half, second_half)[:, :, : self.kv_rank])

    def _latents(self, weights: Tree, x: Array, context: LayerContext) -> Float[Array, "tokens 1 latent_size"]:
        compressed, key = jnp.split(context.linear(weights["kv_down"], x)[:, None], [self.kv_rank], axis=2)
        compressed = self.kv_norm(weights["kv_norm"], compressed, context)
        return jnp.concatenate([compressed, self.rope(None, key, context)], axis=2)
