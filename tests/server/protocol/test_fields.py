"""Each field of a request is obeyed, refused by name, known to be harmless, or named as unknown."""

import inspect
import re
import typing

import httpx
import pytest
import torch
import transformers
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from typing_extensions import get_type_hints, is_typeddict

from intarsia import InputError, SamplingParams
from intarsia.server.protocol import field_tables as tables
from intarsia.server.protocol.chat_request import ChatRequest
from intarsia.server.protocol.completion_request import CompletionRequest
from intarsia.server.routes.pooling.embeddings import EmbeddingRequest
from intarsia.server.routes.tokenize import DetokenizeRequest, EmbedTokensRequest, TokenizeRequest
from intarsia.server.settings import Settings
from tests.support.docs import ROOT
from tests.support.serving import serve_in_thread

HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"max_tokens": 2, "ignore_eos": True}
# Each route's class, and a body that it answers.
ROUTES = {
    "v1/completions": (CompletionRequest, {"prompt": "a"} | SHORT),
    "v1/chat/completions": (ChatRequest, {"messages": HELLO} | SHORT),
    "v1/embeddings": (EmbeddingRequest, {"input": "a"}),
    "v1/embed_tokens": (EmbedTokensRequest, {"input": "a"}),
    "tokenize": (TokenizeRequest, {"prompt": "a"}),
    "detokenize": (DetokenizeRequest, {"tokens": [5]}),
}
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture(scope="module")
def post(shared_llm):
    settings = Settings(["tiny"], enable_embed_tokens=True, trust_request_chat_template=True, allowed_origins=["*"])
    with (
        serve_in_thread(shared_llm._service, settings) as url,
        httpx.Client(base_url=url, headers={"Origin": "https://mine.test"}, timeout=60) as client,
    ):
        yield lambda route, **fields: client.post(route, json=ROUTES[route][1] | fields)


def classified(rules):
    return {*rules.accepted, *rules.refused, *rules.nested}


def unclassified(annotation, rules, path=""):
    """The keys of the TypedDicts in an annotation, at any depth, that are in no table."""
    if not is_typeddict(annotation):
        return {name for member in typing.get_args(annotation) for name in unclassified(member, rules, path)}
    missing = set()
    for name, inner in get_type_hints(annotation).items():
        if name not in classified(rules):
            missing.add(path + name)
        elif name in rules.nested:
            missing |= unclassified(inner, rules.nested[name], f"{path}{name}.")
    return missing


def test_every_field_of_the_openai_package_is_classified():
    chat = chat_create_params.CompletionCreateParamsStreaming
    assert unclassified(chat, ChatRequest.field_rules()) == set()
    assert (
        unclassified(completion_create_params.CompletionCreateParamsStreaming, CompletionRequest.field_rules()) == set()
    )
    assert unclassified(embedding_create_params.EmbeddingCreateParams, EmbeddingRequest.field_rules()) == set()
    # The search does reach nested keys.
    bare = tables.FieldRules(
        set(), nested={"messages": tables.FieldRules(set(), nested={"content": tables.FieldRules(set())})}
    )
    assert {"seed", "messages.role", "messages.content.image_url"} <= unclassified(chat, bare)


@pytest.mark.parametrize("route", ROUTES)
def test_every_option_of_transformers_and_of_the_other_routes_is_classified(route):
    calls = transformers.GenerationMixin.generate, transformers.LlamaForCausalLM.forward
    names = {name for call in calls for name in inspect.signature(call).parameters} - {"self", "kwargs"}
    names |= {*vars(transformers.GenerationConfig()), *vars(SamplingParams())}
    names |= {name for body_type, _ in ROUTES.values() for name in body_type.declared_fields()}
    body_type = ROUTES[route][0]
    renamed = {theirs for theirs, ours in tables.RENAMED.items() if ours in body_type.declared_fields()}
    assert names - renamed - classified(body_type.field_rules()) == set()


def test_the_manual_lists_what_is_refused_everywhere_and_what_is_renamed():
    section = (ROOT / "docs/server.md").read_text().split("\n## Request fields\n")[1].split("\n## ")[0]
    listed = set(re.findall(r"`(\w+)`", section))
    assert {*tables.UNSUPPORTED, *tables.RENAMED} - listed == set()


