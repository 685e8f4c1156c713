"""Lists Granite's types, which have constant factors on the rows, attention scores, sub-layers and logits."""

from dataclasses import replace
from typing import Any

from intarsia.model.block import Block
from intarsia.model.blocks.attention import Attention
from intarsia.model.blocks.attention_kinds import SinkAttention
from intarsia.model.blocks.layer import PreNormLayer
from intarsia.model.blocks.wrappers import Scaled
from intarsia.model.families.rows.attention import as_a, attention, listed, scaled_by
from intarsia.model.families.rows.decoder import BuildLayer, Decoder, either, in_sequence
from intarsia.model.families.rows.mlp import experts, gated_mlp, router
from intarsia.model.families.rows.settings import Setting, value_of


def with_scaled_sub_layers(build: BuildLayer, factor: Setting = "residual_multiplier") -> BuildLayer:
    def scaled(hf: Any, *parts: Any) -> Block:
        layer = build(hf, *parts)
        assert isinstance(layer, PreNormLayer)
        own = value_of(factor, hf)
        return replace(layer, attention=Scaled(own, layer.attention), mlp=Scaled(own, layer.mlp))

    return scaled


def _own_theta(hf: Any, index: int, block: Attention) -> Attention:
    """Gives each layer the theta that the config lists for it. With a theta of 0, it has no rope."""
    theta = hf.layer_rope_theta[index]
    return replace(block, rope=replace(block.rope, rope_theta=theta) if block.rope and theta else None)


OWN_SCALE = scaled_by("attention_multiplier")
GRANITE = Decoder(
    attention=attention(OWN_SCALE),
    mlp=gated_mlp(bias="mlp_bias"),
    layer=with_scaled_sub_layers(in_sequence()),
    # transformers multiplies inputs_embeds too, and the embedding's own scale would leave a user's rows out.
    before_layers=lambda hf: Scaled(hf.embedding_multiplier),
    head={"scale": lambda hf: 1 / hf.logits_scaling},
)
_ROUTER = router(module="mlp.router", count="num_local_experts", renormalises=True)
SHARED_MLP = gated_mlp("shared_mlp", "shared_intermediate_size", gate_up=("input_linear",), down="output_linear")
WITH_SHARED_MLP = experts(_ROUTER, "intermediate_size", SHARED_MLP)
_WINDOWED = attention(OWN_SCALE, _own_theta, as_a(SinkAttention), layer_type=listed)

ROWS = {
    "granite": GRANITE,
    "granite_swa": replace(GRANITE, attention=_WINDOWED),
    "granitemoe": replace(GRANITE, mlp=experts(_ROUTER, "intermediate_size")),
    "granitemoe_swa": replace(GRANITE, attention=_WINDOWED, mlp=WITH_SHARED_MLP),
    "granitemoeshared": replace(GRANITE, mlp=WITH_SHARED_MLP),
    "hyperclovax": replace(
        GRANITE,
        layer=with_scaled_sub_layers(
            either("use_post_norm", in_sequence(after=("post_norm1", "post_norm2")), in_sequence())
        ),
        head={"scale": "logits_scaling"},
    ),
}
