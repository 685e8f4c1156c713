"""Makes XLA compile quickly where `make` has switched its optimiser off, since compiling is most of the tests' time."""

import os

import jax

_OPTION = "xla_cpu_use_fusion_emitters"  # the older emitters, which are used without it, take half as long
_FLAGS = f"--{_OPTION}=false --xla_cpu_parallel_codegen_split_count=1"
# XLA ends the process at a flag that it does not know, and later versions may not know these.
_IS_QUICK = jax.config.values["jax_disable_most_optimizations"] and jax.__version_info__ < (0, 11)


def switch_on():
    """Call it before JAX's first use. Processes that the tests start inherit it."""
    if _IS_QUICK and _FLAGS not in os.environ.get("XLA_FLAGS", ""):
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_FLAGS}".strip()


def switch_off(monkeypatch):
    """Gives the processes that one test starts XLA's usual flags. An engine picks its own programs' emitters."""
    if _IS_QUICK:
        monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"].replace(_FLAGS, ""))
