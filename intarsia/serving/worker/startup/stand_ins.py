"""Finds each place where XLA's slower code does the work of a kernel, and works out what that costs."""

from collections.abc import Iterator
from typing import Any

from intarsia.model.context import PagedKV, SlotState
from intarsia.model.loading.loader import weight_specs
from intarsia.model.params import Param, Role, params_in
from intarsia.ops.attention.xla import XlaAttention
from intarsia.ops.gpu_chip import GpuChip
from intarsia.ops.recurrent.xla import TILE_TOKENS
from intarsia.ops.registry import has_scaled_kernel
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.worker.served_model import ServedModel

_EXAMPLE_CONTEXT = 4096
_FLOAT32_BYTES = 4


def find_stand_ins(model: ServedModel, limits: Limits, device: Any) -> list[str]:
    """Returns a sentence for each slow path. The costs are counted from shapes, and not timed."""
    if model.on_cpu:
        return list(_on_a_cpu(model))
    return [
        *_attention(model, limits),
        *_bfloat16_copies(model, device),
        *_quantized_matrices(model),
        *_experts(model),
        *_recurrence(model, limits),
    ]


def _on_a_cpu(model: ServedModel) -> Iterator[str]:
    if model.attention.name.startswith("pallas"):
        yield "Pallas kernels are interpreted on a CPU, which is far too slow for anything but tests."
    elif model.matmul.name == "xla" and model.weight_dtype.itemsize < _FLOAT32_BYTES:
        factor = _traffic_of_copy(model.weight_dtype.itemsize, _FLOAT32_BYTES)
        yield f"XLA stands in for the CPU kernels. It widens each matrix, so a step moves up to {factor} x the weights."
    elif model.matmul.name == "xla":
        yield "XLA stands in for the CPU kernels, so a step also computes the padding of its bucket."


def _attention(model: ServedModel, limits: Limits) -> Iterator[str]:
    if isinstance(model.attention, XlaAttention) and model.cache_layout.has_kv_cache:
        context = min(_EXAMPLE_CONTEXT, limits.max_model_len)
        keys_per_turn = model.attention.keys_per_round(tiles=1)
        layers = [state for state in model.layer_states if isinstance(state, PagedKV)]
        turns = sum(-(-min(context, kv.window or context) // keys_per_turn) for kv in layers)
        yield (
            "Attention is XLA's loop, which copies the keys and values before it reads them. "
            f"One stream's step at {context:,} positions takes {_turns(turns, model)}."
        )
    for tower in model.built_in_towers:
        layers = [state for state in tower.modality.layer_states() if isinstance(state, PagedKV)]
        if layers and isinstance(tower.attention, XlaAttention):
            tokens = tower.modality.input_specs(max(tower.row_counts))[0].shape[0]
            turns = sum(tower.attention.rounds_for(tokens) for kv in layers if kv.window is None)
            kind = tower.name.removeprefix("model.")
            yield f"The {kind} encoder's attention is XLA's loop. Its largest input takes up to {_turns(turns, model)}."


def _bfloat16_copies(model: ServedModel, device: Any) -> Iterator[str]:
    if model.on_gpu and GpuChip.of(device).is_before_ampere and model.weight_dtype.name == "bfloat16":
        factor = _traffic_of_copy(model.weight_dtype.itemsize, _FLOAT32_BYTES)
        yield (
            f"This GPU cannot multiply bfloat16, so XLA widens each matrix and a step moves {factor} x the weights. "
            "dtype auto avoids that."
        )


def _quantized_matrices(model: ServedModel) -> Iterator[str]:
    dense = [param for param in _matrices(model) if param.experts == 1 and param.scheme()]
    widened = [param for param in dense if not (has_scaled_kernel(model.experts) and _is_taken(model, param))]
    bits = [scheme.bits for param in widened if (scheme := param.scheme())]
    if model.is_int8 and model.on_gpu and isinstance(model.attention, XlaAttention):
        bits.append(8)
    if bits:
        factor = _traffic_of_copy(min(bits) / 8, model.activation_dtype.itemsize)
        yield f"XLA multiplies quantized matrices. Where it widens one first, a step moves {factor} x that matrix."


def _experts(model: ServedModel) -> Iterator[str]:
    looped = [param for param in _matrices(model) if param.experts > 1 and not _is_taken(model, param)]
    if looped:
        turns = sum(param.top_k * len(param.layer_prefixes) for param in looped)
        yield f"The experts are XLA's loop, one expert a turn. One stream's step takes {_turns(turns, model)}."


def _recurrence(model: ServedModel, limits: Limits) -> Iterator[str]:
    kernel = model.recurrent
    layers = [state for state in model.spec.states() if isinstance(state, SlotState) and state.heads]
    looped = [state for state in layers if kernel.name == "xla" or not kernel.takes(state.key_dim, state.value_dim)]
    if looped:
        yield f"Recurrent decodes are XLA's loop. In a step, each running request takes {_turns(len(looped), model)}."
        turns = len(looped) * -(-limits.token_budget // TILE_TOKENS)
        yield f"Recurrent prefills are XLA's loop. A step of {limits.token_budget:,} takes {_turns(turns, model)}."


def _matrices(model: ServedModel) -> list[Param]:
    return [param for param in params_in(model.spec.params()) if param.role is Role.MATRIX]


def _is_taken(model: ServedModel, param: Param) -> bool:
    """Returns True if the back end's grouped matmul multiplies by this weight itself."""
    stack = weight_specs(param, model.formats, model.shards)
    return model.experts.name != "xla" and model.experts.takes(stack, model.activation_dtype)


def _traffic_of_copy(stored_bytes: float, wide_bytes: int) -> int:
    """Returns how many times its own size a matrix moves, if a wide copy of it is written and then read."""
    return round(1 + 2 * wide_bytes / stored_bytes)


def _turns(count: int, model: ServedModel) -> str:
    return f"{count:,} turns, at each of which the host waits" if model.on_gpu else f"{count:,} turns"
