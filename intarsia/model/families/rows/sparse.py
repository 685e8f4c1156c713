"""Lists the model types that have experts, and the usual attention."""

from dataclasses import replace
from typing import Any

from intarsia.model.block import Block
from intarsia.model.blocks.attention import Attention
from intarsia.model.blocks.attention_kinds import AttentionWithGate, GatedAttention, SinkAttention
from intarsia.model.blocks.experts import Experts, WithSharedExpert
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.norm import RMSNorm
from intarsia.model.blocks.router import CappedRouter, LogitBalancedRouter, Router, ScoringRouter, SparseMixer
from intarsia.model.blocks.wrappers import Scaled
from intarsia.model.families.qwen import has_experts
from intarsia.model.families.qwen3_5 import GatedSharedExpert
from intarsia.model.families.rows.attention import (
    all_sliding,
    as_a,
    attention,
    clipped,
    head_norms,
    listed,
    norms_across_heads,
    pairwise_rope,
    rope_only_if_sliding,
    when,
)
from intarsia.model.families.rows.decoder import Decoder, in_sequence, layer_norm
from intarsia.model.families.rows.dense import (
    COHERE,
    ERNIE,
    EXAONE4_ATTENTION,
    HUNYUAN,
    NORMS_ON_BOTH_SIDES,
    NORMS_ONLY_AFTER,
)
from intarsia.model.families.rows.mlp import (
    DEEPSEEK_EXPERTS,
    after_the_first,
    balanced_router,
    by_layer,
    experts,
    gated_mlp,
    grouped_router,
    listed_as_sparse,
    router,
    shared_experts,
)
from intarsia.model.families.rows.settings import root_of_width


def _gated_shared_expert(hf: Any, index: int) -> Block:
    return GatedSharedExpert(hf.hidden_size, _SHARED_EXPERT(hf, index))


def _ernie_has_experts(hf: Any, index: int) -> bool:
    return (index + 1) % hf.moe_layer_interval == 0 and hf.moe_layer_start_index <= index <= hf.moe_layer_end_index


def _afmoe_gate(hf: Any, index: int, block: Attention) -> Attention:
    return AttentionWithGate(**vars(block), gate=Linear.of("self_attn.gate_proj"), gate_width=block.head_dim)


def _laguna_heads_and_gate(hf: Any, index: int, block: Attention) -> Attention:
    block = replace(block, heads=hf.num_attention_heads_per_layer[index])
    width = 1 if hf.gating in (True, "per-head") else block.head_dim
    return AttentionWithGate(**vars(block), gate=Linear.of("self_attn.g_proj"), gate_width=width, is_softplus=True)


def _laguna_router(hf: Any, index: int) -> Router:
    plain = balanced_router(scale="moe_routed_scaling_factor")(hf, index)
    cap = hf.moe_router_logit_softcapping
    return CappedRouter(**vars(plain), soft_cap=cap) if cap > 0 else plain


def _cohere_rope(hf: Any, index: int, block: Attention) -> Attention:
    """Keeps the rope of a sliding layer, and of the first, dense layers if all of those are full."""
    is_forced = not listed_as_sparse(hf, index) and hf.prefix_dense_sliding_window_pattern == 1
    return block if is_forced else rope_only_if_sliding(hf, index, block)


def _cohere_experts(hf: Any, index: int) -> Block:
    routers = {"softmax": router(renormalises=True), "sigmoid": router(ScoringRouter)}
    factors = {"sum": 1.0, "average": 0.5}
    for key, known in (("expert_selection_fn", routers), ("shared_expert_combination_strategy", factors)):
        if getattr(hf, key) not in known:
            raise ValueError(f"The model's config has {key} {getattr(hf, key)!r}; expected {' or '.join(known)}.")
    shared = shared_experts("num_shared_experts", "intermediate_size")
    block = experts(routers[hf.expert_selection_fn], "intermediate_size", shared)(hf, index)
    if not isinstance(block, WithSharedExpert):
        return block
    return Scaled(factors[hf.shared_expert_combination_strategy], block)


