import gzip
import json

import httpx
import numpy as np
import openai
import pytest
import safetensors.numpy
import tokenizers
import torch
import transformers

from intarsia.server.routes import offsets
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from tests.support.payloads import encoded, npy_file, torch_file
from tests.support.reference import TOLERANCE
from tests.support.tiny import BOS, HIDDEN

ROWS = np.ones((3, HIDDEN), np.float32)


@pytest.fixture
def ids_of(llm):
    return lambda text: llm.get_tokenizer().encode(text, add_special_tokens=False)


def test_rows_in_each_format_come_before_the_text_prompts(complete, reference, ids_of):
    rows = [reference.random_rows(4 + 20 * seed, seed) for seed in range(3)]
    files = torch_file(rows[0]), npy_file(rows[1]), safetensors.numpy.save({"x": rows[2]})
    response = complete(prompt=["ab", "cde"], prompt_embeds=[encoded(file) for file in files], ignore_eos=True)
    fed = [*rows, *(reference.embed([BOS, *ids_of(text)]) for text in ("ab", "cde"))]
    assert [(choice.index, choice.token_ids) for choice in response.choices] == [
        (index, reference.generate(given, 6)) for index, given in enumerate(fed)
    ]
    assert response.choices[0].prompt_token_ids == [0] * 4
    assert (response.usage.prompt_tokens, response.usage.completion_tokens, response.usage.total_tokens) == (
        79,
        30,
        109,
    )
    assert (response.id[:5], response.object, response.model) == ("cmpl-", "text_completion", "tiny")


@pytest.mark.parametrize("empty", ["", [""], []])
def test_an_empty_prompt_beside_rows_is_no_prompt(complete, empty):
    assert len(complete(prompt=empty, prompt_embeds=encoded(ROWS)).choices) == 1


def test_ids_lists_of_ids_and_masked_rows(complete, reference):
    expected = reference.generate(reference.embed([5, 6, 7]), 6)
    masked = {"prompt_embeds": encoded(reference.embed([0, 6, 0])), "prompt_token_ids": [5, 0, 7]}
    assert complete(prompt=[5, 6, 7]).choices[0].token_ids == expected
    assert complete(prompt=[[1], [5, 6, 7]]).choices[1].token_ids == expected
    assert complete(**masked, prompt_is_token_ids=[True, False, True]).choices[0].token_ids == expected
    assert complete(prompt=[9, 5, 6, 7], truncate_prompt_tokens=3).choices[0].token_ids == expected


@pytest.mark.parametrize("stream", [False, True])
def test_echo_with_rows_scores_the_text_around_them(complete, reference, ids_of, stream):
    rows = reference.random_rows(3)
    parts = [
        {"type": "text", "text": "ab"},
        {"type": "prompt_embeds", "data": encoded(rows)},
        {"type": "token_ids", "token_ids": ids_of("cd")},
    ]
    response = complete(prompt_parts=parts, echo=True, logprobs=2, max_tokens=0, stream=stream)
    [choice] = next(response).choices if stream else response.choices
    expected = reference.logprobs(reference.rows([BOS, *ids_of("ab")], rows, ids_of("cd")))
    a, b, c, d = (
        pytest.approx(expected[at, token], abs=TOLERANCE)
        for at, token in zip((0, 1, 5, 6), ids_of("abcd"), strict=True)
    )
    assert (choice.text, choice.finish_reason) == ("<s>abcd", "length")
    assert choice.logprobs.tokens == ["<s>", "a", "b", "", "", "", "c", "d"]
    assert choice.logprobs.token_logprobs == [None, a, b, None, None, None, c, d]
    assert choice.logprobs.text_offset == [0, 3, 4, 5, 5, 5, 5, 6]
    assert [top and top["c"] for top in choice.logprobs.top_logprobs[5:7]] == [None, c]
    assert choice.prompt_logprobs[6][str(ids_of("c")[0])]["logprob"] == c


