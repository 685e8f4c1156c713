"""The engine's options. They are both `LLM`'s keyword arguments and the command line's flags."""

import difflib
import logging
import os
from dataclasses import dataclass, field, fields
from typing import Any

logger = logging.getLogger(__name__)

# vLLM options that cannot change a result here, whatever their value.
IGNORED = (
    "compilation_config",
    "cudagraph_capture_sizes",
    "disable_custom_all_reduce",
    "disable_log_requests",
    "disable_log_stats",
    "enable_chunked_prefill",
    "enable_log_requests",
    "enforce_eager",
    "max_seq_len_to_capture",
    "mm_processor_cache_gb",
    "swap_space",
    "trust_remote_code",
)
# vLLM options that we lack, with the values that ask for nothing more than we do.
LACKING: dict[str, tuple[Any, ...]] = {
    "cpu_offload_gb": (0,),
    "data_parallel_size": (1,),
    "enable_auto_tool_choice": (False,),
    "enable_lora": (False,),
    "kv_cache_dtype": ("auto",),
    "logprobs_mode": ("raw_logprobs",),
    "pipeline_parallel_size": (1,),
    "quantization": (),
    "reasoning_parser": ("",),
    "runner": ("auto", "generate"),
    "scheduling_policy": ("fcfs",),
    "speculative_config": (),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto", "hf"),
    "tool_call_parser": (),
}


def _option(default: Any, about: str, choices: tuple[str, ...] | None = None, least: int | None = None) -> Any:
    return field(default=default, metadata={"help": about, "choices": choices, "least": least})


