"""Each family's tool calls and reasoning, as text."""

import functools
import json

import pytest

from intarsia.server.tool_parsers.buffered_parser import BufferedToolParser
from intarsia.server.tool_parsers.formats import TOOL_FORMATS
from intarsia.serving.reasoning import harmony
from intarsia.serving.reasoning.parsers import REASONING_FORMATS, load_thinking
from intarsia.serving.reasoning.thinking import CallTags, ReasoningSplitter
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from tests.support import model_outputs
from tests.support.model_outputs import (
    TURN_WRITERS,
    cuts,
    gemma_call,
    glm_call,
    harmony_call,
    lfm2_calls,
    qwen3_call,
    turn,
)

PARAMETERS = {
    "properties": {
        "s": {"type": "string"},
        "n": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "b": {"type": "boolean"},
        "o": {"$ref": "#/$defs/Point"},
        "e": {"enum": [1, 2]},
        "loop": {"$ref": "#/properties/loop"},
    },
    "$defs": {"Point": {"type": "object"}},
}
CODE = "\n  if a < b:\n\t'é' \n"
NEXT = "<|end|><|start|>assistant"

parse = functools.partial(model_outputs.parse, parameters=PARAMETERS)


def called(name="f", **arguments):
    return name, json.dumps(arguments, ensure_ascii=False)


CALLS = {
    "qwen3_coder": qwen3_call("f", s=CODE, n=3, b=True, o='{"x": [1]}'),
    "glm47": glm_call("f", s=CODE, n=3, b="true", o='{"x": [1]}'),
    "gemma4": gemma_call("f", f"s:`{CODE}`,n:3,b:true,o:{{x:[1]}}"),
    "lfm2": lfm2_calls(f"f(s={CODE!r}, n=3, b=True, o={{'x': [1]}})"),
    "mistral": f'[TOOL_CALLS]f[ARGS]{{"s": {json.dumps(CODE)}, "n": "3", "b": true, "o": {{"x": [1]}}}}',
    **{form: turn(form, s=CODE, n=3, b=True, o={"x": [1]}) for form in TURN_WRITERS},
}
CALLED = called(s=CODE, n=3, b=True, o={"x": [1]})


@pytest.mark.parametrize("form", CALLS)
def test_calls_among_content_however_the_text_is_cut(form):
    for pieces in cuts(f"Sure <.\n{CALLS[form]}\nDone. "):
        assert parse(pieces, form) == ("", "Sure <.\n\nDone. ", [CALLED]), pieces
    twice = f"{CALLS[form]}\n{CALLS[form]}\n"
    assert parse([twice], form) == parse(list(twice), form) == ("", "", [CALLED, CALLED])
    assert parse([twice], form, allow_parallel=False) == ("", "", [CALLED])


@pytest.mark.parametrize("form", TURN_WRITERS)
def test_several_calls_in_one_turn(form):
    text = TURN_WRITERS[form]([("f", {"s": "a"}), ("get-time.v2", {}), ("f", {"n": 1})])
    expected = ("", "", [called(s="a"), called("get-time.v2"), called(n=1)])
    assert parse([text], form) == parse(list(text), form) == expected
    assert parse([text], form, allow_parallel=False) == ("", "", [called(s="a")])


def test_kimi_keeps_the_ids_that_the_model_wrote_unless_one_repeats():
    text = TURN_WRITERS["kimi_k2"]([("f", {}), ("g", {})]) + turn("kimi_k2")
    _, calls = BufferedToolParser(TOOL_FORMATS["kimi_k2"], {}, allow_parallel=True).feed(text, is_last=True)
    first, second, third = [call["id"] for call in calls]
    assert (first, second) == ("functions.f:0", "functions.g:1")
    assert third.startswith("call_")


def test_an_answer_about_functools_is_not_held_back():
    parser = BufferedToolParser(TOOL_FORMATS["phi4_mini_json"], {}, allow_parallel=True)
    assert parser.feed("Use functools.cache.", is_last=False) == ("Use functools.cache.", [])


@pytest.mark.parametrize("form", CALLS)
def test_a_cut_off_call_is_content_unless_all_its_arguments_came(form):
    text = CALLS[form]
    for end in range(len(text)):
        start = text[:end]
        assert parse([start], form) in [("", start, []), ("", "", [CALLED])], start


