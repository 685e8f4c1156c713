"""Qwen2, with biases on q, k and v; and Qwen3, with a norm on each head of q and k."""

from dataclasses import replace
from typing import Any

from intarsia.model.blocks.attention import Attention
from intarsia.model.blocks.layer import PreNormLayer
from intarsia.model.blocks.mlp import GatedMLP
from intarsia.model.blocks.norm import RMSNorm
from intarsia.model.blocks.vocabulary import Embedding, Head
from intarsia.model.spec import ModelSpec


def qwen2(hf: Any) -> ModelSpec:
    layers = [PreNormLayer.of(hf, Attention.of(hf, kind, qkv_bias=True), GatedMLP.of(hf)) for kind in hf.layer_types]
    return ModelSpec.of(hf, Embedding.of(hf), layers, Head.of(hf))


def qwen3(hf: Any) -> ModelSpec:
    def attention(layer_type: str) -> Attention:
        return replace(
            Attention.of(hf, layer_type, qkv_bias=hf.attention_bias, out_bias=hf.attention_bias),
            q_norm=RMSNorm.of(hf, "self_attn.q_norm", hf.head_dim),
            k_norm=RMSNorm.of(hf, "self_attn.k_norm", hf.head_dim),
        )

    layers = [PreNormLayer.of(hf, attention(kind), GatedMLP.of(hf)) for kind in hf.layer_types]
    return ModelSpec.of(hf, Embedding.of(hf), layers, Head.of(hf))
