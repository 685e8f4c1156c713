"""Reads a checkpoint's `quantization_config`. A scheme that we lack is refused here, before any weight is fetched.

Which modules are quantized, and in what groups, is in the end read from the weight files. `expected`, `skipped` and
`by_module` stand in for those files when there are none: for dummy weights, and for `intarsia compile`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from intarsia.ops.dtypes import FP4, FP8, INT4, POWER_OF_TWO
from intarsia.ops.quantization import Scheme

WHOLE = 2**30  # As the size of a group or a block, this means all of that axis.
MXFP4 = Scheme(FP4, 32, POWER_OF_TWO)
NVFP4 = Scheme(FP4, 16, FP8, has_output_scales=True)
_SUPPORTED = "FP8 (E4M3), MXFP4, NVFP4, and 4-bit integers from compressed-tensors, AWQ or GPTQ"
_SPELLINGS = {
    "compressed_tensors": "compressed-tensors",
    "modelopt_fp4": "modelopt",
    "modelopt_fp8": "modelopt",
    "modelopt_mixed": "modelopt",
}
_MODELOPT_FP8_BLOCKS = {"FP8": WHOLE, "FP8_PER_CHANNEL_PER_TOKEN": WHOLE, "FP8_PB_WO": 128}
_MODELOPT_NVFP4 = ("NVFP4", "W4A16_NVFP4")  # These differ only in their activations.
_COMPRESSED_FORMATS = (
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)


@dataclass(frozen=True)
class Quantization:
    method: str  # This is vLLM's name for the method.
    expected: Scheme
    skipped: tuple[str, ...]  # Each is a module's name with * for any text, or a regular expression after "re:".
    fp8_block: tuple[int, int] = (1, WHOLE)  # In an FP8 matrix, this many outputs and inputs share a scale.
    zero_point_offset: int = 0  # The stored zero points are too small by this much.
    # If the config lists its quantized modules, these are their names and schemes, and no other module is quantized.
    by_module: tuple[tuple[str, Scheme], ...] = ()


def find_quantization_config(config: Mapping[str, Any]) -> Any:
    """Returns the quantization_config of a config.json or of one of its parts, or None."""
    return _find(config, "quantization_config", "compression_config")


def _find(config: Mapping[str, Any], *keys: str) -> Any:
    parts = config, config.get("text_config") or {}, config.get("vision_config") or {}
    return next(filter(None, (part.get(key) for part in parts for key in keys)), None)


def read_quantization(config: Mapping[str, Any]) -> Quantization | None:
    """Reads the scheme that a config.json names."""
    written = find_quantization_config(config)
    if written is None:
        return None
    dtype = _find(config, "dtype", "torch_dtype") or "bfloat16"
    try:
        method = _method_of(written)
        if method not in _READERS:
            _refuse(method)
        return _READERS[method](written, np.dtype(dtype))
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"The model's quantization_config is not valid ({error!r}).") from error


def _method_of(config: Mapping[str, Any]) -> str:
    """Returns the quant_method, or the library that the other keys reveal if there is none."""
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    if config.get("quant_method"):
        return _plain_method(config["quant_method"])
    if "quant_algo" in config:
        return "modelopt"
    if config.get("mode") == "affine":
        return "MLX's affine integers"
    return "no quant_method"


def _plain_method(method: object) -> str:
    """Returns one name for all of a method's spellings. Marlin is a kernel of vLLM's, which reads the same files."""
    name = str(method).lower().removesuffix("_marlin")
    return _SPELLINGS.get(name, name)


def _plain_weights(method: str) -> Quantization:
    """Describes a checkpoint that has scales only for its activations or its KV cache."""
    return Quantization(method, _fp8_scheme(WHOLE), skipped=("*",))


def _fp8(config: Mapping[str, Any], dtype: np.dtype) -> Quantization:
    _check("fp8", config, fmt=("e4m3", "float8_e4m3fn"), expert_dtype=("fp8",))
    outputs, inputs = config.get("weight_block_size") or (WHOLE, WHOLE)
    skipped = _names(config, "modules_to_not_convert", "ignored_layers")
    return Quantization("fp8", _fp8_scheme(inputs), skipped, (outputs, inputs))


def _fbgemm_fp8(config: Mapping[str, Any], dtype: np.dtype) -> Quantization:
    return Quantization("fbgemm_fp8", _fp8_scheme(WHOLE), _names(config, "modules_to_not_convert"))


def _modelopt(config: Mapping[str, Any], dtype: np.dtype) -> Quantization:
    config = config.get("quantization") or config  # hf_quant_config.json has one more level.
    if not config.get("quant_algo"):
        return _plain_weights("modelopt")
    by_module = {}
    if config["quant_algo"] == "MIXED_PRECISION":
        by_module = {name: _modelopt_scheme(layer) for name, layer in (config.get("quantized_layers") or {}).items()}
    schemes = list(by_module.values()) or [_modelopt_scheme(config)]
    block = next((scheme.group_size for scheme in schemes if scheme.element == FP8), WHOLE)
    skipped = _names(config, "ignore", "exclude_modules")
    return Quantization("modelopt", schemes[0], skipped, (block, block), by_module=tuple(by_module.items()))


def _modelopt_scheme(config: Mapping[str, Any]) -> Scheme:
    """Reads the scheme of a whole checkpoint, or of one of its `quantized_layers`."""
    algorithm = str(config["quant_algo"]).upper()
    if algorithm in _MODELOPT_FP8_BLOCKS:
        return _fp8_scheme(_MODELOPT_FP8_BLOCKS[algorithm])
    if algorithm not in _MODELOPT_NVFP4:
        _refuse(f"modelopt's {algorithm}")
    _check(f"modelopt's {algorithm}", config, group_size=(NVFP4.group_size,), pre_quant_scale=(False,))
    return NVFP4


def _mxfp4(config: Mapping[str, Any], dtype: np.dtype) -> Quantization:
    return Quantization("mxfp4", MXFP4, _names(config, "modules_to_not_convert"))


def _awq(config: Mapping[str, Any], dtype: np.dtype) -> Quantization:
    _check("awq", config, bits=(4,), w_bit=(4,), version=("gemm",), format=("gemm",), zero_point=(True,))
    scheme = Scheme(INT4, _group_size(config), np.dtype(np.float16), has_zero_points=True)
    return Quantization("awq", scheme, _names(config, "modules_to_not_convert"))


def _gptq(config: Mapping[str, Any], dtype: np.dtype) -> Quantization:
    by_pattern = config.get("dynamic") or {}
    parts = [config, *filter(None, by_pattern.values())]
    formats = "gptq", "gptq_v2"
    for part in parts:
        _check("gptq", part, bits=(4,), checkpoint_format=formats, format=formats, pack_dtype=("int32",))
        _check("gptq", part, is_marlin_format=(False,), rotation=(), adapter=())
    is_symmetric = "sym" in config and all(part.get("sym", True) for part in parts)
    group_size = _group_size(config)
    is_reordered = any(part.get("desc_act") for part in parts) and group_size != WHOLE
    scheme = Scheme(INT4, group_size, np.dtype(np.float16), not is_symmetric, is_reordered)
    skipped = tuple(f"re:{pattern[2:]}" for pattern in by_pattern if pattern.startswith("-:"))
    is_version_2 = "gptq_v2" in (config.get("checkpoint_format"), config.get("format"))
    return Quantization("gptq", scheme, skipped, zero_point_offset=0 if is_version_2 else 1)


def _compressed_tensors(config: Mapping[str, Any], dtype: np.dtype) -> Quantization:
    method = "compressed-tensors"
    if config.get("transform_config"):
        _refuse(f"{method} with a transform_config")
    _check(f"{method}' sparsity", config.get("sparsity_config") or {}, format=("dense",))
    config = config.get("quantization_config") or config  # The library's first versions wrote one more level.
    groups = [group for group in (config.get("config_groups") or {}).values() if group.get("weights")]
    if not groups:
        return _plain_weights(method)
    for part in (config, *groups):
        _check(method, part, format=_COMPRESSED_FORMATS)
    expected, *_ = [_compressed_scheme(group["weights"], dtype) for group in groups]
    blocks = filter(None, (group["weights"].get("block_structure") for group in groups))
    outputs, inputs = next(blocks, (1, expected.group_size if expected.element == FP8 else WHOLE))
    return Quantization(method, expected, _names(config, "ignore"), (outputs, inputs))


def _compressed_scheme(weights: Mapping[str, Any], dtype: np.dtype) -> Scheme:
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
    is_symmetric = weights.get("symmetric", True)
    _, group_size = weights.get("block_structure") or (1, _group_size(weights))
    if kind == "float8" and is_symmetric:
        return _fp8_scheme(group_size)
    if kind == "int4" and weights.get("strategy") in ("group", "channel"):
        return Scheme(INT4, group_size, dtype, not is_symmetric, weights.get("actorder") in ("group", "dynamic", True))
    if kind == "float4" and weights.get("strategy") == "group" and group_size == MXFP4.group_size:
        return MXFP4
    if kind == "float4" and weights.get("strategy") == "tensor_group":
        _check("compressed-tensors' NVFP4", weights, group_size=(NVFP4.group_size,), symmetric=(True,))
        return NVFP4
    _refuse(f"compressed-tensors' {kind} weights by {weights.get('strategy')}")


def _fp8_scheme(group_size: int) -> Scheme:
    return Scheme(FP8, group_size, np.dtype(np.float32))


def _group_size(config: Mapping[str, Any]) -> int:
    size = config.get("group_size") or config.get("q_group_size") or -1
    return size if size > 0 else WHOLE


def _names(config: Mapping[str, Any], *keys: str) -> tuple[str, ...]:
    return tuple(name for key in keys for name in config.get(key) or ())


def _check(method: str, config: Mapping[str, Any], **allowed: Iterable[Any]) -> None:
    """Refuses a config unless each of these keys is unset, or has one of its allowed values."""
    for key, values in allowed.items():
        value = config.get(key)
        if value not in (None, {}) and (value.lower() if isinstance(value, str) else value) not in values:
            _refuse(f"{method} with {key}={value!r}")


def _refuse(scheme: str) -> NoReturn:
    raise ValueError(
        f"The model's quantization_config names {scheme}, which is not supported. These are: {_SUPPORTED}."
    )


def check_method(asked: str | None, quantization: Quantization | None) -> None:
    """Checks the `quantization` option against the checkpoint. As in vLLM, it may repeat what the checkpoint says."""
    if asked in (None, "int8"):
        return
    if quantization is None:
        raise ValueError(
            f"quantization is {asked}, but the checkpoint is not quantized. Only int8 is made as it loads."
        )
    if _plain_method(asked) != quantization.method:
        raise ValueError(
            f"quantization is {asked}, but the checkpoint's is {quantization.method}. Leave the option out."
        )


_READERS: dict[str, Callable[[Mapping[str, Any], np.dtype], Quantization]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm_fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
}
