"""Gives the weights of Tunix's Llama 3, Qwen2 and Qwen3 models the names and shapes that they have in a checkpoint."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx
from jax import Array

from intarsia.serving.inputs.tensors.on_device import DeviceTensor, unchanged

Rearrange = Callable[[Array], Array]

_LORA_FACTOR = re.compile(r"(?P<weight>.*)_lora_(?P<factor>[ab])")


def _from_inputs_and_heads(array: Array) -> Array:
    """Turns (inputs, ...) into (outputs, inputs)."""
    return array.reshape(array.shape[0], -1).T


def _from_heads_and_outputs(array: Array) -> Array:
    """Turns (..., outputs) into (outputs, inputs)."""
    return array.reshape(-1, array.shape[-1]).T


def _from_experts(array: Array) -> Array:
    """Turns (experts, inputs, outputs) into (experts, outputs, inputs)."""
    return array.swapaxes(1, 2)


# Each entry has a pattern for Tunix's name, the name in a checkpoint, and what gives the array its shape there.
_LAYER = r"layers\.(\d+)\."
_TENSORS: tuple[tuple[str, str, Rearrange], ...] = (
    (r"embedder\.input_embedding", "model.embed_tokens.weight", unchanged),
    (r"final_norm\.w", "model.norm.weight", unchanged),
    (r"lm_head\.w", "lm_head.weight", _from_inputs_and_heads),
    (_LAYER + r"(input_layernorm|post_attention_layernorm)\.w", r"model.layers.\1.\2.weight", unchanged),
    (_LAYER + r"attn\.([qk]_norm)\.w", r"model.layers.\1.self_attn.\2.weight", unchanged),
    (_LAYER + r"attn\.([qkv]_proj)\.w", r"model.layers.\1.self_attn.\2.weight", _from_inputs_and_heads),
    (_LAYER + r"attn\.([qkv])_bias", r"model.layers.\1.self_attn.\2_proj.bias", unchanged),
    (_LAYER + r"attn\.o_proj\.w", r"model.layers.\1.self_attn.o_proj.weight", _from_heads_and_outputs),
    (_LAYER + r"mlp\.(\w+_proj)\.kernel", r"model.layers.\1.mlp.\2.weight", _from_inputs_and_heads),
    (_LAYER + r"mlp\.router\.kernel", r"model.layers.\1.mlp.gate.weight", _from_inputs_and_heads),
    (_LAYER + r"mlp\.(\w+_proj)", r"model.layers.\1.mlp.experts.\2", _from_experts),
)


def split_state(state: Any) -> tuple[dict[str, Array], dict[str, Array]]:
    """Returns the base model's arrays and the LoRA factors of an NNX state, each by its dotted path."""
    base: dict[str, Array] = {}
    factors: dict[str, Array] = {}
    for path, array in jax.tree.leaves_with_path(nnx.to_pure_dict(state)):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        kind = factors if _LORA_FACTOR.fullmatch(name) else base
        kind[name] = array
    return base, factors


def checkpoint_tensors(base: Mapping[str, Array]) -> dict[str, DeviceTensor]:
    """Returns what `update_weights` takes. Nothing is copied until the engine reads a block."""
    tensors = {}
    for path, array in base.items():
        name, rearrange = _look_up(path)
        tensors[name] = DeviceTensor(array, rearrange)
    return tensors


def peft_adapter(factors: Mapping[str, Array], alpha: float) -> tuple[dict[str, DeviceTensor], dict[str, Any]]:
    """Returns qwix's LoRA factors as the tensors and the config of a PEFT adapter."""
    tensors = {}
    modules = set()
    for path, array in factors.items():
        weight, _, factor = path.rpartition("_lora_")
        name, _ = _look_up(weight)
        if not name.endswith("_proj.weight"):
            raise ValueError(f"{path} is a LoRA factor outside attention and the dense MLP, which is not supported.")
        module = name.removesuffix(".weight")
        modules.add(module)
        # A has the rank last, and B has it first.
        rearrange = _from_heads_and_outputs if factor == "a" else _from_inputs_and_heads
        tensors[f"base_model.model.{module}.lora_{factor.upper()}.weight"] = DeviceTensor(array, rearrange)
    return tensors, {"r": _rank_of(factors), "lora_alpha": alpha, "target_modules": sorted(modules)}


def _rank_of(factors: Mapping[str, Array]) -> int:
    ranks = {array.shape[-1] for path, array in factors.items() if path.endswith("_lora_a")}
    if len(ranks) != 1:
        raise ValueError(f"All LoRA factors must have one rank, but they have {sorted(ranks)}.")
    return ranks.pop()


def _look_up(path: str) -> tuple[str, Rearrange]:
    for pattern, name, rearrange in _TENSORS:
        if found := re.fullmatch(pattern, path):
            return found.expand(name), rearrange
    raise ValueError(
        f"The actor's weight {path} is unknown. IntarsiaRollout takes Tunix's Llama 3, Qwen2 and Qwen3 models, "
        "without quantization."
    )