@pytest.mark.parametrize(
    ("form", "text", "calls"),
    [
        ("qwen3_xml", qwen3_call("get-time.v2"), [called("get-time.v2")]),
        ("qwen3_coder", qwen3_call("f", s="007", n="None", e=2, x=5), [called(s="007", n=None, e=2, x=5)]),
        ("qwen3_coder", qwen3_call("f", s="", n="many", loop=1), [called(s="", n="many", loop=1)]),
        ("qwen3_coder", qwen3_call("f", s="<tool_call></tool_call>"), [called(s="<tool_call></tool_call>")]),
        ("qwen3_coder", "<tool_call><function=f><parameter=n>1</parameter></function>", [called(n=1)]),
        ("qwen3_coder", "<function=f><parameter=n>1</parameter></function>\n</tool_call>", [called(n=1)]),
        ("qwen3_coder", "<tool_call><function=f></function><function=f></function></tool_call>", [called()] * 2),
        ("qwen3_coder", "<tool_call><function=f><parameter= n >1</parameter></tool_call>", [called(n=1)]),
        ("qwen3_coder", qwen3_call("f", s="a <parameter=n> b"), [called(s="a <parameter=n> b")]),
        (
            "mistral",
            '[TOOL_CALLS][{"name": "f", "arguments": "{\\"n\\": 1}"}, {"name": "g"}]',
            [called(n=1), called("g")],
        ),
        ("hermes", '<tool_call>{"name": "f", "arguments": null}</tool_call>', [called()]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1}\n</tool_call>' * 2, [called(n=1)] * 2),
        ("longcat", '<longcat_tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</longcat_tool_call>', [called(n=1)]),
        ("granite", '<tool_call> [{"name": "f", "arguments": {"n": 1}}]', [called(n=1)]),
        ("minimax_m2", turn("minimax_m2", n=1).replace('"', "'"), [called(n=1)]),
        ("minimax_m2", turn("minimax_m2", n=1).replace('"', ""), [called(n=1)]),
        ("minimax_m2", turn("minimax_m2", n=1).removesuffix("</minimax:tool_call>"), [called(n=1)]),
        ("deepseek_v32", turn("deepseek_v32", x="12", y=12), [called(x="12", y=12)]),
        ("deepseek_v32", turn("deepseek_v32", n=1).replace(' string="false"', ""), [called(n=1)]),
        ("deepseek_v3", turn("deepseek_v3", n=1).replace("```json", "").replace("```", ""), [called(n=1)]),
        ("deepseek_v31", turn("deepseek_v31").replace("{}", ""), [called()]),
        ("kimi_k2", turn("kimi_k2", n=1).replace("functions.", " ").replace("><", ">\n<"), [called(n=1)]),
        ("olmo3", "<function_calls>\nf(s='a', b=True)\n\ng()\n</function_calls>", [called(s="a", b=True), called("g")]),
        ("glm47", glm_call("g"), [called("g")]),
        ("glm47", "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n</tool_call>", [called(n=1)]),
        ("glm47", glm_call("f", s="</tool_call>"), [called(s="</tool_call>")]),
        ("gemma4", gemma_call("g"), [called("g")]),
        ("gemma4", gemma_call("f", '-i:[`{a:"\\`], s:12'), [called(**{"-i": ['{a:"\\'], "s": "12"})]),
        ("gemma4", gemma_call("f", "s:`<tool_call|>`"), [called(s="<tool_call|>")]),
        ("lfm2", lfm2_calls("f(s='a\nb', n=None), g()"), [called(s="a\nb", n=None), called("g")]),
        ("lfm2", lfm2_calls('f(s="it\'s <|tool_call_end|>")'), [called(s="it's <|tool_call_end|>")]),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]{"s": "[TOOL_CALLS]"}', [called(s="[TOOL_CALLS]")]),
        (
            "mistral",
            '[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}}, {"arguments": {}, "name": "g", "id": "a"}]',
            [called(n=1), called("g")],
        ),
    ],
)
def test_spellings_and_types(form, text, calls):
    assert parse([text], form) == parse(list(text), form) == ("", "", calls)


