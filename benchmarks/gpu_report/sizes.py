"""How large each measurement is: on an accelerator, and with `--small` on a CPU."""

from dataclasses import dataclass, replace
from typing import Any

# The tests in tests/device take the next three from here, so that the plan counts what they really hold.
# Past 4 GiB, an offset in 16-bit elements no longer fits a signed 32-bit integer. One in bytes fails from 2 GiB.
LARGE_CACHE_MIB = 5120
LARGE_BYTE_ARRAY_MIB = 3072
# These keep the heads, the recurrent state and the experts' size of a shape in configs/shapes, and little else.
WIDE_MODELS: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": {"num_hidden_layers": 2, "vocab_size": 300, "intermediate_size": 2048},
    "qwen3.5-35b-a3b": {"num_hidden_layers": 2, "vocab_size": 300, "full_attention_interval": 2, "num_experts": 16},
}


@dataclass(frozen=True)
class Sizes:
    hf_overrides: dict[str, Any]
    engine_options: dict[str, Any]
    matrix: int  # the side of the roofline's matrices

    # The engine and transformers.
    few_streams: tuple[int, ...]
    many_streams: tuple[int, ...]  # the first of these that fits the device is timed too
    prompt_tokens: int
    output_tokens: int
    prefill_tokens: int  # of a long prompt, which is also the budget of a step
    prefill_prompts: int
    max_model_len: int
    page_size: int

    # The kernels alone.
    heads: tuple[int, int, int]  # query heads, KV heads and head size
    decodes: tuple[tuple[int, int], ...]  # sequences and their keys; the first is also timed at each block size
    drafts: tuple[int, int]  # the tokens of one sequence that has drafts, and its keys
    block_keys: tuple[int, ...]
    block_queries: tuple[int, ...]
    experts: tuple[int, int, int]  # experts, outputs and inputs
    expert_pairs: tuple[int, ...]
    quantized: tuple[int, int]  # the outputs and inputs of a dense layer
    quantized_tokens: tuple[int, ...]
    recurrent_heads: tuple[int, int, int]  # key heads, value heads and head size
    recurrent_decodes: int


def sizes_for(platform: str, is_small: bool) -> Sizes:
    if platform == "tpu":
        return _SMALL_TPU if is_small else _TPU
    return _SMALL_GPU if is_small else _GPU


_GPU = Sizes(
    hf_overrides={},
    engine_options={},
    matrix=8192,
    few_streams=(1, 16),
    many_streams=(256, 128, 64, 32),
    prompt_tokens=128,
    output_tokens=64,
    prefill_tokens=2048,
    prefill_prompts=16,
    max_model_len=8192,
    page_size=16,
    heads=(32, 8, 128),
    decodes=((16, 4096), (1, 32768), (256, 512)),
    drafts=(5, 32768),
    block_keys=(32, 64, 128),
    block_queries=(8, 16, 32),
    experts=(128, 1536, 2048),  # of Qwen3-30B-A3B, where a token makes 8 pairs
    expert_pairs=(8 * 16, 8 * 2048),
    quantized=(14336, 4096),
    quantized_tokens=(256, 384, 2048),
    recurrent_heads=(16, 32, 128),  # of Qwen3.5-35B-A3B
    recurrent_decodes=64,
)
_TPU = replace(_GPU, page_size=64, block_keys=(256, 1024, 2048), block_queries=(32, 128, 256))

_SMALL_GPU = Sizes(
    hf_overrides={
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
    },
    # The cache is small too, since an interpreted kernel copies it, and so would outgrow the reserve.
    engine_options={
        "max_model_len": 64,
        "max_num_batched_tokens": 16,
        "max_num_seqs": 4,
        "num_gpu_blocks_override": 64,
    },
    matrix=256,
    few_streams=(1,),
    many_streams=(4,),
    prompt_tokens=8,
    output_tokens=16,
    prefill_tokens=16,
    prefill_prompts=2,
    max_model_len=64,
    page_size=16,
    heads=(2, 1, 64),
    decodes=((1, 64),),
    drafts=(3, 64),
    block_keys=(),
    block_queries=(8,),
    experts=(2, 64, 64),
    expert_pairs=(16,),
    quantized=(128, 128),
    quantized_tokens=(16,),
    recurrent_heads=(1, 2, 16),
    recurrent_decodes=2,
)
_SMALL_TPU = replace(
    _SMALL_GPU, engine_options=_SMALL_GPU.engine_options | {"attention_backend": "pallas-tpu"}, block_queries=(16,)
)
ROUND_DRAFTS = 3  # A timed round of speculation drafts this many tokens, as vLLM's recipes do with EAGLE-3.
# With `--small`, these are laid over the sizes of the model with experts too.
SMALL_EXPERTS = {
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
