"""Compares each attention kernel with the reference at start-up, at the model's own shapes.

One that fails is replaced by XLA's, and the others stay. Matmuls on an accelerator are XLA's own, and need no check.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace

import jax
import numpy as np
from jax.sharding import Mesh

from intarsia.compile_cache.programs import Program, load_or_compile
from intarsia.model.context import PagedKV
from intarsia.model.towers.tower import Tower
from intarsia.model.towers.vision_tower import VisionTower
from intarsia.ops.attention.check import AttentionShape, largest_error
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.attention.xla import XlaAttention
from intarsia.serving.device.served_model import ServedModel

logger = logging.getLogger(__name__)


def with_checked_kernels(model: ServedModel, mesh: Mesh) -> ServedModel:
    def checked_tower(tower: Tower) -> Tower:
        if not isinstance(tower, VisionTower):
            return tower
        states = (layer.state() for layer in tower.vision.layers.layers)
        shapes = _shapes(states, 1, model.activation_dtype)
        return replace(tower, attention=_checked(tower.attention, shapes, mesh, "the vision tower"))

    shapes = _shapes(model.spec.states(), model.shards, model.activation_dtype)
    attention = _checked(model.attention, shapes, mesh, "the language model")
    return replace(model, attention=attention, towers=tuple(map(checked_tower, model.towers)))


def _shapes(states: Iterable[PagedKV | None], shards: int, dtype: np.dtype) -> list[AttentionShape]:
    shapes = (
        AttentionShape(kv.shard_heads(shards), kv.shard_kv_heads(shards), kv.head_dim, dtype, kv.soft_cap)
        for kv in states
        if kv
    )
    return list(dict.fromkeys(shapes))


def _checked(kernel: AttentionKernel, shapes: list[AttentionShape], mesh: Mesh, user: str) -> AttentionKernel:
    if isinstance(kernel, XlaAttention) or not shapes:
        return kernel
    checks = [Program(f"check_{number}", largest_error, (kernel, shape), ()) for number, shape in enumerate(shapes)]
    refusal = None
    try:
        error = max(float(check()) for check in load_or_compile(checks, mesh, progress=False).values())
    except Exception as failure:
        if not _is_compilers_refusal(failure):
            failure.add_note(f"This is a bug in the {kernel.name} back end; attention_backend xla avoids it.")
            raise
        refusal = failure
        fault = f"does not compile or run ({type(failure).__name__}: {str(failure)[:500]})"
    else:
        if error <= shapes[0].tolerance:
            return kernel
        fault = f"differs from the reference by {error:.3g}, where {shapes[0].tolerance:.3g} is allowed"
    logger.error(
        f"\n{'!' * 80}\nThe {kernel.name} attention kernel {fault}.\nServing {user} with the SLOWER xla back end. "
        f"Please report this, with the output of `intarsia doctor`.\n{'!' * 80}",
        exc_info=refusal,
    )
    return XlaAttention(kernel.page_size, kernel.cache_dtype, kernel.on_cpu, kernel.block_queries, kernel.block_keys)


def _is_compilers_refusal(error: Exception) -> bool:
    """True for the ways in which Pallas and XLA turn down a kernel on some hardware or at some shape."""
    is_of_pallas = ".pallas." in type(error).__module__  # its own error classes are not public
    return is_of_pallas or isinstance(error, NotImplementedError | ValueError | jax.errors.JaxRuntimeError)
