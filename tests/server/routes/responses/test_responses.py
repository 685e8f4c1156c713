"""/v1/responses through the openai client. It must say what the same chat says, which is tied to transformers."""

import base64
import io
import json
from contextlib import contextmanager
from functools import partial

import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from intarsia.client import multipart_body
from intarsia.server.routes.responses.items import OutputItems
from intarsia.server.routes.responses.tools import ToolSet
from intarsia.server.settings import Settings
from tests.support.payloads import encoded
from tests.support.scripted import hermes_call, saying
from tests.support.serving import serve_in_thread
from tests.support.tiny_audio import as_file, clip
from tests.support.tiny_vision import picture

LETTERS = {"allowed_token_ids": list(range(64, 90))}
GREEDY = {"model": "tiny", "temperature": 0, "extra_body": LETTERS}
ASK = GREEDY | {"max_output_tokens": 6}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Move(pydantic.BaseModel):
    up: bool


MOVE = {"type": "function", "name": "move", "parameters": Move.model_json_schema() | {"additionalProperties": False}}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": ".*"}}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"q": {}}}}
GAME = {"type": "namespace", "name": "game", "description": "", "tools": [MOVE]}


@contextmanager
def client_of(llm, **settings):
    with (
        serve_in_thread(llm._service, Settings(["tiny"], **settings)) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client(shared_llm):
    with client_of(shared_llm) as client:
        yield client


@pytest.fixture(scope="module")
def thinker(thinking_llm):
    with client_of(thinking_llm, enable_auto_tool_choice=True, tool_call_parser="hermes") as client:
        client.token_id = thinking_llm.get_tokenizer().convert_tokens_to_ids
        client.saying = partial(saying, thinking_llm)
        yield client


def user(content):
    return {"role": "user", "content": content}


def chat(client, *messages, **more):
    return client.chat.completions.create(messages=messages, max_tokens=6, **GREEDY, **more)


def assert_as_chat(response, answer):
    assert response.output_text == answer.choices[0].message.content != ""
    assert (response.usage.input_tokens, response.usage.output_tokens) == (answer.usage.prompt_tokens, 6)


def streamed(client, **ask):
    """The last event's response. Each event must be one that the client's own types accept."""
    with client.responses.with_streaming_response.create(**ask, stream=True) as raw:
        lines = [line for line in raw.iter_lines() if line]
    events = [EVENT.validate_json(line.removeprefix("data: ")) for line in lines[1::2]]
    assert [f"event: {event.type}" for event in events] == lines[::2]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    response = events[-1].response
    for index, item in enumerate(response.output):
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.output_index == index]
        assert "".join(deltas) == streamed_text(item)
    return response


def streamed_text(item):
    match item.type:
        case "function_call":
            return item.arguments
        case "custom_tool_call":
            return item.input
        case "tool_search_call":
            return ""
    return item.content[0].text


def test_text_whole_and_streamed(client):
    raw = client.responses.with_raw_response.create(input="Hi", instructions="Be brief.", **ASK)
    whole = Response.model_validate_json(raw.text)
    expected = chat(client, {"role": "system", "content": "Be brief."}, user("Hi"))
    assert "x-ignored-fields" not in raw.headers
    for response in (whole, streamed(client, input="Hi", instructions="Be brief.", **ASK)):
        assert_as_chat(response, expected)
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert client.responses.retrieve(response.id).output_text == response.output_text


