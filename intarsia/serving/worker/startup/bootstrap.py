"""Takes options to a running device, by way of a `Setup`: a mesh, kernels that were checked on it, and the sizes."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.stages import Compiled

from intarsia.compile_cache.programs import ProgramLoader, working_bytes
from intarsia.compile_cache.source import source_digest
from intarsia.compile_cache.targets import GIB, Target
from intarsia.model.adapters.own_adapter import open_weights, unless_served_apart
from intarsia.model.config.hf_config import as_stored, is_stored, read_config_json
from intarsia.model.config.overrides import with_overridden_fields
from intarsia.model.drafters.loading import TargetModel
from intarsia.model.loading.checkpoint import Checkpoint, has_processor
from intarsia.model.loading.converted import read_manifest
from intarsia.model.loading.dummy import DummyReader
from intarsia.model.loading.loader import load_weights
from intarsia.model.loading.tensor_reader import ReadTensor, TensorReader
from intarsia.model.params import Param, Role, Tree
from intarsia.model.sharding import make_mesh
from intarsia.model.spec import ModelSpec
from intarsia.model.towers.built_in import BuiltInTower, VisionTower
from intarsia.model.towers.encoder import Encoder, load_encoders
from intarsia.model.towers.tower import Tower
from intarsia.ops import host
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.engine.batch.limits import AdapterRoom, Limits
from intarsia.serving.worker.adapter_weights import room_for_adapters, with_added_tokens
from intarsia.serving.worker.catalog import describe
from intarsia.serving.worker.feature import DeviceFeature
from intarsia.serving.worker.hosts import joining, relay
from intarsia.serving.worker.hosts.group import Group
from intarsia.serving.worker.jax_device import JaxDevice
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.sizing import MemoryPlan, choose_limits, plan_memory, with_picture_buckets
from intarsia.serving.worker.sizing.temporaries import MARGIN_BYTES
from intarsia.serving.worker.startup import cpu_kernels, hardware
from intarsia.serving.worker.startup.banner import Banner, make_banner
from intarsia.serving.worker.startup.drafter import with_drafter
from intarsia.serving.worker.startup.expert_parallel import with_experts_sharded
from intarsia.serving.worker.startup.kernel_check import with_checked_kernels
from intarsia.serving.worker.startup.model_facts import ModelFacts, read_facts
from intarsia.serving.worker.startup.out_of_memory import explain_out_of_memory
from intarsia.serving.worker.startup.selection import check_shards, choose_model
from intarsia.serving.worker.startup.warm_up import warm_up
from intarsia.serving.worker.traced_hook import load_hooks

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    checkpoint: Checkpoint
    folder: Path
    facts: ModelFacts
    make_hf_config: Callable[[], Any]
    hosts: Group
    devices: list[Any]
    usable_bytes: int | None  # The engine may take this much on each accelerator.
    model: ServedModel
    limits: Limits
    banner: Banner
    read_tensor: ReadTensor
    encoders: tuple[Encoder, ...]  # These are the user's own.
    read_drafter: ReadTensor | None = None

    @functools.cached_property
    def mesh(self) -> Mesh:
        """Returns the devices' mesh. It is made on demand, since a target that is only described has none."""
        return make_mesh(self.devices)

    @functools.cached_property
    def memory(self) -> MemoryPlan:
        return plan_memory(self.model, self.limits)


def run_worker_unless_first(options: EngineConfig, added_features: Sequence[DeviceFeature] = ()) -> None:
    """Returns at once on host 0. Any other host runs host 0's steps, and exits when that does."""
    host.check_system()
    if joining.join(options).hosts == 1:
        return
    hosts, _ = _open(options)
    if hosts.rank > 0:
        setup = set_up(options, with_weights=True, added_features=added_features)
        relay.run_worker(load_device(options, setup), setup.hosts)


