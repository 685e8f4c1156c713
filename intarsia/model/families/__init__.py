"""Lists the model families. Each is a function from a transformers config to a `ModelSpec`."""

from collections.abc import Callable
from typing import Any

from intarsia.model.families import (
    axk2,
    gemma,
    gemma4,
    gemma4_audio,
    gemma4_vision,
    gemma_vision,
    glm,
    gpt2,
    gpt_oss,
    idefics3,
    llama,
    llava,
    longcat,
    mamba2,
    mistral,
    mistral3,
    nemotron_h,
    qwen,
    qwen2_5_vl,
    qwen2_audio,
    qwen2_vl,
    qwen3_5,
    qwen3_asr,
    qwen3_vl,
    smolvlm,
    ultravox,
)
from intarsia.model.families.rows import dense, early, granite, hybrid, latent, sparse
from intarsia.model.spec import ModelSpec


def on_language_model(*add_towers: Callable[[Any, ModelSpec], ModelSpec]) -> Callable[[Any], ModelSpec]:
    """Returns a family that puts towers before whichever language model its `text_config` names."""

    def family(hf: Any) -> ModelSpec:
        model_type = hf.text_config.model_type
        if model_type not in FAMILIES:
            raise ValueError(f"The model_type {model_type!r} in text_config is not supported.")
        spec = FAMILIES[model_type](hf.text_config)
        for add_tower in add_towers:
            spec = add_tower(hf, spec)
        return spec

    return family


# The key is the config's model_type.
FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    **dense.ROWS,
    **early.ROWS,
    **granite.ROWS,
    **hybrid.ROWS,
    **latent.ROWS,
    **sparse.ROWS,
    "axk2": latent.without_indexer(axk2.axk2),
    "gemma2": gemma.gemma2,
    "gemma3": gemma_vision.gemma3_vision,
    "gemma3_text": gemma.gemma3,
    "gemma4": on_language_model(gemma4_vision.gemma4_vision, gemma4_audio.gemma4_audio),
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified": on_language_model(gemma4_vision.gemma4_unified_vision, gemma4_audio.gemma4_unified_audio),
    "gemma4_unified_text": gemma4.gemma4,
    "glm4_moe": glm.glm4_moe,
    "gpt-sw3": gpt2.gpt2,
    "gpt2": gpt2.gpt2,
    "gpt_oss": gpt_oss.gpt_oss,
    "idefics3": idefics3.idefics3,
    "llama": llama.llama,
    "llava": llava.llava,
    "llava_next": llava.llava_next,
    "longcat_flash": longcat.longcat_flash,
    "mamba2": mamba2.mamba2,
    "ministral": mistral.ministral,
    "ministral3": mistral.ministral3,
    "mistral": mistral.mistral,
    "mistral3": on_language_model(mistral3.mistral3),
    "mixtral": mistral.mixtral,
    "nemotron_h": nemotron_h.nemotron_h,
    "qwen2": qwen.qwen2,
    "qwen2_5_vl": qwen2_5_vl.qwen2_5_vl,
    "qwen2_audio": on_language_model(qwen2_audio.qwen2_audio),
    "qwen2_vl": qwen2_vl.qwen2_vl,
    "qwen3": qwen.qwen3,
    "qwen3_5": on_language_model(qwen3_vl.qwen3_5_vision),
    "qwen3_5_moe": on_language_model(qwen3_vl.qwen3_5_vision),
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_asr": on_language_model(qwen3_asr.qwen3_asr),
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen3_5.qwen3_next,
    "qwen3_vl": on_language_model(qwen3_vl.qwen3_vl),
    "qwen3_vl_moe": on_language_model(qwen3_vl.qwen3_vl),
    "qwen3_vl_moe_text": qwen3_vl.qwen3_vl_moe_text,
    "qwen3_vl_text": qwen3_vl.qwen3_vl_text,
    "smolvlm": smolvlm.smolvlm,
    "ultravox": on_language_model(ultravox.ultravox),
}
# These language models read each layer's own config.
WITH_PER_LAYER_CONFIG = ("gemma4_text", "gemma4_unified_text")
