"""Writes the table of model types in models.md, from the blocks that each type is built of."""

import re
from pathlib import Path

import transformers

from intarsia.model.blocks.experts import Experts
from intarsia.model.blocks.latent_attention import LatentAttention
from intarsia.model.config.hf_config import parse_config
from intarsia.model.context import SlotState
from intarsia.model.families import FAMILIES
from tests.support import tiny, tiny_types

PAGE = Path(__file__).with_name("models.md")
_HEADER = "| `model_type` | Beyond attention and an MLP | Ran on a CPU with real weights |\n|---|---|---|\n"
_REAL_WEIGHTS = {
    "gpt2": "GPT-2",
    "gpt_neo": "GPT-Neo-125M",
    "gpt_neox": "Pythia-70M",
    "idefics3": "SmolVLM-256M",
    "llama": "SmolLM2, 135M to 1.7B",
    "phi": "Phi-1.5",
    "smollm3": "SmolLM3-3B",
    "smolvlm": "SmolVLM2-256M",
}
# The default configs of these do not show all that they may have.
_BY_HAND = {
    **dict.fromkeys(["gemma4", "gemma4_unified"], "images, video; by size, audio and experts"),
    **dict.fromkeys(["gemma4_text", "gemma4_unified_text"], "by size, experts"),
    "glm4_moe": "experts",
    "kimi_k2": "experts, latent attention",
    "lfm2": "recurrent state",
    "ultravox": "audio",
}


def _what_it_has(model_type: str) -> str:
    if model_type in _BY_HAND:
        return _BY_HAND[model_type]
    if model_type in tiny_types.TYPES:
        config = tiny_types.config_of(model_type, tiny.SHAPE)
    else:
        config = transformers.CONFIG_MAPPING[model_type]()
    _, spec = parse_config(Path(), config.to_dict(), {})
    has = {
        "experts": spec.layers.find(Experts),
        "latent attention": spec.layers.find(LatentAttention),
        "a capped context": spec.why_capped,
        "recurrent state": any(isinstance(state, SlotState) for state in spec.states()),
        "images": spec.vision,
        "video": spec.video,
        "audio": spec.audio,
    }
    return ", ".join(name for name, found in has.items() if found)


def models_page() -> str:
    rows = (f"| `{name}` | {_what_it_has(name)} | {_REAL_WEIGHTS.get(name, '')} |\n" for name in sorted(FAMILIES))
    return re.sub(re.escape(_HEADER) + r"(\|.*\n)*", _HEADER + "".join(rows), PAGE.read_text())