def test_logprobs(client):
    response = client.responses.create(input="Hi", include=["message.output_text.logprobs"], top_logprobs=2, **ASK)
    expected = chat(client, user("Hi"), logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [one.to_dict() for one in response.output[0].content[0].logprobs] == [one.to_dict() for one in expected]

    as_in_a_chat = client.responses.create(input="Hi", **ASK | {"extra_body": LETTERS | {"logprobs": True}})
    assert [one.token for one in as_in_a_chat.output[0].content[0].logprobs] == [one.token for one in expected]


def test_rows_are_not_sent_again_in_a_later_turn(client, reference):
    rows = {"type": "prompt_embeds", "data": encoded(reference.random_rows(9))}
    first = client.responses.create(input=[user([rows, {"type": "input_text", "text": "a"}])], instructions="x", **ASK)
    second = streamed(client, input="b", previous_response_id=first.id, **ASK)
    client.responses.delete(first.id)
    third = client.responses.create(input="c", previous_response_id=second.id, **ASK)

    messages = [user([rows, {"type": "text", "text": "a"}])]  # without the first turn's instructions
    for before, response, text in ((first, second, "b"), (second, third, "c")):
        messages += {"role": "assistant", "content": before.output_text}, user(text)
        assert_as_chat(response, chat(client, *messages))
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)


def test_rows_in_a_multipart_body(client, reference):
    rows = reference.random_rows(9)
    body = {"input": [user([{"type": "prompt_embeds", "data": rows}])], "temperature": 0, "max_output_tokens": 6}
    content, headers = multipart_body(body | LETTERS)
    response = Response.model_validate(
        httpx.post(f"{client.base_url}responses", content=content, headers=headers).json()
    )
    assert_as_chat(response, chat(client, user([{"type": "prompt_embeds", "data": encoded(rows)}])))


def test_the_output_can_be_sent_back_as_input(client):
    first = client.responses.create(input="a", store=False, **ASK)
    second = client.responses.create(input=[user("a"), *first.output, user("b")], **ASK)
    assert_as_chat(second, chat(client, user("a"), {"role": "assistant", "content": first.output_text}, user("b")))
    with pytest.raises(openai.NotFoundError, match="previous_response_id"):
        client.responses.create(input="b", previous_response_id=first.id, **ASK)


def test_the_store_forgets_what_has_been_unused_longest(llm, reference):
    with client_of(llm, max_stored_response_bytes=5000) as client:
        first, second = (client.responses.create(input="a", **ASK) for _ in range(2))
        for _ in range(4):
            client.responses.retrieve(first.id)
            client.responses.create(input="a", **ASK)
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(second.id)
        rows = {"type": "prompt_embeds", "data": encoded(reference.random_rows(99))}
        assert client.responses.create(input=[user([rows])], **ASK).store is False
        assert client.responses.retrieve(first.id).store


def test_an_image(vision_of):
    picture(20, 20).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + encoded(file.getvalue())
    with client_of(vision_of("llava")[0]) as client:
        response = client.responses.create(
            input=[user([{"type": "input_image", "image_url": url, "detail": "auto"}])], **ASK
        )
        assert_as_chat(response, chat(client, user([{"type": "image_url", "image_url": {"url": url}}])))


def test_audio(audio_of):
    part = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(as_file(clip(1))).decode(), "format": "wav"},
    }
    with client_of(audio_of("ultravox")[0]) as client:
        first = client.responses.create(input=[user([part])], **ASK)
        assert_as_chat(first, chat(client, user([part])))
        second = client.responses.create(input="a", previous_response_id=first.id, **ASK)
        assert_as_chat(
            second, chat(client, user([part]), {"role": "assistant", "content": first.output_text}, user("a"))
        )


def test_structured_output(client):
    ask = {"model": "tiny", "input": "a", "text_format": Move}
    ask["extra_body"] = {"structured_outputs": {"disable_any_whitespace": True}}
    with client.responses.stream(**ask) as stream:
        responses = stream.get_final_response(), client.responses.parse(**ask)
    assert all(isinstance(one.output_parsed, Move) and one.status == "completed" for one in responses)


