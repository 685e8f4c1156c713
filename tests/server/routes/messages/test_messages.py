"""/v1/messages over plain HTTP. It must say what the same chat says, which is tied to transformers."""

import io
import json
from contextlib import contextmanager
from functools import partial

import httpx
import pytest

from intarsia.client import multipart_body
from intarsia.server.app import create_app
from intarsia.server.http.json_parser import parse_json
from intarsia.server.launcher import TimedServer
from intarsia.server.replicas.replica import call_app
from intarsia.server.replicas.router import create_router
from intarsia.server.routes.messages.content import ContentBlocks
from intarsia.server.settings import Settings
from tests.support.payloads import encoded
from tests.support.scripted import hermes_call, saying
from tests.support.serving import running, serve_in_thread, slowed
from tests.support.tiny_vision import picture

GREEDY = {"temperature": 0, "max_tokens": 6, "allowed_token_ids": list(range(64, 90))}
UP = {"type": "object", "properties": {"up": {"type": "boolean"}}, "required": ["up"], "additionalProperties": False}
MOVE = {"name": "move", "input_schema": UP}


@contextmanager
def client_of(llm, **settings):
    settings = Settings(["tiny"], api_key=["key"], enable_auto_tool_choice=True, tool_call_parser="hermes", **settings)
    with (
        serve_in_thread(llm._service, settings) as url,
        httpx.Client(base_url=url, headers={"x-api-key": "key"}, timeout=60) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def http(shared_llm):
    with client_of(shared_llm) as client:
        yield client


@pytest.fixture(scope="module")
def thinker(thinking_llm):
    with client_of(thinking_llm) as client:
        yield client


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def text(content):
    return {"type": "text", "text": content}


def post(http, route, **body):
    response = http.post(f"/v1/{route}", json=body)
    assert response.status_code == 200, response.text
    return response


def events_in(lines):
    lines = [line for line in lines if line]
    events = [json.loads(line.removeprefix("data: ")) for line in lines[1::2]]
    assert [f"event: {event['type']}" for event in events] == lines[::2]
    return events


def streamed(http, **body):
    """Puts the message together from its events, as a client does."""
    start, *events, ending, stop = events_in(post(http, "messages", **body, stream=True).iter_lines())
    assert [event["type"] for event in (start, ending, stop)] == ["message_start", "message_delta", "message_stop"]
    blocks = start["message"]["content"]
    block = None
    for event in events:
        assert event["index"] == len(blocks)
        assert (block is None) == (event["type"] == "content_block_start")
        if event["type"] == "content_block_start":
            block = event["content_block"]
        elif event["type"] == "content_block_delta":
            [key] = event["delta"].keys() - {"type"}
            block[key] = block.get(key, "") + event["delta"][key]
        else:
            if "partial_json" in block:
                block["input"] = json.loads(block.pop("partial_json"))
            blocks.append(block)
            block = None
    return start["message"] | ending["delta"] | {"usage": ending["usage"]}


def both_ways(http, **body):
    return post(http, "messages", **body).json(), streamed(http, **body)


def assert_as_chat(http, body, *messages, **chat_fields):
    chat = post(http, "chat/completions", messages=messages, **GREEDY, **chat_fields).json()
    prompt_tokens = chat["usage"]["prompt_tokens"]
    for message in both_ways(http, **GREEDY, **body):
        assert message["content"] == [text(chat["choices"][0]["message"]["content"])]
        assert (message["usage"]["input_tokens"], message["usage"]["output_tokens"]) == (prompt_tokens, 6)
        assert (message["type"], message["model"], message["stop_reason"]) == ("message", "tiny", "max_tokens")
    assert post(http, "messages/count_tokens", **body).json() == {"input_tokens": prompt_tokens}


def test_text_with_a_system_prompt(http):
    turns = [user("a"), assistant("b"), {"role": "system", "content": "c"}, user("d")]
    system = [text("x-anthropic-billing-header: 1"), text("e") | {"cache_control": {"type": "ephemeral"}}]
    cleared = {"role": "system", "content": "f", "clear_at": "next_user_message"}
    assert_as_chat(http, {"system": system, "messages": [cleared, *turns]}, {"role": "system", "content": "e"}, *turns)


def test_through_a_router_of_replicas(llm):
    settings = Settings(["tiny"], api_key=["key"])
    router = create_router([partial(call_app, create_app(llm._service, settings))], settings)
    with running(TimedServer(router, 30, log_config=None)) as url, httpx.Client(base_url=url) as http:
        assert http.post("/v1/messages").json()["error"]["type"] == "authentication_error"
        http.headers["x-api-key"] = "key"
        assert_as_chat(http, {"messages": [user("a")]}, user("a"))


def test_an_answer_that_has_been_begun_is_continued(http):
    turns = [user("a"), assistant("b")]
    assert_as_chat(http, {"messages": turns}, *turns, continue_final_message=True, add_generation_prompt=False)


def test_an_empty_message_of_the_user_ends_the_assistants_turn(http):
    turns = [user("a"), assistant("b")]
    assert_as_chat(http, {"messages": [*turns, user([])]}, *turns, user(""))


def test_rows_as_base64_and_in_a_form(http, reference):
    rows = reference.random_rows(9)
    part = {"type": "prompt_embeds", "data": encoded(rows)}
    body = {"system": [part], "messages": [user([part, text("a")])]}
    assert_as_chat(http, body, {"role": "system", "content": [part]}, *body["messages"])

    part = part | {"data": rows}
    content, headers = multipart_body({"system": [part], "messages": [user([part, text("a")])]} | GREEDY)
    from_form = http.post("/v1/messages", content=content, headers=headers).json()
    assert from_form["content"] == post(http, "messages", **body, **GREEDY).json()["content"]


def test_a_picture_from_the_user_and_from_a_tool(vision_of):
    picture(20, 20).save(file := io.BytesIO(), "PNG")
    data = encoded(file.getvalue())
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
    turns = [user([block]), assistant([use]), user([{"type": "tool_result", "tool_use_id": "1", "content": [block]}])]
    calling = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}
    with client_of(vision_of("llava")[0]) as http:
        result = {"role": "tool", "tool_call_id": "1", "content": [part]}
        assert_as_chat(http, {"messages": turns}, user([part]), calling, result)


