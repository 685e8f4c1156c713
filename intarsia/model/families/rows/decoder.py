"""Defines a row of the tables: a model type, as its differences from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from intarsia.model.block import Block
from intarsia.model.blocks.layer import ParallelLayer, PreNormLayer
from intarsia.model.blocks.norm import LayerNorm, RMSNorm
from intarsia.model.blocks.vocabulary import Embedding, Head
from intarsia.model.blocks.wrappers import Chain, Identity
from intarsia.model.families.rows.attention import attention
from intarsia.model.families.rows.mlp import gated_mlp
from intarsia.model.families.rows.settings import BuildBlock, Setting, value_of
from intarsia.model.spec import ModelSpec

BuildNorm = Callable[[Any, str], Block]  # This takes the config and a module's name.
BuildLayer = Callable[[Any, BuildNorm, Block, Block], Block]  # This also takes the attention and the MLP.


def layer_norm(eps: Setting = "layer_norm_eps", **options: Any) -> BuildNorm:
    return lambda hf, module: LayerNorm(module, hf.hidden_size, value_of(eps, hf), **options)


def norm_plus_one(hf: Any, module: str) -> Block:
    return RMSNorm.of(hf, module, offset=1.0)


def in_sequence(
    before: tuple[str, str] | None = ("input_layernorm", "post_attention_layernorm"),
    after: tuple[str, str] | None = None,
) -> BuildLayer:
    """Builds a layer that attends and then runs its MLP. Each pair names the attention's norm, and then the MLP's."""

    def build(hf: Any, norm: BuildNorm, attention: Block, mlp: Block) -> Block:
        first, second = (norm(hf, module) for module in before) if before else (Identity(), Identity())
        if after:
            attention = Chain(attention, norm(hf, after[0]))
            mlp = Chain(mlp, norm(hf, after[1]))
        return PreNormLayer(first, attention, second, mlp)

    return build


def in_parallel(attention_norm: str = "input_layernorm", mlp_norm: str | None = None) -> BuildLayer:
    def build(hf: Any, norm: BuildNorm, attention: Block, mlp: Block) -> Block:
        return ParallelLayer(norm(hf, attention_norm), attention, norm(hf, mlp_norm) if mlp_norm else None, mlp)

    return build


def either(key: str, if_set: BuildLayer, otherwise: BuildLayer) -> BuildLayer:
    return lambda hf, *parts: (if_set if getattr(hf, key) else otherwise)(hf, *parts)


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """A family. Called with a transformers config, it builds the model."""

    attention: BuildBlock = attention()
    mlp: BuildBlock = gated_mlp()
    norm: BuildNorm = RMSNorm.of
    layer: BuildLayer = in_sequence()
    # These are the names of modules.
    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    embedding_scale: Setting = 1.0  # A user's rows skip this factor, as they skip transformers' embedding module.
    before_layers: Callable[[Any], Block | None] = lambda hf: None  # Rows pass through this block too.
    head: Mapping[str, Setting] = field(default_factory=dict)  # These are fields of the `Head`.
    head_module: str = "lm_head"
    # The config must have these values, since the model would otherwise need what we lack.
    requires: Mapping[str, Setting] = field(default_factory=dict)

    def __call__(self, hf: Any) -> ModelSpec:
        for key, setting in self.requires.items():
            found = getattr(hf, key, None)
            expected = value_of(setting, hf)
            if (found or False) != expected:
                raise ValueError(f"The model's config has {key} {found!r}, and only {expected!r} is supported.")
        layers = [
            self.layer(hf, self.norm, self.attention(hf, index), self.mlp(hf, index))
            for index in range(hf.num_hidden_layers)
        ]
        embedding = Embedding.of(hf, tensor=f"{self.embedding}.weight", scale=value_of(self.embedding_scale, hf))
        of_head = {name: value_of(setting, hf) for name, setting in self.head.items()}
        head = Head.of(hf, self.norm(hf, self.final_norm), tensor=f"{self.head_module}.weight", **of_head)
        spec = ModelSpec.of(hf, embedding, layers, head)
        stack = replace(spec.layers, prefix=self.layers + ".{}.")
        return replace(spec, layers=stack, before_layers=self.before_layers(hf))
