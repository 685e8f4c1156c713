"""The engine's options. They are both `LLM`'s keyword arguments and the command line's flags."""

import difflib
import logging
import os
from dataclasses import Field, dataclass, field, fields, replace
from numbers import Real
from types import UnionType
from typing import Any, get_args, get_origin

import numpy as np

from intarsia.serving.vllm_options import IGNORED, LACKING, check_lacking

logger = logging.getLogger(__name__)

_TYPE_NAMES = {bool: "True or False", int: "an integer", float: "a number", str: "a string", dict: "a dict"}


def option(default: Any, about: str, choices: tuple[str, ...] | None = None, least: int | None = None) -> Any:
    return field(default=default, metadata={"help": about, "choices": choices, "least": least})


def check_options(options: Any) -> None:
    for one in fields(options):
        name, choices, least = one.name, one.metadata.get("choices"), one.metadata.get("least")
        if (value := getattr(options, name)) is None:
            continue
        if choices and value not in choices:
            raise ValueError(f"{name} {value!r} is not supported; choose from {', '.join(choices)}.")
        if least is not None and not (_is_of_type(value, int) and value >= least):
            raise ValueError(f"{name} must be an integer from {least} up, got {value!r}.")
        _check_type(one, value)


def _check_type(one: Field[Any], value: Any) -> None:
    """Nothing is converted: the string "false" would be a switch that is on, and True a count of 1."""
    kinds = (
        [kind for kind in get_args(one.type) if kind is not type(None)]
        if isinstance(one.type, UnionType)
        else [one.type]
    )
    if not any(_is_of_type(value, kind) for kind in kinds):
        expected = "a list of strings" if kinds[0] == list[str] else _TYPE_NAMES.get(_origin(kinds[0]), "a list")
        raise ValueError(f"{one.name} must be {expected}, got {type(value).__name__}.")


def _is_of_type(value: Any, kind: Any) -> bool:
    if kind is bool:
        return isinstance(value, int | np.bool_) and value in (0, 1)
    if kind in (int, float):
        return isinstance(value, int if kind is int else Real) and not isinstance(value, bool)
    if kind == list[str]:
        return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
    if _origin(kind) is list:
        return isinstance(value, list | tuple)
    return isinstance(value, _origin(kind))


def _origin(kind: Any) -> Any:
    return get_origin(kind) or kind


