"""Chooses the buckets and the size of the KV cache, from the options and the memory at hand."""

import logging
import math
from dataclasses import replace
from typing import Any

import jax

from intarsia.compile_cache.buckets import Ladder
from intarsia.compile_cache.targets import GIB
from intarsia.model.blocks.rope import Rope
from intarsia.model.context import PagedKV
from intarsia.model.params import activation_width, params_in
from intarsia.model.towers.bucket import VISION_TOWER
from intarsia.ops import host_limits
from intarsia.serving.config import EngineConfig
from intarsia.serving.device.programs.buffers import buffer_specs, recurrent_specs
from intarsia.serving.device.served_model import ServedModel
from intarsia.serving.engine.limits import AdapterRoom, Limits
from intarsia.serving.engine.speculation.config import SpeculativeConfig

logger = logging.getLogger(__name__)

_CPU_CACHE_BYTES = 2 * GIB
_ENCODER_ROWS = 16384
_TAP_BYTES = GIB // 4  # on an accelerator; a CPU pays only for the layers that are used
_CPU_SNAPSHOT_BYTES = GIB
_SNAPSHOTS_PER_SLOT = 8  # more are of little use, however small they are
# Of the memory that the weights leave: the most that running requests' recurrent state, and its snapshots, each take.
_STATE_SHARE = 0.3
_SNAPSHOT_SHARE = 0.2


def choose_limits(
    options: EngineConfig, model: ServedModel, device_bytes: int | None, adapter_room: AdapterRoom | None = None
) -> Limits:
    """`device_bytes` is what JAX may allocate on an accelerator; None on a CPU, or if the device does not say."""
    max_positions = model.spec.max_positions
    if (options.max_model_len or 0) > max_positions:
        raise ValueError(
            f"max_model_len ({options.max_model_len}) is above the {max_positions} positions that the model "
            "was made for. To go further anyway, raise max_position_embeddings with hf_overrides."
        )
    slots, snapshots = _choose_slots_and_snapshots(options, model, device_bytes)
    limits = _with_encoders(options, model, _limits_for_one_page(options, model, slots, snapshots))
    limits = replace(limits, adapter_room=adapter_room or AdapterRoom())
    pages = _choose_pages(options, model, limits, device_bytes)
    longest = limits.longest_that_fits(pages)
    if longest < (options.max_model_len or 2):
        raise ValueError(
            f"The KV cache holds {longest} positions, too few for one request of max_model_len {limits.max_model_len}. "
            "Lower max_model_len, or give the cache more memory with kv_cache_memory_bytes, "
            "num_gpu_blocks_override or gpu_memory_utilization."
        )
    if longest < limits.max_model_len:
        logger.warning("max_model_len is %d, not the model's %d: the KV cache holds no more.", longest, max_positions)
    return replace(limits, pages=pages, max_model_len=longest)


def size_in_bytes(specs: Any) -> int:
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in jax.tree.leaves(specs))


def weight_bytes(model: ServedModel) -> int:
    """On one device."""
    return size_in_bytes([model.weight_specs(), [tower.weight_specs() for tower in model.towers]])


def encoder_cache_rows(options: EngineConfig, model: ServedModel) -> int:
    return options.encoder_cache_bytes // _row_bytes(model) if options.encoder_cache_bytes else _ENCODER_ROWS


def _row_bytes(model: ServedModel) -> int:
    return (1 + model.spec.added_layers) * model.spec.hidden_size * model.activation_dtype.itemsize


def state_bytes(model: ServedModel) -> int:
    """Of one request's recurrent state, on one device."""
    return size_in_bytes(recurrent_specs(model, entries=1))


def _token_budget(options: EngineConfig, model: ServedModel) -> int:
    return options.max_num_batched_tokens or (512 if model.on_cpu else 2048)