@pytest.mark.parametrize(
    ("form", "call", "closing"),
    [
        ("qwen3_coder", qwen3_call("f", s="a", n=1), "</parameter>\n"),
        ("qwen3_coder", qwen3_call("f", s="a", n=1).replace("\n", ""), "</parameter>"),
        ("glm47", glm_call("f", s="a", n=1), "</arg_value>"),
        ("seed_oss", turn("seed_oss", s="a", n=1), "</parameter>\n"),
        ("minimax_m2", turn("minimax_m2", s="a", n=1), "</parameter>\n"),
        ("deepseek_v32", turn("deepseek_v32", s="a", n=1), "</｜DSML｜parameter>\n"),
    ],
)
def test_a_value_whose_closing_tag_is_missing_ends_at_the_next_tag(form, call, closing):
    first, second, rest = call.split(closing)
    for text in (first + second + closing + rest, first + closing + second + rest, first + second + rest):
        for pieces in cuts(f"{text}\n{text}"):
            assert parse(pieces, form) == ("", "", [called(s="a", n=1)] * 2), pieces


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("qwen3_coder", '<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>'),
        ("qwen3_coder", "<tool_call><function=f>n=1</function></tool_call>"),
        ("qwen3_coder", "<function=unknown></function>"),
        ("qwen3_coder", "<tool_call><function=f>"),
        ("glm47", "<tool_call>f<arg_key>n</arg_key></tool_call>"),
        ("glm47", "<tool_call>f(n=1)</tool_call>"),
        ("glm47", "<tool_call>f"),
        ("gemma4", gemma_call("f", "s")),
        ("gemma4", "<|tool_call>call:f[1]<tool_call|>"),
        ("lfm2", lfm2_calls("f(1)")),
        ("lfm2", lfm2_calls("")),
        ("lfm2", lfm2_calls("f(s='a' 1)")),
        ("lfm2", lfm2_calls("f(o=" + "[" * 2000)),
        ("glm47", glm_call("f", n="1e" + "9" * 30)),
        ("apertus", '<|tools_prefix|>[{"f": {}, "g": {}}]<|tools_suffix|>'),
        ("apertus", '<|tools_prefix|>[{"f": 1}]<|tools_suffix|>'),
        ("cohere_command3", turn("cohere_command3", n=1).replace("parameters", "args")),
        ("cohere_command3", turn("cohere_command3").replace("tool_name", "tool")),
        ("deepseek_v3", turn("deepseek_v31")),
        ("deepseek_v31", turn("deepseek_v3")),
        ("deepseek_v32", TURN_WRITERS["deepseek_v32"]([])),
        ("granite", '<tool_call>[{"name": "unknown", "arguments": {}}]'),
        ("hunyuan_a13b", turn("hunyuan_a13b").replace("]", "] and more")),
        ("kimi_k2", TURN_WRITERS["kimi_k2"]([("f", {}), ("g", [1])])),
        ("minimax_m2", turn("minimax_m2").replace("</invoke>", "n=1</invoke>")),
        ("minimax_m2", turn("minimax_m2").replace("</invoke>", "</invoke>and more")),
        ("olmo3", "<function_calls>f(1)</function_calls>"),
        ("phi4_mini_json", "functools[0]"),
        ("seed_oss", turn("seed_oss").replace("</function>", "n=1</function>")),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"n": NaN}'),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"s": "\\ud800"}'),
        ("mistral", '[TOOL_CALLS][{"name": "f", "args": {"n": 1}}]'),
        ("mistral", '[TOOL_CALLS][{"name": 1, "arguments": {}}]'),
    ],
)
def test_a_malformed_call_is_content_and_spares_the_next(form, text):
    text = f"Hm. {text}"
    assert parse([text], form) == parse(list(text), form) == ("", text, [])
    text_and_call = text + CALLS[form]
    assert parse([text_and_call], form) == parse(list(text_and_call), form) == ("", text, [CALLED])


@pytest.mark.parametrize(
    ("name", "state", "text", "expected"),
    [
        ("gemma4", "undecided", "<|channel>thought\nthought a<channel|>Hi", ("thought a", "Hi")),
        ("gemma4", "undecided", "<|channel>the<channel|>Hi<channel|>", ("the", "Hi")),
        ("gemma4", "thinking", "thought\n<channel|>", ("thought\n", "")),
        ("mistral", "undecided", "[THINK]a [1][/THINK][b]", ("a [1]", "[b]")),
        ("gemma4", "undecided", "<|channel>thought<channel|>Hi", ("", "Hi")),
        ("gemma4", "undecided", "Well. <|channel>thought\na<channel|>\nHi", ("a", "Well. \nHi")),
        ("gemma4", "undecided", "thought\na<channel|>Hi", ("a", "Hi")),
        ("gemma4", "undecided", "thought\nfor the day", ("", "thought\nfor the day")),
        ("gemma4", "answering", "<|channel>thought\na<channel|>Hi", ("a", "Hi")),
        ("gemma4", "thinking", "a<channel|>Hi<|channel>thought\nb", ("a\nb", "Hi")),
        ("mistral", "undecided", "So [THINK]a[/THINK]b", ("a", "So b")),
        ("qwen3", "answering", "<think>a</think>\n<think>b</think>\n\nHi", ("a\nb", "Hi")),
        ("glm45", "undecided", "\n<think>a</think>\nHi", ("a", "Hi")),
    ],
)
def test_reasoning_between_tags(name, state, text, expected):
    tags = REASONING_FORMATS[name]
    for pieces in cuts(text):
        splitter = ReasoningSplitter(state, tags)
        assert parse(pieces, None, splitter, hidden_markers=[tags.start_tag, tags.end_tag]) == (*expected, [])


