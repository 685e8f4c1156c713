"""A made-up family whose layers follow no period, and whose two kinds of attention differ in shape."""

from dataclasses import dataclass, replace

from intarsia.model.block import Block
from intarsia.model.blocks.attention import Attention
from intarsia.model.blocks.mlp import GatedMLP
from intarsia.model.blocks.norm import RMSNorm
from intarsia.model.blocks.vocabulary import Embedding, Head
from intarsia.model.spec import ModelSpec

# Nemotron Nano 9B's. Here M is a sliding attention with small heads, * is full attention and - is an MLP.
PATTERN = "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"


@dataclass(frozen=True)
class OneMixer(Block):
    norm: Block
    mixer: Block

    def __call__(self, weights, x, context):
        return x + self.mixer(weights["mixer"], self.norm(weights["norm"], x, context), context)


def irregular(hf, pattern=PATTERN, window=1024):
    full = Attention.of(hf)
    small = replace(full, kv_heads=full.kv_heads // 2, head_dim=full.head_dim // 2, rope=None, window=window)
    mixers = {"M": small, "*": full, "-": GatedMLP.of(hf)}
    layers = [OneMixer(RMSNorm.of(hf, "input_layernorm"), mixers[kind]) for kind in pattern]
    return ModelSpec.of(hf, Embedding.of(hf), layers, Head.of(hf))
