import asyncio
import gc
import itertools
import subprocess
import sys
import threading
import weakref
from html.parser import HTMLParser

import numpy as np
import pytest

from intarsia import AsyncEngineArgs, AsyncLLM, InputError, RequestOutputKind, SamplingParams
from intarsia.serving.entrypoints import output_stream
from tests.conftest import SMALL
from tests.support.reference import assert_complete, greedy
from tests.support.serving import wait_for
from tests.support.tiny import HIDDEN
from tests.support.tiny_vision import picture


def is_idle(service):
    return wait_for(lambda: service.engine.load() == (0, 0))


@pytest.mark.parametrize("how", ["close", "with", "del"])
def test_device_memory_is_freed_without_the_garbage_collector(start, how):
    gc.disable()
    try:
        llm = start()
        outputs, unfinished = llm.generate("a"), llm.stream("b")
        device = llm._service.engine.core.device
        arrays = [
            weakref.ref(array)
            for array in (*device.resident.backbone.caches.values(), device.resident.backbone_weights["head"]["norm"])
        ]
        del device
        if how == "with":
            with llm:
                assert all(array() is not None for array in arrays)
        elif how == "close":
            llm.close()
        else:
            del llm, unfinished
        assert [array() for array in arrays] == [None, None] and outputs[0].finished
    finally:
        gc.enable()
    if how != "del":
        assert "closed=True" in repr(llm)
        for call in (lambda: llm.generate("a"), lambda: next(unfinished)):
            with pytest.raises(RuntimeError, match="closed"):
                call()


def test_inside_an_event_loop_and_from_several_threads(llm, reference):
    async def cell():
        return [
            llm.generate([1, 2], greedy()),
            *await asyncio.gather(*(asyncio.to_thread(llm.generate, [1, 2], greedy()) for _ in range(3))),
        ]

    for [output] in asyncio.run(cell()):
        reference.assert_same(output, reference.embed([1, 2]))


def test_in_a_daemon_worker_of_a_script_with_no_main_guard(llm, folder_of, reference, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import multiprocessing
def work():
    from intarsia import LLM, SamplingParams
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    return LLM({str(folder_of("llama"))!r}, **{SMALL}).generate([1, 2], params)[0]
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply(work).outputs[0].token_ids)
""")
    printed = subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True, timeout=200)
    assert printed.strip() == str(reference.generate(reference.embed([1, 2]), 4))


def test_a_stream_gives_pieces_that_add_up_and_leaving_it_aborts(llm, reference):
    prompts = ["a", {"prompt_embeds": reference.random_rows(20)}]
    pieces = [[], []]
    for output in llm.stream(prompts, greedy(30, output_kind=RequestOutputKind.DELTA)):
        pieces[output.index] += output.outputs[0].token_ids
    assert pieces == [output.outputs[0].token_ids for output in llm.generate(prompts, greedy(30))]
    assert list(map(len, pieces)) == [30, 30]
    before = llm._service.statistics()["generated_tokens"]
    for _ in llm.stream(["a"] * 16, greedy(100)):
        break
    assert is_idle(llm._service) and llm._service.statistics()["generated_tokens"] - before < 1600


def test_an_endless_iterable_is_read_only_as_far_as_needed(llm, monkeypatch):
    def ahead():
        taken = itertools.count()
        prompts = ({"prompt_embeds": np.ones((5, HIDDEN))} for _ in taken)
        assert len(list(itertools.islice(llm.stream(prompts, greedy(1)), 100))) == 100
        return next(taken) - 100

    assert ahead() <= 4 * 4
    monkeypatch.setattr(output_stream, "_MAX_ROW_BYTES", 2 * 5 * HIDDEN * 4)
    assert ahead() <= 2


def test_a_long_list_is_checked_first_even_if_it_cannot_all_be_held(llm, reference, monkeypatch):
    monkeypatch.setattr(output_stream, "_MAX_ROW_BYTES", 1)
    rows, before = [reference.random_rows(3, seed) for seed in range(40)], llm._service.statistics()["prompt_tokens"]
    with pytest.raises(InputError, match="Prompt 40: prompt_embeds has NaN"):
        llm.generate([{"prompt_embeds": given} for given in [*rows, rows[0] * np.nan]])
    assert llm._service.statistics()["prompt_tokens"] == before
    for output, given in zip(llm.generate([{"prompt_embeds": x} for x in rows], greedy(1)), rows, strict=True):
        reference.assert_same(output, given, count=1)


def test_a_bad_prompt_late_in_an_iterable_loses_no_output(llm):
    with pytest.raises(InputError, match="Prompt 50: ") as caught:
        llm.generate(("a" if index != 50 else [9999] for index in range(99)), greedy(2))
    assert [output.index for output in caught.value.outputs] == list(range(50))
    for output in caught.value.outputs:
        assert_complete(output.outputs[0], 2)


def test_the_async_engine(folder_of, reference):
    engine, rows = (
        AsyncLLM.from_engine_args(AsyncEngineArgs(model=folder_of("llama"), **SMALL)),
        reference.random_rows(9),
    )
    device, gate = engine._service.engine.core.device, threading.Semaphore(10**6)
    forward = device.forward
    device.forward = lambda step: gate.acquire() and forward(step)

    async def last(outputs):
        return [output async for output in outputs][-1]

    async def main():
        asked = (
            engine.generate({"prompt_embeds": rows}, greedy(), "mine"),
            engine.chat([{"role": "user", "content": "a"}], greedy(3)),
        )
        first, second = await asyncio.gather(*map(last, asked))
        reference.assert_same(first, rows)
        assert_complete(second.outputs[0], 3)
        assert (first.request_id, second.prompt) == ("mine", "<s>user:a</s><s>")

        gate._value = 3  # The engine stalls after three steps.
        aborted, cancelled = (asyncio.create_task(last(engine.generate("a", greedy(120), name))) for name in "ab")
        await asyncio.sleep(0.2)
        with pytest.raises(InputError, match="already running"):
            await last(engine.generate("a", None, "a"))
        await engine.abort("a")
        cancelled.cancel()
        await asyncio.sleep(0.05)
        gate.release(10)
        assert (await aborted).outputs[0].finish_reason == "abort"

    asyncio.run(main())
    assert is_idle(engine._service)
    engine.shutdown()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_a_drawing_shows_what_the_engine_then_does(vision_of):
    llm, hostile = vision_of("llava")[0], '<img src=x onerror="alert(1)">'
    prompt = {"prompt_parts": [hostile, np.ones((5, HIDDEN)), picture(16, 16, 77), "end"]}
    llm.generate(hostile[:10], greedy(1))
    strip = llm.draw(prompt)
    assert (strip.cached, strip.chunk_starts) == (8, [8, 24, 40])
    assert [part.kind for part in strip.stretches] == ["text"] * 3 + ["rows", "image", "image", "text"]
    page = Page(strip._repr_html_())
    assert page.tags == {"div", "span", "small"} and f"{hostile}[5 rows][4 image rows]" in "".join(page.texts)
    assert llm.generate(prompt, greedy(1))[0].num_cached_tokens == 8


def test_outputs_show_as_a_table_of_text(llm):
    outputs = llm.generate(["<script>x</script>"] * 60, SamplingParams(max_tokens=2))
    for shown in (outputs, outputs[0]):
        page = Page(shown._repr_html_())
        assert page.tags <= {"table", "tr", "th", "td", "small"} and "<script>x</script>" in page.texts
    assert "and 10 more" in outputs._repr_html_()
