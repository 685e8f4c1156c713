"""Made-up weights, for trying a model's shape without its files."""

import zlib
from functools import cache

import numpy as np

from intarsia.model.loading.tensor_reader import ReadTensor
from intarsia.model.loading.weight_files import Index
from intarsia.model.params import Role, Tree, params_in


def dummy_reader(params: Tree) -> ReadTensor:
    """Its values keep activations in their usual range."""
    norms = {name for param in params_in(params) if param.role is Role.NORM for name, _ in param.named_tensors()}

    def read(name: str, shape: tuple[int, ...], index: Index) -> np.ndarray:
        shape = tuple(len(range(size)[wanted]) for size, wanted in zip(shape, index, strict=True))
        if name in norms:
            return np.ones(shape, np.float32)
        start = zlib.crc32(f"{name}{index}".encode())
        return np.resize(np.roll(_noise(), start % len(_noise())), shape)

    return read


@cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).normal(0, 0.02, 100_003).astype(np.float32)
