"""Some checkpoints store each expert's matrices apart, and some hold all of a layer's experts in one tensor.

Blocks name them apart. This finds such a name within a tensor of the other kind.
"""

import re
from collections.abc import Callable

import numpy as np

from intarsia.model.loading.weight_files import Index, StoredTensor

_OF_ONE_EXPERT = re.compile(r"(?P<experts>.*experts)\.(?P<number>\d+)\.(?P<module>\w+)\.(?P<kind>weight|bias)")
_HALVES = {"gate_proj": 0, "up_proj": 1}  # of gate_up_proj


def find_in_fused(name: str, open_tensor: Callable[[str], StoredTensor | None]) -> StoredTensor | None:
    found = _OF_ONE_EXPERT.fullmatch(name)
    if not found:
        return None
    number = int(found["number"])
    ending = "_bias" if found["kind"] == "bias" else ""
    if fused := open_tensor(f"{found['experts']}.{found['module']}{ending}"):
        return _view(fused, number, 0, parts=1)
    if found["module"] in _HALVES and (fused := open_tensor(f"{found['experts']}.gate_up_proj{ending}")):
        return _view(fused, number, _HALVES[found["module"]], parts=2)
    return None


def _view(fused: StoredTensor, number: int, part: int, parts: int) -> StoredTensor | None:
    """Of one expert, and of one of the equal parts that its first axis has."""
    if len(fused.shape) < 2 or number >= fused.shape[0]:
        return None
    length = fused.shape[1] // parts
    own = range(part * length, (part + 1) * length)

    def read(index: Index) -> np.ndarray:
        wanted = own[index[0]]
        return fused.read((slice(number, number + 1), slice(wanted.start, wanted.stop), *index[1:]))[0]

    return StoredTensor((length, *fused.shape[2:]), read)
