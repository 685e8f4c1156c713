"""Anthropic's Python client. It is imported in a fixture, so that the tests are collected without it."""

import io

import pydantic
import pytest

from intarsia import SamplingParams
from intarsia.server.settings import Settings
from tests.support.docs import run_snippet
from tests.support.payloads import encoded
from tests.support.reference import REAL_MODEL
from tests.support.scripted import hermes_call
from tests.support.serving import serve_in_thread
from tests.support.tiny_vision import picture

pytestmark = pytest.mark.clients

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "smol", "max_tokens": 40, "extra_body": {"temperature": 0}}


@pytest.fixture
def anthropic():
    import anthropic

    return anthropic


def client_at(url, key="key"):
    """Returns a client that refuses any response or event that its own types do not allow."""
    from anthropic import Anthropic

    return Anthropic(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)


def both_ways(client, **ask):
    with client.messages.stream(**ask) as stream:
        return client.messages.create(**ask), stream.get_final_message()


def test_the_answer_and_its_counts_are_those_of_transformers(server):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype="float32")
    chat = [{"role": "system", "content": "Be brief."}, *QUESTION]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    length = prompt["input_ids"].shape[1]
    answer = model.generate(**prompt, do_sample=False, max_new_tokens=40)[0, length:]

    client = client_at(server.url)
    for message in both_ways(client, system="Be brief.", messages=QUESTION, **GREEDY):
        assert [block.text for block in message.content] == [tokenizer.decode(answer, skip_special_tokens=True)]
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == length
        assert (message.usage.output_tokens, message.stop_reason) == (len(answer), "end_turn")
    assert client.messages.count_tokens(model="smol", system="Be brief.", messages=QUESTION).input_tokens == length


def test_the_manuals_example(tmp_path, monkeypatch, capsys):
    run_snippet("docs/agents.md", 0, tmp_path, monkeypatch)
    assert "Paris" in capsys.readouterr().out


def test_rows_say_what_their_text_says(server):
    rows = server.llm.embed_tokens(QUESTION[0]["content"], add_special_tokens=False)
    with_rows = [{"role": "user", "content": [{"type": "prompt_embeds", "data": encoded(rows)}]}]
    client = client_at(server.url)
    expected = client.messages.create(messages=QUESTION, **GREEDY).content[0].text
    assert "Paris" in expected
    assert [message.content[0].text for message in both_ways(client, messages=with_rows, **GREEDY)] == [expected] * 2


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_calls_a_function_and_sends_its_result(server, anthropic, stream):
    cities = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tells the weather in a city."""
        cities.append(city)
        return "It snows."

    server.script = [hermes_call("weather", city="Zürich"), "Snow."]
    runner = client_at(server.url).beta.messages.tool_runner(
        tools=[weather], messages=QUESTION, stream=stream, **GREEDY
    )
    assert (runner.until_done().content[0].text, cities) == ("Snow.", ["Zürich"])
    assert server.bodies[-1]["messages"][-1]["content"][0]["content"] == "It snows."


def test_structured_output(server):
    class Capital(pydantic.BaseModel):
        city: str

    message = client_at(server.url).messages.parse(messages=QUESTION, output_format=Capital, **GREEDY)
    assert message.parsed_output == Capital(city="Paris")


def test_thinking_with_random_weights(start):
    llm = start(reasoning_parser="qwen3", chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    ask = {"model": "tiny", "max_tokens": 6, "thinking": {"type": "enabled", "budget_tokens": 3}}
    ask["extra_body"] = {"temperature": 0, "logit_bias": {70: 50}}
    with serve_in_thread(llm._service, Settings(["tiny"])) as url:
        for message in both_ways(client_at(url), messages=[{"role": "user", "content": "<think>"}], **ask):
            thought, answer = message.content
            assert (thought.thinking, answer.text) == ("ggg", "gg") and thought.signature


def test_a_picture_with_random_weights(vision_of):
    llm, _ = vision_of("llava")
    picture(20, 20).save(file := io.BytesIO(), "PNG")
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(file.getvalue())}}
    [expected] = llm.chat(
        [{"role": "user", "content": [picture(20, 20)]}], SamplingParams(temperature=0, max_tokens=40)
    )
    with serve_in_thread(llm._service, Settings(["smol"])) as url:
        for message in both_ways(client_at(url), messages=[{"role": "user", "content": [block]}], **GREEDY):
            assert message.content[0].text == expected.outputs[0].text
            assert message.usage.input_tokens == len(expected.prompt_token_ids)


def test_errors_become_the_clients_own(server, anthropic):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client_at(server.url, key="other").messages.create(messages=QUESTION, **GREEDY)
    client = client_at(server.url)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.count_tokens(messages=QUESTION, model="other")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(messages=[{"role": "user", "content": "a " * 9000}], **GREEDY)
    impossible = {"extra_body": {"allowed_token_ids": [1000], "structured_outputs": {"regex": "[0-9]"}}}
    with pytest.raises(anthropic.APIStatusError, match="No token"):
        list(client.messages.create(messages=QUESTION, stream=True, **GREEDY | impossible))