def test_a_stream_adds_up_to_the_whole_response(complete):
    fields = {"prompt": ["ab", "c"], "prompt_embeds": encoded(ROWS), "n": 2, "temperature": 1, "seed": 5}
    fields |= {"max_tokens": 40, "logprobs": 1, "echo": True, "stop": list("aeiou")}
    whole = complete(**fields)
    *chunks, last = complete(**fields, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert [choice.index for choice in whole.choices] == list(range(6))
    assert whole.usage.prompt_tokens == 3 + 3 + 2
    assert whole.choices[2].text.startswith("ab") and whole.choices[2].text != whole.choices[3].text
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]
        assert [token for piece in pieces for token in piece.token_ids] == choice.token_ids
        assert [at for piece in pieces for at in piece.logprobs.text_offset] == choice.logprobs.text_offset


def test_the_stream_on_the_wire(url):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "a", "max_tokens": 3, "ignore_eos": True, "stream": True, "stream_options": options}
    response = httpx.post(f"{url}/v1/completions", json=body)
    *events, done, end = response.text.split("\n\n")
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (done, end) == ("data: [DONE]", "")
    assert json.loads(events[-2].removeprefix("data: "))["usage"]["completion_tokens"] == 3


def test_max_tokens_is_16_unless_given_and_shrinks_to_the_context(complete):
    assert complete(prompt="a", max_tokens=None, ignore_eos=True).usage.completion_tokens == 16
    assert complete(prompt=[1] * 120, max_tokens=128, ignore_eos=True).usage.completion_tokens == 8


def test_cached_tokens_are_reported_and_a_salt_keeps_them_apart(complete):
    rows = encoded(np.ones((10, HIDDEN), np.float32))
    usages = [complete(prompt_embeds=rows, cache_salt=salt).usage for salt in ("one", "one", "two")]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 8, 0]


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        (ROWS[:, :7], "shape (3, 7); expected (T, 48)"),
        (ROWS[0, :7], "shape (7,); expected (T, 48)"),
        (ROWS.astype(np.int32), "int32; expected floats"),
        (ROWS * np.nan, "NaN, infinity"),
        (ROWS * np.inf, "expected finite values"),
        (ROWS[:0], "shape (0, 48); expected at least one row"),
        (torch.ones(128, HIDDEN), "128 positions; expected at most 127"),
        (torch_file(ROWS)[:300], "damaged torch.save file of 300 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_rows_get_a_400_with_the_field_what_came_and_what_was_expected(complete, payload, message):
    with pytest.raises(openai.BadRequestError) as raised:
        complete(prompt_embeds=encoded(payload), stream=True)
    error = raised.value.body
    assert (error["param"], error["type"], error["code"]) == ("prompt_embeds", "BadRequestError", 400)
    assert error["message"].startswith("prompt_embeds ") and message in error["message"]


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"prompt": None}, 400, "prompt"),
        ({"prompt": []}, 400, "prompt"),
        ({"prompt": [1, "secret"]}, 400, "prompt"),
        ({"prompt": [10**30]}, 400, "prompt_token_ids"),
        ({"prompt": ["a"] * 1025}, 400, "prompt"),
        ({"prompt_embeds": {"secret": 1}}, 400, "prompt_embeds"),
        ({"prompt_embeds": "secret!"}, 400, "prompt_embeds"),
        ({"prompt_parts": [{"type": "text", "text": "a"}]}, 400, "prompt_parts"),
        ({"prompt": None, "prompt_parts": [{"type": "prompt_embeds"}]}, 400, "prompt_parts[0]"),
        ({"prompt_token_ids": [1]}, 400, "prompt_token_ids"),
        ({"model": "other"}, 404, "model"),
        ({"max_tokens": 129}, 400, "max_tokens"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"temperature": "secret"}, 400, "temperature"),
        ({"n": 10**9}, 400, "n"),
        ({"logit_bias": {"secret": 1}}, 400, "logit_bias"),
        ({"stream_options": {"include_usage": True}}, 400, "stream_options"),
        ({"best_of": 3}, 400, "best_of"),
        ({"suffix": "a"}, 400, "suffix"),
        ({"response_format": {"type": "json_schema"}}, 400, "response_format"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_other_refusals_name_the_field_and_echo_no_content(url, fields, status, param):
    response = httpx.post(f"{url}/v1/completions", json={"prompt": "a"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)
    assert "secret" not in response.text


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff", b"[" * 10_000, rb'{"prompt": "\ud800"}'], ids=len)
def test_a_body_that_is_no_json_object_gets_a_400(url, content):
    response = httpx.post(f"{url}/v1/completions", content=content)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "Bad Request")


@pytest.mark.parametrize("headers", [{}, {"Content-Encoding": "gzip"}])
def test_a_compressed_body_is_called_that(url, headers):
    response = httpx.post(f"{url}/v1/completions", content=gzip.compress(b'{"prompt": "a"}'), headers=headers)
    assert response.status_code == 400
    assert "compressed (gzip)" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("biases", "message"),
    [
        ({"5": 1, "secret": 1}, "Key 2 of logit_bias is not a token id"),
        ({"5": "secret"}, "Value 1 of logit_bias is not a number"),
        ({"300": 1}, "outside the vocabulary"),
        ([[5, 1]], "must map token ids to numbers"),
    ],
)
def test_a_bad_logit_bias_is_told_its_fault(complete, biases, message):
    with pytest.raises(openai.BadRequestError, match=message) as raised:
        complete(prompt="a", logit_bias=biases)
    assert "secret" not in str(raised.value)


def test_any_served_name_is_answered_under_that_name(complete):
    assert complete(prompt="a", model="alias").model == "alias"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "text", "expected"),
    [
        ({"prompt": "ab"}, "abéx", [0, 0, 1, 2, 2, 3, 4]),  # the text has neither the BOS nor the end of text
        ({"prompt": "<s>東b", "add_special_tokens": False}, "<s>東béx", [0, 3, 3, 3, 4, 5, 5, 6, 7]),
        ({"prompt": "ab", "return_tokens_as_token_ids": True}, "abéx", [0, 0, 1, 2, 2, 3, 4]),
        ({"prompt": "a東b", "truncate_prompt_tokens": 5}, "<s>東béx", [0, 3, 3, 3, 4, 5, 5, 6, 7]),
        ({"prompt": "ab", "echo": False}, "éx", [0, 0, 1, 2]),
    ],
)
def test_text_offset_is_where_each_token_starts_in_the_text(complete, stream, fields, text, expected):
    response = complete(**{"echo": True} | fields, logprobs=0, structured_outputs={"regex": "éx"}, stream=stream)
    pieces = [chunk.choices[0] for chunk in response] if stream else response.choices
    assert "".join(piece.text for piece in pieces) == text
    assert [start for piece in pieces for start in piece.logprobs.text_offset] == expected


