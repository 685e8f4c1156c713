"""From options to a `Setup`: the devices, a back end that has been checked on them, and the sizes."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from intarsia.compile_cache.programs import Program, load_or_compile
from intarsia.compile_cache.targets import Target
from intarsia.model.checkpoint import Checkpoint, read_config
from intarsia.model.config import DecoderConfig
from intarsia.model.converted import read_manifest
from intarsia.model.sharding import make_mesh
from intarsia.model.vision.vit import scratch_backend
from intarsia.ops.check import Heads, largest_error
from intarsia.serving import sizing
from intarsia.serving.config import EngineConfig
from intarsia.serving.limits import Limits
from intarsia.serving.own_encoder import LoadedEncoder
from intarsia.serving.programs import Model

logger = logging.getLogger(__name__)

_GRAIN = 2**28
_FRACTION_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


@dataclass(frozen=True)
class Setup:
    checkpoint: Checkpoint
    folder: Path
    hf_config: Any
    mesh: Mesh
    model: Model
    limits: Limits


def set_up(options: EngineConfig, target: Target | None = None) -> Setup:
    """For this machine, or for a target. It reads the model's config and none of its weights."""
    checkpoint = Checkpoint(options.model, options.revision, options.download_dir, options.hf_token)
    folder = checkpoint.small_files()
    if manifest := read_manifest(folder):
        options = replace(options, quantization=options.quantization or manifest["quantization"])
    hf_config, config = read_config(folder, options.hf_overrides or {})
    config = config.sharded(options.tensor_parallel_size)

    devices = target.devices if target else _open_devices(options)
    if len(devices) < config.shards:
        raise ValueError(
            f"tensor_parallel_size is {config.shards}, but there {'are' if len(devices) > 1 else 'is'} only "
            f"{len(devices)} {devices[0].platform} device{'s' * (len(devices) > 1)}; these sizes work: "
            f"{', '.join(str(size) for size in config.shard_counts() if size <= len(devices))}."
            + (f" For more on a CPU, set JAX_NUM_CPU_DEVICES={config.shards}." if devices[0].platform == "cpu" else "")
        )
    mesh, platform = make_mesh(devices[: config.shards]), devices[0].platform
    if platform == "cpu" or target:
        model = sizing.choose_model(options, config, hf_config.dtype, platform)
    else:
        model = checked_model(options, config, hf_config.dtype, mesh)
    encoders = tuple(LoadedEncoder(given, config.hidden_size) for given in options.encoders or ())
    if len({own.name for own in encoders}) < len(encoders):
        raise ValueError("Two of the encoders have the same name.")
    model = replace(model, encoders=encoders)

    memory = None
    if target:
        memory = int(target.memory_bytes * options.gpu_memory_utilization)
    elif platform != "cpu":
        # On a GPU the allocator's limit is already the chosen share.
        share = 1 if platform == "gpu" else options.gpu_memory_utilization
        stats = [device.memory_stats() for device in mesh.local_devices]
        # Another model, or a notebook's arrays. Rounded, so that the programs' keys on disk stay the same.
        taken = round(max(one["bytes_in_use"] for one in stats) / _GRAIN) * _GRAIN
        limit = min(one["bytes_limit"] for one in stats)
        memory = min(int(share * limit), limit - taken)
    return Setup(checkpoint, folder, hf_config, mesh, model, sizing.choose_limits(options, model, memory))


def checked_model(options: EngineConfig, config: DecoderConfig, stored_dtype: object, mesh: Mesh) -> Model:
    """Compares the chosen kernel with the reference, at this model's shapes. If it fails, XLA takes its place."""
    platform = mesh.devices.flat[0].platform
    model = sizing.choose_model(options, config, stored_dtype, platform)
    if model.backend.name == "xla":
        return model
    dtype = model.activation_dtype
    heads = Heads(config.shard_heads, config.shard_kv_heads, config.head_dim, dtype, config.attention_soft_cap)
    checks = [Program("check", largest_error, (model.backend, heads), ())]
    if config.vision and options.image_limit:
        vit = config.vision.vit
        of_tower = scratch_backend(model.backend), Heads(vit.heads, vit.heads, vit.head_dim, dtype)
        checks.append(Program("check_tower", largest_error, of_tower, ()))
    try:
        error = max(float(check()) for check in load_or_compile(checks, mesh, progress=False).values())
        if error <= heads.tolerance:
            return model
        fault = f"differs from the reference by {error:.3g}, where {heads.tolerance:.3g} is allowed"
    except Exception as failure:  # whatever keeps the kernel from running, XLA may still serve
        fault = f"does not compile or run ({type(failure).__name__}: {str(failure)[:500]})"
    logger.error(
        f"\n{'!' * 80}\nThe {model.backend.name} attention kernel {fault}.\nServing with the SLOWER xla back end. "
        f"Please report this, with the output of `intarsia doctor`.\n{'!' * 80}"
    )
    return sizing.choose_model(replace(options, attention_backend="xla"), config, stored_dtype, platform)


def _open_devices(options: EngineConfig) -> list[Any]:
    """JAX reads its count of CPU devices and its share of a GPU's memory once, when the back end starts."""
    if options.tensor_parallel_size > max(jax.config.jax_num_cpu_devices, 1):  # type: ignore[attr-defined]
        with suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", options.tensor_parallel_size)
    preset = next((name for name in _FRACTION_VARIABLES if name in os.environ), None)
    # JAX has no public way to ask this without starting the back end; a wrong answer costs only the warning.
    started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", bool)()
    with _environment({} if preset else {_FRACTION_VARIABLES[0]: str(options.gpu_memory_utilization)}):
        devices = jax.local_devices()
    if devices[0].platform == "gpu" and (preset or started):
        cause = f"{preset} is set" if preset else "JAX had already started its GPU back end"
        logger.warning("gpu_memory_utilization has no effect, because %s.", cause)
    return devices


@contextmanager
def _environment(added: dict[str, str]) -> Iterator[None]:
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