def test_reasoning_then_a_call_and_then_its_result(thinker):
    start, end = thinker.token_id(["<think>", "</think>"])
    ask = {"model": "tiny", "tools": [MOVE], "parallel_tool_calls": False, "input": "<think>"}
    ask |= {"tool_choice": {"type": "function", "name": "move"}}
    ask["extra_body"] = {"seed": 1, "thinking_token_budget": 5, "logit_bias": {start: -100, end: -100, 70: 8}}
    whole = thinker.responses.create(**ask)
    for response in (whole, streamed(thinker, **ask)):
        reasoning, call = response.output
        assert (reasoning.type, call.name, response.status) == ("reasoning", "move", "completed")
        assert reasoning.content[0].text == whole.output[0].content[0].text != ""
        assert json.loads(call.arguments) in ({"up": True}, {"up": False})
        assert response.usage.output_tokens_details.reasoning_tokens == 6

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "</think>"}
    remembered = thinker.responses.create(input=[result], previous_response_id=response.id, **ASK)
    replayed = thinker.responses.create(input=[user("<think>"), *response.output, result], **ASK)
    turn = f"{reasoning.content[0].text}move{json.dumps(json.loads(call.arguments))}"
    expected = chat(thinker, user(f"<think>{turn}</think>"))
    assert_as_chat(remembered, expected)
    assert_as_chat(replayed, expected)


def test_custom_and_namespaced_tools_are_functions_to_the_model(thinker):
    calls = hermes_call("patch", input='a\n"b"') + hermes_call("game__move", up=True)
    ask = {"model": "tiny", "input": "a", "tools": [PATCH, GAME]}
    ask["extra_body"] = thinker.saying(calls) | {"truncate_prompt_tokens": 8}  # The tools would fill the context.
    for response in (thinker.responses.create(**ask), streamed(thinker, **ask)):
        patch, move = response.output
        assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", 'a\n"b"')
        assert (move.type, move.namespace, move.name, move.arguments) == (
            "function_call",
            "game",
            "move",
            '{"up": true}',
        )

    results = [
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "b"},
        {"type": "function_call_output", "call_id": move.call_id, "output": "c"},
    ]
    expected = chat(thinker, user('apatch{"input": "a\\n\\"b\\""}game__move{"up": true}bc'))
    assert_as_chat(thinker.responses.create(input=results, previous_response_id=response.id, **ASK), expected)
    assert_as_chat(thinker.responses.create(input=[user("a"), *response.output, *results], **ASK), expected)


def test_the_model_is_told_of_a_namespace_and_of_a_custom_tools_grammar():
    tools = ToolSet()
    tools.add([(GAME | {"description": "A game.", "tools": [PATCH | {"description": "Edits."}, MOVE]}, "tools[0]")])
    patch, move = (tool["function"] for tool in tools.for_chat("auto")["tools"])
    assert (patch["name"], patch["description"], move["name"]) == ("game__patch", "A game.\n\nEdits.", "game__move")
    assert patch["parameters"]["properties"]["input"]["description"].endswith("regex grammar:\n.*")


def test_a_tool_that_a_search_has_found_stays_in_the_conversation(thinker):
    ask = {"model": "tiny", "tools": [SEARCH]}
    first = streamed(thinker, input="a", **ask, extra_body=thinker.saying(hermes_call("tool_search", q="b")))
    [search] = first.output
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"q": "b"})

    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [GAME]}
    second = thinker.responses.create(input=[found], previous_response_id=first.id, **ASK)
    third = thinker.responses.create(input="c", previous_response_id=second.id, **ASK)
    prompt = """['up']game__moveatool_search{"q": "b"}These tools can now be called: game__move."""
    assert_as_chat(second, chat(thinker, user(prompt)))
    assert_as_chat(third, chat(thinker, user(f"{prompt}{second.output_text}c")))


def test_hosted_tools_and_those_that_are_not_allowed_are_not_shown(thinker):
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "move"}]}
    tools = [{"type": "web_search"}, PATCH, MOVE]
    raw = thinker.responses.with_raw_response.create(
        input="a", tools=tools, tool_choice=allowed, text={"verbosity": "low"}, **ASK
    )
    assert_as_chat(raw.parse(), chat(thinker, user("['up']movea")))
    assert raw.headers["x-ignored-fields"] == "text.verbosity, tools.web_search"
    assert [tool.type for tool in raw.parse().tools] == ["custom", "function"]