@dataclass(frozen=True)
class EngineConfig:
    model: str = field(metadata={"help": "A folder, or a name on the Hugging Face hub."})
    tokenizer: str | None = _option(None, "Where the tokenizer is, if not with the model.")
    skip_tokenizer_init: bool = _option(False, "Load no tokenizer: prompts are ids or rows, and outputs are ids.")
    revision: str | None = _option(None, "A branch, tag or commit on the hub.")
    download_dir: str | None = _option(None, "Where hub files are kept, in place of the hub's cache.")
    hf_token: str | bool | None = _option(None, "A token for the hub.")
    hf_overrides: dict[str, Any] | None = _option(None, "Fields that replace those of the model's config.json.")
    load_format: str = _option("auto", "dummy makes up the weights.", ("auto", "safetensors", "dummy"))
    dtype: str = _option(
        "auto",
        "auto keeps weights and KV cache in 16 bits; float32 is exact throughout.",
        ("auto", "bfloat16", "float16", "half", "float32", "float"),
    )
    tensor_parallel_size: int = _option(1, "How many devices share the model.", least=1)
    attention_backend: str = _option(
        "auto",
        "auto is the device's own; Pallas is interpreted on a CPU.",
        ("auto", "cpu", "pallas-gpu", "pallas-tpu", "xla"),
    )
    attention_block_queries: int | None = _option(None, "Tokens per tile of the attention kernel.", least=1)
    attention_block_keys: int | None = _option(None, "Keys per round of the attention kernel.", least=1)
    seed: int = _option(0, "Seeds the requests that bring no seed.", least=0)
    max_model_len: int | None = _option(None, "Positions per request. Default: the model's, if it fits.", least=2)
    max_num_seqs: int | None = _option(None, "Requests per step. Default: 64 on CPU, else 256.", least=1)
    max_num_batched_tokens: int | None = _option(None, "Positions per step. Default: 512 on CPU, else 2048.", least=1)
    block_size: int | None = _option(None, "Positions per KV-cache page. Default: 64 on TPU, else 16.", least=1)
    num_gpu_blocks_override: int | None = _option(None, "The number of KV-cache pages, on any device.", least=1)
    kv_cache_memory_bytes: int | None = _option(None, "The size of the KV cache on each device.", least=1)
    gpu_memory_utilization: float = _option(0.92, "The share of an accelerator's memory to use.")
    enable_prefix_caching: bool = _option(True, "Share KV pages between prompts that begin alike.")
    enable_prompt_embeds: bool = _option(True, "Accept rows in prompts.")
    enable_mm_embeds: bool = _option(True, "Accept embeddings in place of images.")
    limit_mm_per_prompt: dict[str, Any] | None = _option(None, 'As in {"image": 4}. At 0, no tower is loaded.')
    mm_processor_kwargs: dict[str, Any] | None = _option(None, "Options for the model's image processor.")
    max_num_encoder_patches: int | None = _option(None, "Encoded per step. Default: 1024 on CPU, else 16384.", least=1)
    encoder_cache_bytes: int | None = _option(None, "For encoded images. Default: room for 16384 rows.", least=1)
    allowed_local_media_path: str | None = _option(None, "The folder that file URLs may read from.")
    allowed_media_domains: list[str] | None = _option(None, "The hosts of image URLs. Default: any public one.")
    chat_template: str | None = _option(None, "A Jinja template or its file, in place of the model's.")
    async_scheduling: bool = _option(True, "Launch each step before reading the one before it.")
    max_logprobs: int = _option(20, "The most logprobs per position; -1 for the whole vocabulary.", least=-1)
    generation_config: str = _option("auto", "Sampling defaults: auto (the model's), vllm (neutral) or a folder.")
    override_generation_config: dict[str, Any] | None = _option(None, "Sampling defaults to lay on top.")
    use_tqdm_on_load: bool = _option(True, "Show progress while loading and compiling.")

    def __post_init__(self) -> None:
        for option in fields(self):
            value, choices, least = (
                getattr(self, option.name),
                *map(option.metadata.get, ("choices", "least")),
            )
            if choices and value not in choices:
                raise ValueError(f"{option.name} {value!r} is not supported; choose from {', '.join(choices)}.")
            if least is not None and value is not None and not (isinstance(value, int) and value >= least):
                raise ValueError(f"{option.name} must be an integer from {least} up, got {value!r}.")
            if "dict" in str(option.type) and not isinstance(value, dict | None):
                raise ValueError(f"{option.name} must be a mapping, got {type(value).__name__}.")
            if "list" in str(option.type) and not isinstance(value, list | tuple | None):
                raise ValueError(f"{option.name} must be a list, got {type(value).__name__}.")
        if not (isinstance(self.image_limit, int) and self.image_limit >= 0):
            raise ValueError(f"limit_mm_per_prompt must give a count from 0 up, got {self.image_limit!r}.")
        if unknown := set(self.limit_mm_per_prompt or ()) - {"image", "video", "audio"}:
            raise ValueError(f"limit_mm_per_prompt has the unknown keys {sorted(unknown)}; expected 'image'.")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ValueError(f"gpu_memory_utilization must be in (0, 1], got {self.gpu_memory_utilization}.")

    @property
    def image_limit(self) -> int:
        limit = (self.limit_mm_per_prompt or {}).get("image", {})
        return limit.get("count", 999) if isinstance(limit, dict) else limit

    @classmethod
    def from_arguments(cls, **arguments: Any) -> "EngineConfig":
        """Takes what vLLM takes. None means the default."""
        ours, known = {}, [option.name for option in fields(cls)]
        for name, value in arguments.items():
            if name not in (*known, *IGNORED, *LACKING):
                guess = difflib.get_close_matches(name, known, 1)
                raise ValueError(f"{name} is not an option of Intarsia." + "".join(f" Is {g} meant?" for g in guess))
            if value is None or (name == "max_model_len" and value in (-1, "auto")):
                continue
            if name in IGNORED:
                logger.info("%s is accepted and has no effect.", name)
            elif name in LACKING and value not in LACKING[name]:
                raise ValueError(f"{name}={value!r} is not supported.")
            elif name in known:
                ours[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
        if "dtype" in ours:  # torch.bfloat16, jnp.float32 and np.dtype("float16") are all fine
            ours["dtype"] = getattr(ours["dtype"], "__name__", str(ours["dtype"])).removeprefix("torch.")
        return cls(**ours)
