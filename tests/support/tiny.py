"""Tiny random models, written by transformers, with weights large enough that a wrong detail shows."""

import re

import safetensors.numpy
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCAB, HIDDEN = 300, 48
BOS, EOS = 256, 257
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
}


def save_model(family, folder, **how):
    torch.manual_seed(0)
    randomised(transformers.AutoModelForCausalLM.from_config(CONFIGS[family]())).save_pretrained(folder, **how)
    save_tokenizer(folder)
    return folder


def make_fragile(folder, factor):
    """No token or latent step has any of feature 0, and the first layer's values overflow on a row that has."""
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][:, 0] = weights["model.norm.weight"][0] = 0
    weights["model.layers.0.self_attn.v_proj.weight"][:, 0] = factor
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def randomised(model):
    gemma_norms = {f"{name}.weight" for name, module in model.named_modules() if "Gemma" in type(module).__name__}
    for name, parameter in model.named_parameters():
        centre = 1.0 if re.search(r"(no?rm\d?|ln_\w)\.weight", name) and name not in gemma_norms else 0.0
        spread = 1.5 / parameter[0].numel() ** 0.5 if parameter.ndim > 1 else 0.3
        # Exact in bfloat16, as a real checkpoint's are.
        parameter.data = torch.normal(centre, spread, parameter.shape).bfloat16().float()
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
