"""Compares each kernel with its reference at start-up, at the model's own head sizes.

One that fails is replaced by the next choice, and the others stay. The last choice is always XLA's code.
Plain dense matmuls on an accelerator are XLA's own.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh

from intarsia.compile_cache.programs import Program, load_or_compile
from intarsia.model.context import PagedKV, State
from intarsia.model.params import params_in
from intarsia.model.towers.bucket import VISION_TOWER
from intarsia.model.towers.built_in import BuiltInTower
from intarsia.model.towers.tower import Tower
from intarsia.ops.attention.contract import HeadShape
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.attention.xla import XlaAttention
from intarsia.ops.checks import attention_check, experts_check, recurrent_check, scaled_check
from intarsia.ops.checks.attention_check import AttentionShape
from intarsia.ops.experts.contract import ExpertKernel
from intarsia.ops.recurrent.kernel import RecurrentKernel
from intarsia.ops.recurrent.xla import XlaRecurrent
from intarsia.ops.registry import has_scaled_kernel, next_choice
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.startup.out_of_memory import is_out_of_memory

logger = logging.getLogger(__name__)

# A GPU's kernels compute their own addresses. In a cache of this size, offsets in 16-bit elements outgrow 32 bits.
_LARGE_CACHE_BYTES = 9 * 2**30


def with_checked_kernels(model: ServedModel, mesh: Mesh, kv_cache_bytes: int = 0) -> ServedModel:
    """Returns the model with the next choice in place of each kernel that is wrong, or that the compiler refuses.

    Attention is checked on a cache no larger than the real one, of `kv_cache_bytes`.
    """

    def whole_head_shape(kv: PagedKV) -> HeadShape:
        return HeadShape(kv.heads, kv.kv_heads, kv.head_dim, model.activation_dtype)

    def checked_tower(tower: Tower) -> Tower:
        if not isinstance(tower, BuiltInTower):
            return tower
        shapes = _shapes(tower.modality.layer_states(), whole_head_shape)
        subject = "the vision tower" if tower.name == VISION_TOWER else "the audio tower"
        return replace(tower, attention=_checked_attention(tower.attention, shapes, 0, mesh, subject))

    cache_bytes = min(_LARGE_CACHE_BYTES, kv_cache_bytes) if model.on_gpu else 0
    shapes = _shapes(model.layer_states, model.head_shape)
    return replace(
        model,
        attention=_checked_attention(model.attention, shapes, cache_bytes, mesh, "the language model"),
        experts=_checked_experts(model, mesh),
        recurrent=_checked_recurrent(model, mesh),
        towers=tuple(map(checked_tower, model.towers)),
    )


def _shapes(states: Iterable[State | None], head_shape: Callable[[PagedKV], HeadShape]) -> list[AttentionShape]:
    shapes = (
        AttentionShape(**head_shape(kv)._asdict(), soft_cap=kv.soft_cap, has_sinks=kv.has_sinks)
        for kv in states
        if isinstance(kv, PagedKV)
    )
    return list(dict.fromkeys(shapes))


def _checked_attention(
    kernel: AttentionKernel, shapes: list[AttentionShape], cache_bytes: int, mesh: Mesh, user: str
) -> AttentionKernel:
    cases = [(kernel, shape, cache_bytes) for shape in shapes]
    if not cases or _passes(attention_check.largest_error, cases, shapes[0].tolerance(kernel), mesh, "attention", user):
        return kernel
    return XlaAttention(kernel.page_size, kernel.cache_dtype, kernel.on_cpu, kernel.block_queries, kernel.block_keys)


def _checked_experts(model: ServedModel, mesh: Mesh) -> ExpertKernel:
    kernel = model.experts
    while not _grouped_matmul_passes(kernel, model, mesh):
        kernel = next_choice(kernel)
    return kernel


def _grouped_matmul_passes(kernel: ExpertKernel, model: ServedModel, mesh: Mesh) -> bool:
    has_experts = any(param.experts > 1 for param in params_in(model.spec.layers.params()))
    dtype = model.activation_dtype
    passes = partial(_passes, mesh=mesh, successor=next_choice(kernel).name)

    if has_experts and kernel.name != "cpu":  # The CPU's experts use its matmul kernel.
        plain = [(kernel, dtype, model.is_int8)]
        limit = experts_check.TOLERANCE
        if not passes(experts_check.largest_error, plain, limit, kind="grouped matmul", user="the experts"):
            return False
    if not has_scaled_kernel(kernel):
        return True
    scaled = [(kernel, dtype, scheme, has_experts) for scheme in model.schemes]
    limit = scaled_check.TOLERANCE
    return passes(scaled_check.largest_error, scaled, limit, kind="quantized matmul", user="the weights")


def _checked_recurrent(model: ServedModel, mesh: Mesh) -> RecurrentKernel:
    states = [state for state in model.cache_layout.recurrent_depths if state.heads]
    cases = [(model.recurrent, state.key_dim, state.value_dim, state.has_delta_rule) for state in states]
    tolerance = recurrent_check.tolerance(model.activation_dtype)
    passes = _passes(recurrent_check.largest_error, cases, tolerance, mesh, "recurrent", "the recurrent layers")
    return model.recurrent if passes else XlaRecurrent()


def _passes(
    largest_error: Callable[..., Any],
    cases: Sequence[tuple[Any, ...]],
    limit: float,
    mesh: Mesh,
    kind: str,
    user: str,
    successor: str = "xla",
) -> bool:
    """Returns True if the kernel passes every case. Otherwise it logs why not, and which back end comes next.

    Each case has the arguments of `largest_error`, of which the first is the kernel.
    """
    if not cases or cases[0][0].name == "xla":
        return True
    backend = cases[0][0].name
    checks = [Program(f"check_{number}", largest_error, case, ()) for number, case in enumerate(cases)]
    refusal = None
    try:
        error = max(float(check()) for check in load_or_compile(checks, mesh, progress=False).values())
    except Exception as failure:
        if is_out_of_memory(failure):
            raise ValueError(
                f"There is too little memory to check the {kind} kernel. Another process may be using the device; "
                "if it must, lower gpu_memory_utilization or kv_cache_memory_bytes."
            ) from failure
        if not _is_compilers_refusal(failure):
            failure.add_note(f"This is a bug in the {backend} back end; attention_backend xla avoids it.")
            raise
        refusal = failure
        fault = f"does not compile or run ({type(failure).__name__}: {str(failure)[:500]})"
    else:
        if error <= limit:
            return True
        fault = f"differs from the reference by {error:.3g}, where {limit:.3g} is allowed"
    remedy = f"Trying the {successor} kernel for {user}."
    if successor == "xla":
        remedy = f"Serving {user} with the SLOWER xla back end."
    logger.error(
        f"\n{'!' * 80}\nThe {backend} {kind} kernel {fault}.\n{remedy} "
        f"Please report this, with the output of `intarsia doctor`.\n{'!' * 80}",
        exc_info=refusal,
    )
    return False


def _is_compilers_refusal(error: Exception) -> bool:
    """Returns True if Pallas or XLA has turned a kernel down, as they do on some hardware or at some shapes."""
    is_of_pallas = ".pallas." in type(error).__module__  # Pallas's own error classes are not public.
    return is_of_pallas or isinstance(error, NotImplementedError | ValueError | jax.errors.JaxRuntimeError)