def _cohere_norm(hf: Any, module: str) -> Block:
    return COHERE.norm(hf, module) if hf.rms_norm_eps is None else RMSNorm.of(hf, module)


def _dbrx_heads_and_rope(hf: Any, index: int, block: Attention) -> Attention:
    """Takes the rope's theta from attn_config, where published checkpoints have it. transformers 5 overlooks that."""
    assert block.rope
    rope = replace(block.rope, rope_theta=getattr(hf.attn_config, "rope_theta", block.rope.rope_theta))
    return replace(block, kv_heads=hf.attn_config.kv_n_heads, rope=rope)


def _dbrx_experts(hf: Any, index: int) -> Block:
    own = hf.ffn_config
    order = own.moe_normalize_expert_weights
    if order not in (None, 1):
        raise ValueError(f"The model's config has moe_normalize_expert_weights {order!r}, and only 1 is supported.")
    return Experts(
        router=Router(hf.hidden_size, own.moe_num_experts, own.moe_top_k, Linear.of("ffn.router.layer"), order == 1),
        hidden_size=hf.hidden_size,
        intermediate_size=own.ffn_hidden_size,
        activation=own.ffn_act_fn.get("name", "silu"),
        up=Linear.of("ffn.experts.{}.gate_proj", "ffn.experts.{}.up_proj"),
        down=Linear.of("ffn.experts.{}.down_proj", transposed=True),
    )


_SHARED_EXPERT = gated_mlp("mlp.shared_expert", "shared_expert_intermediate_size")
_WIDE_SHARED_EXPERTS = gated_mlp("mlp.shared_experts", "shared_expert_intermediate_size")
_OLMO_EXPERTS = experts(router(), "intermediate_size")
_SARVAM = Decoder(
    attention=attention(
        when("use_qk_norm", head_norms("query_layernorm", "key_layernorm", "attention")),
        out_bias=False,
        partial_rope=True,
        module="attention",
        qkv=("query_key_value",),
        out="dense",
    ),
    mlp=by_layer(after_the_first(), DEEPSEEK_EXPERTS),
    embedding="model.word_embeddings",
)

