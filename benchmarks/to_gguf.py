"""Writes a checkpoint as GGUF for llama.cpp, without a tokenizer: the benchmark sends ids and rows."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import transformers

# llama.cpp's name for each model_type.
ARCHITECTURES = {"llama": "llama", "qwen3": "qwen3", "qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35"}


def write_gguf(model_name: str, path: Path, kind: str) -> None:
    """`kind` is "F16", "BF16", "Q8_0" or "Q4_0". Beside Q4_0, the embedding and the head have 8 bits."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype="auto")
    config = model.config
    if config.model_type not in ARCHITECTURES or config.rope_parameters["rope_type"] != "default":
        raise ValueError(f"Only {', '.join(ARCHITECTURES)} without rope scaling can be written for llama.cpp.")
    architecture = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, architecture)
    write_sizes(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for hf_name, parameter in model.named_parameters():
        for name, weight in converted(config, hf_name, parameter.detach().float().numpy()):
            is_matrix = weight.ndim > 1 and not name.endswith(("conv1d.weight", "mlp.gate.weight"))
            is_table = name.endswith(("embed_tokens.weight", "lm_head.weight"))
            own_kind = "Q8_0" if is_table and kind == "Q4_0" else kind
            stored = gguf.GGMLQuantizationType[own_kind if is_matrix else "F32"]
            data = gguf.quantize(np.ascontiguousarray(weight), stored)
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_sizes(writer: gguf.GGUFWriter, config: transformers.PreTrainedConfig) -> None:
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
    if config.model_type == "qwen3_moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if config.model_type == "qwen3_5_text":
        if config.linear_num_value_heads != config.linear_num_key_heads:
            raise ValueError("llama.cpp orders grouped value heads in its own way, which is not written here.")
        writer.add_rope_dimension_count(int(config.head_dim * config.rope_parameters["partial_rotary_factor"]))
        writer.add_rope_dimension_sections([*config.rope_parameters["mrope_section"], 0])
        writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_group_count(config.linear_num_key_heads)


def converted(config: transformers.PreTrainedConfig, name: str, weight: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """One tensor as llama.cpp wants it, under the names that the gguf package can translate."""
    if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
        # llama.cpp rotates neighbouring pairs, where transformers pairs a head's two halves.
        halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
        yield name, halves.swapaxes(1, 2).reshape(weight.shape)
    elif name.endswith("experts.gate_up_proj"):
        gate, up = np.split(weight, 2, axis=1)
        yield name.replace("gate_up_proj", "gate_proj.weight"), gate
        yield name.replace("gate_up_proj", "up_proj.weight"), up
    elif name.endswith("experts.down_proj"):
        yield f"{name}.weight", weight
    elif name.endswith("A_log"):
        yield name, -np.exp(weight)
    elif name.endswith("dt_bias"):
        yield name.replace("dt_bias", "dt_proj.bias"), weight
    elif name.endswith("conv1d.weight"):
        yield name, weight[:, 0]
    elif config.model_type == "qwen3_5_text" and name.endswith("norm.weight") and "linear_attn" not in name:
        yield name, 1 + weight
    else:
        yield name, weight
