"""Finds one expert's matrix within a tensor that holds all of a layer's experts.

Some checkpoints store each expert's matrices apart, and some fuse them. Blocks always name them apart.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from intarsia.model.loading.quantized.tensor import QuantizedTensor
from intarsia.model.loading.weight_files import Index, OpenTensor, StoredTensor

_OF_ONE_EXPERT = re.compile(r"(?P<experts>.*experts)\.(?P<number>\d+)\.(?P<module>\w+)\.(?P<kind>weight\w*|bias)")
_OF_DBRX = {"w1": "gate_proj", "v1": "up_proj", "w2": "down_proj"}
_HALVES = {"gate_proj": 0, "up_proj": 1}  # These are the halves of gate_up_proj.


def with_experts_apart(tensors: Mapping[str, OpenTensor]) -> dict[str, OpenTensor]:
    """Gives DBRX's experts an axis of their own. It stores them end to end, and only its router tells how many."""
    apart = dict(tensors)
    for name in tensors:
        block, _, matrix = name.partition(".experts.mlp.")
        if matrix in _OF_DBRX and (router := tensors.get(f"{block}.router.layer.weight")):
            apart[f"{block}.experts.{_OF_DBRX[matrix]}"] = partial(_by_expert, apart.pop(name), router)
    return apart


def _by_expert(open_tensor: OpenTensor, open_router: OpenTensor) -> StoredTensor:
    stored = open_tensor()
    experts = open_router().shape[0]
    size = stored.shape[0] // experts

    def read(index: Index) -> np.ndarray:
        wanted, *within = index or (slice(None),)
        first, end, _ = wanted.indices(experts)
        return stored.read((slice(first * size, end * size),)).reshape(end - first, size, -1)[:, *within]

    return StoredTensor((experts, size, *stored.shape[1:]), stored.dtype, read)


def with_experts_upright(tensors: Mapping[str, OpenTensor]) -> dict[str, OpenTensor]:
    """Puts the outputs of fused experts before their inputs.

    Qwen3-VL stores them with either axis first, and only their shapes tell which.
    """
    upright = dict(tensors)
    for name in tensors:
        experts, _, module = name.rpartition(".")
        # gpt-oss, which alone has biases, always has the inputs first, and its blocks say so.
        if module != "gate_up_proj" or f"{name}_bias" in tensors or f"{experts}.down_proj" not in tensors:
            continue
        down = f"{experts}.down_proj"
        if _has_inputs_first(tensors[name](), tensors[down]()):
            upright |= {own: partial(_swapped, tensors[own]) for own in tensors if own.startswith((name, down))}
    return upright


def _has_inputs_first(gate_up: StoredTensor, down: StoredTensor) -> bool:
    if len(down.shape) != 3:
        return False
    experts, inner, hidden = down.shape
    return gate_up.shape == (experts, hidden, 2 * inner)


def _swapped(open_tensor: OpenTensor) -> StoredTensor:
    """Opens a tensor, and swaps its last two axes if it has three."""
    stored = open_tensor()
    if len(stored.shape) != 3:
        return stored

    def read(index: Index) -> np.ndarray:
        experts, outputs, inputs, *_ = *index, *[slice(None)] * 3
        return stored.read((experts, inputs, outputs)).swapaxes(1, 2)

    return StoredTensor((stored.shape[0], stored.shape[2], stored.shape[1]), stored.dtype, read)


def find_among_experts(name: str, find: Callable[[str], StoredTensor | None]) -> StoredTensor | None:
    """Finds one expert's part of a fused tensor.

    For instance, `experts.3.down_proj.weight_scales` is entry 3 of `experts.down_proj_scales`.
    """
    found = _OF_ONE_EXPERT.fullmatch(name)
    if not found:
        return None
    number = int(found["number"])
    ending = "_bias" if found["kind"] == "bias" else found["kind"].removeprefix("weight")
    fused = find(f"{found['experts']}.{found['module']}{ending}")
    if fused is None or not fused.shape or number >= fused.shape[0]:
        return None
    own = slice(number, number + 1)
    return StoredTensor(fused.shape[1:], fused.dtype, lambda index: fused.read((own, *index))[0, ...])


def find_in_gate_up(
    name: str, find: Callable[[str], StoredTensor | QuantizedTensor | None]
) -> StoredTensor | QuantizedTensor | None:
    found = _OF_ONE_EXPERT.fullmatch(name)
    if not found or found["module"] not in _HALVES:
        return None
    both = find(f"{found['experts']}.{found['number']}.gate_up_proj.{found['kind']}")
    if both is None or not both.shape:
        return None
    length = both.shape[0] // 2
    return both.section(_HALVES[found["module"]] * length, length)
