"""A checkpoint's tensors under one set of names, whichever way they were saved."""

import re
from collections.abc import Callable, Container, Mapping

import numpy as np

from intarsia.model.loading.fused_experts import find_in_fused
from intarsia.model.loading.weight_files import Index, OpenTensor, StoredTensor

_RENAMINGS = (
    # Models with a vision tower nest their parts in several ways, which differ between the hub and transformers 5.
    (r"^(model\.)?language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?(language_model|text_model)\.(model\.)?", "model."),
    (r"^(model\.)?(vision_tower\.vision_model|vision_tower|vision_model|visual)\.", "vision."),
    (r"^model\.(multi_modal_projector|connector|image_newline)", r"\1"),
    # Nemotron's and Mixtral's names on the hub, which transformers changes as it loads them.
    (r"^backbone\.", "model."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
    (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
    (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
)
_ROWS_COMPARED_AT_ONCE = 4096

# (name, expected shape, the stretch wanted of each axis) -> that block
ReadTensor = Callable[[str, tuple[int, ...], Index], np.ndarray]


class TensorReader:
    """A `ReadTensor`."""

    def __init__(self, place: str, tensors: Mapping[str, OpenTensor]) -> None:
        self._place = place
        self._tensors = {our_name(name): tensor for name, tensor in tensors.items()}

    def __call__(self, name: str, shape: tuple[int, ...], index: Index) -> np.ndarray:
        tensor = self._open(name)
        if tensor.shape != shape:
            raise ValueError(f"{name} has the shape {tensor.shape}; the config says {shape}.")
        return tensor.read(index)

    def tie(self, embedding_name: str, head_name: str) -> bool:
        """For a config that ties the head to the embedding. False if the files hold two different matrices.

        As in transformers, either may stand for both, and the stored head wins over the config.
        """
        if head_name not in self._tensors:
            return True
        if not find_name(embedding_name, self._tensors):
            self._tensors[embedding_name] = self._tensors[head_name]
            return True
        head = self._open(head_name)
        embedding = self._open(embedding_name)
        if head.shape != embedding.shape:
            return False
        rows = head.shape[0]
        for start in range(0, rows, _ROWS_COMPARED_AT_ONCE):
            block = (slice(start, min(start + _ROWS_COMPARED_AT_ONCE, rows)),)
            if not np.array_equal(head.read(block).astype(np.float32), embedding.read(block).astype(np.float32)):
                return False
        return True

    def _open(self, name: str) -> StoredTensor:
        tensor = self._find(name) or find_in_fused(name, self._find)
        if tensor is None:
            raise ValueError(f"The weights of {self._place} lack the tensor {name}.")
        return tensor

    def _find(self, name: str) -> StoredTensor | None:
        found = find_name(name, self._tensors)
        return self._tensors[found]() if found else None


def find_name(name: str, stored: Container[str]) -> str | None:
    """A model that was saved without its head lacks the first word of each name, such as `model` or `transformer`."""
    return next((one for one in (name, name.partition(".")[2]) if one in stored), None)


def our_name(name: str) -> str:
    for pattern, ours in _RENAMINGS:
        name = re.sub(pattern, ours, name)
    return name
