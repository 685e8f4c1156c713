"""Quantizes a model with compressed-tensors, by rounding to the nearest. The result is kept for the next run."""

from pathlib import Path

# Groups of 32 with one 16-bit scale take as many bits as llama.cpp's Q4_0.
WEIGHTS = {
    "int4": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32},
    "FP8": {"num_bits": 8, "type": "float", "strategy": "channel"},
}


def quantized_copy(model_name: str, kind: str) -> str:
    """As in published checkpoints, the embedding and the head stay in 16 bits."""
    folder = Path(__file__).parents[1] / "build/quantized" / f"{Path(model_name).name}-{kind}"
    if not (folder / "tokenizer.json").exists():
        write_quantized(model_name, kind, folder)
    return str(folder)


def write_quantized(model_name: str, kind: str, folder: Path) -> None:
    import transformers
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype="bfloat16")
    groups = {"group_0": {"targets": ["Linear"], "weights": WEIGHTS[kind]}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            by_group = module.weight.detach().reshape(*module.weight_scale.shape, -1)
            scales, _ = calculate_qparams(by_group.amin(-1), by_group.amax(-1), scheme.weights)
            module.weight_scale.data.copy_(scales)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    transformers.AutoTokenizer.from_pretrained(model_name).save_pretrained(folder)