@pytest.mark.parametrize(
    ("route", "name", "asks", "asks_nothing"),
    [
        ("v1/completions", "num_beams", 4, 1),
        ("v1/completions", "length_penalty", 2, 1.0),
        ("v1/completions", "no_repeat_ngram_size", 3, 0),
        ("v1/completions", "attention_mask", [0, 1], [1, 1]),
        ("v1/completions", "attention_mask", [[1, 1], [0, 1]], [[1, 1], [1]]),
        ("v1/completions", "position_ids", [5, 6], None),
        ("v1/completions", "kv_transfer_params", {"do_remote_decode": True}, {}),
        ("v1/completions", "messages", HELLO, []),
        ("v1/completions", "top_logprobs", 2, 0),
        ("v1/completions", "reasoning_effort", "low", None),
        ("v1/chat/completions", "thinking_token_budget", 0, -1),  # this server has no reasoning parser
        ("v1/chat/completions", "prompt_embeds", "AAAA", None),
        ("v1/chat/completions", "modalities", ["text", "audio"], ["text"]),
        ("v1/chat/completions", "web_search_options", {}, None),
        ("v1/chat/completions", "extra_body", {"top_k": 1}, {}),
        ("v1/embeddings", "embed_dtype", "float16", "float32"),
        ("v1/embeddings", "latent_steps", 2, 0),
        ("v1/embeddings", "chat_template_kwargs", {"a": 1}, {}),
        ("v1/embed_tokens", "truncate_prompt_tokens", 1, None),
        ("tokenize", "prompt_parts", [{"type": "text", "text": "b"}], []),
        ("tokenize", "tools", [TOOL], []),
        ("detokenize", "prompt", "a", ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lacking_field_is_refused_unless_it_asks_for_nothing(post, route, name, asks, asks_nothing):
    refused = post(route, **{name: asks})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, name)
    assert refused.json()["error"]["message"].startswith(name)
    answered = post(route, **{name: asks_nothing})
    assert (answered.status_code, answered.headers.get("x-ignored-fields")) == (200, None)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [*HELLO, {"role": "assistant", "function_call": {"name": "f"}}]}, "messages[1].function_call"),
        ({"messages": [{"role": "assistant", "refusal": "No."}]}, "messages[0].refusal"),
        ({"messages": [{"role": "user", "content": ["a", {"file": {}}]}]}, "messages[0].content[1].file"),
        ({"tools": [TOOL | {"defer_loading": True}], "tool_choice": "none"}, "tools[0].defer_loading"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema"),
        ({"response_format": {"type": "text", "json_schema": {"schema": {}}}}, "response_format"),
        ({"vllm_xargs": {"kv_transfer_params": {"a": 1}}}, "vllm_xargs.kv_transfer_params"),
        ({"max_new_tokens": 3}, "max_new_tokens"),
        (
            {
                "structured_outputs": {"json": {"type": "null"}},
                "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
            },
            "response_format",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nested_fields_and_fields_that_disagree_are_refused(post, fields, param):
    response = post("v1/chat/completions", **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_the_names_of_transformers_mean_what_they_mean_there(post, reference):
    how = {"max_new_tokens": 7, "min_new_tokens": 7, "do_sample": False, "temperature": 2.0}
    expected = reference.model.generate(torch.tensor([[5, 6, 7]]), **how)[0, 3:].tolist()
    plain = {"prompt": [5, 6, 7], "max_tokens": None, "ignore_eos": None, "return_token_ids": True}
    assert post("v1/completions", **plain, **how).json()["choices"][0]["token_ids"] == expected
    stopped = post(
        "v1/completions", structured_outputs={"regex": "ab"}, stop_strings=["b"], num_return_sequences=3
    ).json()
    assert [choice["text"] for choice in stopped["choices"]] == ["a"] * 3
    assert post("v1/completions", max_completion_tokens=5).json()["usage"]["completion_tokens"] == 5


@pytest.mark.parametrize(
    ("name", "value"),
    [("json", {}), ("regex", "a"), ("choice", ["a"]), ("grammar", 'root ::= "a"'), ("whitespace_pattern", " ")],
)
def test_a_guided_field_is_refused_with_the_name_to_use(post, name, value):
    for route in ("v1/completions", "v1/chat/completions"):
        error = post(route, **{f"guided_{name}": value}).json()["error"]
        assert error["param"] == f"guided_{name}"
        assert error["message"].endswith(f"use structured_outputs.{name}.")


@pytest.mark.parametrize(("bias", "text"), [(-100, "[1]"), (100, "[_1_]")])
def test_structured_outputs_takes_a_whitespace_pattern(post, bias, text):
    structure = {"json": {"const": [1]}, "whitespace_pattern": "_"}
    response = post("v1/completions", max_tokens=5, structured_outputs=structure, logit_bias={"62": bias})
    assert response.json()["choices"][0]["text"] == text


def test_use_activation_is_normalize(post):
    def vector(**fields):
        return post("v1/embeddings", **fields).json()["data"][0]["embedding"]

    assert vector(use_activation=False) == pytest.approx(vector(normalize=False), abs=1e-4)
    assert vector(use_activation=False) != pytest.approx(vector(), abs=1e-2)


@pytest.mark.parametrize("route", ["v1/chat/completions", "tokenize"])
@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({}, "/"),
        ({"reasoning_effort": "none"}, "none/False"),
        ({"reasoning_effort": "high"}, "high/True"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, "low/False"),
        ({"messages": [{"role": "assistant", "content": "Hello", "reasoning": "Hm"}]}, "/Hm"),
    ],
)
def test_the_template_hears_of_reasoning(post, llm, route, fields, shown):
    template = "{{ messages[0].content }}{{ reasoning_effort }}/{{ enable_thinking }}"
    template += "{{ messages[0].reasoning_content }}"
    body = {"prompt": None, "messages": HELLO, "chat_template": template, "add_special_tokens": False}
    answer = post(route, **body | fields, return_token_ids=True).json()
    assert llm.get_tokenizer().decode(answer.get("tokens") or answer["prompt_token_ids"]) == "Hello" + shown


@pytest.mark.parametrize("route", ROUTES)
def test_an_unknown_field_is_named_in_a_header_and_a_harmless_one_is_not(post, route):
    response = post(route, latent_step=2, user="me", use_cache=True, temperature=0, unset=None)
    assert (response.status_code, response.headers["x-ignored-fields"]) == (200, "latent_step")
    assert "X-Ignored-Fields" in response.headers["access-control-expose-headers"]


def test_a_stream_names_nested_unknown_fields_once_each(post, caplog):
    part = {"type": "text", "text": "a", "txet": "b", "cache_control": {"type": "ephemeral"}}
    for _ in range(2):
        response = post(
            "v1/chat/completions",
            messages=[{"role": "user", "content": [part], "nmae": "x"}] * 2,
            stream=True,
            stream_options={"include_usage": True, "include_obfuscation": False, "usage": True},
            vllm_xargs={"steer": 1},
        )
    assert response.text.endswith("data: [DONE]\n\n")
    named = "messages.content.txet, messages.nmae, stream_options.usage, vllm_xargs.steer"
    assert response.headers["x-ignored-fields"] == named
    assert caplog.text.count("messages.content.txet") == 1


def test_the_header_is_bounded_and_plain(post):
    odd = post("v1/completions", **{"a\r\nb: é,": 1})
    assert odd.headers["x-ignored-fields"] == "a%0D%0Ab%3A%20%C3%A9%2C"
    many = {f"{number}{'é' * 500}": 1 for number in range(100)}
    assert list(map(len, post("v1/completions", **many).headers["x-ignored-fields"].split(", "))) == [64] * 16
    assert post("v1/completions", **many, num_beams=2).status_code == 400


def test_extra_args_in_python(caplog):
    with pytest.raises(InputError, match="extra_args.kv_transfer_params is not supported"):
        SamplingParams(extra_args={"kv_transfer_params": {"do_remote_decode": True}})
    SamplingParams(extra_args={"for_a_plug_in": 1, "kv_transfer_params": None})
    assert "extra_args.for_a_plug_in" in caplog.text
