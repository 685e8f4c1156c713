from typing import Any

from intarsia.model.config import DecoderConfig


def qwen2(hf: Any) -> DecoderConfig:
    return DecoderConfig.from_transformers(hf, qkv_bias=True)


def qwen3(hf: Any) -> DecoderConfig:
    return DecoderConfig.from_transformers(hf, qkv_bias=hf.attention_bias, out_bias=hf.attention_bias, qk_norm=True)
