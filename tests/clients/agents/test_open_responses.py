"""Responses and their events keep to the schema of Open Responses. The model is tiny, with random weights."""

import functools
import json
import operator

import httpx
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from intarsia.server.settings import Settings
from tests.support.serving import serve_in_thread

pytestmark = pytest.mark.clients

UP = {"type": "object", "properties": {"up": {"type": "boolean"}}, "required": ["up"], "additionalProperties": False}
MOVE = {"type": "function", "name": "move", "parameters": UP}
CHOICE = {"type": "function", "name": "move"}
COMPACT = {"structured_outputs": {"disable_any_whitespace": True}}
ONE_CALL = {"tools": [MOVE], "parallel_tool_calls": False, "bad_words": ["<think>"]}
# Each case has a request's fields, and the types of the items that it must give.
AGREED = {
    "text": ({"max_output_tokens": 3, "logit_bias": {70: 50}}, ["message"]),
    "logprobs": ({"max_output_tokens": 3, "logit_bias": {70: 50}, "top_logprobs": 2}, ["message"]),
    "labels": ({"max_output_tokens": 1, "prompt_cache_key": "a", "metadata": {"a": "b"}, "reasoning": {}}, ["message"]),
    "named": (ONE_CALL | {"tool_choice": CHOICE}, ["function_call"]),
    "allowed": (
        ONE_CALL | {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [CHOICE]}},
        ["function_call"],
    ),
    "hosted": ({"max_output_tokens": 1, "tools": [{"type": "web_search"}]}, ["message"]),
}
# On these, the specification and OpenAI differ.
DISPUTED = {
    "reasoning": (
        {"input": "<think>", "thinking_token_budget": 2, "max_output_tokens": 5, "logit_bias": {70: 50}},
        ["reasoning", "message"],
    ),
    "effort": ({"max_output_tokens": 1, "reasoning": {"effort": "minimal"}}, ["message"]),
    "schema": ({"text": {"format": {"type": "json_schema", "name": "a", "schema": UP}}} | COMPACT, ["message"]),
}
CASES = AGREED | DISPUTED
OPEN = {"OpenResponses-Version": "2026-04-24"}


@pytest.fixture(scope="module")
def url(start):
    template = (
        "{% for t in tools or [] %}{{ t.function.parameters.properties | list }}{{ t.function.name }}{% endfor %}"
    )
    llm = start(reasoning_parser="qwen3", chat_template=template + "{% for m in messages %}{{ m.content }}{% endfor %}")
    settings = Settings(["tiny"], enable_auto_tool_choice=True, tool_call_parser="hermes")
    with serve_in_thread(llm._service, settings) as address:
        yield f"{address}/v1/responses"


def answers(url, fields, headers):
    """Returns the JSON of the whole response, and that of each event."""
    body = {"input": "a", "temperature": 0} | fields
    whole = httpx.post(url, json=body, headers=headers)
    lines = httpx.post(url, json=body | {"stream": True}, headers=headers).raise_for_status().iter_lines()
    return whole.text, [line.removeprefix("data: ") for line in lines if line.startswith("data: {")]


def assert_events_keep_to_the_schema(events):
    from openresponses_types import types

    models = [model for name, model in vars(types).items() if name.endswith("StreamingEvent")]
    any_event = pydantic.TypeAdapter(functools.reduce(operator.or_, models))
    for event in events:
        any_event.validate_json(event, strict=True)


@pytest.mark.parametrize(("case", "headers"), [*((case, OPEN) for case in CASES), *((case, {}) for case in AGREED)])
def test_the_specifications_types_accept_it(url, case, headers):
    from openresponses_types.types import ResponseResource

    fields, item_types = CASES[case]
    whole, events = answers(url, fields, headers)
    ResponseResource.model_validate_json(whole, strict=True)
    assert_events_keep_to_the_schema(events)
    for response in (json.loads(whole), json.loads(events[-1])["response"]):
        assert [item["type"] for item in response["output"]] == item_types


@pytest.mark.parametrize("case", CASES)
def test_openais_types_accept_it(url, case):
    fields, item_types = CASES[case]
    whole, events = answers(url, fields, {})
    *_, last = map(pydantic.TypeAdapter(ResponseStreamEvent).validate_json, events)
    for response in (Response.model_validate_json(whole), last.response):
        assert [item.type for item in response.output] == item_types


def test_a_failed_stream(url):
    _, events = answers(url, {"allowed_token_ids": [70], "structured_outputs": {"regex": "[0-9]"}}, {})
    assert_events_keep_to_the_schema(events)
    assert json.loads(events[-1])["type"] == "response.failed"
