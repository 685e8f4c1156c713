"""Chooses each kernel from the name of a back end. `auto` is the platform's own, and `xla` runs anywhere."""

import logging
from typing import Any

from intarsia.ops.attention.cpu import CpuAttention
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.attention.xla import XlaAttention
from intarsia.ops.cpu.build import load_library
from intarsia.ops.experts.contract import ExpertKernel
from intarsia.ops.experts.cpu import CpuExperts
from intarsia.ops.experts.xla import XlaExperts
from intarsia.ops.matmul.cpu import CpuMatmul
from intarsia.ops.matmul.kernel import MatmulKernel, XlaMatmul
from intarsia.ops.recurrent.contract import RecurrentKernel
from intarsia.ops.recurrent.cpu import CpuRecurrent
from intarsia.ops.recurrent.xla import XlaRecurrent

logger = logging.getLogger(__name__)

_NATIVE = {"cpu": "cpu", "gpu": "pallas-gpu", "tpu": "pallas-tpu"}


def choose_matmul(backend: str, platform: str) -> MatmulKernel:
    if _resolve(backend, platform) == "cpu" and (library := load_library()):
        return CpuMatmul(library)
    return XlaMatmul(on_cpu=platform == "cpu")


def choose_attention(
    backend: str, platform: str, max_model_len: int, page_size: int | None, **fields: Any
) -> AttentionKernel:
    """Where the kernel cannot be built or imported, XLA's takes its place."""
    backend = _resolve(backend, platform)
    kind: type[AttentionKernel] = XlaAttention
    # Pallas is imported only when used: it takes a while, and its Triton part warns.
    if backend == "pallas-tpu":
        from intarsia.ops.attention.tpu import TpuAttention

        kind = TpuAttention
    elif backend == "pallas-gpu":
        try:
            from intarsia.ops.attention.gpu import GpuAttention

            kind = GpuAttention
        except ImportError as error:
            if (error.name or "").startswith("intarsia"):  # our bug, and not something that this jax lacks
                raise
            logger.error("Using the SLOWER xla back end: pallas-gpu needs a jax below 0.12.2 (%s).", error)
    elif backend == "cpu" and (library := load_library()):
        kind = CpuAttention
        fields["library"] = library
    return kind(page_size or kind.default_page_size(max_model_len), on_cpu=platform == "cpu", **fields)


def choose_experts(attention: AttentionKernel) -> ExpertKernel:
    """Of the back end that attention got, which shows that it can be built and imported."""
    if isinstance(attention, CpuAttention):
        return CpuExperts(attention.library)
    if attention.name == "pallas-gpu":
        from intarsia.ops.experts.gpu import GpuExperts

        return GpuExperts(attention.on_cpu)
    if attention.name == "pallas-tpu":
        from intarsia.ops.experts.tpu import TpuExperts

        return TpuExperts(attention.on_cpu)
    return XlaExperts()


def choose_recurrent(attention: AttentionKernel, is_exact: bool) -> RecurrentKernel:
    """Of the back end that attention got. `is_exact` asks for full float32 precision in matmuls."""
    if isinstance(attention, CpuAttention):
        return CpuRecurrent(attention.library)
    if attention.name == "pallas-gpu":
        from intarsia.ops.recurrent.gpu import GpuRecurrent

        return GpuRecurrent(attention.on_cpu, is_exact)
    if attention.name == "pallas-tpu":
        from intarsia.ops.recurrent.tpu import TpuRecurrent

        return TpuRecurrent(attention.on_cpu)
    return XlaRecurrent()


def _resolve(backend: str, platform: str) -> str:
    native = _NATIVE.get(platform, "xla")
    if backend == "auto":
        return native
    if platform != "cpu" and backend not in ("xla", native):
        raise ValueError(
            f"attention_backend {backend!r} cannot run on a {platform}; JAX_PLATFORMS=cpu selects the CPU."
        )
    return backend
