"""Declares a linear layer's weights. Blocks apply it with `context.linear`.

Of two in a row, the first is split by its outputs and the second by its inputs, so the pair needs one all-reduce.
"""

from dataclasses import dataclass, replace

from intarsia.model.context import Projection
from intarsia.model.params import CheckpointTensor, Param, Role, Split


@dataclass(frozen=True)
class Linear:
    """Where a checkpoint keeps it. Several modules are fused into one matrix as they load."""

    modules: tuple[str, ...]
    bias: bool = False
    transposed: bool = False  # stored as (inputs, outputs), like GPT-2's Conv1D

    @classmethod
    def of(cls, *modules: str, bias: bool = False, transposed: bool = False) -> "Linear":
        return cls(modules, bias, transposed)

    def column_parallel(self, inputs: int, *outputs: Split) -> Projection:
        """Each output has a module of its own, or else one module holds them all, end to end."""
        tensors = []
        if len(self.modules) == len(outputs):
            for module, output in zip(self.modules, outputs, strict=True):
                tensors.append(CheckpointTensor(module, (output.length, inputs), output))
        else:
            [module] = self.modules
            shape = sum(output.length for output in outputs), inputs
            offset = 0
            for output in outputs:
                tensors.append(CheckpointTensor(module, shape, output, offset=offset))
                offset += output.length
        return self._projection(tensors)

    def row_parallel(self, inputs: Split, outputs: int) -> Projection:
        [module] = self.modules
        projection = self._projection([CheckpointTensor(module, (outputs, inputs.length), inputs, axis=1)])
        return replace(projection, is_row_parallel=True)

    def replicated(self, *shape: int) -> Projection:
        """Every shard holds all of it. The shape is (outputs, inputs), or that of a convolution's kernel."""
        [module] = self.modules
        return self._projection([CheckpointTensor(module, shape)])

    def _projection(self, modules: list[CheckpointTensor]) -> Projection:
        weights = tuple(replace(one, name=f"{one.name}.weight", transposed=self.transposed) for one in modules)
        bias = Param(tuple(map(_bias_of, modules)), Role.VECTOR) if self.bias else None
        return Projection(Param(weights, Role.MATRIX), bias)


def _bias_of(module: CheckpointTensor) -> CheckpointTensor:
    """Sharded as the outputs are."""
    split = module.split if module.axis == 0 else None
    return CheckpointTensor(f"{module.name}.bias", module.shape[:1], split, offset=module.offset)
