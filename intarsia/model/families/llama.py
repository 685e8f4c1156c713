from typing import Any

from intarsia.model.config import DecoderConfig


def llama(hf: Any) -> DecoderConfig:
    return DecoderConfig.from_transformers(
        hf, qkv_bias=hf.attention_bias, out_bias=hf.attention_bias, mlp_bias=hf.mlp_bias
    )


def mistral(hf: Any) -> DecoderConfig:
    if getattr(hf, "layer_types", None):  # Ministral: only some layers slide
        return DecoderConfig.from_transformers(hf)
    return DecoderConfig.from_transformers(hf, windows=(hf.sliding_window,) * hf.num_hidden_layers)
