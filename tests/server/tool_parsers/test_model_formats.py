"""Each family's parsers through the openai client, and `thinking_token_budget`, on a tiny model."""

import functools
import json
import re
import shutil
from contextlib import contextmanager

import openai
import pytest

from intarsia import SamplingParams
from intarsia.compile_cache import events
from intarsia.server.settings import Settings
from intarsia.server.tool_parsers.formats import TOOL_FORMATS
from intarsia.serving.reasoning.parsers import load_thinking
from intarsia.serving.types.errors import InputError
from tests.support.model_outputs import SHORT_PROMPT, SPECIAL_MARKERS, gemma_call, save_tokenizer_with_markers
from tests.support.serving import serve_in_thread
from tests.support.speculation import ngram_drafts
from tests.support.tiny import BOS, EOS

NGRAM = ngram_drafts(5, prompt_lookup_max=3)
PARAMETERS = {
    "properties": {"n": {"enum": [7]}, "s": {"enum": [" 1"]}},
    "required": ["n", "s"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
CALLS = [("f", {"n": 7, "s": " 1"})]
# By tool parser: the reasoning parser, and the end of a prompt after which the model thinks.
FAMILIES = {
    "qwen3_coder": ("nemotron_v3", "<think>\n"),
    "glm47": ("nemotron_v3", "<think>"),
    "lfm2": ("nemotron_v3", "<think>"),
    "gemma4": ("gemma4", "<|channel>thought\n"),
    "mistral": ("mistral", "[THINK]"),
    "openai": ("openai_gptoss", "<|start|>assistant"),
}


@pytest.fixture(scope="module")
def folder(folder_of, tmp_path_factory):
    copy = shutil.copytree(folder_of("llama"), tmp_path_factory.mktemp("markers"), dirs_exist_ok=True)
    return save_tokenizer_with_markers(copy)


@pytest.fixture(scope="module")
def llm_with(start, folder):
    """One of the engines speculates, and the others run ahead."""

    @functools.cache
    def with_parser(name):
        speculation = {"speculative_config": NGRAM} if name == "mistral" else {}
        return start(folder, reasoning_parser=name, **speculation)

    return with_parser


@contextmanager
def chat_with(llm, tool_parser):
    settings = Settings(["tiny"], enable_auto_tool_choice=True, tool_call_parser=tool_parser)
    with serve_in_thread(llm._service, settings) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="-") as client:
        yield client.chat.completions


def token_id(llm, token):
    return llm.get_tokenizer().convert_tokens_to_ids(token)


def ask(chat, prompt, extra, **fields):
    """Checks that the stream adds up to the whole answer. Returns reasoning, content, calls and finish reason."""
    request = {"model": "tiny", "messages": [{"role": "user", "content": prompt}], "temperature": 0}
    request |= fields | {"extra_body": extra | SHORT_PROMPT}
    [whole] = chat.create(**request).choices
    with chat.stream(**request) as stream:
        chunks = [event.chunk.choices[0] for event in stream if event.type == "chunk"]

    def summary(messages, finish_reason):
        reasoning = "".join(getattr(message, "reasoning", "") for message in messages)
        content = "".join(message.content or "" for message in messages)
        calls = [call.function for message in messages for call in message.tool_calls or ()]
        return reasoning, content, [(call.name, json.loads(call.arguments)) for call in calls], finish_reason

    result = summary([whole.message], whole.finish_reason)
    assert summary([chunk.delta for chunk in chunks], chunks[-1].finish_reason) == result
    return result


def saying(llm, text):
    """A grammar that allows only this text."""
    ids = llm.get_tokenizer().encode(text, add_special_tokens=False)
    return {"structured_outputs": {"grammar": "start: " + " ".join(f"<[{token}]>" for token in ids)}}


@pytest.mark.parametrize("tool_parser", FAMILIES)
def test_reasoning_and_then_a_forced_call_or_a_formatted_answer(llm_with, tool_parser):
    reasoning_parser, prompt = FAMILIES[tool_parser]
    llm = llm_with(reasoning_parser)
    budget = {"thinking_token_budget": 3}
    tools = {"tools": TOOLS, "parallel_tool_calls": False, "logit_bias": {token_id(llm, "x"): 100}}
    with chat_with(llm, tool_parser) as chat:
        assert ask(chat, prompt, budget, **tools, tool_choice="required") == ("xxx", "", CALLS, "tool_calls")
        assert ask(chat, prompt, budget, **tools, tool_choice=TOOLS[0]) == ("xxx", "", CALLS, "stop")
        choice = {"structured_outputs": {"choice": ["yes"]}}
        assert ask(chat, prompt, budget | choice, **tools, tool_choice="none") == ("xxx", "yes", [], "stop")

        cut = 40 if tool_parser == "openai" else 8
        _, content, calls, finish_reason = ask(chat, prompt, budget, **tools, tool_choice="required", max_tokens=cut)
        assert (bool(content), calls, finish_reason) == (True, [], "length")
        assert not any(marker in content for marker in SPECIAL_MARKERS)


@pytest.fixture(scope="module")
def spelling_llm(start, folder, tmp_path_factory):
    """Its tokenizer has Kimi's markers and DeepSeek's as special tokens, and no tokens for `<think>` and `</think>`."""
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("spelling"), dirs_exist_ok=True)
    save_tokenizer_with_markers(copy, [*TOOL_FORMATS["kimi_k2"].markers, "｜DSML｜"])
    for path in copy.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("think>", "unused>"))
    return start(copy, reasoning_parser="hunyuan_a13b")


