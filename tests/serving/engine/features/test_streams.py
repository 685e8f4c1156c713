"""Streaming input, and rows that are named by a uuid."""

import asyncio

import numpy as np
import pytest

from intarsia import Encoder, InputError, RequestOutputKind, SamplingParams, StreamingInput
from tests.support.plain_loop import PlainLoop
from tests.support.reference import TOLERANCE, greedy
from tests.support.serving import answers_of, as_async, wait_for

DELTA = RequestOutputKind.DELTA


async def iterate(pieces):
    for piece in pieces:
        if isinstance(piece, Exception):
            raise piece
        yield piece


def outputs_of(llm, pieces, params):
    async def collect():
        return [output async for output in as_async(llm).generate(iterate(pieces), params)]

    return asyncio.run(collect())


def assert_as_one_sequence(loop, all_parts, answers, count):
    for index, (parts, answer) in enumerate(zip(all_parts, answers, strict=True)):
        loop.feed(*parts)
        assert len(answer.prompt_token_ids) == len(loop.rows)
        [choice] = answer.outputs
        assert len(choice.token_ids) == count * (index + 1)
        own = type(choice)(0, "", choice.token_ids[-count:], None, choice.logprobs[-count:], choice.finish_reason)
        loop.assert_generates(own, count)


@pytest.fixture(scope="module", params=["llama", "qwen3.5-moe"])
def case(request, cramped_of, reference_of):
    reference = reference_of(request.param)
    placed = {"type": "prompt_embeds", "data": reference.random_rows(2, 1), "position_ids": [40, 33]}
    all_parts = [[[5, 6], reference.random_rows(5)], [placed], [{"type": "latent", "steps": 2}, [9]], [[3]]]
    cramped_of(request.param).reset_prefix_cache()
    return cramped_of(request.param), reference, all_parts, [StreamingInput({"prompt_parts": p}) for p in all_parts]


def test_no_position_is_computed_twice(case, monkeypatch):
    llm, reference, all_parts, pieces = case
    llm.reset_prefix_cache()
    device = llm._service.engine.core.device
    forward, fed = device.forward, []
    monkeypatch.setattr(device, "forward", lambda step: fed.append(step.sequences["tokens"].sum()) or forward(step))
    steering = [{"layer": 1, "rows": 5 * reference.random_rows(2), "positions": [-1, 14]}]
    answers = answers_of(llm, pieces, greedy(3, steering=steering, return_hidden_states="all"))
    loop = PlainLoop(reference, steering, prompt_length=7)
    assert_as_one_sequence(loop, all_parts, answers, 3)
    assert sum(fed) == len(loop.rows)
    states = np.concatenate([answer.outputs[0].hidden_states for answer in answers])
    np.testing.assert_allclose(states, loop.states()[-1], 0, TOLERANCE)
    wait_for(lambda: llm._service.statistics()["cache_usage"] == 0)


def test_an_idle_stream_gives_way(case):
    llm, reference, all_parts, pieces = case

    def fill_the_engine():
        llm.generate([[token] * 20 for token in range(4)], greedy(4), use_tqdm=False)
        assert not llm._service.engine.core.manager.retained

    answers = answers_of(llm, pieces, greedy(3), between=fill_the_engine)
    assert_as_one_sequence(PlainLoop(reference), all_parts, answers, 3)


def test_a_stop_token_is_not_fed(case):
    llm, reference, _, _ = case
    tokens = reference.generate(reference.embed([5, 6]), 3)
    pieces = [StreamingInput([5, 6], greedy(9, stop_token_ids=tokens[-1:])), StreamingInput([7])]
    outputs = outputs_of(llm, pieces, greedy(4, output_kind=DELTA))
    fed = tokens[: tokens.index(tokens[-1])]
    expected = [*fed, tokens[-1], *reference.generate(reference.embed([5, 6, *fed, 7]), 4)]
    assert [token for output in outputs for token in output.outputs[0].token_ids] == expected
    assert outputs[-1].finished and outputs[-1].outputs[0].finish_reason == "length"


def test_only_the_first_text_gets_special_tokens(llm):
    params = greedy(1, output_kind=RequestOutputKind.FINAL_ONLY)
    [output] = outputs_of(llm, [StreamingInput("ab"), StreamingInput("cd")], params)
    assert output.prompt_token_ids == llm.get_tokenizer().encode("abcd") and len(output.outputs[0].token_ids) == 2
    assert outputs_of(llm, [], params) == []


def test_an_idle_stream_can_be_aborted(llm):
    async def run():
        engine = as_async(llm)

        async def endless():
            yield StreamingInput("a")
            await asyncio.Event().wait()

        async for output in engine.generate(endless(), greedy(1), "mine"):
            await engine.abort("mine")
            last = output
        return last

    last = asyncio.run(run())
    assert last.finished and last.outputs[0].finish_reason == "abort"
    wait_for(lambda: not llm._service.engine.core.manager.retained)


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        ("text", InputError, "must be StreamingInput"),
        (KeyError("of the caller"), KeyError, "of the caller"),
        (StreamingInput([1] * 125), InputError, "session holds 5 so far"),
        (StreamingInput({"prompt": "a", "cache_salt": "x"}), InputError, "one cache_salt"),
        (StreamingInput("a", SamplingParams(n=2)), InputError, "n must be 1"),
        (StreamingInput("a", SamplingParams(stop="x")), InputError, "stop strings"),
        (StreamingInput("a", SamplingParams(steering=[{"layer": 0, "rows": np.ones(48)}])), InputError, "one steering"),
    ],
)
def test_a_bad_piece_ends_the_stream_and_frees_its_slot(llm, second, error, message):
    with pytest.raises(error, match=message):
        outputs_of(llm, [StreamingInput([1, 2, 3]), second], greedy(3))
    wait_for(lambda: llm._service.statistics()["cache_usage"] == 0)


def test_an_encoders_data_in_a_stream_and_by_uuid(start, reference):
    matrix = reference.random_rows(3)
    llm = start(encoders=[Encoder(name="own", module=lambda data: data @ matrix, on_host=True, count_rows=len)])
    data = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
    parts = [{"type": "encoder", "name": "own", "data": one, "uuid": f"{n:032}"} for n, one in enumerate(data)]
    answers = answers_of(llm, [StreamingInput({"prompt_parts": [part]}) for part in parts], greedy(2))
    assert_as_one_sequence(PlainLoop(reference), [[one @ matrix] for one in data], answers, 2)
    assert answers[1].num_cached_tokens == 6

    [output] = llm.generate({"prompt_parts": [part | {"data": None} for part in parts]}, greedy())
    reference.assert_same(output, np.concatenate(data @ matrix))


def test_rows_by_uuid(llm, reference):
    rows = reference.random_rows(4)
    named = {"type": "prompt_embeds", "uuid": "first turn"}
    part = named | {"data": rows.copy(), "position_ids": [3, 3, 9, 5]}
    loop = PlainLoop(reference).feed(part, [7])
    llm.generate({"prompt_parts": [part]}, greedy(1))
    part["data"][:] = 0
    loop.assert_generates(llm.generate({"prompt_parts": [named, [7]]}, greedy())[0].outputs[0], 8)
    with pytest.raises(InputError, match="only a uuid, which is not held"):
        llm.generate({"prompt_parts": [named], "cache_salt": "another"})
    llm.generate({"prompt_parts": [part]}, greedy(1))
    with pytest.raises(InputError, match="has been sent with different contents"):
        llm.generate({"prompt_parts": [named]})
