"""Says whether a model can take keys and values as a prefix, and of what shape."""

from collections.abc import Sequence
from typing import NamedTuple

from intarsia.model.context import PagedKV, State


class PrefixShape(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int


def prefix_shape(states: Sequence[State | None]) -> PrefixShape:
    """Raises ValueError, and names a layer, unless all layers keep keys and values of their own, of one shape."""
    shapes = []
    for index, state in enumerate(states):
        if not isinstance(state, PagedKV):
            kind = "is recurrent" if state else "does not attend"
            raise ValueError(f"its layer {index} {kind}, and so has no keys and values")
        if state.is_latent:
            raise ValueError(f"its layer {index} has latent attention, and so keeps no keys and values")
        if state.is_shared:
            raise ValueError(f"its layer {index} shares the keys and values of an earlier one")
        shapes.append((state.kv_heads, state.head_dim))
        if shapes[-1] != shapes[0]:
            raise ValueError(f"the keys of its layers 0 and {index} differ in shape")
    return PrefixShape(len(states), *shapes[0])