ROWS = {
    "afmoe": Decoder(
        attention=attention(head_norms(), rope_only_if_sliding, _afmoe_gate, layer_type=listed),
        mlp=by_layer(
            after_the_first("num_dense_layers"),
            experts(balanced_router(scale="route_scale"), shared=shared_experts("num_shared_experts")),
        ),
        layer=in_sequence(
            before=("input_layernorm", "pre_mlp_layernorm"), after=("post_attention_layernorm", "post_mlp_layernorm")
        ),
        before_layers=lambda hf: Scaled(root_of_width(hf)) if hf.mup_enabled else None,
    ),
    "aria_text": Decoder(
        mlp=experts(
            router(module="mlp.router", count="moe_num_experts", top_k="moe_topk", renormalises=True),
            size="intermediate_size",
            shared=shared_experts("moe_num_shared_experts", "intermediate_size", "mlp_bias"),
            activation=lambda hf: "silu",
        )
    ),
    "cohere2_moe": replace(
        COHERE,
        attention=attention(pairwise_rope, _cohere_rope, layer_type=listed),
        mlp=by_layer(
            listed_as_sparse,
            _cohere_experts,
            gated_mlp(size=lambda hf: hf.prefix_dense_intermediate_size or hf.intermediate_size),
        ),
        norm=_cohere_norm,
    ),
    "dbrx": Decoder(
        attention=attention(
            _dbrx_heads_and_rope,
            clipped(lambda hf: hf.attn_config.clip_qkv),
            bias=False,
            module="norm_attn_norm.attn",
            qkv=("Wqkv",),
            out="out_proj",
        ),
        mlp=_dbrx_experts,
        norm=layer_norm(1e-5, has_bias=False),
        layer=in_sequence(before=("norm_attn_norm.norm_1", "norm_attn_norm.norm_2")),
        embedding="transformer.wte",
        layers="transformer.blocks",
        final_norm="transformer.norm_f",
    ),
    "dots1": Decoder(
        attention=attention(head_norms(), layer_type=listed), mlp=by_layer(after_the_first(), DEEPSEEK_EXPERTS)
    ),
    "ernie4_5_moe": replace(
        ERNIE,
        mlp=by_layer(
            _ernie_has_experts,
            experts(balanced_router(is_softmax=True), shared=shared_experts("moe_num_shared_experts", bias="use_bias")),
            ERNIE.mlp,
        ),
        head={"has_bias": "use_bias"},
    ),
    "exaone_moe": Decoder(
        attention=EXAONE4_ATTENTION,
        mlp=by_layer(listed_as_sparse, experts(grouped_router, shared=shared_experts("num_shared_experts"))),
    ),
    "flex_olmo": Decoder(attention=attention(norms_across_heads), mlp=_OLMO_EXPERTS, layer=NORMS_ONLY_AFTER),
    "flint": Decoder(
        attention=attention(head_norms(), rope_only_if_sliding, as_a(SinkAttention), layer_type=listed),
        mlp=by_layer(has_experts, experts(router(ScoringRouter), shared=_SHARED_EXPERT)),
    ),
    "hunyuan_v1_moe": replace(
        HUNYUAN,
        mlp=experts(router(module="mlp.gate.wg", renormalises=True), "intermediate_size", gated_mlp("mlp.shared_mlp")),
    ),
    "hy_v3": Decoder(
        attention=attention(head_norms()),
        mlp=by_layer(
            listed_as_sparse,
            experts(
                balanced_router(scale="router_scaling_factor"),
                shared=shared_experts("num_shared_experts", bias="mlp_bias"),
            ),
            gated_mlp(bias="mlp_bias"),
        ),
    ),
    "kolibri1": Decoder(
        attention=EXAONE4_ATTENTION,
        mlp=experts(balanced_router(LogitBalancedRouter, renormalises="norm_topk_prob"), shared=_WIDE_SHARED_EXPERTS),
        layer=NORMS_ON_BOTH_SIDES,
    ),
    "laguna": Decoder(
        attention=attention(head_norms(), _laguna_heads_and_gate, layer_type=listed, partial_rope=True),
        mlp=by_layer(listed_as_sparse, experts(_laguna_router, shared=_WIDE_SHARED_EXPERTS)),
        requires={"moe_apply_router_weight_on_input": False},
    ),
    "mellum": Decoder(
        attention=attention(head_norms(), layer_type=listed), mlp=by_layer(listed_as_sparse, experts(router()))
    ),
    "minicpm5_moe": Decoder(
        attention=attention(as_a(GatedAttention), qkv=("q_gate_proj", "k_proj", "v_proj")),
        mlp=by_layer(listed_as_sparse, DEEPSEEK_EXPERTS),
    ),
    "minimax_m2": Decoder(
        attention=attention(norms_across_heads, bias=False, partial_rope=True),
        mlp=experts(balanced_router(), "intermediate_size"),
    ),
    "olmoe": Decoder(attention=attention(norms_across_heads, clipped()), mlp=_OLMO_EXPERTS),
    "param2moe": _SARVAM,
    "phimoe": Decoder(
        attention=attention(layer_type=all_sliding),
        mlp=experts(
            router(
                SparseMixer,
                module="mlp.router",
                count="num_local_experts",
                renormalises=False,
                margin=lambda hf: 2 * hf.router_jitter_noise,
            ),
            size="intermediate_size",
        ),
        norm=layer_norm("rms_norm_eps"),
        head={"has_bias": "lm_head_bias"},
        requires={"num_experts_per_tok": 2},
    ),
    "qwen2_moe": Decoder(
        attention=attention(layer_type=listed, bias="qkv_bias", out_bias=False),
        mlp=by_layer(has_experts, experts(router(), shared=_gated_shared_expert)),
    ),
    "sarvam_moe": _SARVAM,
    "solar_open": Decoder(attention=attention(out_bias=False, partial_rope=True), mlp=DEEPSEEK_EXPERTS),
}
