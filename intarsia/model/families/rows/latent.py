"""Lists the model types that have latent attention."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from intarsia.model.block import Block
from intarsia.model.blocks.latent_attention import LatentAttention
from intarsia.model.blocks.norm import RMSNorm
from intarsia.model.blocks.router import GroupedRouter, Router
from intarsia.model.blocks.wrappers import Chain
from intarsia.model.families.mistral import PositionScale
from intarsia.model.families.rows.decoder import Decoder, in_sequence
from intarsia.model.families.rows.granite import with_scaled_sub_layers
from intarsia.model.families.rows.mlp import (
    DEEPSEEK_EXPERTS,
    after_the_first,
    by_layer,
    experts,
    gated_mlp,
    listed_as_sparse,
    shared_experts,
)
from intarsia.model.families.rows.settings import Setting, value_of
from intarsia.model.spec import ModelSpec


def latent_attention(has_pairwise_rope: Setting = "rope_interleave") -> Callable[[Any, int], LatentAttention]:
    return lambda hf, index: LatentAttention.of(hf, has_pairwise_rope=value_of(has_pairwise_rope, hf))


def without_indexer(family: Callable[[Any], ModelSpec]) -> Callable[[Any], ModelSpec]:
    """Leaves out a sparse indexer, which changes nothing until there are more positions than it may choose."""

    def capped(hf: Any) -> ModelSpec:
        spec = family(hf)
        if spec.max_positions <= hf.index_topk:
            return spec
        why = "beyond its index_topk the model needs a sparse indexer, which Intarsia lacks"
        return replace(spec, max_positions=hf.index_topk, why_capped=why)

    return capped


def _softmax_router(hf: Any, index: int) -> GroupedRouter:
    return replace(GroupedRouter.of(hf, "mlp.gate"), is_softmax=True, correction=None)


def _deepseek_v2_router(hf: Any, index: int) -> Router:
    router = replace(_softmax_router(hf, index), renormalises=False, counted=1)
    if hf.topk_method not in ("greedy", "group_limited_greedy"):
        raise ValueError(f"The topk_method {hf.topk_method!r} is not supported.")
    return replace(router, groups=1, top_groups=1) if hf.topk_method == "greedy" else router


def _mistral4_attention(hf: Any, index: int) -> Block:
    """Leaves YaRN's factor off the scores, as Mistral's own parameters ask. transformers applies it."""
    rope = hf.rope_parameters
    by_position = PositionScale(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])
    block = latent_attention()(hf, index)
    return replace(block, query_scale=by_position, scale=block.query_dim**-0.5)


def _normed_experts(hf: Any, index: int) -> Block:
    return Chain(DEEPSEEK_EXPERTS(hf, index), RMSNorm.of(hf, "mlp.post_mlp_layernorm"))


_DEEPSEEK_V3 = Decoder(attention=latent_attention(), mlp=by_layer(after_the_first(), DEEPSEEK_EXPERTS))
_WITH_INDEXER = without_indexer(
    Decoder(attention=latent_attention(True), mlp=by_layer(listed_as_sparse, DEEPSEEK_EXPERTS))
)

ROWS: dict[str, Callable[[Any], ModelSpec]] = {
    "axk1": Decoder(attention=latent_attention(), mlp=by_layer(listed_as_sparse, _normed_experts)),
    "deepseek_v2": Decoder(
        attention=latent_attention(True),
        mlp=by_layer(
            after_the_first(),
            experts(_deepseek_v2_router, shared=shared_experts(bias="mlp_bias")),
            gated_mlp(bias="mlp_bias"),
        ),
        requires={"norm_topk_prob": False},
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _WITH_INDEXER,
    "glm4_moe_lite": Decoder(attention=latent_attention(), mlp=by_layer(listed_as_sparse, DEEPSEEK_EXPERTS)),
    "glm_moe_dsa": _WITH_INDEXER,
    "kimi_k2": _DEEPSEEK_V3,
    "minicpm3": Decoder(
        attention=latent_attention(False),
        mlp=gated_mlp(bias="mlp_bias"),
        layer=with_scaled_sub_layers(in_sequence(), lambda hf: hf.scale_depth / math.sqrt(hf.num_hidden_layers)),
        embedding_scale="scale_emb",
        head={"scale": lambda hf: 1 / hf.logits_scaling},
    ),
    "mistral4": Decoder(
        attention=_mistral4_attention,
        mlp=by_layer(after_the_first(), experts(_softmax_router, shared=shared_experts())),
    ),
    "sarvam_mla": _DEEPSEEK_V3,
    "youtu": Decoder(attention=latent_attention()),
}
