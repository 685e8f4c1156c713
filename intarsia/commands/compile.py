"""`intarsia compile`: fills the disk cache, or shows what serving would take on other hardware."""

import time
from typing import Any

import jax

from intarsia.compile_cache.programs import load_or_compile
from intarsia.compile_cache.targets import GIB, Target, open_target
from intarsia.serving.config import EngineConfig
from intarsia.serving.device.programs import buffer_specs, describe
from intarsia.serving.device.sizing import size_in_bytes, weight_bytes
from intarsia.serving.device.startup import Setup, set_up


def run(target: str | None = None, **engine_args: Any) -> None:
    hardware = open_target(target) if target else None
    options = EngineConfig.from_arguments(**{"tensor_parallel_size": hardware and len(hardware.devices)} | engine_args)
    setup = set_up(options, hardware)
    if hardware:
        _report(options, setup, hardware)
    else:
        load_or_compile(describe(setup.model, setup.limits), setup.mesh, options.use_tqdm_on_load)
        setup.hosts.start()


def _report(options: EngineConfig, setup: Setup, target: Target) -> None:
    model, limits = setup.model, setup.limits
    print(f"{options.model} on {setup.mesh.size} x {target.devices[0].device_kind}, with {model.backend.name}\n")
    print(f"{'program':<28}{'seconds':>8}{'temporaries':>16}")
    temporaries = 0
    for program in describe(model, limits):
        start = time.perf_counter()
        try:
            used = program.compile(setup.mesh).memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
        except jax.errors.JaxRuntimeError as error:
            raise ValueError(f"{program.name} does not compile for {target.name}: {str(error)[:1000]}") from None
        temporaries = max(temporaries, used)
        print(f"{program.name:<28}{time.perf_counter() - start:>8.1f}{used / 2**20:>12.1f} MiB", flush=True)

    buffers = buffer_specs(model, limits)
    cache = size_in_bytes(buffers.backbone.cache)
    sizes = {
        "weights": weight_bytes(model, limits),
        "KV cache": cache,
        "other state": size_in_bytes(buffers) - cache,
        "temporaries": temporaries,
    }
    total = sum(sizes.values())
    print("\nMemory per device")
    for name, size in (sizes | {"total": total, "available": target.memory_bytes}).items():
        print(f"{name:<36}{size / GIB:>12.2f} GiB")
    if total > target.memory_bytes:
        raise ValueError(f"This does not fit {target.name}: make the KV cache smaller, or use more devices.")
    tokens, longest = limits.pages * limits.page_size, limits.max_model_len
    print(f"\nThe KV cache holds {tokens:,} tokens: {tokens / longest:.1f} requests of {longest:,}.")
    print("Compiled only: nothing ran on this hardware.")
