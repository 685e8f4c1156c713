"""Chooses the back end, the types and the sizes, from the options and the memory at hand."""

import logging
import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from intarsia.compile_cache.buckets import Ladder
from intarsia.compile_cache.targets import GIB
from intarsia.model.config import DecoderConfig
from intarsia.ops.registry import make_backend
from intarsia.serving.config import EngineConfig
from intarsia.serving.device.host_memory import host_memory_bytes
from intarsia.serving.device.programs import Model, buffer_specs
from intarsia.serving.engine.limits import Limits
from intarsia.serving.engine.speculation import Speculation

logger = logging.getLogger(__name__)

_CPU_CACHE_BYTES = 2 * GIB
_ENCODER_ROWS = 16384


def choose_model(options: EngineConfig, config: DecoderConfig, stored_dtype: object, platform: str) -> Model:
    name = {"half": "float16", "float": "float32"}.get(options.dtype, options.dtype)
    weights = cache = name
    if name == "auto" and platform == "cpu":
        # float16 keeps three more bits of keys and values, which are never large, than bfloat16 does.
        weights, cache = (
            "float16" if str(stored_dtype).removeprefix("torch.") == "float16" else "bfloat16",
            "float16",
        )
    elif name == "auto":
        weights = cache = "bfloat16"

    backend = make_backend(
        options.attention_backend,
        platform,
        options.max_model_len or config.max_positions,
        options.block_size,
        cache_dtype=np.dtype(cache),
        block_queries=options.attention_block_queries,
        block_keys=options.attention_block_keys,
    )
    return Model(
        config, backend, np.dtype(weights), may_round=name == "bfloat16", is_int8=options.quantization == "int8"
    )


def choose_limits(options: EngineConfig, model: Model, device_bytes: int | None) -> Limits:
    """`device_bytes` is what JAX may allocate on an accelerator; None on a CPU, or if the device does not say."""
    config, on_cpu = model.config, model.backend.on_cpu
    if (options.max_model_len or 0) > config.max_positions:
        raise ValueError(
            f"max_model_len ({options.max_model_len}) is above the {config.max_positions} positions that the model "
            "was made for. To go further anyway, raise max_position_embeddings with hf_overrides."
        )
    budget = options.max_num_batched_tokens or (512 if on_cpu else 2048)
    slots = min(options.max_num_seqs or (64 if on_cpu else 256), budget)
    # An accelerator takes as long over 16 tokens as over one.
    small = (1, 4, 16) if on_cpu else (16,)
    limits = Limits(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        activation_dtype=model.activation_dtype,
        max_model_len=options.max_model_len or config.max_positions,
        max_logprobs=config.vocab_size if options.max_logprobs == -1 else min(options.max_logprobs, config.vocab_size),
        slots=slots,
        page_size=model.backend.page_size,
        pages=1,
        layers=config.layers,
        speculation=Speculation.of(options.speculative_config) if options.speculative_config else None,
        adapter_slots=options.max_loras * options.enable_lora,
        adapter_rank=options.max_lora_rank,
        token_buckets=Ladder.for_tokens(budget, on_cpu),
        # At least 16 rows, or prompt logprobs would read the head once for every few positions.
        row_buckets=Ladder.up_to(min(max(slots, 16), budget), small),
    )
    limits = _with_encoders(options, model, limits)
    pages = _choose_pages(options, model, limits, device_bytes)
    room = pages * limits.page_size
    if room < (options.max_model_len or 2):
        raise ValueError(
            f"The KV cache holds {room} positions, too few for one request of max_model_len {limits.max_model_len}. "
            "Lower max_model_len, or give the cache more memory with kv_cache_memory_bytes, "
            "num_gpu_blocks_override or gpu_memory_utilization."
        )
    if room < limits.max_model_len:
        logger.warning(
            "max_model_len is %d, not the model's %d: the KV cache holds no more.", room, config.max_positions
        )
    return replace(limits, pages=pages, max_model_len=min(limits.max_model_len, room))


def size_in_bytes(specs: Any) -> int:
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in jax.tree.leaves(specs))


def weight_bytes(model: Model, limits: Limits) -> int:
    """On one device."""
    return size_in_bytes([model.weight_specs(limits), [own.weights for own in model.encoders]])


def _with_encoders(options: EngineConfig, model: Model, limits: Limits) -> Limits:
    row_bytes = limits.hidden_size * limits.activation_dtype.itemsize
    rows = options.encoder_cache_bytes // row_bytes if options.encoder_cache_bytes else _ENCODER_ROWS
    # A picture that is resized to fit leaves a quarter of the context for the text and the answer.
    vision, most = model.config.vision, max(min(rows, limits.max_model_len * 3 // 4), 1)
    buckets = vision.buckets(most) if vision and options.image_limit else ()
    largest = max([0, *buckets, *(bucket.rows for own in model.encoders for bucket in own.buckets.values())])
    if rows < largest:
        raise ValueError(f"encoder_cache_bytes must be at least {largest * row_bytes}, to hold one tile or input.")
    budget = options.max_num_encoder_patches or (1024 if model.backend.on_cpu else 16384)
    return replace(limits, encoder_buckets=buckets, encoder_rows=rows if largest else 0, encoder_budget=budget)


def _choose_pages(options: EngineConfig, model: Model, limits: Limits, device_bytes: int | None) -> int:
    buffers = buffer_specs(model, limits)
    page_bytes = size_in_bytes(buffers.backbone.cache) // limits.pages  # on one device
    # A CPU's system may grant what it does not have, and kill the process once that is used.
    memory = host_memory_bytes() if device_bytes is None and model.backend.on_cpu else device_bytes
    if options.num_gpu_blocks_override or options.kv_cache_memory_bytes:
        pages = options.num_gpu_blocks_override or (options.kv_cache_memory_bytes or 0) // page_bytes
        _check_cache_fits(pages * page_bytes, memory, "kv_cache_memory_bytes or num_gpu_blocks_override")
        return pages
    if device_bytes is None:
        asked_for = limits.pages_for(options.max_model_len or 0)
        _check_cache_fits(asked_for * page_bytes, memory, "max_model_len")
        cache_bytes = min(_CPU_CACHE_BYTES, memory // 2) if memory else _CPU_CACHE_BYTES
        pages = min(cache_bytes // (page_bytes * model.config.shards), limits.slots * limits.pages_per_request)
        return max(pages, asked_for)
    weights = weight_bytes(model, limits)
    left = device_bytes - weights - size_in_bytes(buffers) - _working_bytes(model.config, limits)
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


def _working_bytes(config: DecoderConfig, limits: Limits) -> int:
    """A generous bound on a step's temporaries.

    It comes from the shapes rather than from a measurement, so that the cache's size, and with it every
    program's key on disk, is the same at each start.
    """
    inner = config.intermediate_size // config.shards
    per_token = 4 * inner + 8 * max(config.hidden_size, config.shard_heads * config.head_dim)
    logits, one_layer = 8 * limits.row_buckets.top * config.vocab_size, 3 * inner * config.hidden_size
    tower = 0
    if config.vision and limits.encoder_buckets:
        vit, [patches, *_] = config.vision.vit, config.vision.input_specs(limits.encoder_buckets[-1])
        tower = patches.shape[0] * (2 * vit.inner + 12 * vit.width)
    return 4 * max(limits.token_budget * per_token + logits + one_layer, tower) + GIB // 4
