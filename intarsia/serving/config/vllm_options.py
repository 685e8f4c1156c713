"""Lists vLLM's options that have no counterpart here."""

import re
from typing import Any

# These are accepted at any value, since they could not change a result here.
IGNORED = (
    "all2all_backend",
    "api_server_count",
    "attention_config",
    "compilation_config",
    "cudagraph_capture_sizes",
    "disable_cascade_attn",
    "disable_chunked_mm_input",
    "disable_custom_all_reduce",
    "disable_hybrid_kv_cache_manager",
    "disable_log_stats",
    "distributed_executor_backend",
    "enable_chunked_prefill",
    "enable_flashinfer_autotune",
    "enable_log_requests",
    "enable_mamba_cache_stochastic_rounding",
    "enable_request_id_headers",
    "enable_scale_out",
    "enable_server_load_tracking",
    "enable_sleep_mode",
    "enable_tokenizer_info_endpoint",
    "enable_tower_connector_lora",
    "enforce_eager",
    "gdn_prefill_backend",
    "headless",
    "kernel_config",
    "linear_backend",
    "long_prefill_token_threshold",
    "mamba_backend",
    "mamba_block_size",
    "mamba_cache_dtype",
    "mamba_cache_mode",
    "mamba_cache_philox_rounds",
    "mamba_ssm_cache_dtype",  # Recurrent state is always float32.
    "mamba_ssu_algorithm",
    "max_cpu_loras",
    "max_cudagraph_capture_size",
    "max_log_len",
    "max_parallel_loading_workers",
    "mm_encoder_attn_backend",
    "mm_encoder_tp_mode",
    "mm_processor_cache_gb",
    "mm_processor_cache_type",
    "mm_shm_cache_max_object_size_mb",
    "model_loader_extra_config",
    "moe_backend",
    "optimization_level",
    "performance_mode",
    "prefix_caching_hash_algo",
    "pt_load_map_location",
    "safetensors_load_strategy",
    "served_model_name",  # Only `LLM` ignores it: the server has an option of this name.
    "skip_mm_profiling",
    "trust_remote_code",
)
# These values name one of vLLM's own kernels or readers. With "mistral", transformers' files are read as always.
_IGNORED_VALUES = {
    "attention_backend": r"(?i)flash(infer|mla|_attn)\w*|(cpu|cutlass|flex|rocm|torch|tree|triton)_\w+",
    "config_format": "mistral",
    "kv_cache_dtype": "bfloat16",  # Unless it is FP8, the cache has the type that dtype gives it.
    "load_format": "fastsafetensors|hf|instanttensor|mistral|runai_streamer",
    "tokenizer_mode": "mistral",
}