def set_up(
    options: EngineConfig,
    target: Target | None = None,
    with_weights: bool = False,
    checks_kernels: bool = True,
    added_features: Sequence[DeviceFeature] = (),
) -> Setup:
    """Chooses how to run the model on this machine, or on a target.

    `with_weights` also fetches the weight files, once the options are checked.
    """
    host.check_system()
    if target:
        hosts, devices_by_host = Group(0, {}), [target.devices]
    else:
        hosts, devices_by_host = _open(options)
    if hosts.has_started:
        raise ValueError("A process can run only one model that spans several hosts.")
    device = devices_by_host[0][0]
    if with_weights:
        cpu_kernels.start_with_the_common(options.attention_backend, device.platform)

    checkpoint = Checkpoint(
        options.model, options.revision, options.download_dir, options.hf_token, options.hf_overrides
    )
    folder = checkpoint.small_files()
    adapters = [*(options.lora_modules or {}).values(), *(options.soft_prompts or {}).values()]
    checkpoint = unless_served_apart(checkpoint, adapters, options.enable_lora)
    if manifest := read_manifest(folder):
        options = replace(options, quantization=manifest["quantization"] or options.quantization)
    facts, make_hf_config = read_facts(folder, options.hf_overrides or {}, checkpoint.links)
    spec = with_experts_sharded(options, facts.spec, device.platform)
    if options.convert == "classify" and spec.score_head is None:
        spec = spec.with_score_head(facts.as_classifier)
    encoders = load_encoders(options.encoders or ())
    options = replace(options, encoders=list(encoders))
    if spec.vision and with_weights:
        options = _without_tower_if_no_processor(options, folder)
    valid_shard_counts = check_shards(spec, options.tensor_parallel_size)
    hosts.check_same(_facts_that_hosts_share(options, spec, device))

    devices = hardware.pick_devices(devices_by_host, options.tensor_parallel_size, valid_shard_counts)
    model = choose_model(options, spec, facts.stored_dtype, device.platform, device)
    room = AdapterRoom()
    if options.enable_lora and hosts.rank == 0:  # Only host 0 has the adapters' files.
        room = room_for_adapters(options, checkpoint, model)
    room = hosts.gather(room)[0]
    model = replace(model, spec=with_added_tokens(model.spec, room.added_tokens), added_features=tuple(added_features))
    model = replace(model, hooks=load_hooks(options.hooks or (), model.spec))
    memory = None
    if target:
        memory = int(target.memory_bytes * options.gpu_memory_utilization)
    elif device.platform != "cpu":
        reported = hosts.gather(hardware.usable_bytes(make_mesh(devices), options.gpu_memory_utilization))
        memory = min((size for size in reported if size is not None), default=None)

    def checked_and_sized(model: ServedModel) -> tuple[ServedModel, Limits]:
        limits = choose_limits(options, model, memory, room)
        if checks_kernels and not target and device.platform != "cpu":
            model = with_checked_kernels(model, make_mesh(devices), plan_memory(model, limits).kv_cache)
            limits = choose_limits(options, model, memory, room)  # A stand-in may lay its cache out otherwise.
        return with_picture_buckets(model, limits), limits

    def speculating(model: ServedModel, read: ReadTensor) -> tuple[ServedModel, ReadTensor | None]:
        def as_target() -> TargetModel:
            config = with_overridden_fields(read_config_json(folder, checkpoint.links), options.hf_overrides or {})
            return TargetModel(model.spec, config, read)

        return with_drafter(options.speculative_config, model, checkpoint, as_target)

    # All is first checked by the configs alone, so that a mistake shows before any weights are fetched.
    read: ReadTensor = DummyReader([spec.params(), *(modality.params() for modality in spec.modalities)])
    alone = model
    expected, read_drafter = speculating(alone, read)
    model, limits = checked_and_sized(expected)
    if with_weights:
        cpu_kernels.start_those_of(model)
    if with_weights and options.load_format != "dummy":
        read = stored = open_weights(checkpoint, spec)
        towers = _stored_towers(alone.towers, stored, options.model)
        corrected, read_drafter = speculating(replace(alone, spec=as_stored(alone.spec, stored), towers=towers), stored)
        if (corrected.spec, corrected.drafter, towers) != (expected.spec, expected.drafter, alone.towers):
            model, limits = checked_and_sized(corrected)
    hosts.check_same(vars(limits) | {field.name: getattr(model, field.name) for field in fields(model)})
    banner = make_banner(options, model, limits, device, memory)
    return Setup(
        checkpoint,
        folder,
        facts,
        make_hf_config,
        hosts,
        devices,
        memory,
        model,
        limits,
        banner,
        read,
        encoders,
        read_drafter,
    )


def _without_tower_if_no_processor(options: EngineConfig, folder: Path) -> EngineConfig:
    """Switches the vision tower off if there is no image processor, as with many models that were tuned on text."""
    is_wanted = options.media_limit("image") or options.media_limit("video")
    if not is_wanted or options.load_format == "dummy" or has_processor(folder):
        return options
    logger.warning("%s has no preprocessor_config.json, so it takes an image only as embeddings.", options.model)
    return replace(options, limit_mm_per_prompt=(options.limit_mm_per_prompt or {}) | {"image": 0, "video": 0})


def _stored_towers(towers: tuple[Tower, ...], tensors: TensorReader, model_name: str) -> tuple[Tower, ...]:
    """Leaves out a tower of which the checkpoint holds nothing, such as one that an older `convert` did not know."""
    kept = []
    for tower in towers:
        if isinstance(tower, BuiltInTower) and not is_stored(tower.modality, tensors):
            kind = "images" if isinstance(tower, VisionTower) else "audio"
            logger.warning("%s has no weights of its tower, so it takes %s only as embeddings.", model_name, kind)
        else:
            kept.append(tower)
    return tuple(kept)


