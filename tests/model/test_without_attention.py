"""Mamba-2, in which no layer attends, and so an engine with no KV cache. test_every_feature.py has more of it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from intarsia import InputError
from intarsia.compile_cache.targets import describe_target
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.worker import sizing
from intarsia.serving.worker.startup.bootstrap import set_up
from tests.support import tiny
from tests.support.reference import TOLERANCE, Reference, greedy

IDS = np.random.default_rng(2).integers(0, 256, 100).tolist()


@pytest.fixture(scope="module")
def mamba(start):
    return start("mamba2")


def assert_matches(llm, reference):
    prompts = [[IDS[:21]], [IDS[:3], reference.random_rows(19)]]
    outputs = llm.generate([{"prompt_parts": parts} for parts in prompts], greedy(4))
    for parts, output in zip(prompts, outputs, strict=True):
        reference.assert_same(output, reference.rows(*parts), count=4)


def test_a_shared_beginning_gets_a_snapshot_once_it_has_been_seen_twice(mamba, reference_of):
    reference = reference_of("mamba2")
    hits = []
    for first in (40, 60, 80):
        ids = IDS[:26] + IDS[first : first + 20]
        [output] = mamba.generate(ids, greedy(2))
        reference.assert_same(output, reference.embed(ids), count=2)
        hits.append(output.num_cached_tokens)
    assert hits == [0, 0, 24]


def test_a_session_forks(mamba, reference_of):
    reference = reference_of("mamba2")
    with mamba.session([IDS[:7]]) as session:
        session.select([0, 0])
        session.feed([[4], [5]])
        expected = [reference.logits(reference.embed([*IDS[:7], token]))[-1] for token in (4, 5)]
        np.testing.assert_allclose(session.logits(), expected, 0, TOLERANCE)


def test_what_needs_attention_is_refused_by_name(mamba):
    with pytest.raises(InputError, match="return_attention needs a model with attention"):
        mamba.generate(IDS[:5], greedy(1, return_attention=0))
    with pytest.raises(InputError, match="kv_prefix, but its layer 0 is recurrent"):
        mamba.encode_prefix(IDS[:5])


def test_recurrent_state_takes_the_memory_that_a_kv_cache_would(tmp_path):
    transformers.Mamba2Config().save_pretrained(tmp_path)  # The defaults are Codestral Mamba's sizes.
    target = describe_target("H100-1")
    options = EngineConfig(str(tmp_path))
    setup = set_up(options, target)
    memory = sizing.plan_memory(setup.model, setup.limits)
    assert memory.kv_cache == 0
    assert 0.98 < memory.total / (target.memory_bytes * options.gpu_memory_utilization) <= 1
    assert setup.limits.max_model_len == 2**18
    longer = replace(options, hf_overrides={"max_position_embeddings": 2**20})
    assert set_up(longer, target).limits.max_model_len == 2**20


@pytest.mark.parametrize("shards", tiny.quick_and_slow([2], [1]))
def test_one_group(start, tmp_path, shards):
    config = transformers.Mamba2Config(**tiny.CONFIGS["mamba2"]().to_dict() | {"n_groups": 1})
    config.tie_word_embeddings = True
    config.use_conv_bias = False
    config.time_step_limit = (0.0, float("inf"))
    torch.manual_seed(0)
    tiny.randomised(transformers.Mamba2ForCausalLM(config)).save_pretrained(tmp_path)
    assert_matches(start(tiny.save_tokenizer(tmp_path), tensor_parallel_size=shards), Reference(tmp_path))


@pytest.mark.slow
def test_two_groups_on_four_shards(start, reference_of):
    assert_matches(start("mamba2", tensor_parallel_size=4), reference_of("mamba2"))
