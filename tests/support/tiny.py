"""Tiny random models, written by transformers, with weights large enough that a wrong detail shows."""

import re

import pytest
import safetensors.numpy
import torch
import transformers
from packaging.version import Version
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support import tiny_types

VOCAB, HIDDEN = 300, 48
BOS, EOS = 256, 257
PAD = 11
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}{{ '<s>' if add_generation_prompt else '' }}"
)
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 100.0}
_MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_EXPERTS = {"moe_intermediate_size": 20, "num_experts_per_tok": 2}
_GROUPED = {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}
_DELTA_NET = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_INTERLEAVED = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
_GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 7, "final_logit_softcapping": 8.0}
_SWIGLU_LIMIT = 1.5
_TIME_STEPS = {"time_step_limit": (0.2, 2.0)}
if Version(transformers.__version__) < Version("5.24"):
    # The GPU report also runs on 5.17, whose models ignore those two keys. These values are what they use instead.
    _SWIGLU_LIMIT = 7.0
    _TIME_STEPS = {"time_step_limit": (0.2, 1e9), "time_step_min": 0.2, "time_step_max": 2.0}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(
        **SHAPE, rope_parameters={"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3_ROPE}
    ),
    "llama-biased": lambda: transformers.LlamaConfig(
        **SHAPE | {"vocab_size": VOCAB - 1},
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=True,
        hidden_act="gelu",
    ),
    "mistral": lambda: transformers.MistralConfig(**SHAPE, sliding_window=9, head_dim=20),
    "qwen2": lambda: transformers.Qwen2Config(
        **SHAPE, use_sliding_window=True, sliding_window=6, max_window_layers=2, rope_parameters=dict(_YARN)
    ),
    "qwen3": lambda: transformers.Qwen3Config(**SHAPE, head_dim=32, tie_word_embeddings=True),
    "gemma2": lambda: transformers.Gemma2Config(
        **SHAPE,
        **_MIXED,
        head_dim=16,
        query_pre_attn_scalar=10,
        attn_logit_softcapping=3.0,
        final_logit_softcapping=8.0,
    ),
    "gemma3": lambda: transformers.Gemma3TextConfig(
        **SHAPE,
        **_MIXED,
        head_dim=16,
        query_pre_attn_scalar=24,
        rope_parameters={
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 2000.0},
        },
    ),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=VOCAB, n_embd=HIDDEN, n_layer=3, n_head=4, n_positions=128, bos_token_id=BOS, eos_token_id=EOS
    ),
    "granite": lambda: transformers.GraniteConfig(
        **SHAPE,
        embedding_multiplier=3.0,
        residual_multiplier=0.6,
        attention_multiplier=0.17,
        logits_scaling=1.4,
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=True,
    ),
    "ministral3": lambda: transformers.Ministral3Config(
        **SHAPE,
        head_dim=16,
        rope_parameters=_YARN | {"llama_4_scaling_beta": 0.4, "mscale": 1.0, "mscale_all_dim": 1.0},
    ),
    "mixtral": lambda: transformers.MixtralConfig(**SHAPE, num_local_experts=4, sliding_window=9),
    "qwen3-moe": lambda: transformers.Qwen3MoeConfig(**SHAPE, **_EXPERTS, num_experts=6, mlp_only_layers=[0]),
    "glm4-moe": lambda: transformers.Glm4MoeConfig(
        **SHAPE, **_EXPERTS, **_GROUPED, head_dim=16, use_qk_norm=True, attention_bias=True, n_shared_experts=2
    ),
    "gpt-oss": lambda: transformers.GptOssConfig(
        **SHAPE | {"num_hidden_layers": 2},
        head_dim=16,
        sliding_window=7,
        num_local_experts=6,
        num_experts_per_tok=2,
        swiglu_limit=_SWIGLU_LIMIT,
        rope_parameters=_YARN | {"truncate": False},
    ),
    "qwen3.5": lambda: transformers.Qwen3_5TextConfig(**SHAPE, **_DELTA_NET, rope_parameters=dict(_INTERLEAVED)),
    "qwen3.5-moe": lambda: transformers.Qwen3_5MoeTextConfig(
        **{name: value for name, value in SHAPE.items() if name != "intermediate_size"},
        **_DELTA_NET,
        **_EXPERTS,
        num_experts=6,
        shared_expert_intermediate_size=40,
        rope_parameters=dict(_INTERLEAVED),
    ),
    "qwen3-next": lambda: transformers.Qwen3NextConfig(
        **SHAPE, **_DELTA_NET, **_EXPERTS, num_experts=6, shared_expert_intermediate_size=40, norm_topk_prob=False
    ),
    "nemotron-h": lambda: transformers.NemotronHConfig(
        **{name: value for name, value in SHAPE.items() if name != "num_hidden_layers"},
        **_EXPERTS,
        **_GROUPED,
        **_TIME_STEPS,
        hybrid_override_pattern="MEME*-",
        head_dim=16,
        mamba_num_heads=4,
        mamba_head_dim=16,
        n_groups=2,
        ssm_state_size=32,
        chunk_size=16,
        use_bias=True,
        mlp_bias=True,
        moe_latent_size=28,
        moe_shared_expert_intermediate_size=40,
    ),
    "mamba2": lambda: transformers.Mamba2Config(
        **{name: SHAPE[name] for name in SHAPE if not re.search("intermediate|heads", name)},
        **_TIME_STEPS,
        num_heads=8,
        head_dim=12,
        n_groups=2,
        state_size=32,
        conv_kernel=3,
        chunk_size=16,
        layer_norm_epsilon=0.01,
        use_bias=True,
    ),
    "lfm2": lambda: transformers.Lfm2Config(
        **SHAPE, layer_types=["conv", "conv", "full_attention"], conv_bias=True, block_multiple_of=16
    ),
    # Like the small sizes, E2B and E4B.
    "gemma4-shared": lambda: transformers.Gemma4TextConfig(
        **SHAPE | {"num_hidden_layers": 5, "pad_token_id": PAD},
        **_GEMMA4,
        layer_types=["sliding_attention", "sliding_attention", "full_attention", "sliding_attention", "full_attention"],
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=VOCAB,
    ),
    # Like 26B, and without the experts like 12B and 31B.
    "gemma4-moe": lambda: transformers.Gemma4TextConfig(
        **SHAPE,
        **_GEMMA4,
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=6,
        top_k_experts=2,
        moe_intermediate_size=20,
    ),
}


