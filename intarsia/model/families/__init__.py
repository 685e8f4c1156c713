"""Model families. Each is a function from a transformers config to a `ModelSpec`."""

from collections.abc import Callable
from typing import Any

from intarsia.model.families import (
    gemma,
    gemma4,
    gemma_vision,
    glm,
    gpt2,
    gpt_oss,
    granite,
    idefics3,
    lfm2,
    llama,
    llava,
    mistral,
    nemotron_h,
    qwen,
    qwen3_5,
    qwen_vision,
)
from intarsia.model.spec import ModelSpec


def text_half(hf: Any) -> ModelSpec:
    """Of a checkpoint whose towers we lack."""
    model_type = hf.text_config.model_type
    if model_type not in FAMILIES:
        raise ValueError(f"The model_type {model_type!r} in text_config is not supported.")
    return FAMILIES[model_type](hf.text_config).with_vision(None, hf.tie_word_embeddings)


# By the config's model_type.
FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "gemma2": gemma.gemma2,
    "gemma3": gemma_vision.gemma3_vision,
    "gemma3_text": gemma.gemma3,
    "gemma4": text_half,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified": text_half,
    "gemma4_unified_text": gemma4.gemma4,
    "glm4_moe": glm.glm4_moe,
    "gpt2": gpt2.gpt2,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "idefics3": idefics3.idefics3,
    "lfm2": lfm2.lfm2,
    "llama": llama.llama,
    "llava": llava.llava,
    "llava_next": llava.llava_next,
    "ministral": mistral.mistral,
    "ministral3": mistral.ministral3,
    "mistral": mistral.mistral,
    "mistral3": text_half,
    "mixtral": mistral.mixtral,
    "nemotron_h": nemotron_h.nemotron_h,
    "qwen2": qwen.qwen2,
    "qwen2_5_vl": qwen_vision.qwen2_5_vl,
    "qwen3": qwen.qwen3,
    "qwen3_5": text_half,
    "qwen3_5_moe": text_half,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen3_5.qwen3_next,
    "smolvlm": idefics3.idefics3,
}
# The language models that read each layer's own config.
WITH_PER_LAYER_CONFIG = ("gemma4_text", "gemma4_unified_text")
