"""Finds one expert's LoRA within the factors that peft's `target_parameters` trains for all of a layer's experts.

peft names those factors after the experts' module, and not after the parameter. It wraps the module once for each
parameter, in the order in which the module declares them, so the down projection's wrapper is the outer one.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from intarsia.model.adapters.options import peft_version, targets_parameter

_OF_ONE_EXPERT = re.compile(r"(?P<experts>.*experts)\.(?P<number>\d+)\.(?P<matrix>\w+)")
_GATE_UP = "gate_up_proj"
_DOWN = "down_proj"
_HALVES = ("gate_proj", "up_proj")  # These lie end to end in gate_up_proj.
# Before this version, peft took the second axis of every parameter for the inputs. That suits gpt-oss.
_FIRST_UPRIGHT_VERSION = (0, 19)


class FusedFactors(NamedTuple):
    """The factors of one parameter, by expert."""

    a: Float[np.ndarray, "experts rank in"]
    b: Float[np.ndarray, "experts out rank"]


class ExpertMatrix(NamedTuple):
    """The parts of a name such as `model.layers.0.mlp.experts.3.up_proj`."""

    experts: str
    number: int
    matrix: str

    @classmethod
    def of(cls, module: str) -> "ExpertMatrix | None":
        found = _OF_ONE_EXPERT.fullmatch(module)
        return cls(found["experts"], int(found["number"]), found["matrix"]) if found else None

    def parameter(self, options: Mapping[str, Any], stored_module: str) -> str | None:
        """Returns the parameter that holds this matrix, if the config targets it.

        `stored_module` is the experts' module as the adapter spells it.
        """
        holders = (_GATE_UP, self.matrix) if self.matrix in _HALVES else (self.matrix,)
        return next((name for name in holders if targets_parameter(options, f"{stored_module}.{name}")), None)

    def wrapper(self, options: Mapping[str, Any], stored_module: str) -> str:
        """Returns the module under whose name the parameter's factors are saved."""
        is_inner = self.matrix != _DOWN and targets_parameter(options, f"{stored_module}.{_DOWN}")
        return f"{self.experts}.base_layer" if is_inner else self.experts

    def outputs_in(self, parameter: str, outputs: int) -> tuple[slice, int]:
        """Returns where this matrix's outputs lie among the parameter's, and how many the parameter has."""
        if parameter == self.matrix:
            return slice(outputs), outputs
        first = _HALVES.index(self.matrix) * outputs
        return slice(first, first + outputs), len(_HALVES) * outputs


def by_expert(
    a: Float[np.ndarray, "experts*rank in"], b: Float[np.ndarray, "out rank*experts"], experts: int
) -> FusedFactors:
    """Takes peft's two matrices apart. In A each expert's ranks are neighbours, and in B the experts take turns."""
    return FusedFactors(a.reshape(experts, -1, a.shape[1]), b.reshape(len(b), -1, experts).transpose(2, 0, 1))


def upright(factors: FusedFactors, shape: tuple[int, int], may_be_swapped: bool) -> FusedFactors:
    """Returns the factors of a matrix of (outputs, inputs), though an older peft has trained those of its transpose."""
    stored_shape = factors.b.shape[1], factors.a.shape[2]
    if stored_shape != shape:
        return FusedFactors(factors.b.swapaxes(1, 2), factors.a.swapaxes(1, 2))
    if may_be_swapped and shape == shape[::-1]:
        raise ValueError(
            "It comes from a peft before 0.19, whose factors for a square matrix of experts may be transposed. "
            "Merge it into the model with the versions that trained it."
        )
    return factors


def is_from_before_upright(options: Mapping[str, Any]) -> bool:
    version = peft_version(options)
    return bool(version) and version < _FIRST_UPRIGHT_VERSION
