"""The decoder's weight tree, and the checkpoint tensors that each leaf is made of."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from flax import struct

from intarsia.model.config import DecoderConfig

Leaf = TypeVar("Leaf")


@struct.dataclass
class Layer(Generic[Leaf]):
    """Matrices are (out, in). In `Weights`, each leaf has a leading layer axis."""

    attention_norm: Leaf
    qkv: Leaf
    qkv_bias: Leaf | None
    q_norm: Leaf | None
    k_norm: Leaf | None
    out: Leaf
    out_bias: Leaf | None
    post_attention_norm: Leaf | None
    mlp_norm: Leaf
    gate_up: Leaf
    gate_up_bias: Leaf | None
    down: Leaf
    down_bias: Leaf | None
    post_mlp_norm: Leaf | None


@struct.dataclass
class Weights(Generic[Leaf]):
    embedding: Leaf
    layers: Layer[Leaf]
    final_norm: Leaf
    head: Leaf | None  # None when tied to the embedding


@dataclass(frozen=True)
class Source:
    """Checkpoint tensors, by name and shape, to be joined along their first axis."""

    parts: dict[str, tuple[int, ...]]
    # If set, the names hold `{layer}` and the leaf stacks this many.
    layers: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.parts.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])


def sources(config: DecoderConfig) -> Weights[Source]:
    """The abstract tree that gives shapes, real weights and dummy weights alike."""
    hidden, inner = config.hidden_size, config.intermediate_size
    q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim

    def stacked(modules: dict[str, int], suffix: str, *inputs: int) -> Source:
        parts = {f"model.layers.{{layer}}.{name}.{suffix}": (size, *inputs) for name, size in modules.items()}
        return Source(parts, config.layers)

    def norm(leaf: str, usual_name: str, size: int = hidden) -> Source:
        return stacked({config.renamed.get(leaf, usual_name): size}, "weight")

    qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
    out = {"self_attn.o_proj": hidden}
    gate_up = {"mlp.gate_proj": inner, "mlp.up_proj": inner}
    down = {"mlp.down_proj": hidden}
    layers = Layer(
        attention_norm=norm("attention_norm", "input_layernorm"),
        qkv=stacked(qkv, "weight", hidden),
        qkv_bias=stacked(qkv, "bias") if config.qkv_bias else None,
        q_norm=norm("q_norm", "self_attn.q_norm", config.head_dim) if config.qk_norm else None,
        k_norm=norm("k_norm", "self_attn.k_norm", config.head_dim) if config.qk_norm else None,
        out=stacked(out, "weight", q),
        out_bias=stacked(out, "bias") if config.out_bias else None,
        post_attention_norm=norm("post_attention_norm", "post_attention_layernorm") if config.post_norms else None,
        mlp_norm=norm("mlp_norm", "post_attention_layernorm"),
        gate_up=stacked(gate_up, "weight", hidden),
        gate_up_bias=stacked(gate_up, "bias") if config.mlp_bias else None,
        down=stacked(down, "weight", inner),
        down_bias=stacked(down, "bias") if config.mlp_bias else None,
        post_mlp_norm=norm("post_mlp_norm", "post_feedforward_layernorm") if config.post_norms else None,
    )
    return Weights(
        embedding=Source({"model.embed_tokens.weight": (config.vocab_size, hidden)}),
        layers=layers,
        final_norm=Source({"model.norm.weight": (hidden,)}),
        head=None if config.tied_head else Source({"lm_head.weight": (config.vocab_size, hidden)}),
    )
