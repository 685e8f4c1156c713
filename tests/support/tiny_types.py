"""Tiny configs of the model types in the tables, from transformers' own classes, with no option at a neutral value."""

import copy
import dataclasses

import transformers

_SLIDING, _FULL = "sliding_attention", "full_attention"
# A config gets each of these that its class has.
_OPTIONS = {
    "head_dim": 16,
    "sliding_window": 7,
    "use_sliding_window": True,
    "layer_types": [_SLIDING, _FULL, _SLIDING],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    **dict.fromkeys(["rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon"], 0.01),
    **dict.fromkeys(["attention_bias", "mlp_bias", "use_bias", "qkv_bias", "use_qkv_bias", "bias"], True),
    **dict.fromkeys(["lm_head_bias", "conv_bias", "mamba_proj_bias", "use_qk_norm", "qk_layernorm"], True),
    **dict.fromkeys(["hidden_act", "activation_function", "activation"], "gelu_new"),
    **dict.fromkeys(["ffn_dim", "ffn_hidden_size", "n_inner"], 72),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 12),
    **dict.fromkeys(["num_experts_per_tok", "moe_topk", "moe_k"], 3),
    **dict.fromkeys(["n_shared_experts", "num_shared_experts", "moe_num_shared_experts"], 2),
    **dict.fromkeys(["shared_expert_intermediate_size", "shared_intermediate_size"], 40),
    **dict.fromkeys(["first_k_dense_replace", "num_dense_layers"], 1),
    **dict.fromkeys(["routed_scaling_factor", "router_scaling_factor", "route_scale"], 1.5),
    "moe_routed_scaling_factor": 1.5,
    "moe_intermediate_size": 20,
    "mlp_only_layers": [0],
    "n_group": 3,
    "topk_group": 2,
    "q_lora_rank": 24,
    "kv_lora_rank": 28,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "index_topk": 100,
    "index_head_dim": 16,
    "index_n_heads": 2,
    "mamba_n_heads": 6,
    "mamba_d_head": 16,
    "mamba_n_groups": 2,
    "mamba_d_state": 32,
    "mamba_chunk_size": 16,
    "time_step_limit": (0.2, 2.0),
    "clip_qkv": 1.2,
    "rotary_dim": 8,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.17,
    "logits_scaling": 1.4,
    "logit_scale": 0.7,
    "layer_rope_theta": [50.0, 0, 900.0],
    "query_pre_attn_scalar": 10,
    "attn_logit_softcapping": 3.0,
    "final_logit_softcapping": 8.0,
}
_PLAIN = {"rope_type": "default", "rope_theta": 100.0}
_HALF = _PLAIN | {"partial_rotary_factor": 0.5}
_YARN = _PLAIN | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
_MSCALE = _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}
_BY_LAYER = {"rope_parameters": {_FULL: _YARN, _SLIDING: _PLAIN | {"rope_theta": 30.0}}}
_PARTIAL = {"rope_parameters": _HALF}
_LATENT = {"num_key_value_heads": 4, "head_dim": 8, "rope_parameters": _MSCALE}
_INDEXED = _LATENT | {"layer_types": None}
_WITH_CONV = {"layer_types": ["conv", _FULL, "conv"]}
_HUNYUAN = {"rope_parameters": _PLAIN | {"rope_type": "dynamic", "alpha": 20.0, "factor": 1.0}}
_MHA = {"num_key_value_heads": 4}


def _long_rope(pairs, **more):
    short, long = ([first + 0.3 * index for index in range(pairs)] for first in (1.1, 3.0))
    rope = _PLAIN | {"rope_type": "longrope", "short_factor": short, "long_factor": long}
    return {"rope_parameters": rope | {"original_max_position_embeddings": 96} | more}


