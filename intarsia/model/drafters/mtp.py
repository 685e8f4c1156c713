"""Drafts with the head for multi-token prediction that some checkpoints have beside their layers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp

from intarsia.model.block import Block
from intarsia.model.blocks.experts import Experts
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.norm import RMSNorm
from intarsia.model.context import LayerContext, PagedKV
from intarsia.model.drafters.drafter import Drafter, Rows, Summaries
from intarsia.model.drafters.vocabulary import DraftVocabulary
from intarsia.model.params import Tree
from intarsia.model.spec import ModelSpec
from intarsia.model.stack import Stack


class _Layout(NamedTuple):
    """Where a family keeps its head. In a name, {after} stands for the number of the model's own layers."""

    count_key: str | None  # The config counts the heads under this key. With None, there is always one.
    layers: str
    embedding_norm: str
    state_norm: str
    join: str
    final_norm: str
    has_layer_of_experts: bool = False  # If True, the experts follow the attention as a layer of their own.


_QWEN = _Layout(None, "mtp.layers.{}.", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
_QWEN3_5 = _QWEN._replace(count_key="mtp_num_hidden_layers")
_GLM = _Layout(
    count_key="num_nextn_predict_layers",
    layers="model.layers.{after}.",
    embedding_norm="model.layers.{after}.enorm",
    state_norm="model.layers.{after}.hnorm",
    join="model.layers.{after}.eh_proj",
    final_norm="model.layers.{after}.shared_head.norm",
)
_NEMOTRON = _Layout(
    count_key="num_nextn_predict_layers",
    layers="mtp.layers.{}.",
    embedding_norm="mtp.layers.0.enorm",
    state_norm="mtp.layers.0.hnorm",
    join="mtp.layers.0.eh_proj",
    final_norm="mtp.layers.1.final_layernorm",
    has_layer_of_experts=True,
)
_SUPPORTED_VALUES: dict[str, list[Any]] = {
    "mtp_hybrid_override_pattern": ["*E"],
    "mtp_layers_block_type": [["full_attention", "moe"], ["attention", "moe"]],
    "mtp_use_dedicated_embeddings": [False],
}
# The key is the language model's model_type.
LAYOUTS = {
    "deepseek_v3": _GLM,
    "deepseek_v32": _GLM,
    "glm4_moe": _GLM,
    "glm4_moe_lite": _GLM,
    "glm_moe_dsa": _GLM,
    "kimi_k2": _GLM,
    "nemotron_h": _NEMOTRON,
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_next": _QWEN,
}


@dataclass(frozen=True, kw_only=True)
class Mtp(Drafter):
    """Of a checkpoint's heads, the first makes every draft, from its own last output."""

    embedding_norm: Block
    state_norm: Block
    join: Linear
    norm: Block

    @classmethod
    def of(cls, config: Mapping[str, Any], target: ModelSpec) -> "Mtp":
        config = config.get("text_config") or config
        layout = LAYOUTS.get(config.get("model_type", ""))
        if layout is None:
            raise ValueError(f"only these model types have an MTP head: {', '.join(LAYOUTS)}")
        # transformers 5 saves the count under a key of its own.
        count = config.get(layout.count_key, config.get("num_mtp_layers")) if layout.count_key else 1
        if not count:
            raise ValueError(f"the model's config has no {layout.count_key}, and so no MTP head")
        for key, supported in _SUPPORTED_VALUES.items():
            if config.get(key) not in (None, *supported):
                raise ValueError(
                    f"the model's config has {key} {config[key]!r}, and only {supported[0]!r} is supported"
                )

        def named(module: str) -> str:
            return module.replace("{after}", str(len(target.layers.layers)))

        def norm(module: str) -> Block:
            assert isinstance(target.head.norm, RMSNorm)
            return replace(target.head.norm, module=named(module))

        layers = [_last_layer(target, lambda layer: isinstance(layer.state(), PagedKV))]
        if layout.has_layer_of_experts:
            layers.append(_last_layer(target, lambda layer: bool(layer.find(Experts))))
        return cls(
            layers=Stack(tuple(layers), named(layout.layers)),
            vocabulary=DraftVocabulary.of(target),
            summary_width=target.hidden_size,
            usual_drafts=count,
            embedding_norm=norm(layout.embedding_norm),
            state_norm=norm(layout.state_norm),
            join=Linear.of(named(layout.join)),
            norm=norm(layout.final_norm),
        )

    def params(self) -> Tree:
        return super().params() | {
            "embedding_norm": self.embedding_norm.params(),
            "state_norm": self.state_norm.params(),
            "join": self.join.replicated(self.summary_width, 2 * self.summary_width),
            "norm": self.norm.params(),
        }

    def advance(self, weights: Tree, rows: Rows, summaries: Summaries, context: LayerContext) -> tuple[Rows, Summaries]:
        rows = self.embedding_norm(weights["embedding_norm"], rows, context)
        summaries = self.state_norm(weights["state_norm"], summaries, context)
        x = context.linear(weights["join"], jnp.concatenate([rows, summaries], axis=1))
        hidden = self.norm(weights["norm"], self.layers(weights["layers"], x, context), context)
        return hidden, hidden


def _last_layer(target: ModelSpec, fits: Callable[[Block], bool]) -> Block:
    for layer in reversed(target.layers.layers):
        if fits(layer):
            return layer
    raise ValueError("the model has no layer of the kind that its MTP head is made of")
