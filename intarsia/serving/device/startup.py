"""From options to a running device, by way of a `Setup`: a mesh, a back end checked on it, and the sizes."""

import functools
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from intarsia.compile_cache.programs import Program, load_or_compile
from intarsia.compile_cache.source import source_digest
from intarsia.compile_cache.targets import Target
from intarsia.model.checkpoint import Checkpoint
from intarsia.model.config import DecoderConfig
from intarsia.model.converted import read_manifest
from intarsia.model.hf_config import as_stored, read_config
from intarsia.model.loader import load_weights, read_dummy
from intarsia.model.sharding import make_mesh, replicated
from intarsia.model.tensor_reader import ReadTensor
from intarsia.model.vision.vit import scratch_backend
from intarsia.ops import host
from intarsia.ops.check import Heads, largest_error
from intarsia.serving.config import EngineConfig
from intarsia.serving.device import hardware, sizing
from intarsia.serving.device.hosts import joining, relay
from intarsia.serving.device.hosts.group import Group
from intarsia.serving.device.jax_device import JaxDevice
from intarsia.serving.device.programs import Model, describe
from intarsia.serving.engine.encoding import TOWER
from intarsia.serving.engine.limits import Limits
from intarsia.serving.intake.own_encoder import LoadedEncoder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    checkpoint: Checkpoint
    folder: Path
    hf_config: Any
    hosts: Group
    mesh: Mesh
    model: Model
    limits: Limits
    read_tensor: ReadTensor


def follow_unless_first(options: EngineConfig) -> None:
    """Returns on host 0 alone. Any other runs host 0's steps, and exits when it does."""
    host.check_system()
    if joining.join(options).hosts > 1 and _open(options)[0].rank:
        setup = set_up(options, with_weights=True)
        relay.follow(load_device(options, setup), setup.hosts)


def set_up(options: EngineConfig, target: Target | None = None, with_weights: bool = False) -> Setup:
    """For this machine, or for a target. `with_weights` also fetches the weight files, once the options are checked."""
    host.check_system()
    hosts, devices = (Group(0, {}), [target.devices]) if target else _open(options)
    if hosts.has_started:
        raise ValueError("A process can run only one model that spans several hosts.")
    platform = devices[0][0].platform

    checkpoint = Checkpoint(options.model, options.revision, options.download_dir, options.hf_token)
    folder = checkpoint.small_files()
    if manifest := read_manifest(folder):
        options = replace(options, quantization=options.quantization or manifest["quantization"])
    hf_config, config = read_config(folder, options.hf_overrides or {})
    config = config.sharded(options.tensor_parallel_size)
    # Each host draws the tokens for itself, so all must round alike.
    chip = host.processor() if platform == "cpu" else devices[0][0].device_kind
    versions = {"Intarsia's version": source_digest(), "jax's version": jax.__version__, "the processor": chip}
    hosts.check_same(versions | {"tensor_parallel_size": config.shards, "the model's config": config})

    mesh = make_mesh(hardware.pick_devices(devices, config.shards, config.shard_counts()))
    if platform == "cpu" or target:
        model = sizing.choose_model(options, config, hf_config.dtype, platform)
        memory = int(target.memory_bytes * options.gpu_memory_utilization) if target else None
    else:
        model = checked_model(options, config, hf_config.dtype, mesh)
        reported = hosts.gather(hardware.usable_bytes(mesh, options.gpu_memory_utilization))
        memory = min((size for size in reported if size is not None), default=None)
    encoders = tuple(LoadedEncoder(given, config.hidden_size) for given in options.encoders or ())
    if len({own.name for own in encoders}) < len(encoders):
        raise ValueError("Two of the encoders have the same name.")
    model = replace(model, encoders=encoders)
    limits = sizing.choose_limits(options, model, memory)
    read: ReadTensor = read_dummy
    if with_weights and options.load_format != "dummy":
        read = checkpoint.tensor_reader(folder)
        if (stored := as_stored(config, read)) != config:
            model = replace(model, config=stored)
            limits = sizing.choose_limits(options, model, memory)
    hosts.check_same(vars(limits) | vars(model))
    return Setup(checkpoint, folder, hf_config, hosts, mesh, model, limits, read)