def splitter_for(name, state, form):
    tags = CallTags(TOOL_FORMATS[form].start_tag, TOOL_FORMATS[form].end_tag)
    return ReasoningSplitter(state, REASONING_FORMATS[name], tags)


@pytest.mark.parametrize(
    ("form", "call"), [("glm47", glm_call("g")), ("hermes", '<tool_call>{"name": "g", "arguments": {}}</tool_call>')]
)
def test_a_call_in_the_reasoning_counts_only_if_the_turn_ends_without_closing_it(form, call):
    for text, is_cut_off, expected in [
        (f"a{call}", False, ("a", "", [called("g")])),
        (f"a <tool_call>? Yes.{call}", False, ("a <tool_call>? Yes.", "", [called("g")])),
        ("a <tool_call>? No.", False, ("a <tool_call>? No.", "", [])),
        (f"a{call}</think>b", False, (f"a{call}", "b", [])),
        (f"a{call} or", True, (f"a{call} or", "", [])),
    ]:
        for pieces in cuts(text):
            assert parse(pieces, form, splitter_for("qwen3", "thinking", form), is_cut_off=is_cut_off) == expected


def test_reasoning_may_follow_a_call_but_does_not_begin_within_one():
    text = gemma_call("f", "s:`<|channel>`") + "<|channel>thought\na<channel|>b"
    for pieces in cuts(text):
        splitter = splitter_for("gemma4", "undecided", "gemma4")
        assert parse(pieces, "gemma4", splitter) == ("a", "b", [called(s="<|channel>")])


def test_the_prompt_says_whether_the_model_is_thinking(tmp_path):
    tokenizer = Tokenizer(model_outputs.save_tokenizer_with_markers(tmp_path))
    thinking = load_thinking("mistral", "llama", tokenizer)
    for prompt, state in [
        ("a[THINK]\n", "thinking"),
        ("a[THINK][/THINK]\n\n", "answering"),
        ("<s>[THINK]Let me see", "thinking"),
        ("a\n[THINK]Let me see", "thinking"),
        ("What is [THINK]</s>", "undecided"),
        ("What is [THINK] good for?", "undecided"),
        ("[THINK]a[/THINK]An answer.", "undecided"),
    ]:
        assert thinking.state_after(tokenizer.encode(prompt, add_special_tokens=False)) == state, prompt


def test_reasoning_stands_in_for_content_only_where_there_is_none():
    for text, expected in [("ab</think>", ("ab", "ab", [])), ("ab</think>c", ("ab", "c", []))]:
        for pieces in cuts(text):
            assert parse(pieces, None, ReasoningSplitter("thinking"), needs_content=True) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"<|channel|>analysis<|message|>a <|{NEXT}<|channel|>final<|message|> Hi<|return|>", ("a <|", " Hi", [])),
        (f"<|channel|>analysis<|message|>a{NEXT}<|channel|>analysis<|message|>b{NEXT}<|channel|>fin", ("a\nb", "", [])),
        (
            f"<|channel|>commentary<|message|>Wait.{NEXT}" + harmony_call("f", '{"s": " }", "n": "1"}'),
            ("", "Wait.", [called(s=" }", n=1)]),
        ),
        (" to=functions.g<|channel|>commentary json<|message|>{}<|call|>", ("", "", [called("g")])),
        ("<|channel|>analysis to=functions.g<|message|>{}", ("", "", [called("g")])),
        (harmony_call("f", '{"s": "cut'), ("", 'commentary to=functions.f json{"s": "cut', [])),
        (harmony_call("f", ""), ("", "commentary to=functions.f json", [])),
        ("<|channel|>commentary to=functions.f", ("", "commentary to=functions.f", [])),
        ("<|channel|>commentary to=f<|message|>{}", ("", "", [called()])),
        ("<|channel|>commentary to=g<|message|>{}", ("", "commentary to=g{}", [])),
        ("<|channel|>analysis to=python<|message|>1+1", ("", "analysis to=python1+1", [])),
        ("No header", ("", "No header", [])),
    ],
)
def test_harmony(text, expected):
    for pieces in cuts(text):
        assert parse(pieces, "openai", hidden_markers=harmony.MARKERS) == expected, pieces
