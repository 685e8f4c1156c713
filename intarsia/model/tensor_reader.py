"""A checkpoint's tensors under one set of names, whichever way they were saved."""

import re
from collections.abc import Callable, Mapping

import numpy as np

from intarsia.model.weight_files import Index, OpenTensor

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
_RENAMINGS = (
    # Models with a vision tower nest their parts in several ways, which differ between the hub and transformers 5.
    (r"^(model\.)?language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?(language_model|text_model)\.(model\.)?", "model."),
    (r"^(model\.)?(vision_tower\.vision_model|vision_tower|vision_model|visual)\.", "vision."),
    (r"^model\.(multi_modal_projector|connector|image_newline)", r"\1"),
    # A model that was saved without its head has no prefix.
    (r"^(embed_tokens|layers|norm)\.", r"model.\1."),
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
        if name not in self._tensors:
            raise ValueError(f"The weights of {self._place} lack the tensor {name}.")
        tensor = self._tensors[name]()
        if tensor.shape != shape:
            raise ValueError(f"{name} has the shape {tensor.shape}; the config says {shape}.")
        return tensor.read(index)

    def tie_head(self) -> bool:
        """For a config that ties the head to the embedding. False if the files hold two different matrices.

        As in transformers, either may stand for both, and the stored head wins over the config.
        """
        if HEAD not in self._tensors:
            return True
        if EMBEDDING not in self._tensors:
            self._tensors[EMBEDDING] = self._tensors[HEAD]
            return True
        head = self._tensors[HEAD]()
        embedding = self._tensors[EMBEDDING]()
        if head.shape != embedding.shape:
            return False
        rows = head.shape[0]
        for start in range(0, rows, _ROWS_COMPARED_AT_ONCE):
            block = (slice(start, min(start + _ROWS_COMPARED_AT_ONCE, rows)),)
            if not np.array_equal(head.read(block).astype(np.float32), embedding.read(block).astype(np.float32)):
                return False
        return True


def our_name(name: str) -> str:
    for pattern, ours in _RENAMINGS:
        name = re.sub(pattern, ours, name)
    return name
