"""Builds Mamba-2 and Codestral Mamba. Every layer is one norm and one recurrent mixer, and none attends."""

from typing import Any

from intarsia.model.blocks.convolution import Convolution
from intarsia.model.blocks.mamba2 import Mamba2
from intarsia.model.blocks.norm import RMSNorm, UnitNorm
from intarsia.model.blocks.vocabulary import Embedding, Head
from intarsia.model.families.nemotron_h import OneMixerLayer
from intarsia.model.params import Split
from intarsia.model.spec import ModelSpec
from intarsia.model.stack import Stack

# The model has no positions, so its config usually states no context. Requests still need a limit.
_DEFAULT_CONTEXT = 2**18


def mamba2(hf: Any) -> ModelSpec:
    def norm(module: str) -> RMSNorm:
        return RMSNorm(module, hf.hidden_size, hf.layer_norm_epsilon)

    inner = Split(hf.num_heads, hf.head_dim)
    keys = Split(hf.n_groups, hf.state_size, uneven="copy")
    lowest, highest = hf.time_step_limit
    mixer = Mamba2(
        module="mixer",
        hidden_size=hf.hidden_size,
        heads=hf.num_heads,
        head_dim=hf.head_dim,
        groups=hf.n_groups,
        state_size=hf.state_size,
        activation=hf.hidden_act,
        time_step_limits=(lowest, highest),
        bias=hf.use_bias,
        convolution=Convolution("mixer.conv1d", (inner, keys, keys), hf.conv_kernel, hf.use_conv_bias),
        norm=UnitNorm(hf.layer_norm_epsilon),
    )
    layers = Stack((OneMixerLayer(norm("norm"), mixer),) * hf.num_hidden_layers)
    embedding = Embedding.of(hf, tensor="model.embeddings.weight")
    context = getattr(hf, "max_position_embeddings", None) or _DEFAULT_CONTEXT
    return ModelSpec(embedding, layers, Head.of(hf, norm("model.norm_f")), context)
