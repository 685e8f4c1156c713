"""`intarsia compile`: fills the disk cache, or shows what serving would take on other hardware."""

import time
from typing import Any

import jax

from intarsia.compile_cache.programs import load_or_compile
from intarsia.compile_cache.targets import GIB, Target, open_target
from intarsia.serving.config import EngineConfig
from intarsia.serving.device.programs.buffers import buffer_specs
from intarsia.serving.device.programs.catalog import describe
from intarsia.serving.device.served_model import ServedModel
from intarsia.serving.device.sizing import size_in_bytes, state_bytes, weight_bytes
from intarsia.serving.device.startup import Setup, set_up
from intarsia.serving.engine.limits import Limits


def run(target: str | None = None, **engine_args: Any) -> None:
    if target is None:
        options = EngineConfig.from_arguments(**engine_args)
        setup = set_up(options)
        load_or_compile(describe(setup.model, setup.limits), setup.mesh, options.use_tqdm_on_load)
        setup.hosts.start()
        print(describe_cache(setup.model, setup.limits))
        return
    hardware = open_target(target)
    options = EngineConfig.from_arguments(**{"tensor_parallel_size": len(hardware.devices)} | engine_args)
    setup = set_up(options, hardware)
    device_kind = hardware.devices[0].device_kind
    print(f"{options.model} on {setup.mesh.size} x {device_kind}, with {setup.model.attention.name}\n")
    temporaries = _compile_and_report(setup, hardware)
    _report_memory(setup, hardware, temporaries)
    print(f"\n{describe_cache(setup.model, setup.limits)}")
    print("Compiled only: nothing ran on this hardware.")


def describe_cache(model: ServedModel, limits: Limits) -> str:
    longest = limits.max_model_len
    tokens = limits.pages * limits.page_size // limits.kv_groups
    pages_per_request = limits.pages_to_hold(longest, chunk=1)
    text = f"The KV cache holds {tokens:,} tokens: {limits.pages / pages_per_request:.1f} requests of {longest:,}."
    if limits.has_state:
        text += (
            f"\nRecurrent state takes {state_bytes(model) / 2**20:.1f} MiB a request on each device. There is room for "
            f"{limits.slots} running requests, and for {limits.state_snapshots} snapshots in the prefix cache."
        )
    if not any(limits.kv_windows):
        return text
    caches = buffer_specs(model, limits).backbone.caches
    page_bytes = size_in_bytes(caches) / limits.pages
    needed = pages_per_request * page_bytes
    # A KV group may have unused places, which a cache without groups would not.
    layer_bytes = {shape: size_in_bytes(cache) / cache.shape[0] / limits.pages for shape, cache in caches.items()}
    layout = model.cache_layout
    places = {(shape, layout.group_of[index], layout.place_of[index]) for index, shape in layout.shape_of.items()}
    unfreed = limits.pages_for(longest) * sum(layer_bytes[shape] for shape, _, _ in places)
    return (
        f"{text}\nSliding windows free their old pages: such a request holds {needed / GIB:.2f} GiB on each device, "
        f"where keeping all would take {unfreed / GIB:.2f} GiB ({unfreed / needed:.1f} times as much)."
    )


def _compile_and_report(setup: Setup, target: Target) -> int:
    """Returns the most bytes that any program takes for temporaries."""
    print(f"{'program':<28}{'seconds':>8}{'temporaries':>16}")
    most = 0
    for program in describe(setup.model, setup.limits):
        start = time.perf_counter()
        try:
            used = program.compile(setup.mesh).memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
        except jax.errors.JaxRuntimeError as error:
            raise ValueError(f"{program.name} does not compile for {target.name}: {str(error)[:1000]}") from None
        most = max(most, used)
        print(f"{program.name:<28}{time.perf_counter() - start:>8.1f}{used / 2**20:>12.1f} MiB", flush=True)
    return most


def _report_memory(setup: Setup, target: Target, temporaries: int) -> None:
    buffers = buffer_specs(setup.model, setup.limits)
    cache = size_in_bytes(buffers.backbone.caches)
    recurrent = size_in_bytes(buffers.backbone.recurrent)
    sizes = {
        "weights": weight_bytes(setup.model),
        "KV cache": cache,
        "recurrent state": recurrent,
        "other state": size_in_bytes(buffers) - cache - recurrent,
        "temporaries": temporaries,
    }
    total = sum(sizes.values())
    print("\nMemory per device")
    for name, size in (sizes | {"total": total, "available": target.memory_bytes}).items():
        print(f"{name:<36}{size / GIB:>12.2f} GiB")
    if total > target.memory_bytes:
        raise ValueError(f"This does not fit {target.name}: make the KV cache smaller, or use more devices.")
