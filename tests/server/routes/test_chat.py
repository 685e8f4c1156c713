import base64
import io

import openai
import pytest

from intarsia.server.settings import Settings
from tests.support.payloads import encoded
from tests.support.reference import TOLERANCE, greedy
from tests.support.serving import serve_in_thread
from tests.support.tiny_vision import picture

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def chat(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield lambda messages=HELLO, **fields: client.chat.completions.create(
            model="tiny", messages=messages, **{"temperature": 0} | fields
        )


def test_whole_and_streamed_with_rows_and_logprobs(chat, llm, reference):
    rows, tokenizer = reference.random_rows(7), llm.get_tokenizer()
    messages = [{"role": "user", "content": [{"type": "prompt_embeds", "data": encoded(rows)}]}]
    fed = reference.rows(tokenizer.encode("user:"), rows, tokenizer.encode("</s><s>")[1:])
    tokens = reference.generate(fed, 9)
    expected = reference.logprobs(reference.rows(fed, tokens[:-1]))[-9:]
    options = {
        "max_completion_tokens": 9,
        "logprobs": True,
        "top_logprobs": 2,
        "extra_body": {"return_token_ids": True},
    }

    whole = chat(messages, **options)
    [choice] = whole.choices
    assert (whole.object, choice.message.role, choice.finish_reason) == ("chat.completion", "assistant", "length")
    assert (choice.token_ids, len(whole.prompt_token_ids), whole.usage.prompt_tokens) == (tokens, len(fed), len(fed))
    for entry, row in zip(choice.logprobs.content, expected, strict=True):
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(sorted(row)[:-3:-1], abs=TOLERANCE)
        assert entry.logprob == entry.top_logprobs[0].logprob

    *chunks, last = chat(messages, stream=True, stream_options={"include_usage": True}, **options)
    assert (chunks[0].object, chunks[0].choices[0].delta.role) == ("chat.completion.chunk", "assistant")
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert sum(len(chunk.choices[0].logprobs.content) for chunk in chunks[1:]) == last.usage.completion_tokens == 9


def test_the_clients_stream_helper_and_the_bytes_of_split_characters(url, llm):
    ask = {"model": "tiny", "messages": HELLO, "n": 3, "logprobs": True, "max_tokens": 9}
    forced = {"structured_outputs": {"choice": ["é€\u00ad"]}}
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    with client.chat.completions.stream(**ask, extra_body=forced) as stream:
        choices = stream.get_final_completion().choices
    spelled = [bytes(byte for entry in choice.logprobs.content for byte in entry.bytes) for choice in choices]
    assert spelled == ["é€\u00ad</s>".encode()] * 3


def test_a_stream_has_the_prompts_ids_in_its_first_event(chat, llm):
    first, *others = chat(stream=True, max_tokens=2, extra_body={"return_token_ids": True})
    assert (
        first.prompt_token_ids == llm.get_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True).input_ids
    )
    assert {chunk.prompt_token_ids for chunk in others} == {None}


def test_the_default_length_is_the_rest_of_the_context(chat):
    answer = chat(n=2, temperature=1, extra_body={"ignore_eos": True})
    assert [choice.index for choice in answer.choices] == [0, 1]
    assert answer.usage.completion_tokens == 2 * (128 - answer.usage.prompt_tokens)


@pytest.mark.parametrize("content", ["Well", [{"type": "text", "text": "Well"}]])
def test_echo_repeats_the_message_that_is_continued(chat, content):
    begun = [*HELLO, {"role": "assistant", "content": content}]
    how = {"add_generation_prompt": False, "continue_final_message": True}
    plain, echoed = (chat(begun, max_tokens=3, extra_body=how | {"echo": echo}).choices[0] for echo in (False, True))
    assert echoed.message.content == "Well" + plain.message.content


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"extra_body": {"chat_template": "{{ 1 }}"}}, "--trust-request-chat-template"),
        ({"extra_body": {"mm_processor_kwargs": {"size": 9}}}, "--trust-request-mm-kwargs"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"messages": [{"role": "user", "contnet": "Hello"}]}, r"messages\[0\] has no content"),
        ({"max_completion_tokens": 129}, "at most max_model_len"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, r"messages\[0\].content\[0\].type"),
    ],
)
def test_refusals(chat, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(**fields)


def test_a_picture_and_its_thirteen_tiles_of_rows(vision_of):
    (llm, _), image, file = vision_of("idefics3"), picture(80, 60), io.BytesIO()
    image.save(file, "PNG")
    by_url = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    [expected] = llm.chat([{"role": "user", "content": [image]}], greedy(4))[0].outputs
    assert len(expected.token_ids) == 4
    with (
        serve_in_thread(llm._service, Settings(["tiny"])) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="-") as client,
    ):

        def ask(part):
            messages, extra = [{"role": "user", "content": [part]}], {"return_token_ids": True, "ignore_eos": True}
            return client.chat.completions.create(
                model="tiny", messages=messages, temperature=0, max_tokens=4, extra_body=extra
            )

        for part in (by_url, llm.encode_images(image)[0].to_part()):
            assert ask(part).choices[0].token_ids == expected.token_ids
        with pytest.raises(openai.BadRequestError, match="is no picture"):
            ask({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}})


def test_parts_joined_with_nothing_between(chat, llm):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    extra = {"part_separator": "", "return_token_ids": True}
    answer = chat([{"role": "user", "content": parts}], max_tokens=1, extra_body=extra)
    assert llm.get_tokenizer().decode(answer.prompt_token_ids) == "<s>user:ab</s><s>"


def test_an_embedding_may_fill_the_context_and_is_truncated_at_its_end(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="-") as client:
        whole = client.embeddings.create(model="tiny", input=list(range(128)))
        cut = client.embeddings.create(model="tiny", input=list(range(200)), extra_body={"truncate_prompt_tokens": -1})
    assert cut.data[0].embedding == pytest.approx(whole.data[0].embedding, abs=1e-4)
