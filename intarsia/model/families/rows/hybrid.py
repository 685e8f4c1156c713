"""Lists the model types in which some layers have recurrent state in place of attention."""

from dataclasses import replace
from typing import Any

from intarsia.model.block import Block
from intarsia.model.blocks.attention import Attention
from intarsia.model.blocks.attention_kinds import AttentionWithGate
from intarsia.model.blocks.convolution import Convolution
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.mamba2 import Mamba2
from intarsia.model.blocks.norm import RMSNorm, UnitNorm
from intarsia.model.blocks.router import ScoringRouter
from intarsia.model.blocks.short_conv import ShortConv
from intarsia.model.families.rows.attention import attention, listed, no_rope, when
from intarsia.model.families.rows.decoder import Decoder, either, in_sequence
from intarsia.model.families.rows.granite import GRANITE, OWN_SCALE, SHARED_MLP, WITH_SHARED_MLP
from intarsia.model.families.rows.mlp import after_the_first, by_layer, experts, gated_mlp, router
from intarsia.model.families.rows.settings import BuildBlock, Setting
from intarsia.model.params import Split
from intarsia.ops.integers import round_up


def _mamba_or(attends: BuildBlock) -> BuildBlock:
    def build(hf: Any, index: int) -> Block:
        if hf.layers_block_type[index] != "linear_attention":
            return attends(hf, index)
        inner = Split(hf.mamba_n_heads, hf.mamba_d_head)
        keys = Split(hf.mamba_n_groups, hf.mamba_d_state, uneven="copy")
        lowest, highest = hf.time_step_limit
        return Mamba2(
            module="mamba",
            hidden_size=hf.hidden_size,
            heads=hf.mamba_n_heads,
            head_dim=hf.mamba_d_head,
            groups=hf.mamba_n_groups,
            state_size=hf.mamba_d_state,
            activation=hf.hidden_act,
            time_step_limits=(lowest, highest),
            bias=hf.mamba_proj_bias,
            convolution=Convolution("mamba.conv1d", (inner, keys, keys), hf.mamba_d_conv, hf.mamba_conv_bias),
            norm=UnitNorm(hf.rms_norm_eps),
        )

    return build


def _convolution_or(attends: BuildBlock) -> BuildBlock:
    def build(hf: Any, index: int) -> Block:
        if hf.layer_types[index] != "conv":
            return attends(hf, index)
        convolution = Convolution("conv.conv", (Split(hf.hidden_size),), hf.conv_L_cache, hf.conv_bias)
        return ShortConv(hf.hidden_size, convolution)

    return build


def _lfm_norm(hf: Any, module: str, size: int | None = None) -> Block:
    return RMSNorm(module, size or hf.hidden_size, hf.norm_eps)


def _lfm2_head_norms(hf: Any, index: int, block: Attention) -> Attention:
    q_norm, k_norm = (_lfm_norm(hf, f"self_attn.{name}_layernorm", block.head_dim) for name in "qk")
    return replace(block, q_norm=q_norm, k_norm=k_norm)


def _lfm3_head_norms_and_gate(hf: Any, index: int, block: Attention) -> Attention:
    q_norm, k_norm = (_lfm_norm(hf, f"self_attn.{name}_norm", block.head_dim) for name in "qk")
    block = replace(block, q_norm=q_norm, k_norm=k_norm)
    if not hf.use_attention_gate:
        return block
    return AttentionWithGate(**vars(block), gate=Linear.of("self_attn.g_proj"), gate_width=1)


def _silu(hf: Any) -> str:
    return "silu"


def _lfm_mlp(size: Setting = "intermediate_size") -> BuildBlock:
    return gated_mlp("feed_forward", size, activation=_silu, gate_up=("w1", "w3"), down="w2")


def _lfm2_width(hf: Any) -> int:
    if not hf.block_auto_adjust_ff_dim:
        return hf.intermediate_size
    size = int(2 * hf.intermediate_size / 3)
    if hf.block_ffn_dim_multiplier is None:
        return size
    return round_up(int(hf.block_ffn_dim_multiplier * size), hf.block_multiple_of)


_LFM_NORMS = "operator_norm", "ffn_norm"
_LFM2 = Decoder(
    attention=_convolution_or(attention(_lfm2_head_norms, layer_type=listed, bias=False, out="out_proj")),
    mlp=_lfm_mlp(_lfm2_width),
    norm=_lfm_norm,
    layer=in_sequence(before=_LFM_NORMS),
    final_norm="model.embedding_norm",
)
_LFM2_ROUTER = router(
    ScoringRouter,
    module="feed_forward.gate",
    correction=lambda hf: "feed_forward.expert_bias" if hf.use_expert_bias else None,
    scale="routed_scaling_factor",
)

ROWS = {
    "bamba": Decoder(
        attention=_mamba_or(attention(partial_rope=True)),
        mlp=gated_mlp("feed_forward", bias="mlp_bias"),
        layer=in_sequence(before=("input_layernorm", "pre_ff_layernorm")),
        final_norm="model.final_layernorm",
    ),
    "granitemoehybrid": replace(
        GRANITE,
        attention=_mamba_or(attention(OWN_SCALE, when(lambda hf: hf.position_embedding_type != "rope", no_rope))),
        mlp=by_layer(lambda hf, index: hf.num_local_experts > 0, WITH_SHARED_MLP, SHARED_MLP),
    ),
    "lfm2": _LFM2,
    "lfm2_moe": replace(
        _LFM2,
        mlp=by_layer(
            after_the_first("num_dense_layers"),
            experts(_LFM2_ROUTER, module="feed_forward.experts", activation=_silu),
            _lfm_mlp(),
        ),
    ),
    "lfm3": replace(
        _LFM2,
        attention=_convolution_or(attention(_lfm3_head_norms_and_gate, layer_type=listed)),
        mlp=_lfm_mlp(),
        layer=either(
            "use_sandwich_norm", in_sequence(_LFM_NORMS, after=("post_operator_norm", "post_ffn_norm")), _LFM2.layer
        ),
    ),
}
