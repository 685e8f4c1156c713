"""Model families. Each maps a transformers config to a `DecoderConfig`."""

from collections.abc import Callable
from typing import Any

from intarsia.model.config import DecoderConfig
from intarsia.model.families import gemma, gemma_vision, idefics3, llama, llava, qwen, qwen_vision

FAMILIES: dict[str, Callable[[Any], DecoderConfig]] = {
    "LlamaForCausalLM": llama.llama,
    "MistralForCausalLM": llama.mistral,
    "MinistralForCausalLM": llama.mistral,
    "Qwen2ForCausalLM": qwen.qwen2,
    "Qwen3ForCausalLM": qwen.qwen3,
    "Gemma2ForCausalLM": gemma.gemma2,
    "Gemma3ForCausalLM": gemma.gemma3,
    "Gemma3ForConditionalGeneration": gemma_vision.gemma3_vision,
    "Idefics3ForConditionalGeneration": idefics3.idefics3,
    "SmolVLMForConditionalGeneration": idefics3.idefics3,
    "LlavaForConditionalGeneration": llava.llava,
    "LlavaNextForConditionalGeneration": llava.llava,
    "Qwen2_5_VLForConditionalGeneration": qwen_vision.qwen2_5_vl,
}
