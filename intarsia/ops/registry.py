"""Chooses each kernel from the name of a back end. `auto` is the platform's own, and `xla` runs anywhere."""

import logging
from dataclasses import replace
from importlib import metadata
from typing import Any

import jax

from intarsia.ops.attention.cpu import CpuAttention
from intarsia.ops.attention.gpu import GpuAttention
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.attention.xla import XlaAttention
from intarsia.ops.cpu.library import load_library
from intarsia.ops.experts.contract import ExpertKernel
from intarsia.ops.experts.cpu import CpuExperts
from intarsia.ops.experts.xla import XlaExperts
from intarsia.ops.gpu_chip import GpuChip
from intarsia.ops.matmul.cpu import CpuMatmul
from intarsia.ops.matmul.kernel import MatmulKernel, XlaMatmul
from intarsia.ops.matmul.tpu import TpuMatmul
from intarsia.ops.recurrent.cpu import CpuRecurrent
from intarsia.ops.recurrent.kernel import RecurrentKernel
from intarsia.ops.recurrent.xla import XlaRecurrent
from intarsia.ops.tokenwise.cpu import CpuTokenwise
from intarsia.ops.tokenwise.xla import Tokenwise

logger = logging.getLogger(__name__)

# The first of each is what `auto` means.
_NATIVE = {"cpu": ("cpu",), "gpu": ("pallas-gpu", "pallas-triton", "pallas-mosaic"), "tpu": ("pallas-tpu",)}
_TPU_EXPERTS = ("tokamax", "pallas-tpu")
# We call tokamax below its public interface, so only the release that we have tested will do.
TOKAMAX_VERSION = "0.0.18"


def choose_matmul(backend: str, platform: str) -> MatmulKernel:
    if _resolve(backend, platform) == "cpu" and (library := load_library()):
        return CpuMatmul(library)
    return XlaMatmul(on_cpu=platform == "cpu")


def choose_attention(
    backend: str, platform: str, max_model_len: int, page_size: int | None, device: object = None, **fields: Any
) -> AttentionKernel:
    """Chooses the attention kernel for `device`, or for JAX's first.

    If no kernel of the platform's can be built, XLA's takes its place.
    """

    def make(kind: type[AttentionKernel], **own: Any) -> AttentionKernel:
        return kind(page_size or kind.default_page_size(max_model_len), on_cpu=platform == "cpu", **fields, **own)

    if platform == "gpu" and _resolve(backend, platform) != "xla" and (chip := GpuChip.of(device)).is_before_ampere:
        if backend != "auto":
            raise ValueError(
                f"{backend} needs a GPU of compute capability 8.0 or more, and this one has {chip.compute_capability}."
            )
        return make(XlaAttention)
    backend = _resolve(backend, platform)
    # Pallas is imported only when used: it takes a while, and its Triton part warns.
    if backend == "pallas-tpu":
        from intarsia.ops.attention.tpu import TpuAttention

        return make(TpuAttention)
    if backend in ("pallas-gpu", "pallas-triton") and _has_triton():
        from intarsia.ops.attention.triton import TritonAttention

        return make(TritonAttention, chip=GpuChip.of(device))
    if backend == "pallas-triton":
        raise ValueError(f"pallas-triton needs a jax below 0.12.2, not {jax.__version__}.")
    if backend in ("pallas-gpu", "pallas-mosaic"):
        from intarsia.ops.attention.mosaic import MosaicAttention

        try:
            return make(MosaicAttention, chip=GpuChip.of(device))
        except ValueError as refusal:
            if backend == "pallas-mosaic":
                raise
            # Triton took these options, so they must go on working.
            logger.error("Using the SLOWER xla back end: this jax has no Triton, and %s", refusal)
    if backend == "cpu" and (library := load_library()):
        return make(CpuAttention, library=library)
    return make(XlaAttention)