def load_device(options: EngineConfig, setup: Setup) -> JaxDevice:
    """Returns once every host has its weights and every program."""
    model, limits, mesh = setup.model, setup.limits, setup.mesh
    logger.info(
        f"{options.model} on {mesh.size} x {mesh.devices.flat[0].device_kind} with the {model.backend.name} "
        f"back end: {'int8' if model.is_int8 else model.weight_dtype} weights, and a "
        f"{model.backend.cache_dtype} KV cache for {limits.pages * limits.page_size} positions"
    )
    read = setup.read_tensor
    sources = model.sources(with_tower=bool(limits.encoder_buckets))
    with _short_of_memory("the weights", "Try quantization int8, or a larger tensor_parallel_size."):
        weights, tower = load_weights(sources, read, model.backend, model.weight_dtype, mesh, options.use_tqdm_on_load)
        encoders = {own.name: replicated(own.weights, mesh) for own in model.encoders}
    # Every shard holds the norms whole, and they tell most checkpoints of one shape apart.
    norms = np.asarray(weights.layers.attention_norm.addressable_data(0))
    setup.hosts.check_same({"the weights": host.digest(norms.tobytes())})
    programs = load_or_compile(describe(model, limits), mesh, options.use_tqdm_on_load)
    advice = "Lower kv_cache_memory_bytes, num_gpu_blocks_override, gpu_memory_utilization or max_num_seqs."
    with _short_of_memory("the KV cache", advice):
        device = JaxDevice(weights, encoders | {TOWER: tower}, programs)
        device.wait()
    setup.hosts.start()
    return device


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
    refusal = None
    try:
        error = max(float(check()) for check in load_or_compile(checks, mesh, progress=False).values())
        if error <= heads.tolerance:
            return model
        fault = f"differs from the reference by {error:.3g}, where {heads.tolerance:.3g} is allowed"
    except Exception as failure:
        if not _is_compilers_refusal(failure):
            failure.add_note(f"This is a bug in the {model.backend.name} back end; attention_backend xla avoids it.")
            raise
        refusal = failure
        fault = f"does not compile or run ({type(failure).__name__}: {str(failure)[:500]})"
    logger.error(
        f"\n{'!' * 80}\nThe {model.backend.name} attention kernel {fault}.\nServing with the SLOWER xla back end. "
        f"Please report this, with the output of `intarsia doctor`.\n{'!' * 80}",
        exc_info=refusal,
    )
    return sizing.choose_model(replace(options, attention_backend="xla"), config, stored_dtype, platform)


def _is_compilers_refusal(error: Exception) -> bool:
    """True for the ways in which Pallas and XLA turn down a kernel on some hardware or at some shape."""
    is_of_pallas = ".pallas." in type(error).__module__  # its own error classes are not public
    return is_of_pallas or isinstance(error, NotImplementedError | ValueError | jax.errors.JaxRuntimeError)


@contextmanager
def _short_of_memory(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, ValueError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)):
            raise
        raise ValueError(f"There is too little memory for {what}. {advice}") from error


def _open(options: EngineConfig) -> tuple[Group, list[list[Any]]]:
    place, wanted = joining.join(options), (options.tensor_parallel_size, options.gpu_memory_utilization)
    return _open_several(place, *wanted) if place.hosts > 1 else (Group(0, {}), hardware.open_devices(1, *wanted))


@functools.cache
def _open_several(place: joining.Place, count: int, utilization: float) -> tuple[Group, list[list[Any]]]:
    devices = hardware.open_devices(place.hosts, count, utilization)
    return joining.connect(place), devices
