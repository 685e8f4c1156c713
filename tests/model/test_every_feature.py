"""The engine's features on models with blocks or state that Llama lacks, against transformers."""

import functools
import re
from dataclasses import replace

import jax
import numpy as np
import peft
import pytest
from safetensors.numpy import load_file, save_file

from intarsia import LoRARequest
from intarsia.cli import main
from intarsia.compile_cache import events
from tests.support.adapted import on_fused_experts, save_adapter
from tests.support.reference import TOLERANCE, assert_greedy, first_logprobs, greedy
from tests.support.speculation import ngram_drafts
from tests.support.tiny import quick_and_slow

IDS = np.random.default_rng(1).integers(0, 256, 60).tolist()
RECURRENT = quick_and_slow(["qwen3.5-moe"], ["qwen3-next", "nemotron-h", "lfm2", "mamba2"])
FAMILIES = [*RECURRENT, *quick_and_slow([], ["gemma4-shared", "gemma4-moe", "gpt-oss", "glm4-moe", "granite"])]
FAMILIES += quick_and_slow([], ["deepseek_v3"])
NGRAM = ngram_drafts(3)


@pytest.fixture(scope="module")
def llm_of(start):
    """With too few pages for a batch of long requests."""

    @functools.cache
    def llm_of(family):
        cramped = {"max_model_len": 72, "num_gpu_blocks_override": 20}
        return start(family, enable_lora=True, max_lora_rank=2, speculative_config=NGRAM, **cramped)

    return llm_of


def fill_states_with_nan(llm):
    llm.reset_prefix_cache()
    device = llm._service.engine.core.device
    poisoned = jax.tree.map(
        lambda pool: jax.device_put(np.full(pool.shape, np.nan, np.float32), pool.sharding),
        device.resident.backbone.recurrent,
    )
    assert poisoned
    device.resident.backbone = replace(device.resident.backbone, recurrent=poisoned)


@pytest.mark.parametrize("family", FAMILIES)
def test_chunks_preemption_hidden_states_and_latent_steps_in_one_batch(llm_of, reference_of, family):
    llm, reference = llm_of(family), reference_of(family)
    cases = []
    for index, (latent_steps, layer) in enumerate([(0, None), (2, -1), (0, 1), (1, None), (0, None), (0, -1)]):
        parts = [IDS[: 3 + index], reference.random_rows(20 + index, 10 + index), IDS[-2:]]
        mode = None if layer is None else "all"
        cases.append(
            (parts, greedy(34, latent_steps=latent_steps, return_hidden_states=mode, hidden_states_layer=layer))
        )
    compilations, preemptions = events.compilations(), llm._service.statistics()["preemptions"]
    outputs = llm.generate([{"prompt_parts": parts} for parts, _ in cases], [params for _, params in cases])
    assert events.compilations() == compilations
    # Without a KV cache, a request does not grow.
    assert (llm._service.statistics()["preemptions"] > preemptions) == (family != "mamba2")
    for (parts, params), output in zip(cases, outputs, strict=True):
        rows = reference.with_latent_steps(reference.rows(*parts), params.latent_steps)
        reference.assert_same(output, rows, count=34)
        if params.return_hidden_states:
            [choice] = output.outputs
            expected = reference.states(reference.rows(rows, choice.token_ids[:-1]), params.hidden_states_layer)
            np.testing.assert_allclose(choice.hidden_states, expected, 0, TOLERANCE, strict=True)


