"""Holds what flags.md says of a flag beyond its help text. Links are relative to that page."""

NOTES = {
    "hf_overrides": "See [Configs](models.md#configs).",
    "load_format": "With `dummy`, the model needs no tokenizer.",
    "pooler_config": "See [Tasks and options](scoring.md#tasks-and-options).",
    "dtype": "See [Types](options.md#types).",
    "quantization": "See [Quantization](quantization.md).",
    "kv_cache_dtype": "See [The KV cache](quantization.md#the-kv-cache).",
    "speculative_config": "See [Speculative decoding](speculation.md).",
    "tensor_parallel_size": "See [Tensor parallelism](accelerators.md#tensor-parallelism).",
    "nnodes": "See [Several hosts](deployment.md#several-hosts).",
    "attention_backend": "It picks all the kernels, and not only that for attention. See [GPUs](accelerators.md#gpus).",
    "attention_block_queries": "See [Block sizes](accelerators.md#block-sizes).",
    "max_model_len": "The default [shrinks to fit the memory](options.md#memory).",
    "max_num_seqs": "The default [shrinks to fit the memory](options.md#memory).",
    "max_num_batched_tokens": (
        "Any value works, and a lower one [shortens the stalls of decodes](performance.md#scheduling). "
        "`max_num_seqs` cannot exceed it, so its default grows to a `max_num_seqs` that you set."
    ),
    "block_size": "The `cpu` back end pads a page to whole vectors, so a multiple of 16 wastes nothing.",
    "num_gpu_blocks_override": "Each of these pages is for all layers.",
    "state_cache_bytes": (
        "The default is [a share of the memory](options.md#memory). It is at most 1 GiB on a CPU, and at most 8 "
        "[snapshots](models.md#recurrent-state) for each of `max_num_seqs`."
    ),
    "limit_mm_per_prompt": (
        "The default is 999 of each. Embeddings count toward a limit too, but with a limit of 0, any number of "
        "embeddings is accepted."
    ),
    "media_io_kwargs": "See [Choosing frames](video.md#choosing-frames).",
    "max_num_encoder_patches": (
        "The tokens of an audio tower count as patches too. A step can always run one encoder call, even a larger one."
    ),
    "encoder_cache_bytes": (
        "It must hold one image, or one window of a clip. If you set it, it also limits the rows that are kept for "
        "each encoder on the host."
    ),
    "allowed_media_domains": "See [URLs](images.md#urls).",
    "chat_template": "See [Your own template](chat.md#your-own-template).",
    "soft_prompts": "See [Soft prompts](adapters.md#soft-prompts).",
    "encoders": "See [Your own encoder](encoders.md).",
    "hooks": "See [Hooks](hooks.md#on-a-server).",
    "enable_lora": "See [LoRA adapters](adapters.md#lora-adapters).",
    "scheduling_policy": "See [Who goes first](server.md#who-goes-first).",
    "max_logprobs": "With -1, every request for logprobs has to sort the whole vocabulary.",
    "max_steering_rows": "See [Steering](reaching-in.md#steering).",
    "uuid_cache_bytes": "See [Naming rows](prompts.md#naming-rows).",
    "generation_config": "See [The model's defaults](sampling.md#the-models-defaults).",
    "unroll_layers": "See [GPUs](accelerators.md#gpus).",
    "api_key": "See [Access](server.md#access) and [Tenants](server.md#tenants).",
    "tool_call_parser": "See [Tools](chat.md#tools).",
    "log_format": "See [Logs](observability.md#logs).",
    "public_metrics": "See [Metrics](observability.md#metrics).",
    "root_path": "See [Behind a proxy](deployment.md#behind-a-proxy).",
    "otlp_traces_endpoint": "See [Traces](observability.md#traces).",
    "default_chat_template_kwargs": "A request's `reasoning_effort` also wins over `enable_thinking` here.",
    "max_waiting_bytes": "See [Limits](server.md#limits).",
}