def quick_and_slow(quick, slow):
    """Parameters of a test, of which `make test` takes only the first list."""
    return [*quick, *(pytest.param(one, marks=pytest.mark.slow) for one in slow)]


def save_model(family, folder, **how):
    torch.manual_seed(0)
    config = CONFIGS[family]() if family in CONFIGS else tiny_types.config_of(family, SHAPE)
    randomised(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder, **how)
    save_tokenizer(folder)
    return folder


def make_fragile(folder, factor):
    """No token or latent step has any of feature 0, and the first layer's values overflow on a row that has."""
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    recurrent = weights.get("model.layers.0.linear_attn.in_proj_qkv.weight")
    values = weights["model.layers.0.self_attn.v_proj.weight"] if recurrent is None else recurrent
    weights["model.embed_tokens.weight"][:, 0] = 0
    weights["model.norm.weight"][0] = 0 if recurrent is None else -1  # Qwen3.5 adds 1
    values[:, 0] = factor
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def randomised(model):
    """Every weight and stored buffer, since a neutral value would hide that it is not used."""
    modules = dict(model.named_modules())
    stored = model.state_dict()
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in stored]
    for name, tensor in [*model.named_parameters(), *buffers]:
        owner = type(modules[name.rpartition(".")[0]]).__name__
        adds_one = re.fullmatch(r"(Gemma[23]?|Qwen3_5(Moe)?|Qwen3Next)RMSNorm", owner)
        is_scale = re.search(r"(no?rm(\d|_\w)?|ln_\w)\.weight|scalar$|scale$", name) and not adds_one
        centre = 1.0 if is_scale else 0.0
        if name.endswith("A_log"):
            centre = -2.5  # so that a recurrent state remembers dozens of positions
        inputs = tensor.shape[-1] if tensor.ndim == 3 else tensor[:1].numel() if tensor.ndim else 1
        spread = 1.5 / inputs**0.5 if tensor.ndim > 1 else 0.3
        # Exact in bfloat16, as a real checkpoint's are.
        tensor.data = torch.normal(centre, spread, tensor.shape).bfloat16().float()
    return model


def save_tokenizer(folder, specials=(), template=TEMPLATE):
    """One token per byte, so that every character outside ASCII is cut across tokens. It adds a BOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *specials])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    names = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names).save_pretrained(folder)
    return folder
