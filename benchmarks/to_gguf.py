"""Writes a Llama or Qwen3 checkpoint as GGUF for llama.cpp, without a tokenizer: the benchmark sends ids and rows."""

from pathlib import Path

import gguf
import numpy as np
import transformers


def write_gguf(model_name: str, path: Path, kind: str) -> None:
    """`kind` is "F16", "BF16" or "Q8_0"."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype="auto")
    config = model.config
    if config.model_type not in ("llama", "qwen3") or config.rope_parameters["rope_type"] != "default":
        raise ValueError("Only Llama and Qwen3 models without rope scaling can be written for llama.cpp.")
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float().numpy()
        if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
            # llama.cpp rotates neighbouring pairs, where transformers pairs a head's two halves.
            halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(weight.shape)
        stored = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(weight, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
