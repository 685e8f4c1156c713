"""Quantized checkpoints, written by the formats' own libraries, each beside the same weights as that library widens."""

import json
import re
import shutil

import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme, dequantize
from compressed_tensors.quantization.quant_scheme import NVFP4A16
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests.support import tiny

# Sizes that groups of 32 divide. With two shards, a group of 64 is split between them.
SIZES = {"hidden_size": 64, "intermediate_size": 192, "moe_intermediate_size": 64, "head_dim": 16}
_FP8 = {"num_bits": 8, "type": "float"}
_INT4 = {"num_bits": 4, "strategy": "group"}
# The format, and the weights' arguments.
COMPRESSED = {
    "FP8 by tensor": ("float-quantized", _FP8 | {"strategy": "tensor"}),
    "FP8 by channel": ("float-quantized", _FP8 | {"strategy": "channel"}),
    "FP8 by block": ("float-quantized", _FP8 | {"strategy": "block", "block_structure": [48, 128]}),  # ragged
    "int4": ("pack-quantized", _INT4 | {"group_size": 32}),
    "int4 with zero points": ("pack-quantized", _INT4 | {"group_size": 64, "symmetric": False}),
    "MXFP4": ("mxfp4-pack-quantized", _INT4 | {"group_size": 32, "type": "float", "scale_dtype": torch.uint8}),
    "NVFP4": ("nvfp4-pack-quantized", NVFP4A16["weights"].model_dump()),
}
PROJECTIONS = r".*layers.*(_proj|in_proj_qkv|in_proj_z|\.w\d)\.weight"


def save_wide_model(family, folder, **sizes):
    written = tiny.CONFIGS[family]().to_dict()
    sizes = {name: size for name, size in SIZES.items() if name in written} | sizes
    if family.startswith("qwen3.5"):
        sizes |= {"head_dim": 32, "shared_expert_intermediate_size": 64}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**written | sizes)
    tiny.randomised(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return tiny.save_tokenizer(folder)


def rewrite(source, folder, tensors, quantization_config=None):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx", "runs", "*.bin"))
    safetensors.torch.save_file(
        {name: one.contiguous().clone() for name, one in tensors.items()}, folder / "model.safetensors"
    )
    if quantization_config:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))
    return folder


def compress(source, folder, name, modules=PROJECTIONS, arguments=None):
    """Rounds to the nearest, with compressed-tensors. Returns the quantized folder and the widened one."""
    stored_format, usual = COMPRESSED[name]
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**usual | (arguments or {})))
    compressor = BaseCompressor.get_value_from_registry(stored_format)
    packed = safetensors.torch.load_file(source / "model.safetensors")
    widened = dict(packed)
    for key in [key for key in packed if re.fullmatch(modules, key)]:
        weight = packed.pop(key).float()
        global_scale = generate_gparam(weight.min(), weight.max()) if name == "NVFP4" else None
        scale, zero_point = calculate_qparams(*_extremes(weight, scheme.weights), scheme.weights, global_scale)
        state = {"weight": weight, "weight_scale": scale.bfloat16(), "weight_zero_point": zero_point}
        if global_scale is not None:
            state["weight_global_scale"] = global_scale
        state = compressor.compress(state, scheme)
        packed |= {key.removesuffix("weight") + part: tensor for part, tensor in state.items()}
        widened[key] = _decompressed(state, compressor, scheme, weight.shape)
    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=stored_format, ignore=["lm_head"], quantization_status="compressed"
    )
    written = json.loads(config.model_dump_json())
    return rewrite(source, folder / "packed", packed, written), rewrite(source, folder / "widened", widened)


def _decompressed(state, compressor, scheme, shape):
    """Widens to float32. The library's own `decompress` would round NVFP4 to bfloat16."""
    if "weight_global_scale" in state:
        codes = unpack_fp4_from_uint8(state["weight_packed"], *shape, torch.float32)
        scale = state["weight_scale"].float()
        return dequantize(codes, scale, args=scheme.weights, global_scale=state["weight_global_scale"])
    exact = {part: one.float() if one.dtype == torch.bfloat16 else one for part, one in state.items()}
    return compressor.decompress(exact, scheme)["weight"].float()


def _extremes(weight, arguments):
    outputs, inputs = weight.shape
    group = 1, arguments.group_size
    blocks = {"tensor": (outputs, inputs), "channel": (1, inputs), "group": group, "tensor_group": group}
    block = blocks.get(arguments.strategy) or arguments.block_structure
    highest, lowest = (torch.nn.functional.max_pool2d(one[None], block, ceil_mode=True)[0] for one in (weight, -weight))
    return (-lowest[0], highest[0]) if arguments.strategy == "tensor" else (-lowest, highest)


def save_block_fp8(source, folder, modules=PROJECTIONS, fused_experts=False):
    """Qwen's format, by transformers. Returns the quantized folder and the widened one."""
    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 64))
    quantize = Fp8Quantize(transformers.quantizers.AutoHfQuantizer.from_config(config))
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    if fused_experts:
        tensors = transformers.AutoModelForCausalLM.from_pretrained(source).state_dict()
    chosen = {key: tensor for key, tensor in tensors.items() if re.fullmatch(modules, key)}
    packed = quantize.convert(chosen)
    widen = quantize.reverse_op.convert
    widened = {key: widen({"weight": packed[key], "weight_scale_inv": packed[f"{key}_scale_inv"]}) for key in chosen}
    return (
        rewrite(source, folder / "packed", tensors | packed, config.to_dict()),
        rewrite(source, folder / "widened", tensors | {key: one["weight"] for key, one in widened.items()}),
    )


def save_gpt_oss_mxfp4(source, folder):
    """Any bytes are MXFP4, so these are random. transformers widens them as it loads."""
    torch.manual_seed(0)
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    for key in [key for key in tensors if re.search(r"experts\.\w+_proj$", key)]:
        experts, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(121, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return rewrite(source, folder, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": skipped})