def _choose_slots_and_snapshots(options: EngineConfig, model: ServedModel, device_bytes: int | None) -> tuple[int, int]:
    slots = min(options.max_num_seqs or (64 if model.on_cpu else 256), _token_budget(options, model))
    each = state_bytes(model)
    if not each:
        return slots, 0
    memory = device_bytes or host_limits.memory_bytes() // model.shards
    left = max(memory - weight_bytes(model), 0)
    if not options.max_num_seqs and slots * each > _STATE_SHARE * left:
        slots = max(int(_STATE_SHARE * left) // each, 1)
        logger.warning("max_num_seqs is %d, since each request's recurrent state takes %.0f MiB.", slots, each / 2**20)
    if not options.enable_prefix_caching:
        snapshots = 0
    elif options.state_cache_bytes:
        snapshots = options.state_cache_bytes // each
        if not snapshots:
            raise ValueError(f"state_cache_bytes must be at least {each}, to hold one snapshot of recurrent state.")
    else:
        share = int(_SNAPSHOT_SHARE * left)
        budget = share if device_bytes else min(share, _CPU_SNAPSHOT_BYTES)
        snapshots = min(budget // each, _SNAPSHOTS_PER_SLOT * slots)
    if left and (slots + snapshots) * each > left:
        raise ValueError(
            f"Recurrent state would take {(slots + snapshots) * each / GIB:.1f} GiB of the {left / GIB:.1f} GiB that "
            "the weights leave on each device. Lower max_num_seqs or state_cache_bytes."
        )
    return slots, snapshots


def _limits_for_one_page(options: EngineConfig, model: ServedModel, slots: int, snapshots: int) -> Limits:
    spec = model.spec
    budget = _token_budget(options, model)
    # At least 16 entries, or prompt logprobs would read the head once for every few positions.
    most_entries = min(max(slots, 16), budget)
    # An accelerator takes as long over 16 entries as over one.
    small_buckets = (1, 4, 16) if model.on_cpu else (16,)
    return Limits(
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        activation_dtype=model.activation_dtype,
        max_model_len=options.max_model_len or spec.max_positions,
        max_logprobs=spec.vocab_size if options.max_logprobs == -1 else min(options.max_logprobs, spec.vocab_size),
        slots=slots,
        page_size=model.attention.page_size,
        pages=1,
        token_buckets=Ladder.for_tokens(budget, model.platform),
        sampler_buckets=Ladder.up_to(most_entries, small_buckets),
        kv_windows=model.cache_layout.windows,
        has_state=bool(model.cache_layout.recurrent_depths),
        state_snapshots=snapshots,
        pad_id=spec.pad_id,
        added_width=spec.added_layers * spec.hidden_size,
        adapter_slots=options.max_loras if options.enable_lora else 0,
        adapter_rank=options.max_lora_rank,
        layers=len(spec.layers.layers),
        speculation=SpeculativeConfig.of(options.speculative_config) if options.speculative_config else None,
        processes_logprobs=options.logprobs_mode == "processed_logprobs",
        steering_rows=options.max_steering_rows,
        tapped_layers=_tapped_layers(options, model),
        heads_by_layer=tuple(kv.heads if isinstance(kv, PagedKV) else 0 for kv in spec.states()),
        max_positions=spec.max_positions,
        has_position_axes=any(rope.mrope_section for rope in spec.layers.find(Rope)),
    )


def _tapped_layers(options: EngineConfig, model: ServedModel) -> int:
    layers = len(model.spec.layers.layers)
    layer_bytes = _token_budget(options, model) * model.spec.hidden_size * model.activation_dtype.itemsize
    default = layers if model.on_cpu else max(_TAP_BYTES // layer_bytes - 1, 1)
    return min(options.max_hidden_states_layers or default, layers)


def _with_encoders(options: EngineConfig, model: ServedModel, limits: Limits) -> Limits:
    buckets = [bucket for tower in model.towers for bucket in tower.buckets]
    if not buckets:
        return limits
    rows = encoder_cache_rows(options, model)
    largest = max(bucket.rows for bucket in buckets)
    if rows < largest:
        needed = largest * _row_bytes(model)
        raise ValueError(f"encoder_cache_bytes must be at least {needed}, to hold one tile or input.")
    return replace(
        limits,
        vision_buckets=tuple(bucket.rows for bucket in buckets if bucket.tower == VISION_TOWER),
        encoder_rows=rows,
        encoder_budget=options.max_num_encoder_patches or (1024 if model.on_cpu else 16384),
    )


def _choose_pages(options: EngineConfig, model: ServedModel, limits: Limits, device_bytes: int | None) -> int:
    """`limits` has one page."""
    buffers = buffer_specs(model, limits)
    page_bytes = size_in_bytes(buffers.backbone.caches)  # on one device
    # A CPU's system may grant what it does not have, and kill the process once that is used.
    memory = host_limits.memory_bytes() if device_bytes is None and model.on_cpu else device_bytes
    if options.num_gpu_blocks_override:
        pages = options.num_gpu_blocks_override * limits.kv_groups  # the option counts pages of all layers
        _check_cache_fits(pages * page_bytes, memory, "num_gpu_blocks_override")
        return pages
    if options.kv_cache_memory_bytes:
        _check_cache_fits(options.kv_cache_memory_bytes, memory, "kv_cache_memory_bytes")
        return options.kv_cache_memory_bytes // page_bytes
    if device_bytes is None:
        asked_for = limits.pages_to_hold(options.max_model_len or 0)
        _check_cache_fits(asked_for * page_bytes, memory, "max_model_len")
        cache_bytes = min(_CPU_CACHE_BYTES, memory // 2) if memory else _CPU_CACHE_BYTES
        most_usable = limits.slots * limits.kv_groups * limits.page_table_width
        return max(min(cache_bytes // (page_bytes * model.shards), most_usable), asked_for)
    weights = weight_bytes(model) + limits.adapter_slots * (limits.adapter_room.weight_bytes or 0)
    left = device_bytes - weights - size_in_bytes(buffers) - _temporary_bytes(model, limits)
    if left < page_bytes:
        raise ValueError(
            f"The model does not fit: its weights take {weights / GIB:.1f} GiB of the {device_bytes / GIB:.1f} GiB "
            "that JAX may use on each device, which leaves no room for a KV cache. "
            "Raise tensor_parallel_size, or close other models."
        )
    return left // page_bytes


def _check_cache_fits(cache_bytes: int, memory: int | None, option: str) -> None:
    if memory is not None and cache_bytes > memory:
        raise ValueError(
            f"The KV cache would take {cache_bytes / GIB:.1f} GiB of the {memory / GIB:.1f} GiB that JAX "
            f"may use on each device. Lower {option}."
        )


def _temporary_bytes(model: ServedModel, limits: Limits) -> int:
    """A generous bound on a step's temporaries.

    It comes from the shapes rather than from a measurement, so that the cache's size, and with it every
    program's key on disk, is the same at each start.
    """
    layers = model.spec.layers
    activations = limits.token_budget * activation_width(layers.params(), model.shards)
    logits = 8 * limits.sampler_buckets.top * limits.vocab_size
    # The compiler may copy one layer's weights out of their stack, though never all its experts.
    one_layer = max(
        sum(param.size(model.shards) // param.experts for param in params_in(body.block.params()))
        for body in layers.bodies
    )
    towers = [0, *(tower.activation_elements() for tower in model.towers)]
    elements = max(activations + logits + one_layer, *towers)
    return 4 * elements + GIB // 4