# The key is a model_type, and then perhaps the name of a variant.
TYPES = {
    **{
        name: {}
        for name in """
            arcee aria_text biogpt cohere cohere2 cwm dots1 ernie4_5 exaone exaone4 exaone_moe flex_olmo flint gemma
            gpt_bigcode gptj granite_swa granitemoe granitemoe_swa granitemoeshared hy_v3 hyperclovax internlm3
            iquestcoder jais2 kolibri1 minicpm5_moe nanochat olmo olmo2 olmoe qwen2_moe starcoder2 vaultgemma
        """.split()  # noqa: SIM905
    },
    **dict.fromkeys(["glm", "glm4", "gpt_neox", "minimax_m2", "nemotron", "param2moe", "persimmon"], _PARTIAL),
    **dict.fromkeys(["phi", "sarvam_moe", "stablelm"], _PARTIAL),
    **dict.fromkeys(["axk1", "deepseek_v3", "glm4_moe_lite"], _LATENT),
    **dict.fromkeys(["axk2", "deepseek_v32", "glm_moe_dsa"], _INDEXED),
    "afmoe": {"mup_enabled": True},
    "apertus": {"hidden_act": "xielu"},
    "apertus1p5_text": {"hidden_act": "xielu", "output_vocab_size": 280},
    "bamba": _PARTIAL | {"attn_layer_indices": [1]},
    "codegen": {"num_attention_heads": 8, "rotary_dim": 4},
    "cohere2_moe": {
        "prefix_dense_intermediate_size": 56,
        "expert_selection_fn": "sigmoid",
        "layer_types": [_FULL, _FULL, _SLIDING],
    },
    "cohere2_moe softmax": {"rms_norm_eps": None, "shared_expert_combination_strategy": "sum"},
    "dbrx": {
        "attn_config": {"clip_qkv": 1.2, "kv_n_heads": 2, "rope_theta": 100.0},
        "ffn_config": {"ffn_hidden_size": 20, "moe_num_experts": 6, "moe_top_k": 2},
    },
    "deepseek_v2": _LATENT | {"topk_method": "group_limited_greedy"},
    "deepseek_v2 lite": _LATENT | {"q_lora_rank": None},
    "ernie4_5_moe": {"moe_layer_end_index": 1},
    "falcon": {},
    "falcon grouped": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon sequential": {"multi_query": False, "parallel_attn": False},
    "gpt-sw3": {},
    "gpt_bigcode by head": {"multi_query": False},
    "gpt_bigcode unscaled": {"scale_attn_weights": False, "num_attention_heads": 12},
    "gpt_neo": {"attention_types": [[["local", "global", "local"], 1]], "window_size": 7},
    "gpt_neox sequential": _PARTIAL | {"use_parallel_residual": False},
    "granitemoehybrid": {"layer_types": ["linear_attention", _FULL, "linear_attention"]},
    "granitemoehybrid dense": {
        "layer_types": ["linear_attention", _FULL, _FULL],
        "num_local_experts": 0,
        "position_embedding_type": "rope",
    },
    "helium": {"head_dim": 12},
    "hunyuan_v1_dense": _HUNYUAN,
    "hunyuan_v1_moe": _HUNYUAN | {"moe_topk": [2, 3, 2]},
    "laguna": {
        "num_attention_heads_per_layer": [4, 6, 4],
        "moe_router_logit_softcapping": 2.0,
        "rope_parameters": {_FULL: _HALF, _SLIDING: _PLAIN},
    },
    "lfm2_moe": _WITH_CONV,
    "lfm3": _BY_LAYER | {"layer_types": ["conv", _FULL, _SLIDING]},
    "longcat_flash": _LATENT
    | {"num_layers": 2, "num_hidden_layers": 4, "zero_expert_num": 4, "expert_ffn_hidden_size": 20, "qk_head_dim": 20},
    "mellum": _BY_LAYER,
    "minicpm3": _LATENT | _long_rope(4) | {"scale_emb": 3, "dim_model_base": 32},
    "mistral4": _MHA | {"head_dim": 20, "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.4}},
    "olmo3": _BY_LAYER,
    "opt": {},
    "phi3": _long_rope(3, partial_rotary_factor=0.5) | {"original_max_position_embeddings": 96},
    "phimoe": _long_rope(6, short_mscale=1.2, long_mscale=1.4) | {"num_experts_per_tok": 2, "router_jitter_noise": 0.2},
    "sarvam_mla": _LATENT | {"q_lora_rank": None},
    "seed_oss": {"attention_bias": False, "attention_out_bias": True},
    "smollm3": {"no_rope_layers": [1, 1, 0]},
    "solar_open": {},
    "stablelm parallel": _PARTIAL | {"use_parallel_residual": True},
    "youtu": _LATENT | {"rope_interleave": False},
}


def config_of(name, shape):
    kind = transformers.CONFIG_MAPPING[name.split()[0]]
    if name == "mistral4":  # transformers has this class, but leaves it out of its table.
        transformers.AutoModelForCausalLM._model_mapping._extra_content[kind] = transformers.Mistral4ForCausalLM
    fields = {field.name for field in dataclasses.fields(kind)}
    given = {"rope_parameters": _PLAIN} | _OPTIONS | shape
    options = {kind.attribute_map.get(key, key) if key in shape else key: value for key, value in given.items()}
    options = {key: value for key, value in options.items() if key in fields}
    own = {kind.attribute_map.get(key, key): value for key, value in TYPES[name].items()}
    return kind(**copy.deepcopy(options | own))