# These switch on a feature that we lack, so only False is accepted.
_LACKING_SWITCHES = (
    "aggregate_engine_logging",
    "allow_deprecated_quantization",
    "cudagraph_metrics",
    "data_parallel_external_lb",
    "data_parallel_hybrid_lb",
    "disable_nccl_for_dp_synchronization",
    "disable_sliding_window",
    "enable_dbo",
    "enable_elastic_ep",
    "enable_eplb",
    "enable_layerwise_nvtx_tracing",
    "enable_logging_iteration_details",
    "enable_mfu_metrics",
    "enable_mm_processor_stats",
    "enable_return_routed_experts",
    "fully_sharded_loras",
    "interleave_mm_strings",
    "kv_cache_metrics",
    "kv_sharing_fast_prefill",
    "mm_encoder_only",
    "ray_workers_use_nsight",
    "specialize_active_lora",
)
# These configure a feature that we lack, so they must be left out.
_LACKING_AT_ANY_VALUE = (
    "additional_config",
    "code_revision",
    "collect_detailed_traces",
    "cp_kv_cache_interleave_size",
    "cpu_offload_params",
    "data_parallel_address",
    "data_parallel_backend",
    "data_parallel_rank",
    "data_parallel_rpc_port",
    "data_parallel_size_local",
    "data_parallel_start_rank",
    "dbo_decode_token_threshold",
    "dbo_prefill_token_threshold",
    "dcp_comm_backend",
    "dcp_kv_cache_interleave_size",
    "default_mm_loras",
    "distributed_timeout_seconds",
    "ec_transfer_config",
    "eplb_config",
    "expert_placement_strategy",
    "hf_config_path",
    "ignore_patterns",
    "io_processor_plugin",
    "kv_cache_metrics_sample",
    "kv_events_config",
    "kv_offloading_backend",
    "kv_offloading_size",
    "kv_transfer_config",
    "log_config_file",
    "logits_processors",
    "lora_target_modules",
    "model_weights",
    "offload_backend",
    "offload_group_size",
    "offload_num_in_group",
    "offload_params",
    "offload_prefetch_step",
    "otlp_traces_endpoint",  # Only `LLM` lacks it: the server has an option of this name.
    "profiler_config",
    "quantization_config",
    "reasoning_config",
    "reasoning_parser_plugin",
    "scheduler_cls",
    "show_hidden_metrics_for_version",
    "structured_outputs_config",
    "tokenizer_revision",
    "tool_parser_plugin",
    "tool_server",
    "ubatch_size",
    "weight_transfer_config",
    "worker_cls",
    "worker_extension_cls",
)
# vLLM has removed these too. They are refused at any value, each with what takes its place.
_REMOVED = {
    "disable_log_requests": "Use --disable-uvicorn-access-log for fewer lines, or leave it out.",
    "guided_decoding_backend": "Leave it out: structured_outputs always uses llguidance.",
    "max_long_partial_prefills": "Use max_num_batched_tokens, or leave it out.",
    "max_num_partial_prefills": "Use max_num_batched_tokens, or leave it out.",
    "max_seq_len_to_capture": "Use max_model_len, or leave it out.",
    "rope_scaling": "Set it in hf_overrides.",
    "rope_theta": "Set it in hf_overrides.",
    "swap_space": "Use kv_cache_memory_bytes for a larger cache, or leave it out.",
    "task": "Use runner, or leave it out: one engine both generates and embeds.",
}
# These options are refused by name. Each has the values that are accepted because they leave its feature off.
LACKING: dict[str, tuple[Any, ...]] = {
    "config_format": ("auto", "hf"),
    "cpu_offload_gb": (0,),
    "data_parallel_size": (1,),
    "decode_context_parallel_size": (1,),
    "lora_dtype": ("auto",),
    "model_impl": ("auto", "vllm"),
    "pipeline_parallel_size": (1,),
    "prefill_context_parallel_size": (1,),
    "stream_interval": (1,),
    "tokenizer_mode": ("auto", "hf"),
    **dict.fromkeys(_LACKING_SWITCHES, (False,)),
    **dict.fromkeys(_LACKING_AT_ANY_VALUE, ()),
    **dict.fromkeys(_REMOVED, ()),
}
_ADVICE = {
    "data_parallel_size": "Only `intarsia serve` and `intarsia.ray.build_app` run several replicas.",
    "log_config_file": "For JSON, use --log-format json.",
    "lora_target_modules": "Every dense projection has room for LoRA, and max_lora_expert_rank sets the experts'.",
    "otlp_traces_endpoint": "Only the server sends traces.",
    "quantization_config": "A quantized checkpoint needs no option, and quantization rounds any other.",
    "reasoning_parser_plugin": "Name a built-in reasoning_parser, such as nemotron_v3 in place of nano_v3.",
    "tokenizer_mode": "Leave it out, and give a chat_template if the model has none in Jinja.",
    "tool_server": "The server runs no tools itself, so let the client run them.",
    "weight_transfer_config": "Train an adapter, or save the weights and name them to /update_weights_from_disk.",
}


def is_ignored_value(name: str, value: Any) -> bool:
    return name in _IGNORED_VALUES and isinstance(value, str) and bool(re.fullmatch(_IGNORED_VALUES[name], value))


def check_lacking(name: str, value: Any) -> None:
    """Raises ValueError if the value asks for a feature that we lack, or if vLLM has removed the option."""
    if name in _REMOVED:
        raise ValueError(f"{name} is no longer an option of Intarsia or of vLLM. {_REMOVED[name]}")
    if value not in LACKING[name]:
        advice = _ADVICE.get(name, "Leave it out.")
        raise ValueError(f"{name}={value!r} is not supported: Intarsia lacks this feature of vLLM. {advice}")