def test_why_a_message_has_ended(http, llm):
    body = {"messages": [user("a")], "max_tokens": 32000} | saying(llm, "abcd")
    for message in both_ways(http, **body):
        assert (message["content"], message["stop_reason"], message["stop_sequence"]) == (
            [text("abcd")],
            "end_turn",
            None,
        )
    for message in both_ways(http, **body, stop_sequences=["cd"]):
        assert (message["content"], message["stop_reason"]) == ([text("ab")], "stop_sequence")
        assert message["stop_sequence"] == "cd"


def test_text_and_calls_and_then_their_results(thinker, thinking_llm):
    said = saying(thinking_llm, "b" + hermes_call("move", up=True) + hermes_call("move", up=False))
    body = {"messages": [user("a")], "tools": [MOVE], "max_tokens": 120}
    for message in both_ways(thinker, **body, **said):
        words, up, down = message["content"]
        assert (words, up["input"], down["input"]) == (text("b"), {"up": True}, {"up": False})
        assert (up["name"], message["stop_reason"]) == ("move", "tool_use")
    alone = {"type": "auto", "disable_parallel_tool_use": True}
    for one_call in ({"tool_choice": alone}, {"parallel_tool_calls": False}):
        assert len(post(thinker, "messages", **body, **said, **one_call).json()["content"]) == 2

    results = [
        {"type": "tool_result", "tool_use_id": up["id"], "content": "c"},
        {"type": "tool_result", "tool_use_id": down["id"], "is_error": True, "content": [text("d")]},
    ]
    turns = [user("a"), assistant(message["content"]), user([*results, text("e")])]
    prompt = """['up']moveabmove{"up": true}move{"up": false}cThe tool failed.\nde"""
    assert_as_chat(thinker, {"messages": turns, "tools": [MOVE]}, user(prompt))


