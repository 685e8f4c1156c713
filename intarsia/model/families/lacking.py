"""Says what the best-known model types that we refuse would need."""

_TYPES_BY_BLOCK = {
    "ALiBi, a bias on the attention scores by distance": "bloom mpt",
    "the selective scan of the first Mamba": "mamba falcon_mamba jamba zamba",
    "attention blocks that several layers share": "zamba2",
    "attention and recurrent state in one layer": "falcon_h1",
    "its own kind of recurrence": "rwkv xlstm recurrent_gemma minimax kimi_linear",
    "its own form of Gated DeltaNet": "olmo_hybrid lara_mini",
    "attention in chunks": "llama4 llama4_text",
    "values that are narrower than the keys": "mimo_v2_flash",
    "sparse attention": "deepseek_v4 hy_v4 qwen4",
    "gated residuals, and a norm after each expert": "ergo",
    "several residual streams (AltUp)": "gemma3n gemma3n_text",
    "cross-attention": "mllama whisper bart mbart marian pegasus blenderbot blenderbot-small plbart mvp t5",
    "a norm after each residual, as in BERT": "bert roberta xlm-roberta camembert electra ernie openai-gpt",
    "sinusoidal positions": "xglm ctrl",
    "ternary matrices with quantized activations": "bitnet",
    "patches of bytes in place of tokens": "blt",
    "differential attention": "diffllama",
    "experts of attention heads": "jetmoe",
}
LACKING = {model_type: block for block, types in _TYPES_BY_BLOCK.items() for model_type in types.split()}
