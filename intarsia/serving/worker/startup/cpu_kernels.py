"""Has the CPU kernels that a model needs built in the background, while its config is read and its weights arrive."""

import jax

from intarsia.model.context import PagedKV, SlotState
from intarsia.ops.attention.cpu import CpuAttention
from intarsia.ops.cpu.library import start_loading
from intarsia.ops.matmul.cpu import NativeMatrix
from intarsia.serving.worker.served_model import ServedModel


def start_with_the_common(backend: str, platform: str) -> None:
    if platform == "cpu" and backend in ("auto", "cpu"):
        start_loading()


def start_those_of(model: ServedModel) -> None:
    """Begins with the matrices' kernels, since loading the weights waits for those."""
    if not isinstance(model.attention, CpuAttention):
        return
    specs = [tower.weight_specs() for tower in model.built_in_towers], model.weight_specs(), model.drafter_specs()
    for leaf in jax.tree.leaves(specs, is_leaf=lambda leaf: isinstance(leaf, NativeMatrix)):
        if isinstance(leaf, NativeMatrix):
            leaf.build_ahead()

    library = model.attention.library
    if any(isinstance(state, PagedKV) for state in model.layer_states):
        library.build_ahead("attention", model.attention.cache_dtype)
    if any(isinstance(state, SlotState) for state in model.layer_states):
        library.build_ahead("recurrence")
