"""The decoder's weight tree, and the checkpoint tensors that each leaf is made of."""

import math
import sys
from dataclasses import dataclass, replace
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
class Part:
    """A checkpoint tensor, of which each shard holds `size` along `axis`."""

    shape: tuple[int, ...]
    axis: int
    size: int
    copies: int = 1  # how many neighbouring shards hold the same stretch
    transposed: bool = False  # whether the checkpoint has the axes in the other order

    @classmethod
    def whole(cls, *shape: int) -> "Part":
        """Of which every shard holds all."""
        return cls(shape, 0, shape[0], copies=sys.maxsize)

    @property
    def shard_shape(self) -> tuple[int, ...]:
        return tuple(self.size if axis == self.axis else size for axis, size in enumerate(self.shape))

    def start(self, shard: int) -> int:
        return shard // self.copies * self.size


@dataclass(frozen=True)
class Source:
    """Tensors, by name, whose shares a shard joins along their first axis."""

    parts: dict[str, Part]
    # If set, the names hold `{layer}` and the leaf stacks this many.
    layers: int | None = None
    may_round: bool = False  # as `Backend.matrix` takes it
    is_int8: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one layer on one shard. A convolution's kernel becomes a matrix."""
        shapes = [part.shard_shape for part in self.parts.values()]
        rows = sum(shape[0] for shape in shapes)
        return (rows, math.prod(shapes[0][1:])) if shapes[0][1:] else (rows,)


def sources(config: DecoderConfig) -> Weights[Source]:
    """The abstract tree that gives shapes, shards, real weights and dummy weights alike."""
    hidden, inner, dim, shards = config.hidden_size, config.intermediate_size, config.head_dim, config.shards

    def stacked(modules: dict[str, Part], suffix: str = "weight") -> Source:
        return Source(
            {f"model.layers.{{layer}}.{name}.{suffix}": part for name, part in modules.items()}, config.layers
        )

    def norm(leaf: str, usual_name: str, size: int = hidden) -> Source:
        return stacked({config.renamed.get(leaf, usual_name): Part.whole(size)})

    def biases(modules: dict[str, Part]) -> Source:
        parts = {n: replace(p, shape=p.shape[:1]) if p.axis == 0 else Part.whole(hidden) for n, p in modules.items()}
        return stacked(parts, "bias")

    # The first matrix of each pair is split by output and the second by input, so a pair needs one all-reduce.
    q = Part((config.heads * dim, hidden), 0, config.shard_heads * dim)
    kv = Part((config.kv_heads * dim, hidden), 0, config.shard_kv_heads * dim, max(shards // config.kv_heads, 1))
    qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
    out = {"self_attn.o_proj": Part((hidden, config.heads * dim), 1, q.size)}
    gate_up = dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), Part((inner, hidden), 0, inner // shards))
    down = {"mlp.down_proj": Part((hidden, inner), 1, inner // shards)}
    vocabulary = Part((config.vocab_size, hidden), 0, config.shard_vocab)
    layers = Layer(
        attention_norm=norm("attention_norm", "input_layernorm"),
        qkv=stacked(qkv),
        qkv_bias=biases(qkv) if config.qkv_bias else None,
        q_norm=norm("q_norm", "self_attn.q_norm", config.head_dim) if config.qk_norm else None,
        k_norm=norm("k_norm", "self_attn.k_norm", config.head_dim) if config.qk_norm else None,
        out=stacked(out),
        out_bias=biases(out) if config.out_bias else None,
        post_attention_norm=norm("post_attention_norm", "post_attention_layernorm") if config.post_norms else None,
        mlp_norm=norm("mlp_norm", "post_attention_layernorm"),
        gate_up=stacked(gate_up),
        gate_up_bias=biases(gate_up) if config.mlp_bias else None,
        down=stacked(down),
        down_bias=biases(down) if config.mlp_bias else None,
        post_mlp_norm=norm("post_mlp_norm", "post_feedforward_layernorm") if config.post_norms else None,
    )
    return Weights(
        embedding=Source({"model.embed_tokens.weight": vocabulary}),
        layers=layers,
        final_norm=Source({"model.norm.weight": Part.whole(hidden)}),
        head=None if config.tied_head else Source({"lm_head.weight": vocabulary}),
    )
