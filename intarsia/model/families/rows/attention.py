"""Builds the attention of a row of the tables: Llama's, and then a list of changes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from intarsia.model.block import Block
from intarsia.model.blocks.attention import FULL, SLIDING, Attention
from intarsia.model.blocks.attention_kinds import InterleavedAttention
from intarsia.model.blocks.head_norms import LayerNormByHead, NormAcrossHeads
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.norm import LayerNorm, RMSNorm
from intarsia.model.blocks.rope import PairwiseRope
from intarsia.model.blocks.wrappers import Chain, Clipped
from intarsia.model.families.rows.settings import BuildBlock, Setting, value_of

Change = Callable[[Any, int, Attention], Attention]  # This takes the config, the layer's index and its attention.


def all_full(hf: Any, index: int) -> str:
    return FULL


def all_sliding(hf: Any, index: int) -> str:
    """Lets every layer slide, if the config has a window."""
    return SLIDING


def listed(hf: Any, index: int) -> str:
    return hf.layer_types[index]


def attention(
    *changes: Change,
    layer_type: Callable[[Any, int], str] = all_full,
    bias: Setting = "attention_bias",
    out_bias: Setting = None,
    partial_rope: bool = False,
    module: str = "self_attn",
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj"),
    out: str = "o_proj",
) -> BuildBlock:
    """Builds attention with these modules. Unless `out_bias` is given, the output has a bias if q, k and v have."""

    def build(hf: Any, index: int) -> Block:
        block = replace(
            Attention.of(hf, layer_type(hf, index), partial_rope=partial_rope),
            qkv=Linear.of(*(f"{module}.{name}" for name in qkv), bias=value_of(bias, hf)),
            out=Linear.of(f"{module}.{out}", bias=value_of(bias if out_bias is None else out_bias, hf)),
        )
        for change in changes:
            block = change(hf, index, block)
        return block

    return build


def as_a(kind: type[Attention], **fields: Setting) -> Change:
    """Makes it another kind of attention, or with `Attention` itself only sets these fields."""
    return lambda hf, index, block: kind(**vars(block) | {name: value_of(one, hf) for name, one in fields.items()})


def scaled_by(scale: Setting) -> Change:
    return lambda hf, index, block: replace(block, scale=value_of(scale, hf))


def when(setting: Setting, change: Change) -> Change:
    return lambda hf, index, block: change(hf, index, block) if value_of(setting, hf) else block


def interleaved_by_kv_head(hf: Any, index: int, block: Attention) -> Attention:
    return InterleavedAttention(**vars(block), groups=block.kv_heads)


def clipped(limit: Setting = "clip_qkv") -> Change:
    """Clips the queries, keys and values, after any norms."""

    def change(hf: Any, index: int, block: Attention) -> Attention:
        if value_of(limit, hf) is None:
            return block
        clip = Clipped(value_of(limit, hf))
        q_norm, k_norm = (Chain(norm, clip) if norm else clip for norm in (block.q_norm, block.k_norm))
        return replace(block, q_norm=q_norm, k_norm=k_norm, v_norm=clip)

    return change


def pairwise_rope(hf: Any, index: int, block: Attention) -> Attention:
    return replace(block, rope=block.rope and PairwiseRope.like(block.rope))


def no_rope(hf: Any, index: int, block: Attention) -> Attention:
    return replace(block, rope=None)


def rope_only_if_sliding(hf: Any, index: int, block: Attention) -> Attention:
    return block if block.window else no_rope(hf, index, block)


def head_norms(q: str = "q_norm", k: str = "k_norm", module: str = "self_attn") -> Change:
    """Gives each head of the queries and of the keys an RMS norm."""

    def change(hf: Any, index: int, block: Attention) -> Attention:
        q_norm, k_norm = (RMSNorm.of(hf, f"{module}.{name}", block.head_dim) for name in (q, k))
        return replace(block, q_norm=q_norm, k_norm=k_norm)

    return change


def head_layer_norms(hf: Any, index: int, block: Attention) -> Attention:
    q_norm, k_norm = (LayerNorm(f"self_attn.{name}_layernorm", block.head_dim, hf.layer_norm_eps) for name in "qk")
    return replace(block, q_norm=q_norm, k_norm=k_norm)


def layer_norms_by_head(q: str, k: str) -> Change:
    def change(hf: Any, index: int, block: Attention) -> Attention:
        q_norm = LayerNormByHead(f"self_attn.{q}", block.heads, block.head_dim, hf.layer_norm_eps)
        return replace(block, q_norm=q_norm, k_norm=replace(q_norm, module=f"self_attn.{k}", heads=block.kv_heads))

    return change


def norms_across_heads(hf: Any, index: int, block: Attention) -> Attention:
    queries, keys, _ = block.qkv_outputs()
    return replace(
        block,
        q_norm=NormAcrossHeads("self_attn.q_norm", queries, hf.rms_norm_eps),
        k_norm=NormAcrossHeads("self_attn.k_norm", keys, hf.rms_norm_eps),
    )
