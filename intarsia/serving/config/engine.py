"""Declares the engine's options, which are both `LLM`'s keyword arguments and the command line's flags."""

import copy
import difflib
import logging
import os
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from typing import Any

from intarsia.serving.config.option_fields import check_options, is_integer_from, option
from intarsia.serving.config.parser_names import REASONING_PARSERS
from intarsia.serving.config.vllm_options import IGNORED, LACKING, check_lacking, is_ignored_value

logger = logging.getLogger(__name__)

_DEFAULT_MEDIA_LIMIT = 999
# These are copied, since their owner may go on to change them for its next engine.
_READ_WHILE_SERVING = ("hf_overrides", "limit_mm_per_prompt", "mm_processor_kwargs", "media_io_kwargs")


@dataclass(frozen=True)
class EngineConfig:
    """Holds the engine's options, and checks them. Each field's text is its entry in --help."""

    model: str = field(metadata={"help": "A folder, or a name on the Hugging Face hub."})
    tokenizer: str | None = option(None, "Where the tokenizer is, if not with the model.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: prompts are ids or rows, and outputs are ids.")
    revision: str | None = option(None, "A branch, tag or commit on the hub.")
    download_dir: str | None = option(None, "Where hub files are kept, in place of the hub's cache.")
    hf_token: str | bool | None = option(None, "A token for the hub.")
    hf_overrides: dict[str, Any] | None = option(None, "Fields that replace those of the model's config.json.")
    load_format: str = option("auto", "dummy makes up the weights.", ("auto", "safetensors", "dummy"))
    runner: str = option(
        "auto", "pooling lets a model without a head load, and score by cosine.", ("auto", "generate", "pooling")
    )
    convert: str = option(
        "auto",
        "classify reads a score head that the architecture lacks; embed scores by cosine.",
        ("auto", "none", "embed", "classify"),
    )
    pooler_config: dict[str, Any] | None = option(None, 'For embeddings and scores, as in {"pooling_type": "MEAN"}.')
    dtype: str = option(
        "auto",
        "auto is 16-bit and fastest; mixed computes in float32 on a CPU; float32 is exact throughout.",
        ("auto", "mixed", "bfloat16", "float16", "half", "float32", "float"),
    )
    quantization: str | None = option(
        None,
        "int8 rounds the 16-bit weights as they load. A quantized checkpoint needs no option.",
        (
            "int8",
            "fp8",
            "modelopt",
            "modelopt_fp4",
            "mxfp4",
            "compressed-tensors",
            "awq",
            "awq_marlin",
            "gptq",
            "gptq_marlin",
        ),
    )
    kv_cache_dtype: str = option("auto", "fp8 halves the KV cache.", ("auto", "fp8", "fp8_e4m3"))
    speculative_config: dict[str, Any] | None = option(None, 'As in {"model": DRAFTER, "num_speculative_tokens": 4}.')
    tensor_parallel_size: int = option(1, "How many devices share the model.", least=1)
    enable_expert_parallel: bool | None = option(
        None, "Give each device whole experts, not a slice of every one. Default: where slices would divide badly."
    )
    nnodes: int = option(1, "How many hosts those devices are on. A TPU slice needs none of these four.", least=1)
    node_rank: int = option(0, "Which host this is. Host 0 serves.", least=0)
    master_addr: str = option("127.0.0.1", "Where the others reach host 0.")
    master_port: int = option(29501, "A free port there.", least=1)
    attention_backend: str = option(
        "auto",
        "auto is the device's own; Pallas is interpreted on a CPU.",
        ("auto", "cpu", "pallas-gpu", "pallas-triton", "pallas-mosaic", "pallas-tpu", "xla"),
    )
    attention_block_queries: int | None = option(None, "Tokens per tile of the attention kernel.", least=1)
    attention_block_keys: int | None = option(None, "Keys per round of the attention kernel.", least=1)
    seed: int | None = option(0, "Seeds the requests that bring no seed. A server defaults to a random one.", least=0)
    max_model_len: int | None = option(None, "Positions per request. Default: the model's, if it fits.", least=2)
    max_num_seqs: int | None = option(None, "Requests per step. Default: 64 on CPU, else 256.", least=1)
    max_num_batched_tokens: int | None = option(None, "Positions per step. Default: 512 on CPU, else 2048.", least=1)
    block_size: int | None = option(None, "Positions per KV-cache page. Default: 64 on TPU, else 16.", least=1)
    num_gpu_blocks_override: int | None = option(None, "The number of KV-cache pages, on any device.", least=1)
    kv_cache_memory_bytes: int | None = option(None, "The size of the KV cache on each device.", least=1)
    state_cache_bytes: int | None = option(None, "Memory on each device for snapshots of recurrent state.", least=1)
    gpu_memory_utilization: float = option(0.92, "The share of an accelerator's memory to use.")
    enable_prefix_caching: bool = option(True, "Share KV pages between prompts that begin alike.")
    enable_prompt_embeds: bool = option(True, "Accept rows in prompts.")
    enable_mm_embeds: bool = option(True, "Accept embeddings in place of images, videos and audio.")
    limit_mm_per_prompt: dict[str, Any] | None = option(
        None, 'As in {"image": 4, "video": 1, "audio": 1}. At 0, no tower is loaded.'
    )
    language_model_only: bool = option(False, "Set each of those limits to 0.")
    mm_processor_kwargs: dict[str, Any] | None = option(None, "Options for the model's image and video processors.")
    media_io_kwargs: dict[str, Any] | None = option(None, 'As in {"video": {"num_frames": 32, "fps": 2}}.')
    video_pruning_rate: float | None = option(None, "The share of a video's rows to drop, the least changed first.")
    max_video_seconds: int = option(7200, "The longest video file that is read.", least=1)
    max_audio_seconds: int = option(600, "The longest clip that is decoded.", least=1)
    max_num_encoder_patches: int | None = option(None, "Encoded per step. Default: 1024 on CPU, else 16384.", least=1)
    encoder_cache_bytes: int | None = option(None, "For encoded rows. Default: room for 16384 rows.", least=1)
    allowed_local_media_path: str | None = option(None, "The folder that file URLs may read from.")
    allowed_media_domains: list[str] | None = option(None, "The hosts of media URLs. Default: any public one.")
    chat_template: str | None = option(None, "A Jinja template or its file, in place of the model's.")
    soft_prompts: dict[str, Any] | None = option(None, "NAME=PATH of PEFT prompt or prefix tuning, or tensor files.")
    encoders: list[Any] | None = option(None, "Your own, each as FILE.py:NAME or MODULE:NAME.")
    hooks: list[Any] | None = option(
        None, "Functions that requests may switch on, each as FILE.py:NAME or MODULE:NAME."
    )
    enable_lora: bool = option(False, "Accept LoRA adapters.")
    lora_modules: dict[str, Any] | None = option(None, "NAME=PATH of adapters that requests may name.")
    max_loras: int = option(4, "Different adapters in one step.", least=1)
    max_lora_rank: int = option(16, "The highest rank of an adapter.", least=1)
    max_lora_expert_rank: int | None = option(
        None, "The highest rank of an adapter on experts. Default: what lora_modules need, or else 0.", least=0
    )
    max_lora_weight_bytes: int | None = option(
        None,
        "For each adapter's own embedding, head and tower. Default: no limit on CPU, else for lora_modules.",
        least=0,
    )
    reasoning_parser: str | None = option(None, "For a model that thinks before it answers.", REASONING_PARSERS)
    scheduling_policy: str = option(
        "fcfs",
        "priority lets each request set a priority, which orders it among the requests of its own API key.",
        ("fcfs", "priority"),
    )
    async_scheduling: bool = option(True, "Launch each step before reading the one before it.")
    max_logprobs: int = option(20, "The most logprobs per position; -1 for the whole vocabulary.", least=-1)
    logprobs_mode: str = option(
        "raw_logprobs",
        "processed_logprobs are those that tokens are drawn from, after penalties, temperature, top-k and top-p.",
        ("raw_logprobs", "processed_logprobs"),
    )
    max_steering_rows: int = option(4096, "Different rows that running requests may steer with.", least=1)
    max_steering_turns: int | None = option(
        None, "Steering entries that may follow each other at one layer. Default: 2 on a GPU, else 8.", least=1
    )
    max_hidden_states_layers: int | None = option(
        None, "Layers whose inputs one step can return. Default: all on CPU, else as many as 256 MiB hold.", least=1
    )
    uuid_cache_bytes: int = option(2**30, "For rows and encoder data that later requests name by uuid.", least=1)
    generation_config: str = option("auto", "Sampling defaults: auto (the model's), vllm (neutral) or a folder.")
    override_generation_config: dict[str, Any] | None = option(None, "Sampling defaults to lay on top.")
    use_tqdm_on_load: bool = option(True, "Show progress while loading and compiling, on a terminal or in a notebook.")
    unroll_layers: bool | None = option(None, "Compile each layer apart, not in a loop. Default: only on a GPU.")

    def __post_init__(self) -> None:
        from intarsia.serving.config.pooler import read_pooler_config  # This imports NumPy, which --help does without.

        if not isinstance(self.model, str):
            raise ValueError(
                f"model must be a folder or a name on the hub, got {type(self.model).__name__}. "
                "To serve a model that is in memory, write it and its tokenizer to a folder with save_pretrained."
            )
        check_options(self)
        self._check_media_limits()
        self._check_hosts()
        read_pooler_config(self.pooler_config)
        if self.lora_modules and not self.enable_lora:
            raise ValueError("lora_modules needs enable_lora.")
        if not 0 <= (self.video_pruning_rate or 0) < 1:
            raise ValueError(f"video_pruning_rate must be in [0, 1), got {self.video_pruning_rate}.")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ValueError(f"gpu_memory_utilization must be in (0, 1], got {self.gpu_memory_utilization}.")

    def _check_media_limits(self) -> None:
        for limit in map(self.media_limit, ("image", "video", "audio")):
            if not is_integer_from(0, limit):
                raise ValueError(f"limit_mm_per_prompt must give a count from 0 up, got {limit!r}.")
        unknown = set(self.limit_mm_per_prompt or ()) - {"image", "video", "audio"}
        if unknown:
            raise ValueError(
                f"limit_mm_per_prompt has the unknown keys {sorted(unknown)}; expected 'image', 'video' or 'audio'."
            )

    def _check_hosts(self) -> None:
        if self.node_rank >= self.nnodes:
            raise ValueError(f"node_rank must be below nnodes ({self.nnodes}), got {self.node_rank}.")
        if self.tensor_parallel_size % self.nnodes:
            raise ValueError(f"tensor_parallel_size counts the devices of all hosts: give a multiple of {self.nnodes}.")
        if self.master_port >= 2**16:
            raise ValueError(f"master_port must be below 65536, got {self.master_port}.")

    def media_limit(self, kind: str) -> int:
        """Returns how many images, videos or clips a prompt may have.

        As in vLLM, both {"image": 4} and {"image": {"count": 4}} set the limit. Videos need the tower of the
        images, so a limit of 0 on those is also their default.
        """
        if self.language_model_only:
            return 0
        limits = self.limit_mm_per_prompt or {}
        if kind == "video" and kind not in limits and not self.media_limit("image"):
            return 0
        limit = limits.get(kind, _DEFAULT_MEDIA_LIMIT)
        if isinstance(limit, dict):
            return limit.get("count", _DEFAULT_MEDIA_LIMIT)
        return limit

    @classmethod
    def from_arguments(cls, **arguments: Any) -> "EngineConfig":
        """Makes the options from the keyword arguments that vLLM takes. A value of None means the default."""
        known = [declared.name for declared in fields(cls)]
        values: dict[str, Any] = {"model": None}  # A missing model then gets our message, and not a TypeError.
        for name, value in arguments.items():
            if name not in (*known, *IGNORED, *LACKING):
                raise _unknown_option(name, known)
            if _means_default(name, value):
                continue
            if name in IGNORED:
                logger.info("%s is accepted and has no effect.", name)
            elif is_ignored_value(name, value):
                logger.info("%s=%s is accepted and has no effect.", name, value)
            elif name in LACKING:
                check_lacking(name, value)
            elif isinstance(value, os.PathLike):
                values[name] = os.fspath(value)
            elif name == "pooler_config" and is_dataclass(type(value)):
                values[name] = asdict(value)
            elif name in _READ_WHILE_SERVING:
                values[name] = copy.deepcopy(value)
            else:
                values[name] = value
        if "dtype" in values:
            values["dtype"] = _dtype_name(values["dtype"])
        return cls(**values)

    @classmethod
    def of_server(cls, **arguments: Any) -> "EngineConfig":
        """Makes the options as `from_arguments` does, for an engine that may have replicas and be restarted.

        The seed defaults to None, so that each copy draws its own. With a shared seed they would all sample alike.
        """
        return replace(cls.from_arguments(**arguments), seed=arguments.get("seed"))

    @classmethod
    def of_workers(cls, **arguments: Any) -> "EngineConfig":
        """Makes the options as `of_server` does, for the engines of a Ray job."""
        options = cls.of_server(**arguments)
        if options.nnodes > 1:
            raise ValueError("nnodes is not supported here: each worker's engine is on one host.")
        return options


# These are the names that transformers' `from_pretrained` has for some of our options.
_OTHER_NAMES = {"torch_dtype": "dtype", "cache_dir": "download_dir", "token": "hf_token"}


def _unknown_option(name: str, known: list[str]) -> ValueError:
    message = f"{name} is not an option of Intarsia."
    close_matches = [_OTHER_NAMES[name]] if name in _OTHER_NAMES else difflib.get_close_matches(name, known, n=1)
    if close_matches:
        message += f" Is {close_matches[0]} meant?"
    return ValueError(message)


def _means_default(name: str, value: Any) -> bool:
    if value is None:
        return True
    return name == "max_model_len" and value in (-1, "auto")


def _dtype_name(dtype: Any) -> str:
    """Returns the name of a type given as a string, or as torch.bfloat16, jnp.float32 or np.dtype("float16")."""
    name = getattr(dtype, "__name__", str(dtype))
    return name.removeprefix("torch.")
