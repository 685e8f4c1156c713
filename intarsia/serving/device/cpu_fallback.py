"""Tells the user when JAX runs on the CPU of a machine that has an accelerator."""

import logging
import os

import jax

from intarsia.ops import accelerators

logger = logging.getLogger(__name__)

_FIRST_CUDA_13_DRIVER = 580


def wanted_accelerator() -> str | None:
    """The platform of the attached accelerator. None if there is none, or if the user has chosen the CPU."""
    chosen = jax.config.values.get("jax_platforms") or jax.config.values.get("jax_platform_name") or ""
    if chosen.split(",")[0] == "cpu":
        return None
    attached = accelerators.attached_platform()
    if attached == "gpu" and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    return attached


def warn_of_cpu_fallback(platform: str) -> None:
    """`platform` is that of JAX's devices."""
    if platform != "cpu":
        return
    wanted = wanted_accelerator()
    if wanted is None:
        return
    logger.warning(
        f"\n{'!' * 80}\nThis machine has a {wanted.upper()}, but JAX is running on the CPU, which is far SLOWER.\n"
        f"{_remedy(wanted)}\nIf it is installed, JAX_PLATFORMS={'cuda' if wanted == 'gpu' else 'tpu'} makes JAX say "
        f"why it does not start.\nTo choose the CPU, set JAX_PLATFORMS=cpu.\n{'!' * 80}"
    )


def _remedy(platform: str) -> str:
    if platform == "tpu":
        return "Install Intarsia with the `tpu` extra."
    driver = accelerators.gpu_driver()
    if driver is None:
        return f"Install Intarsia with the `cuda` extra, or `cuda12` for a driver older than {_FIRST_CUDA_13_DRIVER}."
    if int(driver.split(".")[0]) < _FIRST_CUDA_13_DRIVER:
        return f"Install Intarsia with the `cuda12` extra: the driver ({driver}) is too old for CUDA 13."
    return "Install Intarsia with the `cuda` extra."
