"""The flags of vLLM's published recipes go through the parser and the checks of options. No model is loaded."""

import shlex

import pytest

from intarsia.cli import parse_arguments
from intarsia.server.settings import Settings
from intarsia.server.tool_parsers.formats import TOOL_FORMATS
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.config.parser_names import REASONING_PARSERS, TOOL_CALL_PARSERS
from intarsia.serving.config.speculative import SpeculativeConfig
from intarsia.serving.reasoning.parsers import REASONING_FORMATS

WITHOUT_EFFECT = """
--all2all-backend flashinfer_nvlink_one_sided
--api-server-count 1
--attention-backend FLASHINFER
--attention-backend flashinfer
--attention-backend FLASH_ATTN
--attention-backend FLASH_ATTN_MLA
--attention-backend ROCM_AITER_UNIFIED_ATTN
--attention-backend TRITON_MLA
--attention-config '{"use_trtllm_attention":true}'
--compilation_config.cudagraph_mode=PIECEWISE
-cc.pass_config.fuse_rope_kvcache=True -cc.use_inductor_graph_partition=True
--cc.pass_config.fuse_allreduce_rms=False
-O3
--config_format mistral
--disable_chunked_mm_input
--distributed-executor-backend mp
--enable-flashinfer-autotune
--enable-mamba-cache-stochastic-rounding
--kernel-config.enable_flashinfer_autotune=False
--kv-cache-dtype bfloat16
--linear-backend marlin
--load-format fastsafetensors
--load-format instanttensor
--load-format runai_streamer
--load_format mistral
--mamba-backend triton
--mamba-cache-mode align
--mamba-cache-philox-rounds 5
--mamba-ssm-cache-dtype float16
--mamba-ssu-algorithm horizontal
--mm-encoder-tp-mode data
--mm-processor-cache-type shm
--moe-backend flashinfer_trtllm
--no-enable-chunked-prefill
--safetensors-load-strategy prefetch
--skip-mm-profiling
--tokenizer_mode mistral
"""
SERVED = {
    "-dp 8 -ep": {"data_parallel_size": 8, "enable_expert_parallel": True},
    "--language-model-only": {"language_model_only": True},
    "--default-chat-template-kwargs.enable_thinking false": {
        "default_chat_template_kwargs": {"enable_thinking": False}
    },
    "--speculative_config.method mtp -sc.num_speculative_tokens 5": {
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 5}
    },
    "--tool-call-parser glm45 --reasoning-parser deepseek_r1": {
        "tool_call_parser": "glm45",
        "reasoning_parser": "deepseek_r1",
    },
    "--attention-backend cpu --load-format dummy": {"attention_backend": "cpu", "load_format": "dummy"},
}
REFUSED = {
    """--additional-config '{"enable_cpu_binding":true}'""": "additional_config",
    "--attention-backend palas-gpu": "attention_backend 'palas-gpu'",
    "--decode-context-parallel-size 8": "decode_context_parallel_size",
    "--load-format gguf": "load_format 'gguf'",
    "-pp 2": "pipeline_parallel_size",
    "--quantization ascend": "quantization 'ascend'",
    "--quantization-config.moe.activation mxfp8": "quantization_config",
    "--reasoning-parser-plugin nano.py --reasoning-parser nano_v3": "reasoning_parser_plugin.* nemotron_v3",
    """--speculative-config '{"method":"dspark","model":"a/b"}'""": "method 'dspark'",
    "--tokenizer-mode deepseek_v32": "tokenizer_mode.* chat_template",
    "--tool-parser-plugin nemotron.py": "tool_parser_plugin",
    "--tool-server demo": "tool_server",
    """--weight-transfer-config '{"backend":"nccl"}'""": "weight_transfer_config.* adapter",
}


def checked(flags):
    """Every option's value, after the checks that `intarsia serve` makes before it looks for the model."""
    _, options = parse_arguments(["serve", "m", *shlex.split(flags)])
    replicas = options.pop("data_parallel_size", 1)
    settings = Settings.take_from(options)
    engine = EngineConfig.of_server(**options)
    if engine.speculative_config:
        SpeculativeConfig.of(engine.speculative_config)
    return vars(settings) | vars(engine) | {"data_parallel_size": replicas}


@pytest.fixture(scope="module")
def defaults():
    return checked("")


@pytest.mark.parametrize("flags", WITHOUT_EFFECT.strip().splitlines())
def test_a_flag_for_vllms_own_kernels_and_readers_changes_nothing_and_is_logged_once(flags, defaults, caplog):
    caplog.set_level("INFO", "intarsia")
    assert checked(flags) == defaults
    [line] = caplog.messages
    assert line.endswith("is accepted and has no effect.")


@pytest.mark.parametrize(("flags", "changed"), SERVED.items(), ids=SERVED)
def test_a_served_flag_sets_its_option(flags, changed, defaults):
    assert checked(flags) == defaults | changed


@pytest.mark.parametrize(("flags", "message"), REFUSED.items(), ids=REFUSED)
def test_a_lacking_feature_is_refused_by_name(flags, message):
    with pytest.raises(ValueError, match=message):
        checked(flags)


def test_language_model_only_wins_over_the_limits():
    options = EngineConfig("m", language_model_only=True, limit_mm_per_prompt={"image": 4})
    assert [options.media_limit(kind) for kind in ("image", "video", "audio")] == [0, 0, 0]


def test_the_names_in_help_are_those_of_the_parsers():
    assert (tuple(TOOL_FORMATS), tuple(REASONING_FORMATS)) == (TOOL_CALL_PARSERS, REASONING_PARSERS)
