"""Tiny random models, written by transformers, with weights large enough that a wrong detail shows."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCAB, HIDDEN = 300, 48
BOS, EOS = 256, 257
_SHAPE = {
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
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 100.0}
_MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(
        **_SHAPE, rope_parameters={"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3_ROPE}
    ),
    "llama-biased": lambda: transformers.LlamaConfig(
        **_SHAPE | {"vocab_size": VOCAB - 1},
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=True,
        hidden_act="gelu",
    ),
    "mistral": lambda: transformers.MistralConfig(**_SHAPE, sliding_window=9, head_dim=20),
    "qwen2": lambda: transformers.Qwen2Config(
        **_SHAPE, use_sliding_window=True, sliding_window=6, max_window_layers=2, rope_parameters=dict(_YARN)
    ),
    "qwen3": lambda: transformers.Qwen3Config(**_SHAPE, head_dim=32, tie_word_embeddings=True),
    "gemma2": lambda: transformers.Gemma2Config(
        **_SHAPE,
        **_MIXED,
        head_dim=16,
        query_pre_attn_scalar=10,
        attn_logit_softcapping=3.0,
        final_logit_softcapping=8.0,
    ),
    "gemma3": lambda: transformers.Gemma3TextConfig(
        **_SHAPE,
        **_MIXED,
        head_dim=16,
        query_pre_attn_scalar=24,
        rope_parameters={
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 2000.0},
        },
    ),
}


def save_model(family, folder, **how):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[family]())
    for name, parameter in model.named_parameters():
        centre = 1.0 if "norm" in name and "gemma" not in family else 0.0
        spread = 1.5 / parameter.shape[1] ** 0.5 if parameter.ndim == 2 else 0.3
        # Exact in bfloat16, as a real checkpoint's are.
        parameter.data = torch.normal(centre, spread, parameter.shape).bfloat16().float()
    model.save_pretrained(folder, **how)
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder):
    """One token per byte, so that every character outside ASCII is cut across tokens. It adds a BOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained(
        folder
    )
    return folder
