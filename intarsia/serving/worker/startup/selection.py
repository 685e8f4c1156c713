"""Chooses the types, the kernels and the towers, from the options and the platform."""

import logging
from dataclasses import replace

import numpy as np

from intarsia.model.loading.weight_formats import Formats
from intarsia.model.modalities.context import for_towers
from intarsia.model.modalities.vision import most_picture_rows
from intarsia.model.params import valid_shard_counts
from intarsia.model.quantization import check_method
from intarsia.model.spec import ModelSpec
from intarsia.model.towers.built_in import AudioTower, VisionTower
from intarsia.model.towers.encoder import audio_encoder_among, load_encoders
from intarsia.model.towers.tower import Tower
from intarsia.model.towers.user_tower import UserTower
from intarsia.ops.dtypes import FP8
from intarsia.ops.gpu_chip import GpuChip
from intarsia.ops.matmul.kernel import MatmulKernel
from intarsia.ops.registry import choose_attention, choose_experts, choose_matmul, choose_recurrent
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.sizing.sizes import encoder_cache_rows

logger = logging.getLogger(__name__)

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_CACHE_DTYPES = {"fp8": FP8, "fp8_e4m3": FP8}


def check_shards(spec: ModelSpec, shards: int) -> list[int]:
    """Checks that the model can be split into this many shards, and returns all the counts that would work."""
    valid = valid_shard_counts(spec.params())
    if shards not in valid:
        raise ValueError(
            f"tensor_parallel_size {shards} cannot split this model's heads and MLP; "
            f"these sizes can: {', '.join(map(str, valid))}."
        )
    return valid


def choose_model(
    options: EngineConfig, spec: ModelSpec, stored_dtype: str | None, platform: str, device: object = None
) -> ServedModel:
    # In a loop, XLA for GPUs may copy each layer's weights out of their stack, and a step is no single CUDA graph.
    is_unrolled = platform == "gpu" if options.unroll_layers is None else options.unroll_layers
    spec = replace(spec, layers=replace(spec.layers, is_unrolled=is_unrolled))
    spec = spec.for_context(options.max_model_len)
    if spec.why_capped and not options.max_model_len:
        logger.warning("The context is capped at %d positions: %s.", spec.max_positions, spec.why_capped)
    check_method(options.quantization, spec.quantization)
    dtype = _DTYPE_ALIASES.get(options.dtype, options.dtype)
    matmul = choose_matmul(options.attention_backend, platform)
    lacks_bfloat16 = platform == "gpu" and GpuChip.of(device).is_before_ampere
    weight_dtype, cache_dtype = _choose_dtypes(dtype, stored_dtype, platform, matmul, lacks_bfloat16)
    attention = choose_attention(
        options.attention_backend,
        platform,
        options.max_model_len or spec.max_positions,
        options.block_size,
        device,
        cache_dtype=_CACHE_DTYPES.get(options.kv_cache_dtype, np.dtype(cache_dtype)),
        block_queries=options.attention_block_queries,
        block_keys=options.attention_block_keys,
    )
    model = ServedModel(
        spec,
        platform,
        options.tensor_parallel_size,
        attention,
        matmul,
        choose_experts(attention),
        choose_recurrent(attention, is_exact=weight_dtype == "float32"),
        np.dtype(weight_dtype),
        may_round=dtype in ("auto", "bfloat16", "float16"),
        is_int8=options.quantization == "int8",
        has_bfloat16_activations=lacks_bfloat16 and dtype == "auto" and stored_dtype != "float16",
    )
    return replace(model, towers=_choose_towers(options, model, np.dtype(cache_dtype)))


def _choose_dtypes(
    dtype: str, stored_dtype: str | None, platform: str, matmul: MatmulKernel, lacks_bfloat16: bool
) -> tuple[str, str]:
    """Returns the types of the weights and of the KV cache."""
    if dtype not in ("auto", "mixed"):
        return dtype, dtype
    if platform != "cpu":
        if dtype == "mixed":
            raise ValueError(f"dtype mixed is for CPUs. On a {platform.upper()}, use auto or float32.")
        return ("float16", "float16") if lacks_bfloat16 else ("bfloat16", "bfloat16")
    if stored_dtype == "float16":
        return "float16", "float16"
    if dtype == "auto" and matmul.has_bfloat16_dots:
        return "bfloat16", "bfloat16"
    # float16 keeps three more bits of keys and values, which are never large, than bfloat16 does.
    return "bfloat16", "float16"


def _choose_towers(options: EngineConfig, model: ServedModel, cache_dtype: np.dtype) -> tuple[Tower, ...]:
    encoders = load_encoders(options.encoders or ())
    formats = Formats(model.matmul, model.weight_dtype, may_round=True)
    kernel = replace(for_towers(model.attention), cache_dtype=cache_dtype)  # FP8 would save a tower nothing.
    towers: list[Tower] = []
    vision = model.spec.vision
    if vision and (options.media_limit("image") or (model.spec.video and options.media_limit("video"))):
        context = options.max_model_len or model.spec.max_positions
        max_rows = most_picture_rows(context, encoder_cache_rows(options, model))
        towers.append(VisionTower(vision, kernel, formats, model.activation_dtype, vision.buckets(max_rows)))
    audio = model.spec.audio
    if audio and options.media_limit("audio") and not audio_encoder_among(encoders):
        towers.append(AudioTower(audio, kernel, formats, model.activation_dtype, tuple(audio.frames_by_bucket())))
    towers += [UserTower(encoder, model.spec.hidden_size) for encoder in encoders if not encoder.on_host]
    return tuple(towers)
