"""`intarsia doctor`: what this machine has, whether each kernel is right on it, and how near its limits they run."""

import platform
import sys
import traceback
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from intarsia import __version__
from intarsia.ops.accelerators import gpu_driver
from intarsia.ops.attention import NO_WINDOW
from intarsia.ops.backend import Backend
from intarsia.ops.check import Heads, causal_batch, largest_error
from intarsia.ops.cpu import CpuBackend
from intarsia.ops.linear import linear
from intarsia.ops.registry import make_backend
from intarsia.ops.roofline import Roofline, best_seconds
from intarsia.serving.device.cpu_fallback import warn_of_cpu_fallback

_PACKAGES = ("jax", "jaxlib", "libtpu", "jax-cuda13-plugin", "jax-cuda12-plugin", "flax", "numpy", "transformers")
# Query heads, KV heads, head size and soft cap: of SmolLM2, a head size of 96, Llama 3 and Gemma 2.
_SHAPES = ((9, 3, 64, None), (4, 4, 96, None), (8, 2, 128, None), (4, 2, 256, 50.0))
# The side of a matrix, the sequences of a batch, and their context.
_CPU_SIZES, _ACCELERATOR_SIZES = (2048, 16, 2048), (8192, 64, 4096)


def run() -> None:
    devices = jax.devices()
    kind = devices[0].platform
    print(f"Intarsia {__version__}, Python {platform.python_version()}, {platform.platform()}")
    installed = {package.name: package.version for package in metadata.distributions()}
    print(", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed))
    memory = (devices[0].memory_stats() or {}).get("bytes_limit")
    print(f"{len(devices)} x {devices[0].device_kind}" + (f", {memory / 2**30:.1f} GiB each for JAX" if memory else ""))
    if driver := gpu_driver():
        print(f"NVIDIA driver {driver}")
    warn_of_cpu_fallback(kind)

    backend_of = partial(make_backend, platform=kind, max_model_len=8192, page_size=None)
    narrow = np.dtype(jnp.bfloat16)
    dtype = np.dtype(np.float32) if kind == "cpu" else narrow
    native, reference = (backend_of(name, cache_dtype=narrow) for name in ("auto", "xla"))
    print(f"Back end: {native.name}" + (f", {native.library.lanes} lanes" if isinstance(native, CpuBackend) else ""))

    print("\nAgainst the reference: the largest error, and what is allowed")
    sound = [_report(f"matmul, {native.name}", partial(_matmul_error, native, dtype), 1e-4 if kind == "cpu" else 2**-5)]
    for count, kv_count, dim, soft_cap in _SHAPES if native.name != "xla" else ():
        for cache, activations in ((narrow, dtype), (np.dtype(np.float32),) * 2):
            heads = Heads(count, kv_count, dim, activations, soft_cap)
            check = jax.jit(partial(largest_error, backend_of("auto", cache_dtype=cache), heads))
            sound.append(
                _report(f"attention, {native.name}, {count}/{kv_count} x {dim}, {cache}", check, heads.tolerance)
            )

    _time_kernels(
        {backend.name: backend for backend in (native, reference) if all(sound) or backend is reference}, dtype
    )
    if not all(sound):
        sys.exit("\nA kernel FAILED. Please report this output.")


def _report(name: str, error_of: Callable[[], Any], tolerance: float) -> bool:
    try:
        error = float(error_of())
    except Exception as failure:  # it is reported, and fails the command
        traceback.print_exc()
        print(f"  {name:<46} FAILED to run: {type(failure).__name__}: {str(failure)[:500]}")
        return False
    print(f"  {name:<46} {error:8.1e} {tolerance:8.1e}  {'ok' if error <= tolerance else 'FAILED'}", flush=True)
    return error <= tolerance


def _matmul_error(backend: Backend, dtype: np.dtype) -> float:
    random = np.random.default_rng(0)
    weights, x = random.normal(0, 0.05, (300, 400)).astype(jnp.bfloat16), random.normal(size=(20, 400)).astype(dtype)
    found = jax.jit(linear)(x, backend.matrix(jnp.asarray(backend.pack(weights)), weights.shape, weights.dtype))
    return np.abs(np.asarray(found, np.float64) - x.astype(np.float64) @ weights.astype(np.float64).T).max()


def _time_kernels(backends: dict[str, Backend], dtype: np.dtype) -> None:
    on_cpu = backends["xla"].on_cpu
    size, seqs, context = _CPU_SIZES if on_cpu else _ACCELERATOR_SIZES
    bandwidth, rate = roofline = Roofline.measure(size, dtype)
    print(f"\n{roofline}")

    def show(name: str, seconds: float, work: float, is_bytes: bool) -> None:
        limit, unit = (bandwidth, "GB/s") if is_bytes else (rate, "GFLOP/s")
        speed = work / seconds
        print(f"  {name:<46} {seconds * 1e3:8.2f} ms {speed / 1e9:10,.0f} {unit:<8} {speed / limit:4.0%}", flush=True)

    heads = Heads(32, 8, 128, dtype)
    for name, backend in backends.items():
        for count in (1, seqs):
            read = count * context * 2 * heads.kv_count * heads.dim * backend.cache_dtype.itemsize
            show(
                f"{name}: decode, {count} x {context} keys",
                _attention_seconds(backend, heads, count, 1, context),
                read,
                True,
            )
        flops = 4 * heads.count * heads.dim * size // 4 * (size // 4 + 1) / 2
        show(
            f"{name}: prefill, {size // 4} tokens",
            _attention_seconds(backend, heads, 1, size // 4, size // 4),
            flops,
            False,
        )

        spec = backend.packed_spec(32 * size if on_cpu else 4 * size, size, backend.cache_dtype)
        rows = spec.size // size
        matrix = backend.matrix(
            jnp.ones(spec.shape, backend.cache_dtype).view(spec.dtype), (rows, size), backend.cache_dtype
        )
        for tokens, work in ((1, 2 * rows * size), (512, 2 * 512 * rows * size)):
            seconds = best_seconds(jax.jit(linear), jnp.ones((tokens, size), dtype), matrix)
            show(f"{name}: matmul, {tokens} x {size} x {rows}", seconds, work, tokens == 1)


def _attention_seconds(backend: Backend, heads: Heads, seqs: int, count: int, context: int) -> float:
    """Per layer, over enough layers that neither dispatch nor a cache of the device flatters it."""
    layers, pages = 8, -(-context // backend.page_size)
    table = jnp.asarray(np.random.default_rng(0).permutation(seqs * pages).reshape(seqs, pages), jnp.int32)
    batch = causal_batch(table, jnp.full(seqs, context), jnp.full(seqs, count), seqs * count)
    spec = backend.cache_spec(layers, seqs * pages, heads.kv_count, heads.dim)
    held = [jnp.ones(spec.shape, backend.cache_dtype).view(spec.dtype)]

    @partial(jax.jit, donate_argnums=1)
    def attend_layers(call: Any, cache: Array) -> tuple[Array, Array]:
        def attend(layer: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            return backend.attend(call.replace(layer=layer, q=carry[0]), carry[1])

        return lax.fori_loop(0, layers, attend, (call.q, cache))

    def once(call: Any) -> Array:
        out, held[0] = attend_layers(call, held[0])
        return out

    return best_seconds(once, heads.random_call(batch, 0, NO_WINDOW)) / layers
