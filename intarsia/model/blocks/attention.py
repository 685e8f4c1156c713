"""Defines multi-head and grouped-query attention."""

from dataclasses import dataclass
from typing import Any, Self

from jax import Array, lax
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.rope import Rope
from intarsia.model.context import LayerContext, PagedKV
from intarsia.model.params import Split, Tree

FULL = "full_attention"
SLIDING = "sliding_attention"


@dataclass(frozen=True)
class Attention(Block):
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    qkv: Linear
    out: Linear
    # Each acts on (tokens, heads, head_dim): first the norms, then the rope.
    q_norm: Block | None = None
    k_norm: Block | None = None
    v_norm: Block | None = None
    rope: Rope | None = None
    window: int | None = None
    scale: float | None = None  # This multiplies the scores. The default is head_dim ** -0.5.
    soft_cap: float | None = None
    is_causal: bool = False  # If True, the layer stays causal even within a bidirectional span.

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"num_attention_heads ({self.heads}) is no multiple of num_key_value_heads.")

    @classmethod
    def of(
        cls, hf: Any, layer_type: str = FULL, qkv_bias: bool = False, out_bias: bool = False, partial_rope: bool = False
    ) -> Self:
        """Builds attention with Llama's names and a rope. `layer_type` is an entry of the config's `layer_types`.

        `partial_rope` is for the families that obey the config's `partial_rotary_factor`.
        """
        if layer_type not in (FULL, SLIDING):
            raise ValueError(f"The layer type {layer_type!r} in layer_types is not supported.")
        head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
        return cls(
            hidden_size=hf.hidden_size,
            heads=hf.num_attention_heads,
            kv_heads=getattr(hf, "num_key_value_heads", None) or hf.num_attention_heads,
            head_dim=head_dim,
            qkv=Linear.of("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", bias=qkv_bias),
            out=Linear.of("self_attn.o_proj", bias=out_bias),
            rope=Rope.of(hf, head_dim, layer_type, partial_rope) if getattr(hf, "rope_parameters", None) else None,
            window=hf.sliding_window if layer_type == SLIDING else None,
        )

    def qkv_outputs(self) -> tuple[Split, ...]:
        keys = Split(self.kv_heads, self.head_dim, uneven="copy")
        return Split(self.heads, self.head_dim), keys, keys

    def params(self) -> Tree:
        return super().params() | {
            "qkv": self.qkv.column_parallel(self.hidden_size, *self.qkv_outputs()),
            "out": self.out.row_parallel(Split(self.heads, self.head_dim), self.hidden_size),
        }

    def state(self) -> PagedKV:
        scale = self.scale or self.head_dim**-0.5
        return PagedKV(
            self.heads, self.kv_heads, self.head_dim, scale, self.window, self.soft_cap, is_causal=self.is_causal
        )

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Array:
        q, k, v = self.project(weights, x, context)
        return self.output(weights, self.attend(weights, q, k, v, context), context)

    def attend(self, weights: Tree, q: Array, k: Array, v: Array, context: LayerContext) -> Array:
        if self.v_norm:
            v = self.v_norm(weights["v_norm"], v, context)
        return context.attend(self.queries(weights, q, context), self.keys(weights, k, context), v)

    def project(self, weights: Tree, x: Array, context: LayerContext) -> list[Float[Array, "tokens heads width"]]:
        """Projects the input, and returns one array for each of `qkv_outputs`."""
        outputs = self.qkv_outputs()
        sizes = [len(output.share(0, context.shards)) for output in outputs]
        parts = lax.split(context.linear(weights["qkv"], x), sizes, axis=1)
        return [part.reshape(len(x), -1, output.width) for part, output in zip(parts, outputs, strict=True)]

    def queries(self, weights: Tree, q: Float[Array, "tokens heads head_dim"], context: LayerContext) -> Array:
        if self.q_norm:
            q = self.q_norm(weights["q_norm"], q, context)
        return self.rope(weights["rope"], q, context) if self.rope else q

    def keys(self, weights: Tree, k: Float[Array, "tokens kv_heads head_dim"], context: LayerContext) -> Array:
        if self.k_norm:
            k = self.k_norm(weights["k_norm"], k, context)
        return self.rope(weights["rope"], k, context) if self.rope else k

    def output(self, weights: Tree, y: Float[Array, "tokens heads head_dim"], context: LayerContext) -> Array:
        return context.linear(weights["out"], y.reshape(len(y), -1))
