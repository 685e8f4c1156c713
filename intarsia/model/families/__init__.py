"""Model families. Each is a function from a transformers config to a `ModelSpec`."""

from collections.abc import Callable
from typing import Any

from intarsia.model.families import gemma, gemma_vision, gpt2, idefics3, llama, llava, qwen, qwen_vision
from intarsia.model.spec import ModelSpec

# By the config's model_type.
FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "gemma2": gemma.gemma2,
    "gemma3": gemma_vision.gemma3_vision,
    "gemma3_text": gemma.gemma3,
    "gpt2": gpt2.gpt2,
    "idefics3": idefics3.idefics3,
    "llama": llama.llama,
    "llava": llava.llava,
    "llava_next": llava.llava_next,
    "ministral": llama.mistral,
    "mistral": llama.mistral,
    "qwen2": qwen.qwen2,
    "qwen2_5_vl": qwen_vision.qwen2_5_vl,
    "qwen3": qwen.qwen3,
    "smolvlm": idefics3.idefics3,
}