def test_text_offset_after_a_stray_byte(complete, ids_of):
    stray, x = ids_of("é")[0], ids_of("x")[0]
    forced = {"grammar": f"start: <[{stray}]> <[{x}]>"}
    [choice] = complete(prompt=[stray, x], echo=True, logprobs=0, structured_outputs=forced).choices
    assert (choice.text, choice.logprobs.text_offset) == ("\ufffdx\ufffdx", [0, 1, 2, 3, 4])


def test_offsets_of_a_tokenizer_that_trims_its_spans(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "Ġbc": 1, "Ġ": 2}, "a"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    assert offsets.in_given_text(Tokenizer(tmp_path), "a bc  bc", True) == [0, 1, 4, 5]


def test_offsets_of_a_tokenizer_that_normalises_and_adds_a_space(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁é": 1, "▁bc": 2}, "▁a"))
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert offsets.in_given_text(tokenizer, "bc e\u0301 a", True) == [0, 2, 5]
    assert offsets.in_decoded_text(tokenizer, "bc é a", [2, None, 1, 0]) == [0, 2, 2, 4]


def test_a_request_that_fails_midway_gets_an_error_of_its_own(complete):
    doomed = {"prompt": "a", "allowed_token_ids": [9], "bad_words": ["***"]}
    with pytest.raises(openai.BadRequestError, match="rule out all"):
        complete(**doomed)
    with pytest.raises(openai.APIError, match="rule out all"):
        list(complete(**doomed, stream=True))
    assert complete(prompt="a").choices[0].finish_reason == "length"


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_is_scored_without_an_echo_or_a_token(complete, reference, ids_of, stream):
    ids = ids_of("abc")
    response = complete(prompt=ids, max_tokens=0, prompt_logprobs=0, stream=stream)
    [choice] = next(response).choices if stream else response.choices
    assert (choice.text, choice.finish_reason) == ("", "length")
    expected = reference.logprobs(reference.embed(ids))[1, ids[2]]
    assert choice.prompt_logprobs[2][str(ids[2])]["logprob"] == pytest.approx(expected, abs=TOLERANCE)
