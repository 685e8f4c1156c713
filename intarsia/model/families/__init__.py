"""Model families. Each maps a transformers config to a `DecoderConfig`."""

from collections.abc import Callable
from typing import Any

from intarsia.model.config import DecoderConfig
from intarsia.model.families import gemma, llama, qwen

FAMILIES: dict[str, Callable[[Any], DecoderConfig]] = {
    "LlamaForCausalLM": llama.llama,
    "MistralForCausalLM": llama.mistral,
    "Qwen2ForCausalLM": qwen.qwen2,
    "Qwen3ForCausalLM": qwen.qwen3,
    "Gemma2ForCausalLM": gemma.gemma2,
    "Gemma3ForCausalLM": gemma.gemma3,
}
