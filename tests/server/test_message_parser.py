"""Each family's tool calls and reasoning, as text."""

import json

import pytest

from intarsia.server.message_parser import MessageParser
from intarsia.server.tools.formats import TOOL_FORMATS
from intarsia.server.tools.schemas import FunctionSchema
from intarsia.server.tools.template_parser import TemplateToolParser
from intarsia.serving import harmony
from intarsia.serving.reasoning import ReasoningSplitter
from intarsia.serving.reasoning_parsers import REASONING_FORMATS
from tests.support.model_outputs import cuts, gemma_call, glm_call, harmony_call, lfm2_calls, qwen3_call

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


def parse(pieces, form, splitter=None, allow_parallel=True, **options):
    if form == "openai":
        splitter = harmony.HarmonySplitter("undecided")
    tools = form and TemplateToolParser(TOOL_FORMATS[form], {"f": FunctionSchema(PARAMETERS)}, allow_parallel)
    parser = MessageParser(splitter, tools, **options)
    deltas = [parser.feed(piece, at + 1 == len(pieces)) for at, piece in enumerate(pieces)]
    calls = [call for delta in deltas for call in delta.tool_calls]
    assert [call["index"] for call in calls] == list(range(len(calls)))
    # As JSON text, since Python takes True for 1.
    functions = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas), functions


def called(name="f", **arguments):
    return name, json.dumps(arguments, ensure_ascii=False)


CALLS = {
    "qwen3_coder": qwen3_call("f", s=CODE, n=3, b=True, o='{"x": [1]}'),
    "glm47": glm_call("f", s=CODE, n=3, b="true", o='{"x": [1]}'),
    "gemma4": gemma_call("f", f"s:`{CODE}`,n:3,b:true,o:{{x:[1]}}"),
    "lfm2": lfm2_calls(f"f(s={CODE!r}, n=3, b=True, o={{'x': [1]}})"),
    "mistral": f'[TOOL_CALLS]f[ARGS]{{"s": {json.dumps(CODE)}, "n": "3", "b": true, "o": {{"x": [1]}}}}',
}
CALLED = called(s=CODE, n=3, b=True, o={"x": [1]})


@pytest.mark.parametrize("form", CALLS)
def test_calls_among_content_however_the_text_is_cut(form):
    for pieces in cuts(f"Sure <.\n{CALLS[form]}\nDone. "):
        assert parse(pieces, form) == ("", "Sure <.Done. ", [CALLED]), pieces
    twice = f"{CALLS[form]}\n{CALLS[form]}\n"
    assert parse([twice], form) == parse(list(twice), form) == ("", "", [CALLED, CALLED])
    assert parse([twice], form, allow_parallel=False) == ("", "", [CALLED])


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
        ("qwen3_coder", qwen3_call("f", s="007", n="None", e=2, x=5), [called(s="007", n=None, e=2, x="5")]),
        ("qwen3_coder", qwen3_call("f", s="", n="many", loop=1), [called(s="", n="many", loop="1")]),
        ("qwen3_coder", qwen3_call("f", s="<tool_call></tool_call>"), [called(s="<tool_call></tool_call>")]),
        ("qwen3_coder", "<tool_call><function=f><parameter=n>1</parameter></function>", [called(n=1)]),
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
    ("form", "text"),
    [
        ("qwen3_coder", '<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>'),
        ("qwen3_coder", "<tool_call><function=f>n=1</function></tool_call>"),
        ("qwen3_coder", "<tool_call><function=f><parameter=s>a<parameter=n>1</parameter></function></tool_call>"),
        ("qwen3_coder", "<tool_call><function=f>"),
        ("glm47", "<tool_call>f<arg_key>n</arg_key></tool_call>"),
        ("glm47", "<tool_call>f(n=1)</tool_call>"),
        ("glm47", "<tool_call>f"),
        ("gemma4", gemma_call("f", "s:bare")),
        ("gemma4", "<|tool_call>call:f[1]<tool_call|>"),
        ("lfm2", lfm2_calls("f(1)")),
        ("lfm2", lfm2_calls("")),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"n": NaN}'),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"s": "\\ud800"}'),
        ("mistral", '[TOOL_CALLS][{"name": "f"}]'),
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
        ("glm45", "undecided", "\n<think>a</think>\nHi", ("a", "Hi")),
    ],
)
def test_reasoning_between_tags(name, state, text, expected):
    tags = REASONING_FORMATS[name]
    for pieces in cuts(text):
        splitter = ReasoningSplitter(state, tags)
        assert parse(pieces, None, splitter, hidden_markers=[tags.start_tag, tags.end_tag]) == (*expected, [])


def test_a_call_in_the_reasoning_counts_only_if_the_reasoning_is_never_closed():
    call = glm_call("g")
    for text, expected in [(f"a{call}", ("a", "", [called("g")])), (f"a{call}</think>b", (f"a{call}", "b", []))]:
        for pieces in cuts(text):
            assert parse(pieces, "glm47", ReasoningSplitter("thinking", call_tag="<tool_call>")) == expected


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
        ("<|channel|>analysis to=python<|message|>1+1", ("", "analysis to=python1+1", [])),
        ("No header", ("", "No header", [])),
    ],
)
def test_harmony(text, expected):
    for pieces in cuts(text):
        assert parse(pieces, "openai", hidden_markers=harmony.MARKERS) == expected, pieces
