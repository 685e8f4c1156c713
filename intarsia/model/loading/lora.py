"""Reads a PEFT LoRA adapter into arrays for an adapter slot. Every projection in the model's layers can have one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Spec
from jaxtyping import Int

from intarsia.model.context import Projection
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.model.loading.tensor_reader import find_name, our_name
from intarsia.model.params import Param, Tree
from intarsia.model.spec import ModelSpec
from intarsia.ops.tokenwise.lora import LoraBatch

# What matters only in training, or shows in the tensors. Any other option must be off.
_HARMLESS = re.compile(
    r"task_type|peft_\w+|auto_mapping|base_model_name_or_path|revision|inference_mode|r|lora_alpha|lora_dropout|"
    r"(target|exclude)_modules|use_rslora|layers_(to_transform|pattern)|(rank|alpha)_pattern|megatron_core|eva_config|"
    r"qalora_group_size|runtime_config|ensure_weight_tying|fan_in_fan_out"
)
# The other ways to start also change the base model's weights.
_PLAIN = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
_PEFT_PREFIX = "base_model.model."


class Factors(NamedTuple):
    """Of one projection. A fused one has its modules' As stacked, and their Bs along a diagonal."""

    a: Any  # (layers, rank x modules, inputs)
    b: Any  # (layers, rank x modules, outputs)


def factor_specs(spec: ModelSpec, shards: int, rank: int, dtype: np.dtype) -> list[Factors]:
    """Of one adapter on one shard, for each projection."""
    specs = []
    for weight in _adaptable_weights(spec):
        outputs, inputs = weight.shape(shards)
        layers = len(weight.layer_prefixes)
        inner = rank * len(weight.tensors)
        specs.append(Factors(Spec((layers, inner, inputs), dtype), Spec((layers, inner, outputs), dtype)))
    return specs


def with_adapters(
    weights: Tree, slots: Sequence[Factors], slot_of_token: Int[Array, " tokens"], may_loop: bool
) -> Tree:
    """The model's weights, with each projection's factors beside it. Those have a leading axis of adapter slots."""
    remaining = iter(slots)

    def adapt(node: Any) -> Any:
        if not _is_projection(node):
            return node
        factors = next(remaining)
        return replace(node, lora=LoraBatch(factors.a, factors.b, slot_of_token, may_loop))

    return weights | {"layers": jax.tree.map(adapt, weights["layers"], is_leaf=_is_projection)}


def read_adapter(files: Checkpoint, spec: ModelSpec, shards: int, rank: int, dtype: np.dtype) -> list[Factors]:
    """As `factor_specs` has them, with the shards end to end on the first axis."""
    adapter = _StoredAdapter(files, rank)
    weights = _adaptable_weights(spec)
    all_factors = []
    for weight, specs in zip(weights, factor_specs(spec, shards, rank, dtype), strict=True):
        by_shard = Factors(*(np.zeros((shards, *one.shape), dtype) for one in specs))
        for layer in range(len(weight.layer_prefixes)):
            _fill_layer(by_shard, layer, weight, adapter, rank)
        if not all(np.isfinite(array).all() for array in by_shard):
            raise ValueError("Its weights are not finite.")
        all_factors.append(Factors(*(array.reshape(-1, *array.shape[2:]) for array in by_shard)))
    adapter.check_all_used()
    return all_factors


class _StoredAdapter:
    def __init__(self, files: Checkpoint, max_rank: int) -> None:
        self._options = files.adapter_config()
        _check_options(self._options)
        self._tensors = files.adapter_tensors()
        self._stored_names = {our_name(name.removeprefix(_PEFT_PREFIX)): name for name in self._tensors}
        self._unused = dict.fromkeys(self._tensors)
        self._max_rank = max_rank

    def factors_of(self, module: str, shape: tuple[int, ...]) -> Factors | None:
        """In float32, with the adapter's scale in B."""
        found = [find_name(f"{module}.lora_{half}.weight", self._stored_names) for half in "AB"]
        names = [self._stored_names[name] for name in found if name]
        if len(names) < 2:
            return None
        for name in names:
            self._unused.pop(name, None)
        a, b = (self._tensors[name].astype(np.float32) for name in names)
        rank = len(a)
        if rank > self._max_rank:
            raise ValueError(f"{names[0]} has the rank {rank}; max_lora_rank is {self._max_rank}.")
        if a.shape != (rank, shape[1]) or b.shape != (shape[0], rank):
            raise ValueError(f"{names[0]} and its B are {a.shape} and {b.shape}; this model's is {shape}.")
        return Factors(a, b.T * self._scale(names[0].removeprefix(_PEFT_PREFIX).removesuffix(".lora_A.weight"), rank))

    def check_all_used(self) -> None:
        if self._unused or not self._tensors:
            extra = next(iter(self._unused), "no tensor")
            raise ValueError(f"It holds {extra}; only LoRA on the language model's attention and MLP is supported.")

    def _scale(self, module: str, rank: int) -> float:
        alpha = self._options.get("lora_alpha", 8)
        for pattern, own_alpha in (self._options.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                alpha = own_alpha
                break
        return alpha / (rank**0.5 if self._options.get("use_rslora") else rank)


def _fill_layer(by_shard: Factors, layer: int, weight: Param, adapter: _StoredAdapter, max_rank: int) -> None:
    shards = len(by_shard.a)
    outputs = slice(0, 0)
    for number, tensor in enumerate(weight.tensors):
        outputs = slice(outputs.stop, outputs.stop + tensor.shard_shape(shards)[0])
        module = weight.layer_prefixes[layer] + tensor.name.removesuffix(".weight")
        factors = adapter.factors_of(module, tensor.shape)
        if factors is None:
            continue
        inner = slice(number * max_rank, number * max_rank + len(factors.a))
        for shard in range(shards):
            share = tensor.share(shard, shards)
            # A has the projection's inputs and B its outputs, so one of them is split as the weight is.
            by_shard.a[shard, layer, inner] = factors.a[:, share] if tensor.axis == 1 else factors.a
            by_shard.b[shard, layer, inner, outputs] = factors.b[:, share] if tensor.axis == 0 else factors.b


def _adaptable_weights(spec: ModelSpec) -> list[Param]:
    nodes = jax.tree.leaves(spec.layers.params(), is_leaf=_is_projection)
    return [node.weight for node in nodes if _is_projection(node)]


def _is_projection(node: Any) -> bool:
    return isinstance(node, Projection)


def _check_options(options: Mapping[str, Any]) -> None:
    if options.get("peft_type") != "LORA":
        raise ValueError(f"Its peft_type is {options.get('peft_type')}; expected LORA.")
    for name, value in options.items():
        if value and not _HARMLESS.fullmatch(name) and value not in _PLAIN.get(name, ()):
            raise ValueError(f"Its option {name}={value!r} is not supported.")
