"""A call that is interrupted, or whose prompts raise, loses no output that had finished."""

import itertools
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from tqdm import tqdm

from intarsia import BeamSearchParams, InputError, TableStage
from intarsia.serving.entrypoints.tables import stage as stage_module
from intarsia.serving.output_processor.sample import Sample
from tests.support.reference import TOLERANCE, greedy
from tests.support.serving import wait_for
from tests.support.tiny_vision import picture

CALLS = {
    "generate": lambda llm, texts, **options: llm.generate(texts, greedy(2), **options),
    "chat": lambda llm, texts, **options: llm.chat(
        ([{"role": "user", "content": text}] for text in texts), greedy(2), **options
    ),
    "embed": lambda llm, texts, **options: llm.embed(texts, **options),
    "beam_search": lambda llm, texts, **options: llm.beam_search(texts, BeamSearchParams(2, 2), **options),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
TEXTS = [f"text {number}" for number in range(40)]


def content_of(output):
    if hasattr(output, "sequences"):
        return [sequence.tokens for sequence in output.sequences]
    if hasattr(output.outputs, "embedding"):
        return output.outputs.embedding
    return output.outputs[0].token_ids


def assert_as_in_a_whole_call(llm, call, kept):
    whole = call(llm, [TEXTS[output.index] for output in kept])
    for found, expected in zip(kept, whole, strict=True):
        np.testing.assert_allclose(content_of(found), content_of(expected), 0, TOLERANCE)


def is_idle(llm):
    return wait_for(lambda: llm._service.engine.load() == (0, 0))


def bar_that_interrupts(llm):
    """Interrupts at the first output, once the engine has finished all 16 prompts that it was given."""

    class Bar(tqdm):
        def update(self, n=1):
            assert is_idle(llm)
            raise KeyboardInterrupt

    return Bar


@each_call
def test_an_interrupt_keeps_even_the_outputs_that_had_not_been_read(llm, call):
    with pytest.raises(KeyboardInterrupt) as caught:
        call(llm, TEXTS, use_tqdm=bar_that_interrupts(llm))
    kept = llm.partial_outputs
    assert [output.index for output in kept] == list(range(16))
    assert caught.value.outputs is kept and "partial_outputs" in caught.value.__notes__[0]
    assert_as_in_a_whole_call(llm, call, kept)


@each_call
def test_an_iterator_that_raises_keeps_all_before_it(llm, call):
    def texts():
        yield from TEXTS[:3]
        raise FileNotFoundError("The next file is missing.")

    with pytest.raises(FileNotFoundError) as caught:
        call(llm, texts())
    assert [output.index for output in caught.value.outputs] == [0, 1, 2]
    assert_as_in_a_whole_call(llm, call, llm.partial_outputs)


def test_an_interrupt_within_an_output_spoils_nothing_and_keeps_no_aborted_one(llm, reference, monkeypatch):
    add_text, count = Sample._add_text, itertools.count()

    def interrupted_once(sample, text):
        if next(count) == 1:
            raise KeyboardInterrupt
        add_text(sample, text)

    [expected] = llm.generate([5], greedy(3))
    monkeypatch.setattr(Sample, "_add_text", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        llm.generate([[6], [5]], [greedy(120), greedy(3)])
    assert is_idle(llm)
    *long, short = llm.partial_outputs
    reference.assert_same(short, reference.embed([5]), 3)
    assert short.outputs[0].text == expected.outputs[0].text
    assert all(output.outputs[0].finish_reason == "length" for output in long)  # A fast engine may finish it too.


def test_the_outputs_stay_until_another_call_stops_after_it_has_begun(llm):
    def interrupted():
        raise KeyboardInterrupt
        yield

    with pytest.raises(InputError):
        llm.generate(iter([[5], [9999]]), greedy(1))
    for prompt, outcome in (([5], nullcontext()), ([9999], pytest.raises(InputError))):
        with outcome:
            llm.generate(prompt, greedy(1))
        assert len(llm.partial_outputs) == 1
    with pytest.raises(KeyboardInterrupt):
        llm.generate(interrupted())
    assert llm.partial_outputs == []


def test_an_error_keeps_outputs_of_its_own(llm):
    class JobError(Exception):
        outputs = "mine"

    def prompts():
        yield [5]
        raise JobError

    with pytest.raises(JobError) as caught:
        llm.generate(prompts(), greedy(1))
    assert (caught.value.outputs, len(llm.partial_outputs)) == ("mine", 1)


@pytest.mark.parametrize("make_table", [pa.table, pa.record_batch, pd.DataFrame], ids=["table", "batch", "frame"])
def test_an_interrupted_stage_keeps_its_finished_records(llm, folder_of, reference, monkeypatch, make_table):
    def prompt_of(record):
        if record["token"] == 18:  # This is read once the first 16 have been submitted, and one has finished.
            assert is_idle(llm)
            raise KeyboardInterrupt
        return [record["token"]]

    monkeypatch.setattr(stage_module, "Service", lambda options: llm._service)
    stage = TableStage(folder_of("llama"), greedy(1), prompt=prompt_of)
    with pytest.raises(KeyboardInterrupt):
        stage(make_table({"token": list(range(2, 40))}))
    kept = pa.table(stage.partial_outputs).to_pydict()
    assert kept["token"] == list(range(2, 18))
    assert kept["generated_tokens"] == [reference.generate(reference.embed([token]), 1) for token in kept["token"]]


def test_pictures_before_a_bad_one_stay_encoded(vision_of):
    llm, image = vision_of("llava")[0], picture(20, 30)
    with pytest.raises(InputError, match=r"images\[1\]"):
        llm.encode_images([image, None])
    [kept] = llm.partial_outputs
    np.testing.assert_array_equal(kept.rows, llm.encode_images(image)[0].rows)
