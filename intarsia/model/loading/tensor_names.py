"""Matches the names that blocks give their tensors with those that checkpoints have."""

import re
from collections.abc import Container, Iterator

# transformers' own table cannot be imported without torch, so a test holds this one to it.
_RENAMINGS = (
    # Nemotron has these names on the hub.
    (r"^(model\.)?backbone\.", "model."),
    (r"^model\.embedding\.", "model.embeddings."),
    # A trainer's wrapper puts the model's prefix before every name once more.
    (r"^(model|transformer)\.(\1\.)+", r"\1."),
    (r"^(model|transformer)\.lm_head\.", "lm_head."),
    # Qwen3-ASR's first checkpoints have these names.
    (r"^thinker\.", ""),
    (r"^audio_tower\.proj([12])\.", r"multi_modal_projector.linear_\1."),
    # Models with a tower nest their parts in several ways, which differ between the hub and transformers 5.
    (r"^(model\.)?language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?(language_model|text_model)\.(model\.|language_model\.)*", "model."),
    (r"^(model\.)?(vision_tower\.vision_model|vision_tower|vision_model|visual)\.", "vision."),
    (r"^model\.(multi_modal_projector|connector|image_newline|embed_vision|vision_embedder)", r"\1"),
    (r"^model\.(audio_tower|embed_audio)", r"\1"),
    (r"^embed_vision\.(patch_|pos_)", r"vision_embedder.\1"),
    (r"^embed_vision\.multimodal_embedder\.", "embed_vision."),
    # Mixtral has these names on the hub.
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
    (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
    (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
    # Granite and Aria have these names for their fused experts on the hub.
    (r"\.mlp\.(input_linear|experts\.fc1)\.weight", ".mlp.experts.gate_up_proj"),
    (r"\.mlp\.(output_linear|experts\.fc2)\.weight", ".mlp.experts.down_proj"),
    (r"\.mlp\.router\.layer\.", ".mlp.router."),
    # A router's matrix and its correction have many names.
    (r"\.mlp\.router\.gate\.", ".mlp.gate."),
    (
        r"\.(mlp|moe)\.((gate|router|experts|moe_statics)\.)*(expert_bias|e_score_correction_bias)$",
        ".mlp.gate.e_score_correction_bias",
    ),
    # GPT-NeoX, Kolibri, Flint and A.X K2 have these names on the hub.
    (r"^embed_out\.", "lm_head."),
    (r"\.post_attn_norm\.", ".post_self_attn_layernorm."),
    (r"\.self_attn\.softmax_offset$", ".self_attn.sinks"),
    (r"layernorm\.W_down\.", "layernorm.mlp.fc1."),
    (r"layernorm\.W_up\.", "layernorm.mlp.fc2."),
)
# These names mean something else in other families, so they are tried only for a tensor that is missing.
# Each entry takes the parts of our name to those of one other spelling.
_OTHER_SPELLINGS = (
    # EXAONE 3 has names like GPT-2's on the hub.
    {
        "model.embed_tokens.": "transformer.wte.",
        "model.layers.": "transformer.h.",
        "model.norm.": "transformer.ln_f.",
        ".self_attn.": ".attn.attention.",
        ".o_proj.": ".out_proj.",
        ".input_layernorm.": ".ln_1.",
        ".post_attention_layernorm.": ".ln_2.",
        ".gate_proj.": ".c_fc_0.",
        ".up_proj.": ".c_fc_1.",
        ".down_proj.": ".c_proj.",
    },
    {"score.": "classifier."},  # GPT-2 and its peers have this name for the head that classifies tokens.
    {".mlp.router.": ".mlp.gate."},
    {".shared_experts.": ".shared_expert."},
    {".shared_experts.": ".shared_mlp."},
    {".q_gate_proj.": ".q_proj."},
    {".q_gate_proj.": ".q_b_proj."},
    {".self_attn.g_proj.": ".self_attn.gate_proj."},
    {".mlp.post_mlp_layernorm.": ".post_mlp_layernorm."},
    {".post_mlp_layernorm.": ".post_ffn_norm."},
)


def our_name(name: str) -> str:
    for pattern, ours in _RENAMINGS:
        name = re.sub(pattern, ours, name)
    return name


def find_name(name: str, stored: Container[str]) -> str | None:
    """Returns the name under which a tensor is stored, or None."""
    return next((one for one in _spellings(name) if one in stored), None)


def _spellings(name: str) -> Iterator[str]:
    """A model that was saved without its head lacks the first word of each name, such as `model` or `transformer`."""
    for parts in ({}, *_OTHER_SPELLINGS):
        other = name
        for ours, theirs in parts.items():
            other = other.replace(ours, theirs)
        yield other
        yield other.partition(".")[2]
