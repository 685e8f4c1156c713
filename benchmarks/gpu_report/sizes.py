"""How large each measurement is: on a GPU, and with `--small` on a CPU."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Sizes:
    hf_overrides: dict[str, Any]
    matrix: int  # the side of the roofline's matrices

    # The engine and transformers.
    streams: tuple[int, ...]
    prompt_tokens: int
    output_tokens: int
    prefill_tokens: int  # of a long prompt, which is also the budget of a step
    prefill_prompts: int
    max_model_len: int
    # Each takes up to 40 s to compile, so the engine gets only those that the measured steps fit exactly as in serving.
    buckets: tuple[int, ...]

    # The kernels alone.
    heads: tuple[int, int, int]  # query heads, KV heads and head size
    decodes: tuple[tuple[int, int], ...]  # sequences and their keys; the first is also timed at each block size
    block_keys: tuple[int, ...]
    block_queries: tuple[int, ...]
    experts: tuple[int, int, int]  # experts, outputs and inputs
    expert_pairs: tuple[int, ...]


FULL = Sizes(
    hf_overrides={},
    matrix=8192,
    streams=(1, 16, 256),
    prompt_tokens=128,
    output_tokens=64,
    prefill_tokens=2048,
    prefill_prompts=16,
    max_model_len=8192,
    buckets=(1, 16, 256, 2048),
    heads=(32, 8, 128),
    decodes=((16, 4096), (1, 32768), (256, 512)),
    block_keys=(32, 64, 128),
    block_queries=(8, 16, 32),
    experts=(128, 1536, 2048),  # of Qwen3-30B-A3B, where a token makes 8 pairs
    expert_pairs=(8 * 16, 8 * 2048),
)

SMALL = Sizes(
    hf_overrides={
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
    },
    matrix=256,
    streams=(1, 4),
    prompt_tokens=8,
    output_tokens=16,
    prefill_tokens=16,
    prefill_prompts=2,
    max_model_len=64,
    buckets=(16,),
    heads=(2, 1, 64),
    decodes=((1, 64),),
    block_keys=(),
    block_queries=(8,),
    experts=(2, 64, 64),
    expert_pairs=(16,),
)