def choose_experts(attention: AttentionKernel) -> ExpertKernel:
    """Chooses the grouped matmul of the back end that attention got, which shows that it can be built and imported."""
    if isinstance(attention, CpuAttention):
        return CpuExperts()
    if isinstance(attention, GpuAttention) and attention.name == "pallas-triton":
        from intarsia.ops.experts.triton import TritonExperts

        return TritonExperts(attention.on_cpu, attention.chip)
    if isinstance(attention, GpuAttention):
        from intarsia.ops.experts.mosaic import MosaicExperts
        from intarsia.ops.mosaic import Mosaic

        return MosaicExperts(Mosaic(attention.chip, interpret=attention.on_cpu))
    if attention.name == "pallas-tpu":
        return _choose_tpu_experts(attention.on_cpu)
    return XlaExperts()


def next_choice(experts: ExpertKernel) -> ExpertKernel:
    """Returns the kernel to try if this one fails its check. The last choice is always XLA's."""
    if experts.name == "tokamax":
        from intarsia.ops.experts.tpu import TpuExperts

        assert isinstance(experts, TpuExperts)
        return TpuExperts(experts.on_cpu, experts.interpreter)
    return XlaExperts()


def has_scaled_kernel(experts: ExpertKernel) -> bool:
    """Returns True for the kernels that read a quantized checkpoint's packed weights on an accelerator."""
    return experts.name in (*_NATIVE["gpu"], *_TPU_EXPERTS)


def with_scaled_kernel(matmul: MatmulKernel, experts: ExpertKernel) -> MatmulKernel:
    """Gives the matmul the formats that the grouped kernel reads. A quantized dense layer then counts as one expert."""
    if not (isinstance(matmul, XlaMatmul) and has_scaled_kernel(experts)):
        return matmul
    if experts.name in _TPU_EXPERTS:
        return TpuMatmul(matmul.on_cpu, experts)
    return replace(matmul, scaled_kernel=experts)


def choose_recurrent(attention: AttentionKernel, is_exact: bool) -> RecurrentKernel:
    """Chooses the recurrent kernel of the back end that attention got.

    `is_exact` asks for full float32 precision in matmuls.
    """
    if isinstance(attention, CpuAttention):
        return CpuRecurrent(attention.library)
    if isinstance(attention, GpuAttention) and attention.name == "pallas-triton":
        from intarsia.ops.recurrent.triton import TritonRecurrent

        return TritonRecurrent(attention.on_cpu, is_exact)
    if isinstance(attention, GpuAttention):
        from intarsia.ops.mosaic import Mosaic
        from intarsia.ops.recurrent.mosaic import MosaicRecurrent

        return MosaicRecurrent(Mosaic(attention.chip, interpret=attention.on_cpu))
    if attention.name == "pallas-tpu":
        from intarsia.ops.recurrent.tpu import TpuRecurrent

        return TpuRecurrent(attention.on_cpu)
    return XlaRecurrent()


def choose_tokenwise(attention: AttentionKernel) -> Tokenwise:
    """Chooses the tokenwise operations of the back end that attention got."""
    return CpuTokenwise(attention.library) if isinstance(attention, CpuAttention) else Tokenwise()


def _choose_tpu_experts(on_cpu: bool) -> ExpertKernel:
    from intarsia.ops.experts.tpu import TpuExperts

    if on_cpu or not _has_tokamax():
        return TpuExperts(on_cpu)
    try:
        from intarsia.ops.experts.tpu_tokamax import TokamaxExperts
    except Exception as error:  # It imports many packages, and any of them may be too new or too old.
        logger.warning("Using megablox for experts, since tokamax cannot be imported: %r", error)
        return TpuExperts(on_cpu)
    return TokamaxExperts(on_cpu)


def _has_tokamax() -> bool:
    try:
        return metadata.version("tokamax") == TOKAMAX_VERSION
    except metadata.PackageNotFoundError:
        return False


def _has_triton() -> bool:
    return jax.__version_info__ < (0, 12, 2)


def _resolve(backend: str, platform: str) -> str:
    native = _NATIVE.get(platform, ("xla",))
    if backend == "auto":
        return native[0]
    if platform != "cpu" and backend not in ("xla", *native):
        raise ValueError(
            f"attention_backend {backend!r} cannot run on a {platform}; JAX_PLATFORMS=cpu selects the CPU."
        )
    return backend
