"""What a notebook's user is likely to pass is taken, or else the error says where it belongs."""

import asyncio

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from intarsia import AsyncLLM, BeamSearchParams, InputError, SamplingParams
from intarsia.serving.entrypoints import async_llm
from tests.support.reference import TOLERANCE, assert_logprobs, greedy
from tests.support.tiny import HIDDEN

IDS = [5, 6, 7]
ROWS = np.ones((3, HIDDEN), np.float32)
HELLO = [{"role": "user", "content": "hello"}]
TEMPLATE = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
each_library = pytest.mark.parametrize("array", [np.array, torch.tensor, jnp.array], ids=["numpy", "torch", "jax"])


@pytest.fixture
def engine(llm, monkeypatch):
    monkeypatch.setattr(async_llm, "Service", lambda options: llm._service)
    return AsyncLLM("shared")


def last_of(outputs):
    async def read():
        return [output async for output in outputs][-1]

    return asyncio.run(read())


@each_library
def test_arrays_of_ids_and_of_rows_are_prompts(llm, engine, reference, array):
    rows = reference.embed(IDS)
    for prompt in (array(IDS), array([IDS]), array(rows), array(rows[None])):
        for output in (*llm.generate(prompt, greedy(1)), *llm.generate([prompt] * 2, greedy(1))):
            reference.assert_same(output, rows, 1)
        reference.assert_same(last_of(engine.generate(prompt, greedy(1))), rows, 1)


@each_library
def test_a_batch_of_rows_is_a_prompt_for_each(llm, reference, array):
    batch = np.stack([reference.random_rows(5, seed) for seed in (1, 2)])
    for prompts in (array(batch), {"prompt_embeds": array(batch)}):
        for output, rows in zip(llm.generate(prompts, greedy(1)), batch, strict=True):
            reference.assert_same(output, rows, 1)


def test_a_vector_is_one_row_wherever_rows_go(llm, reference):
    rows = reference.random_rows(1)
    llm.load_soft_prompt("vector", rows[0])
    prompts = [
        {"prompt_embeds": rows[0]},
        {"prompt_parts": [rows[0]]},
        {"prompt_parts": [{"type": "soft_prompt", "name": "vector"}]},
    ]
    outputs = llm.generate(prompts, greedy(1))
    llm.unload_soft_prompt("vector")
    for output in outputs:
        reference.assert_same(output, rows, 1)
    [output] = llm.chat([{"role": "user", "content": [rows[0]]}], greedy(1), chat_template=TEMPLATE)
    left, right = (llm.get_tokenizer().encode(text, add_special_tokens=False) for text in "[]")
    reference.assert_same(output, reference.rows(left, rows, right), 1)


@pytest.mark.parametrize(
    ("prompts", "advice"),
    [
        (["a", ROWS, "b"], "prompt_parts"),
        ([["a", ROWS, "b"]], "prompt_parts"),
        (HELLO, "Give messages to chat"),
        ([HELLO], "Give messages to chat"),
        (torch.tensor([IDS, IDS]), "without padding, .*prompt_token_ids"),
        ({"input_ids": torch.tensor([IDS]), "attention_mask": torch.ones(1, 3)}, "prompt_token_ids"),
        ([{"prompt_embeds": np.stack([ROWS, ROWS])}], "is a batch; .* each of its prompts by itself"),
        ({"prompt_embeds": np.stack([ROWS, ROWS]), "position_ids": [0, 1, 2]}, "is a batch"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_could_mean_several_things_gets_advice(llm, prompts, advice):
    with pytest.raises(InputError, match=advice):
        llm.generate(prompts)


def test_no_tokens_are_generated_for_one_who_only_scores(llm, reference):
    rows = reference.embed(IDS)
    first_token = reference.generate(rows, 1)
    params = greedy(0, prompt_logprobs=0, return_hidden_states="all", stop_token_ids=first_token)
    [output] = llm.generate(IDS, params)
    [sample] = output.outputs
    assert (sample.token_ids, sample.text, sample.logprobs) == ([], "", [])
    assert (sample.finish_reason, sample.stop_reason) == ("length", None)
    for found, expected in zip(output.prompt_logprobs[1:], reference.logprobs(rows)[:-1], strict=True):
        assert_logprobs(found, expected)
    np.testing.assert_allclose(sample.hidden_states, reference.states(rows), 0, TOLERANCE)


def test_no_tokens_are_refused_where_that_gives_nothing(llm):
    with pytest.raises(InputError, match="needs prompt_logprobs"):
        SamplingParams(max_tokens=0)
    with pytest.raises(InputError, match="from 1 up in a beam search"):
        llm.beam_search(IDS, BeamSearchParams(2, 0))


def test_chat_takes_generators_of_conversations_and_of_messages(llm, engine):
    [expected] = llm.chat(HELLO, greedy(1))
    assert [output.prompt for output in llm.chat(iter([HELLO, HELLO]), greedy(1))] == [expected.prompt] * 2
    assert [output.prompt for output in llm.chat(iter(HELLO), greedy(1))] == [expected.prompt]
    assert last_of(engine.chat(iter(HELLO), greedy(1))).prompt == expected.prompt


def test_a_chat_template_may_be_a_file(llm, engine, tmp_path):
    file = tmp_path / "some.jinja"
    file.write_text(TEMPLATE)
    for path in (file, str(file)):
        assert llm.chat(HELLO, greedy(1), chat_template=path)[0].prompt == "[hello]"
        assert last_of(engine.chat(HELLO, greedy(1), chat_template=path)).prompt == "[hello]"
    with pytest.raises(InputError, match="neither a template nor a file"):
        llm.chat(HELLO, chat_template="missing.jinja")


def test_a_list_of_texts_gives_the_rows_of_each(llm, reference):
    texts = ["hi", "hello"]
    for rows, text in zip(llm.embed_tokens(texts), texts, strict=True):
        np.testing.assert_array_equal(rows, reference.embed(llm.get_tokenizer().encode(text)))


def test_embed_takes_no_dict_as_its_pooling_params(llm):
    assert len(llm.embed("hi", pooling_params=None)[0].outputs.embedding) == HIDDEN
    with pytest.raises(InputError, match="pooling_params must be a PoolingParams"):
        llm.embed("hi", pooling_params={"normalize": False})
