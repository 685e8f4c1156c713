"""Tells a trainer when its steps are too small for the type in which the engine holds the weights."""

import logging
from collections.abc import Container
from contextlib import suppress

import jax
import numpy as np
from jaxtyping import Float

from intarsia.model.loading.tensor_reader import ReadTensor, read_block
from intarsia.model.params import CheckpointTensor, Role, params_in
from intarsia.serving.worker.served_model import ServedModel

logger = logging.getLogger(__name__)


_SAMPLED_MATRICES = 16
_SAMPLED_ROWS = 4


class RoundingCheck:
    """Compares a few rows of an update's matrices with what they were before, ahead of any rounding."""

    def __init__(self, model: ServedModel, read_original: ReadTensor) -> None:
        self._model = model
        self._read_original = read_original
        self._latest: dict[str, Float[np.ndarray, "rows inputs"]] = {}  # Each key is the name of a tensor.

    def warn_if_mostly_lost(self, read: ReadTensor, changed: Container[str]) -> None:
        dtype = self._model.weight_dtype
        if dtype == np.float32:
            return
        moved = lost = 0
        for name, tensor in self._some_matrices(changed):
            with suppress(OSError, ValueError):  # The original files may be gone.
                before = self._latest.get(name)
                after = self._latest[name] = _sample(read, name, tensor)
                if before is None:
                    before = _sample(self._read_original, name, tensor)
                if isinstance(after, jax.Array):
                    before = jax.device_put(before, after.sharding)
                has_moved = before != after
                is_lost = has_moved & (before.astype(dtype) == after.astype(dtype))
                moved += int(jax.device_get(has_moved.sum()))
                lost += int(jax.device_get(is_lost.sum()))
        if 2 * lost > moved:
            logger.warning(
                "About %d%% of this update's changes round away in %s, and serve only once they have added up. "
                "With dtype float32 the engine keeps them all.",
                100 * lost // moved,
                dtype.name,
            )

    def _some_matrices(self, changed: Container[str]) -> list[tuple[str, CheckpointTensor]]:
        matrices = []
        for param in params_in(self._model.spec.params()):
            if param.role in (Role.MATRIX, Role.TABLE) and not param.scheme():
                for names in param.names():
                    matrices += [pair for pair in zip(names, param.tensors, strict=True) if pair[0] in changed]
        return matrices[:: len(matrices) // _SAMPLED_MATRICES + 1]


def _sample(read: ReadTensor, name: str, tensor: CheckpointTensor) -> Float[np.ndarray, "rows inputs"]:
    first_rows = slice(0, min(_SAMPLED_ROWS, tensor.shape[0]))
    index = (first_rows, *(slice(0, size) for size in tensor.shape[1:]))
    return read_block(read, name, tensor, index).astype(np.float32)
