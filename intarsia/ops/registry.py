"""The back ends, by name."""

import logging
from typing import Any

from intarsia.ops.backend import Backend
from intarsia.ops.cpu import CpuBackend
from intarsia.ops.cpu.build import load_library
from intarsia.ops.xla import XlaBackend

logger = logging.getLogger(__name__)

NATIVE = {"cpu": "cpu", "gpu": "pallas-gpu", "tpu": "pallas-tpu"}


def make_backend(name: str, platform: str, max_model_len: int, page_size: int | None, **fields: Any) -> Backend:
    """`auto` is the platform's own. Where kernels cannot be built or imported, `xla` takes their place."""
    name = NATIVE.get(platform, "xla") if name == "auto" else name
    if platform != "cpu" and name not in ("xla", NATIVE.get(platform)):
        raise ValueError(f"attention_backend {name!r} cannot run on a {platform}; JAX_PLATFORMS=cpu selects the CPU.")
    kind: type[Backend] = XlaBackend
    # Pallas is imported only when used: it takes a while, and its Triton part warns.
    if name == "pallas-tpu":
        from intarsia.ops.pallas.tpu import TpuBackend

        kind = TpuBackend
    elif name == "pallas-gpu":
        try:
            from intarsia.ops.pallas.gpu import GpuBackend

            kind = GpuBackend
        except ImportError as error:
            if (error.name or "").startswith("intarsia"):  # our bug, and not something that this jax lacks
                raise
            logger.error("Using the SLOWER xla back end: pallas-gpu needs a jax below 0.12.2 (%s).", error)
    elif name == "cpu" and (library := load_library()):
        kind, fields["library"] = CpuBackend, library
    return kind(page_size or kind.default_page_size(max_model_len), on_cpu=platform == "cpu", **fields)