def test_instructions_and_a_developer_message_are_joined_for_a_template_that_takes_one(llm):
    template = (
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}"
        "{{ m.role }}:{{ m.content }}{% endfor %}"
    )
    ask = ASK | {"extra_body": LETTERS | {"chat_template": template}}
    with client_of(llm, trust_request_chat_template=True) as client:
        response = client.responses.create(
            instructions="a", input=[{"role": "developer", "content": "b"}, user("c")], **ask
        )
        messages = [{"role": "system", "content": "a\n\nb"}, user("c")]
        expected = client.chat.completions.create(messages=messages, max_tokens=ask.pop("max_output_tokens"), **ask)
    assert_as_chat(response, expected)


def test_a_client_of_open_responses_gets_that_specifications_events(thinker):
    body = {"input": "<think>", "max_output_tokens": 2, "stream": True} | LETTERS
    url = f"{thinker.base_url}responses"
    plain, opened = (httpx.post(url, json=body, headers=one).text for one in ({}, {"OpenResponses-Version": "latest"}))
    assert "event: response.reasoning_text.delta" in plain and "[DONE]" not in plain
    assert "event: response.reasoning.delta" in opened and opened.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"input": None}, "input", "input"),
        ({"input": []}, "input", "input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "must be of the type"),
        ({"input": [user([{"type": "input_file", "file_id": "a"}])]}, "input[0].content[0]", "is a file"),
        ({"input": [user([{"type": "prompt_embeds", "data": "AAAA"}])]}, "input", "input"),
        ({"input": "a" * 999}, "input", "maximum context length"),
        ({"max_output_tokens": 0}, "max_output_tokens", "max_output_tokens"),
        ({"tools": [{"type": "file_search"}]}, "tools[0]", "no built-in"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice", "no built-in"),
        ({"tools": [GAME, MOVE | {"name": "game__move"}]}, "tools[1]", "the same name"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"n": 2}, "n", "not supported"),
        ({"num_return_sequences": 2}, "num_return_sequences", "not supported"),
        ({"num_beams": 2}, "num_beams", "not supported"),
    ],
    ids=range(15),
)
def test_refusals_name_the_field(client, fields, param, message):
    error = httpx.post(f"{client.base_url}responses", json={"input": "a"} | fields).json()["error"]
    assert (error["code"], error["param"]) == (400, param) and message in error["message"]


def test_truncation_and_unknown_fields(client):
    raw = client.responses.with_raw_response.create(
        model="tiny", input="a" * 999, truncation="auto", max_output_tokens=8, extra_body={"temprature": 0}
    )
    assert (raw.parse().usage.input_tokens, raw.headers["x-ignored-fields"]) == (120, "temprature")
    long = client.responses.create(model="tiny", input="a" * 999, truncation="auto", max_output_tokens=128)
    assert long.usage.input_tokens == 64


def test_one_delta_may_end_a_call_and_go_on_with_text():
    items = OutputItems(ToolSet())
    opening = {"index": 0, "id": "call", "function": {"name": "f", "arguments": '{"a": '}}
    for delta in (
        {"tool_calls": [opening]},
        {"content": "Done.", "tool_calls": [{"index": 0, "function": {"arguments": "1}"}}]},
    ):
        list(items.add(delta, []))
    list(items.end("completed"))
    call, message = items.items
    assert (call["arguments"], message["content"][0]["text"]) == ('{"a": 1}', "Done.")


def test_a_failure_in_a_stream_is_its_last_event(client):
    impossible = {"allowed_token_ids": [70], "structured_outputs": {"regex": "[0-9]"}}
    response = streamed(client, model="tiny", input="a", extra_body=impossible)
    assert response.status == "failed" and "No token" in response.error.message
