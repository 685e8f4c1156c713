from dataclasses import replace
from typing import Any

from intarsia.model.config import DecoderConfig
from intarsia.model.rope import Rope


def gemma2(hf: Any) -> DecoderConfig:
    if getattr(hf, "use_bidirectional_attention", False):
        raise ValueError("The model's config sets use_bidirectional_attention, which is not supported.")
    return DecoderConfig.from_transformers(
        hf,
        activation=hf.hidden_activation,
        attention_scale=hf.query_pre_attn_scalar**-0.5,
        qkv_bias=hf.attention_bias,
        out_bias=hf.attention_bias,
        post_norms=True,
        norm_offset=1.0,
        embedding_scale=hf.hidden_size**0.5,
        attention_soft_cap=hf.attn_logit_softcapping,
        logit_soft_cap=hf.final_logit_softcapping,
        renamed={"mlp_norm": "pre_feedforward_layernorm"},
    )


def gemma3(hf: Any) -> DecoderConfig:
    # Gemma 3's config has attn_logit_softcapping, but transformers never applies it.
    # Its max_position_embeddings already counts the rope's scaling.
    return replace(gemma2(hf), qk_norm=True, attention_soft_cap=None, max_positions=_positions(hf))


def _positions(hf: Any) -> int:
    rope = Rope.of(hf, "full_attention")
    length = hf.max_position_embeddings
    return length if rope.rope_type == "linear" else rope.context_length(length)
