"""The configs of real models, in configs/shapes."""

import json
from pathlib import Path

SHAPES = Path(__file__).parents[2] / "configs/shapes"
# Experts with Gated DeltaNet, with Mamba-2, with sinks, and with heads of 512.
WITH_OTHER_KERNELS = ["qwen3.5-35b-a3b", "nemotron-3-nano-30b-a3b", "gpt-oss-20b", "gemma-4-26b-a4b"]


def first_layers(model, count):
    """The `hf_overrides` that cut a model short. Unrolled layers take their time to compile."""
    config = json.loads((SHAPES / model / "config.json").read_text())
    if "text_config" in config:
        return {"text_config": _cut(config["text_config"], count)}
    return _cut(config, count)


def _cut(config, count):
    patterns = ("layer_types", "hybrid_override_pattern")
    return {"num_hidden_layers": count} | {key: config[key][:count] for key in patterns if key in config}


# A `quantization_config` of each kind of element.
QUANTIZED = {
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": True},
    "mxfp4": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn.o_proj"]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}


# A config whose tower has its family's real widths, and the name of one of that tower's programs.
WITH_TOWERS = {
    "qwen3-vl": ({"model_type": "qwen3_vl"}, "encoder_image_256x1"),
    "gemma4": (
        {"model_type": "gemma4", "vision_config": {"use_clipped_linears": True, "standardize": True}},
        "encoder_image_280x1",
    ),
    "ultravox": (
        {"model_type": "ultravox", "text_config": {"max_position_embeddings": 8192}, "num_projector_layers": 1},
        "encoder_model.audio_188x1",
    ),
    "qwen2-audio": ({"model_type": "qwen2_audio"}, "encoder_model.audio_750x1"),
    "qwen3-asr": ({"model_type": "qwen3_asr"}, "encoder_model.audio_416x1"),
}