@dataclass(frozen=True)
class EngineConfig:
    model: str = field(metadata={"help": "A folder, or a name on the Hugging Face hub."})
    tokenizer: str | None = option(None, "Where the tokenizer is, if not with the model.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: prompts are ids or rows, and outputs are ids.")
    revision: str | None = option(None, "A branch, tag or commit on the hub.")
    download_dir: str | None = option(None, "Where hub files are kept, in place of the hub's cache.")
    hf_token: str | bool | None = option(None, "A token for the hub.")
    hf_overrides: dict[str, Any] | None = option(None, "Fields that replace those of the model's config.json.")
    load_format: str = option("auto", "dummy makes up the weights.", ("auto", "safetensors", "dummy"))
    dtype: str = option(
        "auto",
        "auto keeps weights and KV cache in 16 bits; float32 is exact throughout.",
        ("auto", "bfloat16", "float16", "half", "float32", "float"),
    )
    quantization: str | None = option(None, "int8 rounds the weights as they load.", ("int8",))
    speculative_config: dict[str, Any] | None = option(None, 'As in {"method": "ngram", "num_speculative_tokens": 4}.')
    tensor_parallel_size: int = option(1, "How many devices share the model.", least=1)
    nnodes: int = option(1, "How many hosts those devices are on. A TPU slice needs none of these four.", least=1)
    node_rank: int = option(0, "Which host this is. Host 0 serves.", least=0)
    master_addr: str = option("127.0.0.1", "Where the others reach host 0.")
    master_port: int = option(29501, "A free port there.", least=1)
    attention_backend: str = option(
        "auto",
        "auto is the device's own; Pallas is interpreted on a CPU.",
        ("auto", "cpu", "pallas-gpu", "pallas-tpu", "xla"),
    )
    attention_block_queries: int | None = option(None, "Tokens per tile of the attention kernel.", least=1)
    attention_block_keys: int | None = option(None, "Keys per round of the attention kernel.", least=1)
    seed: int | None = option(0, "Seeds the requests that bring no seed.", least=0)
    max_model_len: int | None = option(None, "Positions per request. Default: the model's, if it fits.", least=2)
    max_num_seqs: int | None = option(None, "Requests per step. Default: 64 on CPU, else 256.", least=1)
    max_num_batched_tokens: int | None = option(None, "Positions per step. Default: 512 on CPU, else 2048.", least=1)
    block_size: int | None = option(None, "Positions per KV-cache page. Default: 64 on TPU, else 16.", least=1)
    num_gpu_blocks_override: int | None = option(None, "The number of KV-cache pages, on any device.", least=1)
    kv_cache_memory_bytes: int | None = option(None, "The size of the KV cache on each device.", least=1)
    gpu_memory_utilization: float = option(0.92, "The share of an accelerator's memory to use.")
    enable_prefix_caching: bool = option(True, "Share KV pages between prompts that begin alike.")
    enable_prompt_embeds: bool = option(True, "Accept rows in prompts.")
    enable_mm_embeds: bool = option(True, "Accept embeddings in place of images.")
    limit_mm_per_prompt: dict[str, Any] | None = option(None, 'As in {"image": 4}. At 0, no tower is loaded.')
    mm_processor_kwargs: dict[str, Any] | None = option(None, "Options for the model's image processor.")
    max_num_encoder_patches: int | None = option(None, "Encoded per step. Default: 1024 on CPU, else 16384.", least=1)
    encoder_cache_bytes: int | None = option(None, "For encoded images. Default: room for 16384 rows.", least=1)
    allowed_local_media_path: str | None = option(None, "The folder that file URLs may read from.")
    allowed_media_domains: list[str] | None = option(None, "The hosts of image URLs. Default: any public one.")
    chat_template: str | None = option(None, "A Jinja template or its file, in place of the model's.")
    soft_prompts: dict[str, Any] | None = option(None, "NAME=PATH of PEFT prompt-tuning folders or tensor files.")
    encoders: list[Any] | None = option(None, "Your own, each as FILE.py:NAME or MODULE:NAME.")
    enable_lora: bool = option(False, "Accept LoRA adapters.")
    lora_modules: dict[str, Any] | None = option(None, "NAME=PATH of adapters that requests may name.")
    max_loras: int = option(4, "Different adapters in one step.", least=1)
    max_lora_rank: int = option(16, "The highest rank of an adapter.", least=1)
    reasoning_parser: str | None = option(None, "For a model that thinks before it answers.", ("qwen3",))
    async_scheduling: bool = option(True, "Launch each step before reading the one before it.")
    max_logprobs: int = option(20, "The most logprobs per position; -1 for the whole vocabulary.", least=-1)
    generation_config: str = option("auto", "Sampling defaults: auto (the model's), vllm (neutral) or a folder.")
    override_generation_config: dict[str, Any] | None = option(None, "Sampling defaults to lay on top.")
    use_tqdm_on_load: bool = option(True, "Show progress while loading and compiling.")

    def __post_init__(self) -> None:
        if not isinstance(self.model, str):
            raise ValueError(
                f"model must be a folder or a name on the hub, got {type(self.model).__name__}. "
                "To serve a model that is in memory, write it and its tokenizer to a folder with save_pretrained."
            )
        check_options(self)
        if not (_is_of_type(self.image_limit, int) and self.image_limit >= 0):
            raise ValueError(f"limit_mm_per_prompt must give a count from 0 up, got {self.image_limit!r}.")
        if unknown := set(self.limit_mm_per_prompt or ()) - {"image", "video", "audio"}:
            raise ValueError(f"limit_mm_per_prompt has the unknown keys {sorted(unknown)}; expected 'image'.")
        if self.node_rank >= self.nnodes:
            raise ValueError(f"node_rank must be below nnodes ({self.nnodes}), got {self.node_rank}.")
        if self.tensor_parallel_size % self.nnodes:
            raise ValueError(f"tensor_parallel_size counts the devices of all hosts: give a multiple of {self.nnodes}.")
        if self.master_port >= 2**16:
            raise ValueError(f"master_port must be below 65536, got {self.master_port}.")
        if self.lora_modules and not self.enable_lora:
            raise ValueError("lora_modules needs enable_lora.")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ValueError(f"gpu_memory_utilization must be in (0, 1], got {self.gpu_memory_utilization}.")

    @property
    def image_limit(self) -> int:
        limit = (self.limit_mm_per_prompt or {}).get("image", {})
        return limit.get("count", 999) if isinstance(limit, dict) else limit

    @classmethod
    def from_arguments(cls, **arguments: Any) -> "EngineConfig":
        """Takes what vLLM takes. None means the default."""
        known = [one.name for one in fields(cls)]
        ours: dict[str, Any] = {"model": None}
        for name, value in arguments.items():
            if name not in (*known, *IGNORED, *LACKING):
                guess = difflib.get_close_matches(name, known, 1)
                raise ValueError(f"{name} is not an option of Intarsia." + "".join(f" Is {g} meant?" for g in guess))
            if value is None or (name == "max_model_len" and value in (-1, "auto")):
                continue
            if name in IGNORED:
                logger.info("%s is accepted and has no effect.", name)
            elif name in LACKING:
                check_lacking(name, value)
            else:
                ours[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
        if "dtype" in ours:  # torch.bfloat16, jnp.float32 and np.dtype("float16") are all fine
            ours["dtype"] = getattr(ours["dtype"], "__name__", str(ours["dtype"])).removeprefix("torch.")
        return cls(**ours)

    @classmethod
    def of_workers(cls, **arguments: Any) -> "EngineConfig":
        """For copies of an engine. With no seed given each draws its own, or else all would sample alike."""
        options = replace(cls.from_arguments(**arguments), seed=arguments.get("seed"))
        if options.nnodes > 1:
            raise ValueError("nnodes is not supported here: each worker's engine is on one host.")
        return options