def load_device(options: EngineConfig, setup: Setup) -> JaxDevice:
    """Returns the device once every host has its weights and its programs, and has run a step."""
    logger.info(setup.banner.choices)
    for caveat in setup.banner.caveats:
        logger.warning(caveat)

    progress = options.use_tqdm_on_load
    with ProgramLoader(describe(setup.model, setup.limits), setup.mesh) as program_loader:
        drafter_weights = _load_drafter(setup, progress)
        weights, tower_weights = _load_all_weights(setup, progress, on_allocated=program_loader.start)
        with explain_out_of_memory("tuning the programs", "Try quantization int8, or a larger tensor_parallel_size."):
            programs = program_loader.wait(progress)

    advice = "Lower kv_cache_memory_bytes, num_gpu_blocks_override, gpu_memory_utilization or max_num_seqs."
    with explain_out_of_memory("the KV cache", advice):
        device = JaxDevice(setup.model, setup.limits, weights, tower_weights, programs, drafter_weights)
        device.wait()

    setup.hosts.gather(None)  # A collective waits only so long for a host that is still compiling.
    with explain_out_of_memory("a step", _advice_for_steps(setup, programs)):
        warm_up(device, setup.model, setup.limits)
    setup.hosts.start()
    return device


def _load_all_weights(setup: Setup, progress: bool, on_allocated: Callable[[], None]) -> tuple[Tree, dict[str, Tree]]:
    """Returns the language model's weights and each tower's.

    `on_allocated` is called once all have their place on the device. Whatever else is allocated before that, such as
    the buffers with which XLA tunes a program, would leave gaps among them that the KV cache could not use.
    """
    model = setup.model
    params = model.spec.params()
    read = setup.read_tensor
    with explain_out_of_memory("the weights", "Try quantization int8, or a larger tensor_parallel_size."):
        tower_weights = {tower.name: tower.load_weights(read, setup.mesh, progress) for tower in model.towers}
        weights = load_weights(params, read, model.formats, setup.mesh, progress=progress, on_allocated=on_allocated)
    if not setup.hosts.is_alone:
        setup.hosts.check_same({"the weights": _fingerprint(params, weights)})
    return weights, tower_weights


def _load_drafter(setup: Setup, progress: bool) -> Tree:
    model = setup.model
    if not (model.drafter and setup.read_drafter):
        return None
    with explain_out_of_memory("the drafter's weights", "Try quantization int8, or a smaller drafter."):
        return load_weights(model.drafter.params(), setup.read_drafter, model.formats, setup.mesh, progress=progress)


def _advice_for_steps(setup: Setup, programs: Mapping[str, Compiled]) -> str:
    """Compares the compiled programs' needs with the reserve, and says how large a KV cache would leave them room."""
    if setup.usable_bytes is None:
        return "Lower max_num_batched_tokens or kv_cache_memory_bytes."
    needs = {name: working_bytes(program) for name, program in programs.items() if name != "allocate"}
    largest = max(needs, key=lambda name: needs[name])
    memory = setup.memory
    shortfall = needs[largest] + MARGIN_BYTES - memory.temporaries
    figures = f"{largest} takes {needs[largest] / GIB:.2f} GiB, and {memory.temporaries / GIB:.2f} GiB are reserved."
    if needs[largest] > memory.temporaries:
        logger.warning("%s Please report this.", figures)
    if shortfall <= 0:
        return f"{figures} The driver or another process may need more: lower gpu_memory_utilization."
    if shortfall >= memory.kv_cache:
        return f"{figures} Lower max_num_batched_tokens or encoder_cache_bytes, or use more devices."
    return f"{figures} Set kv_cache_memory_bytes to {(memory.kv_cache - shortfall) // 2**20}MiB."


def _facts_that_hosts_share(options: EngineConfig, spec: ModelSpec, device: Any) -> dict[str, object]:
    return {
        "Intarsia's version": source_digest(),
        "jax's version": jax.__version__,
        # Each host draws the tokens for itself, so all must round alike.
        "the processor": host.processor() if device.platform == "cpu" else device.device_kind,
        "tensor_parallel_size": options.tensor_parallel_size,
        "enable_expert_parallel": options.enable_expert_parallel,
        "the model's config": spec,
    }


def _fingerprint(params: Tree, weights: Tree) -> str:
    """Returns a digest of the norms that every shard holds whole, which tell most checkpoints of one shape apart."""

    def content(param: Param, weight: Any) -> bytes | None:
        if param.role is not Role.NORM or param.tensors[0].split is not None:
            return None
        return np.asarray(weight.addressable_data(0)).tobytes()

    return host.digest(jax.tree.leaves(jax.tree.map(content, params, weights)))


def _open(options: EngineConfig) -> tuple[Group, list[list[Any]]]:
    """Returns the hosts, and each one's devices."""
    place = joining.join(options)
    if place.hosts > 1:
        return _open_several(place, options.tensor_parallel_size, options.gpu_memory_utilization)
    return Group(0, {}), hardware.open_devices(1, options.tensor_parallel_size, options.gpu_memory_utilization)


@functools.cache
def _open_several(place: joining.Place, count: int, utilization: float) -> tuple[Group, list[list[Any]]]:
    devices = hardware.open_devices(place.hosts, count, utilization)
    return joining.connect(place), devices