@pytest.mark.parametrize("tool_parser", ["hunyuan_a13b", "kimi_k2", "deepseek_v32"])
def test_spelled_reasoning_and_then_a_forced_call(spelling_llm, tool_parser):
    tool = {"type": "function", "function": {"name": "f"}}  # DeepSeek's arguments would not fit into the context.
    tools = {"tools": [tool], "tool_choice": tool, "logit_bias": {token_id(spelling_llm, "x"): 100}}
    with chat_with(spelling_llm, tool_parser) as chat:
        assert ask(chat, "<think>", {"thinking_token_budget": 3}, **tools) == ("xxx", "", [("f", {})], "stop")


def test_a_start_tag_that_is_begun_under_a_grammar_is_spelled_to_its_end(spelling_llm):
    biases = {token_id(spelling_llm, "<"): 100}
    extra = {"thinking_token_budget": 0, "structured_outputs": {"choice": ["yes"]}}
    with chat_with(spelling_llm, "hunyuan_a13b") as chat:
        assert ask(chat, "a", extra, logit_bias=biases) == ("\n", "yes", [], "stop")
    for options in ({"bad_words": ["think"]}, {"allowed_token_ids": [token_id(spelling_llm, ">")]}):
        with pytest.raises(InputError, match="rules out"):
            spelling_llm.generate("a", SamplingParams(thinking_token_budget=1, **options))


def test_special_markers_reach_the_parser_and_not_the_client(llm_with):
    llm = llm_with("gemma4")
    said = saying(llm, "a<s><channel|>b" + gemma_call("f", "n:7,s:` 1`"))
    with chat_with(llm, "gemma4") as chat:
        assert ask(chat, "<channel|>", said, tools=TOOLS) == ("", "ab", CALLS, "tool_calls")
        shown = said | {"skip_special_tokens": False}
        assert ask(chat, "<channel|>", shown, tools=TOOLS) == ("", "a<s><channel|>b", CALLS, "tool_calls")


def test_late_reasoning_and_exact_arguments_reach_both_routes(llm_with):
    llm = llm_with("gemma4")
    said = saying(llm, "a <|channel>thought\nb<channel|>c" + gemma_call("f", "x:1.10,s:`<s>`") + "<s>")
    arguments = '{"x": 1.10, "s": "<s>"}'
    with chat_with(llm, "gemma4") as chat:
        assert ask(chat, "<channel|>", said, tools=TOOLS) == ("b", "a c", [("f", json.loads(arguments))], "tool_calls")
        tools = [{"type": "function", **TOOLS[0]["function"]}]
        request = {"model": "tiny", "input": "<channel|>", "tools": tools, "extra_body": said | SHORT_PROMPT}
        whole = chat._client.responses.create(**request)
        *_, last_event = chat._client.responses.create(**request, stream=True)
    for response in (whole, last_event.response):
        assert [item.content[0].text for item in response.output if item.type == "reasoning"] == ["b"]
        assert (response.output_text, response.output[-1].arguments) == ("a c", arguments)


def test_a_strict_tool_binds_a_call_under_auto_and_mistral_gets_its_kind_of_id(llm_with):
    llm = llm_with("mistral")
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    request = {"model": "tiny", "messages": [{"role": "user", "content": "[/THINK]"}], "max_tokens": 30}
    request["extra_body"] = SHORT_PROMPT
    with chat_with(llm, "mistral") as chat:
        [choice] = chat.create(**request, tools=strict, logit_bias={token_id(llm, "[TOOL_CALLS]"): 100}).choices
    call = choice.message.tool_calls[0]
    assert (call.function.name, json.loads(call.function.arguments)) == CALLS[0]
    assert re.fullmatch("[A-Za-z0-9]{9}", call.id)


