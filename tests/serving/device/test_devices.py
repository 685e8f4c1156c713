"""The whole engine on the Pallas back ends, interpreted, and on several virtual devices."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from intarsia.compile_cache import events
from intarsia.model import loader
from intarsia.model.hf_config import read_config
from intarsia.model.weights import sources
from intarsia.ops.check import Heads, causal_batch
from intarsia.ops.pallas.gpu import GpuBackend
from intarsia.serving.config import EngineConfig
from intarsia.serving.device import startup
from intarsia.serving.device.sizing import choose_model
from tests.support.backends import cpu_mesh, make_backend
from tests.support.reference import TOLERANCE, first_logprobs, greedy


@pytest.mark.parametrize(
    ("family", "backend", "shards"),
    [
        ("gemma2", "pallas-tpu", 1),
        ("gemma2", "pallas-gpu", 1),
        pytest.param("qwen3", "pallas-tpu", 2, marks=pytest.mark.slow),
        pytest.param("mistral", "pallas-gpu", 4, marks=pytest.mark.slow),
        ("gemma3", "xla", 2),
        ("llama-biased", "cpu", 4),  # more shards than KV heads, and a vocabulary that does not divide
    ],
)
def test_the_same_output_with_no_compile(start, reference_of, family, backend, shards):
    cramped = {"block_size": 16, "num_gpu_blocks_override": 7}
    llm, reference = (
        start(family, attention_backend=backend, tensor_parallel_size=shards, **cramped),
        reference_of(family),
    )
    rows, before = reference.random_rows(21), events.compilations()
    changed = np.concatenate([rows[:-1], -rows[-1:]])
    prompts = [[[3, 298, 150], rows, [75, 224]], [[3, 298, 150], changed, [75, 224]], [[9]], [list(range(40, 70))]]
    outputs = llm.generate([{"prompt_parts": parts} for parts in prompts], greedy(20))
    assert events.compilations() == before
    assert llm._service.statistics()["preemptions"] > 0 and outputs[1].num_cached_tokens == 16
    for parts, output in zip(prompts, outputs, strict=True):
        reference.assert_same(output, reference.rows(*parts), count=20)
    assert np.abs(first_logprobs(outputs[0]) - first_logprobs(outputs[1])).max() > 2 * TOLERANCE


def test_a_shard_reads_and_holds_only_its_share(folder_of):
    config, blocks = read_config(folder_of("llama"), {})[1].sharded(4), {}

    def read(name, shape, index):
        blocks.setdefault(name, []).append(block := loader.read_dummy(name, shape, index))
        return block

    weights = loader.load_weights(
        sources(config), read, make_backend("xla"), np.dtype("float32"), cpu_mesh(4), progress=False
    )
    shapes = {name.removeprefix("model.layers.0."): [block.shape for block in read] for name, read in blocks.items()}
    assert shapes["lm_head.weight"] == [(75, 48)] * 4
    assert shapes["self_attn.k_proj.weight"] == [(12, 48)] * 4
    assert shapes["mlp.down_proj.weight"] == [(48, 20)] * 4
    assert [shard.data.shape for shard in weights.layers.down.bits.addressable_shards] == [(3, 48, 20)] * 4


@pytest.mark.parametrize(
    ("size", "overrides", "message"),
    [
        (3, {}, "cannot split 4 heads, 2 KV heads and an MLP of 80; these sizes can: 1, 2, 4"),
        (8, {"num_attention_heads": 8}, "only 4 cpu devices; these sizes work: 1, 2, 4"),
    ],
)
def test_a_size_that_cannot_work_is_refused_with_those_that_can(start, size, overrides, message):
    with pytest.raises(ValueError, match=message):
        start(tensor_parallel_size=size, hf_overrides=overrides)


class OffByOne(GpuBackend):
    def attend(self, call, cache):
        return super().attend(replace(call, window=call.window + 1), cache)


class Uncompilable(GpuBackend):
    def attend(self, call, cache):
        raise NotImplementedError("no such instruction")


@pytest.mark.parametrize(
    ("kind", "complaint"), [(GpuBackend, None), (OffByOne, "differs from the"), (Uncompilable, "no such instruction")]
)
def test_a_kernel_that_fails_its_check_gives_way_to_xla(folder_of, monkeypatch, caplog, kind, complaint):
    def choose(options, *arguments):
        model = choose_model(options, *arguments)
        return model if options.attention_backend == "xla" else replace(model, backend=kind(16, np.dtype("f4"), True))

    monkeypatch.setattr(startup.sizing, "choose_model", choose)
    config = read_config(folder_of("gemma2"), {})[1]
    model = startup.checked_model(EngineConfig("model"), config, None, cpu_mesh())
    assert model.backend.name == ("xla" if complaint else "pallas-gpu")
    assert [complaint in record.message for record in caplog.records if record.levelname == "ERROR"] == [True] * bool(
        complaint
    )


def test_the_xla_back_ends_memory_does_not_follow_the_context():
    backend, heads = make_backend("xla", dtype="bfloat16"), Heads(32, 8, 128, np.dtype("float32"))

    def attend(table, lengths, cache):
        return backend.attend(heads.random_call(causal_batch(table, lengths, lengths // 9, 2048), 0, 2**30), cache)

    def temporaries(context):
        table, lengths = (jax.ShapeDtypeStruct(shape, np.int32) for shape in ((8, context // 16), (8,)))
        lowered = jax.jit(attend, donate_argnums=2).lower(table, lengths, backend.cache_spec(1, 9000, 8, 128))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(131072) < 1.01 * temporaries(4096) < 2048 * 4096 * 32 * 4 / 4