def on_every_projection(model, **options):
    # peft refuses Mamba's out_proj.
    modules = r".*layers\.\d+\.(?!.*(router|\.gate$|mixer\.out_proj)).*(proj(_\w+|ection)?|_gate|w[123])"
    targets = [name for name, module in model.named_modules() if type(module).__name__ == "Linear"]
    return peft.LoraConfig(r=2, target_modules=[name for name in targets if re.fullmatch(modules, name)], **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_lora_on_attention_and_dense_projections(llm_of, folder_of, reference_of, tmp_path, family):
    reference = reference_of(family)
    adapted = save_adapter(folder_of(family), tmp_path, on_every_projection(reference.model))
    parts = [IDS[:5], reference.random_rows(14)]
    lora = LoRARequest(family, 1, str(tmp_path))
    with_lora, without = llm_of(family).generate([{"prompt_parts": parts}] * 2, greedy(), lora_request=[lora, None])
    adapted.assert_same(with_lora, reference.rows(*parts))
    reference.assert_same(without, reference.rows(*parts))
    assert np.abs(first_logprobs(with_lora) - first_logprobs(without)).max() > 2 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3.5-moe", "qwen3-next", "nemotron-h", "gemma4-moe", "glm4-moe"])
def test_lora_on_experts(start, folder_of, reference_of, tmp_path, family):
    reference = reference_of(family)
    up = "up_proj" if family == "nemotron-h" else "gate_up_proj"
    adapted = save_adapter(folder_of(family), tmp_path, on_fused_experts(up, "down_proj"))
    llm = start(family, enable_lora=True, lora_modules={"tuned": tmp_path}, tensor_parallel_size=2)
    with_lora, without = llm.generate([IDS[:7]] * 2, greedy(3), lora_request=[LoRARequest("tuned"), None])
    adapted.assert_same(with_lora, reference.embed(IDS[:7]), count=3)
    reference.assert_same(without, reference.embed(IDS[:7]), count=3)


@pytest.mark.parametrize("family", FAMILIES)
def test_one_requests_nan_reaches_no_other(llm_of, folder_of, reference_of, tmp_path, family):
    """Rows must be finite, so an adapter that overflows in the first layer makes the NaN."""
    llm, reference = llm_of(family), reference_of(family)
    save_adapter(folder_of(family), tmp_path, on_every_projection(reference.model))
    file = tmp_path / "adapter_model.safetensors"
    save_file({name: 1e30 * weight for name, weight in load_file(file).items()}, file)
    adapters = [None, LoRARequest("overflowing", 2, str(tmp_path)), None]
    before, failed, after = llm.generate([IDS[:3], IDS[6:11], IDS[3:6]], greedy(), lora_request=adapters)
    assert failed.outputs[0].finish_reason == "error"
    reference.assert_same(before, reference.embed(IDS[:3]))
    reference.assert_same(after, reference.embed(IDS[3:6]))


@pytest.mark.parametrize("family", RECURRENT)
def test_a_reused_slot_starts_clean(llm_of, reference_of, family):
    llm, reference = llm_of(family), reference_of(family)
    fill_states_with_nan(llm)
    prompts = [IDS[:1], IDS[5:7], IDS[10:30]]
    for ids, output in zip(prompts, llm.generate(prompts, greedy()), strict=True):
        reference.assert_same(output, reference.embed(ids))


@pytest.mark.parametrize("family", RECURRENT)
def test_another_question_and_a_next_turn_hit_a_snapshot(llm_of, reference_of, family):
    llm, reference = llm_of(family), reference_of(family)
    fill_states_with_nan(llm)
    shared = [IDS[:3], reference.random_rows(23)]

    def ask(*parts, count=8):
        [output] = llm.generate({"prompt_parts": [*shared, *parts]}, greedy(count))
        reference.assert_same(output, reference.rows(*shared, *parts), count)
        return output.num_cached_tokens, output.outputs[0].token_ids

    assert ask(IDS[10:20])[0] == 0
    hit, answer = ask(IDS[20:30], count=14)
    assert hit == 24
    assert ask(IDS[20:30], answer, IDS[:2])[0] in (44, 48)  # of 49; the last step may have accepted draft tokens


@pytest.mark.parametrize("family", RECURRENT)
def test_speculation_and_the_prefix_cache_together(llm_of, reference_of, family):
    """With three tokens to choose from, some draft tokens are right and some are not."""
    llm, reference = llm_of(family), reference_of(family)
    allowed = [4, 5, 6]
    only_allowed = np.where(np.isin(np.arange(300), allowed), 0, -np.inf)
    params = greedy(20, logprobs=None, allowed_token_ids=allowed)
    before = llm._service.statistics()
    ids = [4, 5, 6, 4, 4, 5, 5, 6, 6]
    for least_hit in (0, 24):
        [output] = llm.generate(ids, params)
        expected = reference.generate(reference.embed(ids), 20, lambda logits, _: logits.numpy() + only_allowed)
        assert output.outputs[0].token_ids == expected
        assert output.num_cached_tokens >= least_hit
        ids = [*ids, *expected, 7]
    after = llm._service.statistics()
    accepted, drafted = (after[name] - before[name] for name in ("accepted_draft_tokens", "draft_tokens"))
    assert 0 < accepted < drafted


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_converted_and_on_two_shards(start, folder_of, reference_of, tmp_path, family):
    main(["convert", str(folder_of(family)), str(tmp_path / "converted")])
    llm = start(tmp_path / "converted", tensor_parallel_size=2, attention_backend="xla")
    reference = reference_of(family)
    parts = [IDS[:9], reference.random_rows(12)]
    cold, warm = (llm.generate({"prompt_parts": parts}, greedy(4))[0] for _ in range(2))
    reference.assert_same(cold, reference.rows(*parts), count=4)
    reference.assert_same(warm, reference.rows(*parts), count=4)
    assert warm.num_cached_tokens == 20


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["pallas-triton", "pallas-tpu"])
@pytest.mark.parametrize("family", ["qwen3.5-moe", "gpt-oss", "deepseek_v3"])
def test_the_accelerators_kernels_interpreted(start, reference_of, family, backend):
    llm, reference = start(family, attention_backend=backend, max_model_len=32, block_size=16), reference_of(family)
    model = llm._service.model
    assert {model.attention.name, model.experts.name, model.recurrent.name} == {backend}
    prompts = [[IDS[:9], reference.random_rows(12)], [IDS[:2]]]
    for parts, output in zip(prompts, llm.generate([{"prompt_parts": p} for p in prompts], greedy(3)), strict=True):
        reference.assert_same(output, reference.rows(*parts), count=3)


@pytest.mark.slow
def test_ids_named_beside_rows_reach_the_model_and_the_cache_key(llm_of, reference_of):
    llm, reference = llm_of("gemma4-shared"), reference_of("gemma4-shared")
    rows = reference.random_rows(13)
    for ids, hit in [(None, 0), (IDS[:13], 0), (IDS[:8] + IDS[20:25], 8), (IDS[:13], 12)]:
        prompt = {"prompt_embeds": rows} | ({"prompt_token_ids": ids} if ids else {})
        [output] = llm.generate(prompt, greedy(1))
        assert_greedy(output.outputs[0], reference.forward(rows, ids).logits[0, -1:].log_softmax(-1).numpy())
        assert output.num_cached_tokens == hit