def test_nemotron_gives_its_reasoning_as_content_on_request(llm_with):
    llm = llm_with("nemotron_v3")
    fields = {"max_tokens": 2, "logit_bias": {token_id(llm, "x"): 100}}
    with chat_with(llm, "qwen3_coder") as chat:
        assert ask(chat, "<think>", {}, **fields) == ("xx", "", [], "length")
        nonempty = {"chat_template_kwargs": {"force_nonempty_content": True}}
        assert ask(chat, "<think>", nonempty, **fields) == ("xx", "xx", [], "length")


def test_harmony_is_the_default_for_gpt_oss_and_its_tool_parser_needs_it(llm_with):
    llm = llm_with("gemma4")
    assert load_thinking(None, "gpt_oss", llm._service.tokenizer).end_id == token_id(llm, "<|end|>")
    assert load_thinking(None, "llama", llm._service.tokenizer) is None
    with chat_with(llm, "openai") as chat, pytest.raises(openai.BadRequestError, match="openai_gptoss"):
        ask(chat, "a", {}, tools=TOOLS)


@pytest.mark.parametrize("name", ["nemotron_v3", "mistral"], ids=["running ahead", "speculating"])
def test_a_budget_inserts_the_end_tag_and_changes_nothing_else(llm_with, reference, name):
    llm = llm_with(name)
    thinking = llm._service.thinking
    prompt = [BOS, 5, 6, 5, 6, thinking.start_id]
    free = reference.generate(reference.rows(prompt), 12)
    assert thinking.end_id not in free
    budgets = [0, 1, 7, 12, -1]
    before = events.compilations()
    params = [SamplingParams(temperature=0, max_tokens=12, thinking_token_budget=budget) for budget in budgets]
    outputs = llm.generate([{"prompt_token_ids": prompt}] * len(budgets), params)
    assert events.compilations() == before
    for budget, output in zip(budgets, outputs, strict=True):
        expected = free
        if 0 <= budget < 12:
            expected = [*free[:budget], thinking.end_id]
            expected += reference.generate(reference.rows(prompt + expected), 12 - len(expected))
        assert output.outputs[0].token_ids == expected


def test_a_budget_counts_only_reasoning_and_the_model_cannot_start_again(llm_with):
    def generate(name, prompt, biases, max_tokens):
        llm = llm_with(name)
        biases = {token_id(llm, token): bias for token, bias in biases.items()}
        params = SamplingParams(
            temperature=0, max_tokens=max_tokens, logit_bias=biases, thinking_token_budget=2, skip_special_tokens=False
        )
        return llm.generate(prompt, params)[0].outputs[0].text

    assert generate("nemotron_v3", "a", {"<think>": 100, "x": 50}, 6) == "<think>" * 3 + "</think>xx"
    assert generate("nemotron_v3", "a", {"x": 100}, 6) == "xxxxxx"
    assert generate("nemotron_v3", "<think></think>", {"<think>": 100, "x": 50}, 6) == "<think>" * 3 + "</think>xx"
    # Gemma's label, "thought\n", is eight tokens here.
    assert generate("gemma4", "a", {"<|channel>": 100, "x": 50}, 13) == "<|channel>" * 11 + "<channel|>x"
    analysis = "<|channel|>analysis<|message|>"
    assert generate("openai_gptoss", analysis, {"a": 100}, 5) == "aa<|end|>aa"
    # After a channel marker, "a" would begin "analysis".
    eager = {"a": 100, "<|channel|>": 100}
    text = generate("openai_gptoss", analysis, eager, 40).partition("<|end|>")[2]
    assert "<|channel|>" in text and "<|channel|>a" not in text


def test_a_budget_that_cannot_be_obeyed_is_refused(llm, llm_with):
    thinker = llm_with("nemotron_v3")
    for engine, options, message in [
        (llm, {}, "reasoning-parser"),
        (thinker, {"allowed_token_ids": [1, EOS]}, "allowed_token_ids"),
        (thinker, {"bad_words": ["</think>"]}, "bad_words"),
        (thinker, {"thinking_token_budget": -2}, "from 0 up"),
    ]:
        with pytest.raises(InputError, match=f"^thinking_token_budget.*{message}"):
            engine.generate("a", SamplingParams(**{"thinking_token_budget": 1} | options))
