"""Tests an engine that gives up its memory and takes it back. The CPU's arrays are moved as an accelerator's are."""

import asyncio
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import peft
import pytest

from intarsia import AsleepError, Encoder, InputError, LoRARequest
from intarsia.compile_cache import events
from intarsia.serving.worker import offload
from tests.serving.updates.test_updates import IDS, assert_serves, retrained
from tests.support.adapted import save_adapter
from tests.support.reference import first_logprobs, greedy
from tests.support.serving import as_async, slowed, wait_for
from tests.support.speculation import ngram_drafts
from tests.support.tiny_hooks import BEND


@pytest.fixture(scope="module")
def running(start):
    return start(enable_lora=True, max_lora_rank=4, hooks=[BEND], enable_sleep_mode=True)


@pytest.fixture
def engine(running, folder_of, monkeypatch):
    monkeypatch.setattr(offload, "is_in_host_memory", lambda device: False)
    running.wake_up()
    running.update_weights(folder_of("llama"))
    return running


def device_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tensor_parallel_size": 2, "attention_backend": "xla"}),
        pytest.param("qwen3.5-moe", {"speculative_config": ngram_drafts(2)}, marks=pytest.mark.slow),
    ],
)
def test_nothing_stays_on_the_device_and_nothing_compiles(start, reference_of, monkeypatch, family, options):
    before = device_bytes()
    llm = start(family, **options)
    monkeypatch.setattr(offload, "is_in_host_memory", lambda device: False)
    assert_serves(llm, reference_of(family))
    compilations = events.compilations()
    assert device_bytes() > before + 100_000
    llm.sleep()
    assert llm.is_sleeping() and device_bytes() <= before
    llm.wake_up()
    assert not llm.is_sleeping() and assert_serves(llm, reference_of(family)).num_cached_tokens == 0
    assert events.compilations() == compilations


def test_on_a_cpu_the_cache_is_freed(llm, reference):
    [cache] = map(weakref.ref, llm._service.engine.core.device.resident.backbone.caches.values())
    llm.sleep(level=2)
    is_freed = cache() is None
    llm.wake_up()
    assert is_freed
    assert_serves(llm, reference)


def test_adapters_hooks_and_sessions_outlast_a_sleep(engine, folder_of, reference, tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["lm_head"])
    adapted = save_adapter(folder_of("llama"), tmp_path, config)
    lora = LoRARequest("own", 1, str(tmp_path))
    assert_serves(engine, adapted, lora_request=lora)
    hooked = first_logprobs(engine.generate(IDS, greedy(hooks=["bend"]))[0])
    with engine.session([IDS]) as session:
        engine.sleep()
        for needs_device in (session.logits, lambda: session.feed([7]), lambda: engine.embed_tokens(IDS)):
            with pytest.raises(AsleepError, match="wake_up"):
                needs_device()
        engine.wake_up()
        session.feed([7])
        np.testing.assert_allclose(session.hidden[0], reference.states(reference.embed([*IDS, 7]))[-1], 0, 1e-4)
    assert_serves(engine, adapted, lora_request=lora)
    np.testing.assert_array_equal(first_logprobs(engine.generate(IDS, greedy(hooks=["bend"]))[0]), hooked)


def test_the_weights_wake_first_for_an_update(engine, folder_of):
    new = retrained(folder_of("llama"))
    engine.sleep()
    engine.sleep()
    with pytest.raises(AsleepError, match="weights"):
        engine.update_weights(new.model)
    engine.wake_up(["weights"])
    engine.update_weights(new.model)
    with pytest.raises(AsleepError):
        engine.generate(IDS, greedy())
    engine.wake_up(["kv_cache"])
    assert_serves(engine, new)


def test_an_engine_that_finds_no_room_sleeps_on(engine, reference, monkeypatch):
    def out_of_memory(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    engine.sleep()
    for tag in ("weights", "kv_cache"):
        with monkeypatch.context() as patch, pytest.raises(AsleepError, match=f"too little free memory .* {tag}"):
            patch.setattr(jax, "device_put", out_of_memory)
            engine.wake_up([tag])
    engine.wake_up()
    assert_serves(engine, reference)


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_what_becomes_of_a_running_request(engine, reference, mode):
    async def run():
        client = as_async(engine)
        outputs = client.generate(IDS, greedy(12), "one")
        last = await anext(outputs)
        await client.sleep(mode=mode)
        assert await client.is_sleeping()
        await client.wake_up()
        async for last in outputs:  # noqa: B007
            pass
        return last

    with slowed(engine):
        output = asyncio.run(run())
    if mode == "abort":
        assert output.outputs[0].finish_reason == "abort"
    else:
        reference.assert_same(output, reference.embed(IDS), count=12)
    wait_for(lambda: not engine._service.statistics()["running"])


def test_waiting_includes_a_request_that_is_at_an_encoder_on_the_host(start, reference):
    rows, has_begun = reference.random_rows(3), threading.Event()

    def slowly(_):
        has_begun.set()
        time.sleep(0.3)
        return rows

    llm = start(encoders=[Encoder(name="slow", module=slowly, on_host=True, count_rows=lambda _: 3)])
    with ThreadPoolExecutor() as pool:
        prompt = {"prompt_parts": [{"type": "encoder", "name": "slow", "data": np.ones(2)}]}
        outputs = pool.submit(llm.generate, prompt, greedy())
        assert has_begun.wait(30)
        llm.sleep(mode="wait")
        try:
            reference.assert_same(outputs.result(10)[0], rows)
        finally:
            llm.wake_up()


def test_bad_arguments_are_named_and_change_nothing(engine):
    for call, name in [(lambda: engine.sleep(0), "level"), (lambda: engine.sleep(mode="soon"), "mode")]:
        with pytest.raises(InputError, match=name):
            call()
    with pytest.raises(InputError, match="tags"):
        engine.wake_up(["cache"])
    assert not engine.is_sleeping()
