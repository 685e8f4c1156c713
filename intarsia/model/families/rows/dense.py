"""Lists the dense model types that have Llama's names for their layers."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float

from intarsia.model.blocks.attention import Attention
from intarsia.model.blocks.attention_kinds import LateNormAttention
from intarsia.model.blocks.mlp import XieluMLP
from intarsia.model.blocks.norm import UnitLayerNorm, UnitNorm
from intarsia.model.blocks.rope import Rope
from intarsia.model.families.rows.attention import (
    all_sliding,
    as_a,
    attention,
    clipped,
    head_layer_norms,
    head_norms,
    layer_norms_by_head,
    listed,
    no_rope,
    norms_across_heads,
    pairwise_rope,
    rope_only_if_sliding,
    when,
)
from intarsia.model.families.rows.decoder import Decoder, either, in_parallel, in_sequence, layer_norm, norm_plus_one
from intarsia.model.families.rows.mlp import gated_mlp, plain_mlp
from intarsia.model.families.rows.settings import root_of_width


@dataclass(frozen=True)
class _BackwardRope(Rope):
    """A rope that turns the other way."""

    def frequencies(self) -> Float[np.ndarray, " head_dim/2"]:
        return -super().frequencies()


def _nanochat_rope_and_norms(hf: Any, index: int, block: Attention) -> Attention:
    assert block.rope
    norm = UnitNorm(hf.rms_norm_eps)
    return replace(block, rope=_BackwardRope(**vars(block.rope)), q_norm=norm, k_norm=norm)


def _rope_where_listed(hf: Any, index: int, block: Attention) -> Attention:
    """Obeys no_rope_layers, in which a 1 means that the layer has a rope."""
    return block if hf.no_rope_layers[index] else no_rope(hf, index, block)


def _theta_raised_by_alpha(hf: Any, index: int, block: Attention) -> Attention:
    rope = block.rope
    alpha = hf.rope_parameters.get("alpha")
    if not (rope and rope.rope_type == "dynamic" and alpha):
        return block
    theta = rope.rope_theta * alpha ** (rope.head_dim / (rope.head_dim - 2))
    return replace(block, rope=replace(rope, rope_theta=theta))


NORMS_ONLY_AFTER = in_sequence(before=None, after=("post_attention_layernorm", "post_feedforward_layernorm"))
NORMS_ON_BOTH_SIDES = in_sequence(after=("post_self_attn_layernorm", "post_mlp_layernorm"))
# If the model has a window, its full layers have no rope.
EXAONE4_ATTENTION = attention(head_norms(), when("sliding_window", rope_only_if_sliding), layer_type=listed, bias=False)
ERNIE = Decoder(attention=attention(pairwise_rope, bias="use_bias"), mlp=gated_mlp(bias="use_bias"))
HUNYUAN = Decoder(
    attention=attention(_theta_raised_by_alpha, head_norms("query_layernorm", "key_layernorm"), as_a(LateNormAttention))
)
COHERE = Decoder(
    attention=attention(pairwise_rope, when("use_qk_norm", layer_norms_by_head("q_norm", "k_norm"))),
    norm=layer_norm(has_bias=False),
    layer=in_parallel(),
    head={"scale": "logit_scale"},
)
_LLAMA = Decoder(mlp=gated_mlp(bias="mlp_bias"))
_FUSED_MLP = gated_mlp(gate_up=("gate_up_proj",))
_GLM = Decoder(attention=attention(pairwise_rope, out_bias=False, partial_rope=True), mlp=_FUSED_MLP)
_APERTUS = Decoder(
    attention=attention(head_norms()),
    mlp=plain_mlp(bias=False, kind=XieluMLP),
    layer=in_sequence(before=("attention_layernorm", "feedforward_layernorm")),
    requires={"hidden_act": lambda hf: "xielu", "sliding_window": False},
)

ROWS = {
    "apertus": _APERTUS,
    "apertus1p5_text": replace(_APERTUS, head={"size": "output_vocab_size"}),
    "arcee": Decoder(mlp=plain_mlp()),
    "cohere": COHERE,
    "cohere2": replace(COHERE, attention=attention(pairwise_rope, rope_only_if_sliding, layer_type=listed)),
    "cwm": replace(_LLAMA, attention=attention(layer_type=listed, bias=False)),
    "ernie4_5": ERNIE,
    "exaone": _LLAMA,
    "exaone4": Decoder(attention=EXAONE4_ATTENTION, layer=NORMS_ONLY_AFTER),
    "gemma": Decoder(
        norm=norm_plus_one, embedding_scale=root_of_width, requires={"use_bidirectional_attention": False}
    ),
    "glm": _GLM,
    "glm4": replace(_GLM, layer=NORMS_ON_BOTH_SIDES),
    "helium": replace(_LLAMA, attention=attention(pairwise_rope, out_bias=False)),
    "hunyuan_v1_dense": HUNYUAN,
    "internlm3": _LLAMA,
    "iquestcoder": _LLAMA,
    "jais2": Decoder(mlp=plain_mlp(), norm=layer_norm()),
    "nanochat": Decoder(
        attention=attention(_nanochat_rope_and_norms, as_a(LateNormAttention)),
        mlp=plain_mlp("mlp.fc1", "mlp.fc2", bias=False),
        norm=lambda hf, module: UnitNorm(hf.rms_norm_eps),
        before_layers=lambda hf: UnitNorm(hf.rms_norm_eps),
        head={"soft_cap": "final_logit_softcapping"},
    ),
    "nemotron": Decoder(
        attention=attention(partial_rope=True), mlp=plain_mlp(), norm=layer_norm("norm_eps", offset=1.0)
    ),
    "olmo": Decoder(attention=attention(clipped()), norm=lambda hf, module: UnitLayerNorm(1e-5)),
    "olmo2": Decoder(attention=attention(norms_across_heads), layer=NORMS_ONLY_AFTER),
    "olmo3": Decoder(attention=attention(norms_across_heads, layer_type=listed), layer=NORMS_ONLY_AFTER),
    "phi": Decoder(
        attention=attention(when("qk_layernorm", head_layer_norms), bias=True, partial_rope=True, out="dense"),
        mlp=plain_mlp("mlp.fc1", "mlp.fc2", bias=True),
        norm=layer_norm(),
        layer=in_parallel(),
        final_norm="model.final_layernorm",
        head={"has_bias": True},
    ),
    "phi3": Decoder(
        attention=attention(layer_type=all_sliding, bias=False, partial_rope=True, qkv=("qkv_proj",)), mlp=_FUSED_MLP
    ),
    "seed_oss": replace(_LLAMA, attention=attention(out_bias="attention_out_bias")),
    "smollm3": replace(_LLAMA, attention=attention(_rope_where_listed, layer_type=listed)),
    "stablelm": Decoder(
        attention=attention(
            when("qk_layernorm", layer_norms_by_head("q_layernorm.norms.{}", "k_layernorm.norms.{}")),
            bias="use_qkv_bias",
            out_bias=False,
            partial_rope=True,
        ),
        norm=layer_norm(),
        layer=either("use_parallel_residual", in_parallel(), in_sequence()),
    ),
    "starcoder2": Decoder(
        attention=attention(layer_type=all_sliding, bias="use_bias"),
        mlp=plain_mlp("mlp.c_fc", "mlp.c_proj", bias="use_bias"),
        norm=layer_norm("norm_epsilon"),
    ),
    "vaultgemma": Decoder(
        attention=attention(
            as_a(Attention, scale=lambda hf: hf.query_pre_attn_scalar**-0.5, soft_cap="attn_logit_softcapping"),
            layer_type=listed,
        ),
        mlp=gated_mlp(activation="hidden_activation"),
        norm=norm_plus_one,
        layer=in_sequence(before=("input_layernorm", "pre_feedforward_layernorm")),
        embedding_scale=root_of_width,
        head={"soft_cap": "final_logit_softcapping"},
    ),
}
