"""Reads one quantized matrix of a checkpoint, a block at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Float, Int, UInt8

from intarsia.model.loading.weight_files import Index
from intarsia.ops.quantization import QuantizedBlock, Scheme


@dataclass(frozen=True)
class QuantizedTensor:
    """A quantized matrix of (outputs, inputs), even in a model whose plain matrices are stored the other way round."""

    name: str
    scheme: Scheme
    shape: tuple[int, ...]
    read_codes: Callable[[range, range], UInt8[np.ndarray, "out in"]]
    read_scales: Callable[[range], Float[np.ndarray, "out groups"]]
    read_zero_points: Callable[[range], UInt8[np.ndarray, "out groups"]] | None = None
    read_group_of_input: Callable[[], Int[np.ndarray, " in"]] | None = None
    read_global_scale: Callable[[], np.float32] | None = None  # All of an NVFP4 matrix is multiplied by this.
    first_output: int = 0

    def section(self, start: int, length: int) -> Self:
        """Returns a stretch of the outputs as a matrix of its own."""
        return replace(self, shape=(length, self.shape[1]), first_output=self.first_output + start)

    def order(self) -> Int[np.ndarray, " in"]:
        """Returns the inputs, sorted by their groups."""
        order = np.arange(self.shape[1])
        if self.read_group_of_input is None:
            return order
        groups = self.read_group_of_input()
        if self.scheme.is_reordered:
            order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], np.arange(self.shape[1]) // self.scheme.group_size):
            raise ValueError(f"The g_idx of {self.name} does not fit its group size and the config's desc_act.")
        return order

    def block(self, outputs: range, inputs: range) -> QuantizedBlock:
        """Reads a block, still quantized. `inputs` are places in `order`."""
        outputs = range(self.first_output + outputs.start, self.first_output + outputs.stop)
        order = self.order()
        if self.scheme.is_reordered:
            codes = self.read_codes(outputs, range(self.shape[1])).take(order[inputs.start : inputs.stop], axis=1)
        else:
            codes = self.read_codes(outputs, inputs)
        scheme = self.scheme.for_inputs(math.gcd(inputs.start, len(inputs)))
        groups = np.arange(inputs.start, inputs.stop, scheme.group_size) // self.scheme.group_size
        scales = self.read_scales(outputs).take(groups, axis=1)
        zero_points = self.read_zero_points(outputs).take(groups, axis=1) if self.read_zero_points else None
        output_scales = np.full(len(outputs), self.read_global_scale()) if self.read_global_scale else None
        return QuantizedBlock(scheme, codes, scales, zero_points, output_scales)

    def read(self, index: Index) -> Float[np.ndarray, "out in"]:
        """Reads a block and widens it, with the inputs in their own order."""
        outputs, inputs = self.shape
        values = self.block(range(outputs)[index[0]], range(inputs)).widened()
        if self.scheme.is_reordered:
            values = values.take(np.argsort(self.order()), axis=1)
        return values[:, *index[1:]]
