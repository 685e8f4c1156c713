"""Chooses the format in which a device holds each weight."""

from dataclasses import dataclass

import numpy as np

from intarsia.model.params import Param, Role
from intarsia.ops.matmul.formats import FilterFormat, PlainFormat, VectorFormat, WeightFormat, WidenedFormat
from intarsia.ops.matmul.kernel import MatmulKernel, XlaMatmul


@dataclass(frozen=True)
class Formats:
    """The format for each role of a weight."""

    kernel: MatmulKernel
    dtype: np.dtype
    may_round: bool = False
    int8: bool = False  # This applies to the matrices that the checkpoint has not quantized.

    def for_param(self, param: Param, shards: int) -> WeightFormat:
        scheme = param.scheme(shards)
        if scheme is None:
            return self._unquantized(param)
        if scheme.group_size % 2:  # Kernels take inputs in pairs.
            return WidenedFormat(self._unquantized(param))
        return self.kernel.scaled_format(scheme, self.may_round)

    def _unquantized(self, param: Param) -> WeightFormat:
        matrix_dtype = np.dtype(np.int8) if self.int8 else self.dtype
        match param.role:
            case Role.MATRIX if param.experts > 1:
                return self.kernel.expert_format(matrix_dtype, self.may_round)
            case Role.MATRIX:
                return self.kernel.format(matrix_dtype, self.may_round)
            case Role.TABLE:
                return self.kernel.format(self.dtype, self.may_round)
            case Role.ROUTER:
                return self.kernel.format(np.dtype(np.float32))
            case Role.BY_HEAD if isinstance(self.kernel, XlaMatmul) and not self.kernel.on_cpu:
                return PlainFormat(self.dtype, on_cpu=False)
            case Role.FILTERS:
                return FilterFormat()
        return VectorFormat()