def test_a_deferred_tool_is_shown_once_a_block_refers_to_it(thinker):
    tools = [MOVE | {"name": name, "defer_loading": name != "f"} for name in "fghi"]
    assert_as_chat(thinker, {"messages": [user("a")], "tools": tools}, user("['up']fa"))

    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "g"}]}
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "h"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": MOVE}},
    ]
    body = {"messages": [user([found]), {"role": "system", "content": changes}], "tools": tools}
    assert_as_chat(thinker, body, user("['up']g['up']h['up']moveg can now be called."))


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "move"}], ids=["any", "tool"])
def test_thinking_within_its_budget_and_then_a_forced_call(thinker, thinking_llm, choice):
    start, end = thinking_llm.get_tokenizer().convert_tokens_to_ids(["<think>", "</think>"])
    body = {"messages": [user("<think>")], "tools": [MOVE], "tool_choice": choice | {"disable_parallel_tool_use": True}}
    body |= {"thinking": {"type": "enabled", "budget_tokens": 3}, "max_tokens": 100, "temperature": 0}
    for message in both_ways(thinker, **body, logit_bias={start: -100, end: -100, 70: 50}):
        thought, call = message["content"]
        assert (thought["thinking"], call["name"], message["stop_reason"]) == ("ggg", "move", "tool_use")
        assert thought["signature"] and call["input"] in ({"up": True}, {"up": False})

    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "b"}
    turns = [user("a"), assistant([{"type": "redacted_thinking", "data": "x"}, thought, call]), user([result])]
    assert_as_chat(thinker, {"messages": turns}, user(f"agggmove{json.dumps(call['input'])}b"))


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({}, "/"),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "True/"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}, "True/high"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "False/none"),
    ],
    ids=["default", "enabled", "adaptive", "disabled"],
)
def test_the_template_is_told_whether_to_think(llm, fields, shown):
    template = "{{ messages[0].content }}"
    body = {"messages": [user("a")], "chat_template": "{{ enable_thinking }}/{{ reasoning_effort }}" + template}
    with client_of(llm, trust_request_chat_template=True) as http:
        assert_as_chat(http, body | fields, user(f"{shown}a"), chat_template=template)


def test_structured_output(http):
    config = {"format": {"type": "json_schema", "schema": UP}}
    body = {"messages": [user("a")], "max_tokens": 30, "structured_outputs": {"disable_any_whitespace": True}}
    [block] = post(http, "messages", **body, output_config=config).json()["content"]
    assert json.loads(block["text"]) in ({"up": True}, {"up": False})


def test_cached_tokens_are_counted_apart_if_the_operator_allows_it(llm):
    body = {"messages": [user("a" * 20)]}
    with client_of(llm, enable_prompt_tokens_details=True) as http:
        total = post(http, "messages/count_tokens", **body).json()["input_tokens"]
        first, second = (message["usage"] for message in both_ways(http, **body, **GREEDY))
    cached = (total - 1) // 4 * 4  # Only whole pages are reused, and the last token is always computed.
    assert (first["input_tokens"], first["cache_read_input_tokens"]) == (total, 0)
    assert (second["input_tokens"], second["cache_read_input_tokens"]) == (total - cached, cached)


def test_what_has_no_effect_is_accepted_and_what_is_unknown_is_named(http):
    body = {"messages": [user("a")], "metadata": {"user_id": "a"}, "cache_control": {"type": "ephemeral"}} | GREEDY
    body["context_management"] = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    assert "x-ignored-fields" not in post(http, "messages?beta=true", **body).headers
    odd = {"thinking": {"type": "enabled", "budget_tokens": 9}, "output_config": {"a\n": 1}, "b\n": 1}
    odd["tools"] = [MOVE | {"input_examples": [{}], "defer_loading": True}]
    named = post(http, "messages", **body, **odd).headers["x-ignored-fields"]
    assert named == "b%0A, output_config.a%0A, thinking.budget_tokens, tools.input_examples"


def test_a_count_goes_beyond_the_context(http):
    short, long = (post(http, "messages/count_tokens", messages=[user("a" * size)]).json() for size in (1, 1000))
    assert long["input_tokens"] - short["input_tokens"] == 999


