"""LoRA adapters: PEFT's files as arrays for the device's slots, and what they add to a projection."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from intarsia.model.checkpoint import Checkpoint
from intarsia.model.config import DecoderConfig
from intarsia.model.tensor_reader import our_name
from intarsia.model.weights import Source, sources
from intarsia.ops.linear import linear

# By projection: A and B, of which fused projections have their As stacked and their Bs along a diagonal.
Factors = dict[str, tuple[Any, Any]]
_PROJECTIONS = ("qkv", "out", "gate_up", "down")
# What matters only in training, or shows in the tensors. Any other option must be off.
_HARMLESS = re.compile(
    r"task_type|peft_\w+|auto_mapping|base_model_name_or_path|revision|inference_mode|r|lora_alpha|lora_dropout|"
    r"(target|exclude)_modules|use_rslora|layers_(to_transform|pattern)|(rank|alpha)_pattern|megatron_core|eva_config|"
    r"qalora_group_size|runtime_config|ensure_weight_tying"
)
# The other ways to start also change the base model's weights.
_PLAIN = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


@dataclass(frozen=True, eq=False)
class Adapter:
    key: bytes
    factors: Factors  # (shards x layers, ...)


@struct.dataclass
class Mix:
    """The adapters of one step."""

    slots: Factors  # (slots, layers, ...)
    of_token: Int[Array, " tokens"]  # a slot, or -1

    def add(self, name: str, layer: Array, x: Float[Array, "tokens in"], y: Float[Array, "tokens out"]) -> Array:
        """One pass for each adapter that the step uses, and none if it uses none."""
        a, b = self.slots[name]
        is_used = (self.of_token == jnp.arange(len(a))[:, None]).any(1)
        used = jnp.flatnonzero(is_used, size=len(a))

        def add_one(turn: Array, y: Array) -> Array:
            change = linear(linear(x, a[used[turn], layer]), b[used[turn], layer])
            return jnp.where((self.of_token == used[turn])[:, None], y + change, y)

        return lax.fori_loop(0, is_used.sum(), add_one, y)


def factor_specs(config: DecoderConfig, rank: int, dtype: np.dtype) -> Factors:
    """Of one adapter on one shard."""

    def of(source: Source) -> tuple[Any, Any]:
        (rows, columns), inner = source.shape, rank * len(source.parts)
        return tuple(
            jax.ShapeDtypeStruct((config.layers, *shape), dtype) for shape in ((inner, columns), (rows, inner))
        )  # type: ignore[return-value]

    return {name: of(getattr(sources(config).layers, name)) for name in _PROJECTIONS}


def read_adapter(files: Checkpoint, config: DecoderConfig, rank: int, dtype: np.dtype) -> Adapter:
    options = files.adapter_config()
    _check_options(options)
    stored = files.adapter_tensors()
    names = {our_name(name.removeprefix("base_model.model.")): name for name in stored}
    factors: Factors = jax.tree.map(
        lambda s: np.zeros((config.shards, *s.shape), dtype), factor_specs(config, rank, dtype)
    )
    for projection, (all_a, all_b) in factors.items():
        row = 0
        for number, (pattern, part) in enumerate(getattr(sources(config).layers, projection).parts.items()):
            for layer in range(config.layers):
                module = pattern.format(layer=layer).removesuffix(".weight")
                if not all(f"{module}.lora_{half}.weight" in names for half in "AB"):
                    continue
                own = [names.pop(f"{module}.lora_{half}.weight") for half in "AB"]
                a, b = (stored[name].astype(np.float32) for name in own)
                if len(a) > rank:
                    raise ValueError(f"{own[0]} has the rank {len(a)}; max_lora_rank is {rank}.")
                if (a.shape, b.shape) != ((len(a), part.shape[1]), (part.shape[0], len(a))):
                    raise ValueError(f"{own[0]} and its B are {a.shape} and {b.shape}; this model's is {part.shape}.")
                b *= _scale(options, own[0].removesuffix(".lora_A.weight"), len(a))
                inner = slice(number * rank, number * rank + len(a))
                for shard in range(config.shards):
                    share = slice(part.start(shard), part.start(shard) + part.size)
                    all_a[shard, layer, inner] = a[:, share] if part.axis else a
                    all_b[shard, layer, row : row + part.shard_shape[0], inner] = b if part.axis else b[share]
            row += part.shard_shape[0]
    if names or not stored:
        extra = next(iter(names.values()), "no tensor")
        raise ValueError(f"It holds {extra}; only LoRA on the language model's attention and MLP is supported.")
    key = hashlib.sha256()
    for array in jax.tree.leaves(factors):
        if not np.isfinite(array).all():
            raise ValueError("Its weights are not finite.")
        key.update(array.view(np.uint8).data)
    return Adapter(key.digest(), jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), factors))


def _check_options(options: Mapping[str, Any]) -> None:
    if options.get("peft_type") != "LORA":
        raise ValueError(f"Its peft_type is {options.get('peft_type')}; expected LORA.")
    for name, value in options.items():
        if value and not _HARMLESS.fullmatch(name) and value not in _PLAIN.get(name, ()):
            raise ValueError(f"Its option {name}={value!r} is not supported.")


def _scale(options: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = (options.get("alpha_pattern") or {}).items()
    own = (
        alpha
        for pattern, alpha in patterns
        if re.fullmatch(rf"(.*\.)?({pattern})", module.removeprefix("base_model.model."))
    )
    return next(own, options.get("lora_alpha", 8)) / (rank**0.5 if options.get("use_rslora") else rank)
