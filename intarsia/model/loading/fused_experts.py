"""Some checkpoints store each expert's matrices apart, and some hold all of a layer's experts in one tensor.

Blocks name them apart. This finds such a name within a tensor of the other kind.
"""

import re
from collections.abc import Callable

from intarsia.model.loading.quantized.tensor import QuantizedTensor
from intarsia.model.loading.weight_files import StoredTensor

_OF_ONE_EXPERT = re.compile(r"(?P<experts>.*experts)\.(?P<number>\d+)\.(?P<module>\w+)\.(?P<kind>weight\w*|bias)")
_HALVES = {"gate_proj": 0, "up_proj": 1}  # of gate_up_proj


def find_among_experts(name: str, find: Callable[[str], StoredTensor | None]) -> StoredTensor | None:
    """`experts.3.down_proj.weight_scales` is entry 3 of `experts.down_proj_scales`."""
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