REFUSALS = [
    ({"max_tokens": None}, "max_tokens: Field required"),
    ({"max_tokens": 0}, "max_tokens: Input should be greater than or equal to 1"),
    ({"max_new_tokens": 2}, "max_new_tokens"),
    ({"max_completion_tokens": 2}, "max_completion_tokens is not supported"),
    ({"stop": ["a"], "stop_sequences": ["b"]}, "stop contradicts"),
    ({"system": "a", "messages": [user([{"type": "prompt_embeds", "data": "AAAA"}])]}, "A part of messages"),
    ({"messages": []}, "messages: List should have at least 1"),
    ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0] must have the role"),
    ({"messages": [user(None)]}, "messages[0].content must be text or a list of blocks"),
    ({"messages": [user([{"type": "server_tool_use"}])]}, "messages[0].content[0] must be of the type"),
    ({"messages": [user([{"type": "image", "source": {"type": "file"}}])]}, "no stored files"),
    ({"messages": [user([{"type": "document", "source": {"type": "base64"}}])]}, "Send a PDF as"),
    ({"messages": [user("a" * 999)]}, "prompt is too long"),
    ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "no built-in tools"),
    ({"tools": [{"name": "f"}]}, "tools[0] needs input_schema"),
    ({"tools": [MOVE], "tool_choice": {"type": "tool"}}, "needs a name"),
    ({"output_config": {"effort": "much"}}, "output_config.effort"),
    ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management is not"),
    ({"n": 2}, "n is not supported"),
    ({"logprob_token_ids": [1]}, "logprob_token_ids is not supported"),
]


@pytest.mark.parametrize(("fields", "cause"), REFUSALS, ids=range(len(REFUSALS)))
def test_refusals_name_their_cause(http, fields, cause):
    response = http.post("/v1/messages", json={"messages": [user("a")], "max_tokens": 1} | fields)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("route", ["/v1/messages", "/v1/messages/count_tokens"])
def test_every_error_has_anthropics_shape(http, route):
    body = {"messages": [user("a")], "max_tokens": 1}
    responses = [
        (http.post(route, json=body, headers={"x-api-key": "other"}), 401, "authentication_error"),
        (http.post(route, json=body | {"model": "other"}), 404, "not_found_error"),
        (http.post(route, content="{"), 400, "invalid_request_error"),
        (http.post(route, json=body, headers={"content-encoding": "gzip"}), 400, "invalid_request_error"),
        (http.get(route), 405, "invalid_request_error"),
    ]
    for response, status, error_type in responses:
        error = {"type": error_type, "message": response.json()["error"]["message"]}
        assert (response.status_code, response.json()) == (status, {"type": "error", "error": error})
    with_bearer = {"x-api-key": "other", "authorization": "Bearer key"}
    assert http.post(route, json=body, headers=with_bearer).status_code == 200


def test_a_client_that_goes_on_from_a_thread_is_told_to_send_it_all(http):
    first = post(http, "messages", messages=[user("a")], max_tokens=1, thread={"type": "create"}).json()
    thread = {"type": "continue", "previous_message_id": first["id"]}
    second = http.post("/v1/messages", json={"messages": [user("b")], "thread": thread})
    assert (second.status_code, second.json()["error"]["details"]) == (404, {"error_code": "thread_not_found"})


def test_a_failure_in_a_stream_is_its_last_event(http):
    impossible = {"allowed_token_ids": [70], "structured_outputs": {"regex": "[0-9]"}}
    response = post(http, "messages", messages=[user("a")], max_tokens=2, stream=True, **impossible)
    *_, last = events_in(response.iter_lines())
    assert last["type"] == "error" and "No token" in last["error"]["message"]


def test_an_aborted_message_does_not_look_finished(llm):
    body = GREEDY | {"messages": [user("a")], "max_tokens": 100, "stream": True}
    with (
        client_of(llm, server_dev_mode=True) as http,
        slowed(llm),
        http.stream("POST", "/v1/messages", json=body) as raw,
    ):
        assert http.post("/pause?mode=abort").status_code == http.post("/resume").status_code == 200
        *_, last = events_in(raw.iter_lines())
    assert (last["type"], last["error"]["type"]) == ("error", "overloaded_error")


def test_arguments_that_are_cut_off_give_an_empty_input():
    content = ContentBlocks()
    list(content.add({"tool_calls": [{"index": 0, "id": "1", "function": {"name": "f", "arguments": '{"a": "b'}}]}))
    list(content.close())
    assert content.blocks == [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]


def test_a_calls_long_argument_is_not_taken_for_a_tensor():
    body = {"messages": [assistant([{"type": "tool_use", "input": {"data": "A" * 5000}}])]}
    assert parse_json([json.dumps(body).encode()]) == body
