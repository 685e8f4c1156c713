"""Lists the model types from before Llama, which have layer norms, MLPs without a gate, and names of their own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from intarsia.model.block import Block
from intarsia.model.blocks.attention import Attention
from intarsia.model.blocks.attention_kinds import InterleavedAttention
from intarsia.model.blocks.positions import LearnedPositions
from intarsia.model.blocks.rope import PairwiseRope
from intarsia.model.families.rows.attention import (
    as_a,
    attention,
    head_layer_norms,
    interleaved_by_kv_head,
    no_rope,
    scaled_by,
    when,
)
from intarsia.model.families.rows.decoder import BuildNorm, Decoder, either, in_parallel, in_sequence, layer_norm
from intarsia.model.families.rows.mlp import plain_mlp
from intarsia.model.families.rows.settings import root_of_width

_TORCH_EPS = 1e-5  # These models' layer norms have torch's default.
_CODEGEN_GROUPS = 4  # CodeGen's matrix is laid out for the four devices that it was trained on.
_GPTJ_THETA = 10_000.0


def _learned_positions(module: str, offset: int = 0) -> Callable[[Any], Block]:
    return lambda hf: LearnedPositions(module, hf.max_position_embeddings, hf.hidden_size, offset)


def _inner_size(hf: Any) -> int:
    return hf.n_inner or 4 * hf.hidden_size


def _gptj_rope(hf: Any, index: int, block: Attention) -> Attention:
    return replace(block, rope=PairwiseRope(hf.rotary_dim or block.head_dim, _GPTJ_THETA))


def _local_window(hf: Any, index: int, block: Attention) -> Attention:
    return replace(block, window=hf.window_size if hf.attention_layers[index] == "local" else None)


def _bigcode_heads(hf: Any, index: int, block: Attention) -> Attention:
    if hf.multi_query:
        return replace(block, kv_heads=1)
    return interleaved_by_kv_head(hf, index, replace(block, kv_heads=block.heads))


def _falcon_heads(hf: Any, index: int, block: Attention) -> Attention:
    if hf.multi_query and not hf.new_decoder_architecture:
        return replace(block, kv_heads=1)
    kv_heads = hf.num_kv_heads if hf.new_decoder_architecture else block.heads
    return interleaved_by_kv_head(hf, index, replace(block, kv_heads=kv_heads))


def _falcon_layer(hf: Any, norm: BuildNorm, attention: Block, mlp: Block) -> Block:
    if not hf.parallel_attn:
        if hf.new_decoder_architecture:
            raise ValueError("The model's config has new_decoder_architecture, which needs parallel_attn.")
        return in_sequence()(hf, norm, attention, mlp)
    has_two_norms = hf.new_decoder_architecture and hf.num_ln_in_parallel_attn != 1
    return (in_parallel("ln_attn", "ln_mlp") if has_two_norms else in_parallel())(hf, norm, attention, mlp)


_LIKE_GPT2 = Decoder(
    norm=layer_norm("layer_norm_epsilon"),
    layer=in_sequence(before=("ln_1", "ln_2")),
    embedding="transformer.wte",
    layers="transformer.h",
    final_norm="transformer.ln_f",
)
_GPTJ = replace(
    _LIKE_GPT2,
    attention=attention(_gptj_rope, bias=False, module="attn", out="out_proj"),
    mlp=plain_mlp("mlp.fc_in", "mlp.fc_out", _inner_size, bias=True, activation="activation_function"),
    layer=in_parallel("ln_1"),
    head={"has_bias": True},
)
_NEOX_MLP = plain_mlp("mlp.dense_h_to_4h", "mlp.dense_4h_to_h", bias=True)
_OPT_LAYER = in_sequence(before=("self_attn_layer_norm", "final_layer_norm"))

ROWS = {
    "biogpt": Decoder(
        attention=attention(no_rope, bias=True, out="out_proj"),
        mlp=plain_mlp("fc1", "fc2", bias=True),
        norm=layer_norm(_TORCH_EPS),
        layer=_OPT_LAYER,
        embedding="biogpt.embed_tokens",
        layers="biogpt.layers",
        final_norm="biogpt.layer_norm",
        head_module="output_projection",
        embedding_scale=lambda hf: root_of_width(hf) if hf.scale_embedding else 1.0,
        before_layers=_learned_positions("biogpt.embed_positions", offset=2),
    ),
    "codegen": replace(
        _GPTJ,
        attention=attention(
            _gptj_rope,
            as_a(InterleavedAttention, groups=_CODEGEN_GROUPS, has_values_first=True),
            bias=False,
            module="attn",
            qkv=("qkv_proj",),
            out="out_proj",
        ),
    ),
    "falcon": replace(
        _LIKE_GPT2,
        attention=attention(_falcon_heads, bias="bias", module="self_attention", qkv=("query_key_value",), out="dense"),
        mlp=plain_mlp("mlp.dense_h_to_4h", "mlp.dense_4h_to_h", "ffn_hidden_size", "bias", "activation"),
        layer=_falcon_layer,
        embedding="transformer.word_embeddings",
        requires={"alibi": False},
    ),
    "gpt_bigcode": replace(
        _LIKE_GPT2,
        attention=attention(
            no_rope,
            scaled_by(lambda hf: None if hf.scale_attn_weights else 1.0),
            _bigcode_heads,
            bias=True,
            module="attn",
            qkv=("c_attn",),
            out="c_proj",
        ),
        mlp=plain_mlp("mlp.c_fc", "mlp.c_proj", _inner_size, bias=True, activation="activation_function"),
        before_layers=_learned_positions("transformer.wpe"),
    ),
    "gpt_neo": replace(
        _LIKE_GPT2,
        attention=attention(
            no_rope, _local_window, scaled_by(1.0), bias=False, out_bias=True, module="attn.attention", out="out_proj"
        ),
        mlp=plain_mlp(
            "mlp.c_fc",
            "mlp.c_proj",
            lambda hf: hf.intermediate_size or 4 * hf.hidden_size,
            bias=True,
            activation="activation_function",
        ),
        before_layers=_learned_positions("transformer.wpe"),
    ),
    "gpt_neox": Decoder(
        attention=attention(
            as_a(Attention, kv_heads="num_attention_heads"),
            interleaved_by_kv_head,
            partial_rope=True,
            module="attention",
            qkv=("query_key_value",),
            out="dense",
        ),
        mlp=_NEOX_MLP,
        norm=layer_norm(),
        layer=either("use_parallel_residual", in_parallel(mlp_norm="post_attention_layernorm"), in_sequence()),
        embedding="gpt_neox.embed_in",
        layers="gpt_neox.layers",
        final_norm="gpt_neox.final_layer_norm",
    ),
    "gptj": _GPTJ,
    "opt": Decoder(
        attention=attention(no_rope, bias="enable_bias", out="out_proj"),
        mlp=plain_mlp("fc1", "fc2", "ffn_dim", "enable_bias", "activation_function"),
        norm=layer_norm(_TORCH_EPS),
        layer=_OPT_LAYER,
        embedding="model.decoder.embed_tokens",
        layers="model.decoder.layers",
        final_norm="model.decoder.final_layer_norm",
        before_layers=_learned_positions("model.decoder.embed_positions", offset=2),
        requires={
            "word_embed_proj_dim": "hidden_size",
            "do_layer_norm_before": True,
            "_remove_final_layer_norm": False,
            "layer_norm_elementwise_affine": True,
        },
    ),
    "persimmon": Decoder(
        attention=attention(
            as_a(Attention, kv_heads="num_attention_heads"),
            when("qk_layernorm", head_layer_norms),
            interleaved_by_kv_head,
            bias=True,
            partial_rope=True,
            qkv=("query_key_value",),
            out="dense",
        ),
        mlp=_NEOX_MLP,
        norm=layer_norm(),
        final_norm="model.final_layernorm",
    ),
}
