"""Defines XLA's matmul kernel, and what each provides: a format for weights, whose leaf `linear` can multiply by."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from intarsia.ops.matmul.formats import Int8Format, PlainFormat, WeightFormat
from intarsia.ops.matmul.output_scales import OutputScaledFormat
from intarsia.ops.matmul.scaled import GroupedKernel, ScaledFormat
from intarsia.ops.quantization import Scheme


class MatmulKernel(ABC):
    name: ClassVar[str]

    @property
    def has_bfloat16_dots(self) -> bool:
        """Returns True if a CPU's products are faster on inputs that are rounded to bfloat16."""
        return False

    @abstractmethod
    def format(self, dtype: np.dtype, may_round: bool = False) -> WeightFormat:
        """Returns the format of matrices that are held in this type. With int8, they are quantized as they are packed.

        With `may_round`, a product may round its float32 input to 16 bits, where that is faster.
        """

    def expert_format(self, dtype: np.dtype, may_round: bool = False) -> WeightFormat:
        """Returns the format of experts' matrices, which only the grouped matmul reads. It packs one at a time."""
        return self.format(dtype, may_round)

    @abstractmethod
    def scaled_format(self, scheme: Scheme, may_round: bool = False) -> WeightFormat:
        """Returns the format of a quantized checkpoint's matrices.

        It packs a `QuantizedBlock`, whose group size is even.
        """


@dataclass(frozen=True)
class XlaMatmul(MatmulKernel):
    on_cpu: bool
    scaled_kernel: GroupedKernel | None = None  # Without this kernel, XLA might make a wide copy of a quantized matrix.

    name = "xla"

    def format(self, dtype: np.dtype, may_round: bool = False) -> WeightFormat:
        plain = PlainFormat(dtype, self.on_cpu)
        # XLA's fused matmul is Triton's, and a GPU that has none of our kernels may lack that too.
        if dtype == np.int8:
            return Int8Format(plain, has_fused_matmul=self.on_cpu or self.scaled_kernel is not None)
        return plain

    def scaled_format(self, scheme: Scheme, may_round: bool = False) -> WeightFormat:
        codes = self._codes_format(scheme)
        return OutputScaledFormat(codes) if scheme.has_output_scales else codes

    def _codes_format(self, scheme: Scheme) -> WeightFormat:
        """Returns the format of a quantized matrix's codes, with their groups' scales and zero points."""
        return ScaledFormat(scheme, self.on_cpu, self.scaled_kernel)
