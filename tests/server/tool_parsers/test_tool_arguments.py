"""A call's arguments reach the client with the values and the digits that the model wrote."""

import json

import pytest

from intarsia.server.tool_parsers.formats import TOOL_FORMATS
from tests.support.model_outputs import (
    TURN_WRITERS,
    gemma_call,
    glm_call,
    harmony_call,
    lfm2_calls,
    parse,
    qwen3_call,
    turn,
)

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
NUMBER = {"type": "number"}
STRING_OR_NUMBER = {"anyOf": [STRING, NUMBER]}
STRINGS = {"type": "array", "items": {"$ref": "#/$defs/Text"}}


def arguments_in(text, form, schema):
    """Returns the arguments of the text's one call, which must be the same whole and streamed."""
    parameters = {"properties": {"v": schema, "w": INTEGER}, "$defs": {"Text": STRING}}
    whole = parse([text], form, parameters=parameters)
    assert parse(list(text), form, parameters=parameters) == whole
    reasoning, content, [(name, arguments)] = whole
    assert (reasoning, content, name) == ("", "", "f")
    return arguments


def as_text(value):
    return value if isinstance(value, str) else json.dumps(value)


def as_gemma(value):
    if isinstance(value, str):
        return f"`{value}`"
    if isinstance(value, list):
        return "[" + ",".join(map(as_gemma, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_gemma(member)}" for key, member in value.items()) + "}"
    return "None" if value is None else json.dumps(value)


def members(arguments):
    return ", ".join(f"{key}={value!r}" for key, value in arguments.items())


WRITERS = {
    "qwen3_coder": lambda arguments: qwen3_call("f", **arguments),
    "glm47": lambda arguments: glm_call("f", **{key: as_text(value) for key, value in arguments.items()}),
    "gemma4": lambda arguments: gemma_call("f", as_gemma(arguments)[1:-1]),
    "lfm2": lambda arguments: lfm2_calls(f"f({members(arguments)})"),
    "mistral": lambda arguments: f"[TOOL_CALLS]f[ARGS]{json.dumps(arguments)}",
    "openai": lambda arguments: harmony_call("f", json.dumps(arguments)),
    "hermes": lambda arguments: f"<tool_call>{json.dumps({'arguments': arguments, 'name': 'f'})}</tool_call>",
}
TEXTS = [
    *("", "007", "1.10", "true", "None", "[1]", "  a", "\na\n\n", "é😀\x01", 'it\'s "a", b:c}', "C:\\new\\"),
    *("a</parameter>b", "a\n</parameter>\nb", "<parameter=w>", "<parameter=x>\n", "</function>\n</tool_call>"),
    *("a</arg_value>b", "<arg_key>x</arg_key><arg_value>", 'a<|"|>b', "<tool_call|>", "<|tool_call_end|>"),
    "</tool_call><tool_call>a b",
    *("[" * 600, "[TOOL_CALLS]", "<|end|><|message|>", qwen3_call("f", w=2), glm_call("f", w=2)),
]
OTHER_VALUES = [
    (None, "null"),
    (False, "boolean"),
    (9007199254740993123, "number"),
    (-(10**30), "integer"),
    (1e-07, "number"),
    ([], "array"),
    ([[1, None], {"a b": [True, "1"], "xml:lang": "en"}], "array"),
    ({"a[0]": {}}, "object"),
]


@pytest.mark.parametrize("form", WRITERS)
def test_what_a_format_writes_is_read_back(form):
    cases = [(text, STRING) for text in TEXTS] + [(TEXTS, STRINGS)]
    for value, name in OTHER_VALUES:
        cases += [(value, {"type": name}), (value, {"type": ["string", name]}), (value, {})]
    for value, schema in cases:
        for arguments in ({"v": value, "w": 1}, {"w": 1, "v": value}):
            assert arguments_in(WRITERS[form](arguments), form, schema) == json.dumps(arguments, ensure_ascii=False)


@pytest.mark.parametrize("form", TURN_WRITERS)
def test_a_value_may_hold_the_tags_of_its_own_format(form):
    texts = ["", "007", "true", "\n a\n", 'é😀 "a\\', "a</parameter>b", "</invoke>", *TOOL_FORMATS[form].markers]
    cases = [(text, STRING) for text in [*texts, turn(form, w=2)]]
    cases += [(value, {"type": ["string", name]}) for value, name in OTHER_VALUES]
    for value, schema in cases:
        arguments = {"w": 1, "v": value}
        assert arguments_in(turn(form, **arguments), form, schema) == json.dumps(arguments, ensure_ascii=False)


@pytest.mark.parametrize("number", ["1.10", "1E400", "-0", "12345678901234567890.5", "9" * 5000], ids=range(5))
def test_a_number_keeps_its_digits(number):
    for value, schema in [(number, NUMBER), (f"[{number}]", {})]:
        arguments = f'{{"v": {value}}}'
        for form, text in [
            ("qwen3_coder", qwen3_call("f", v=value)),
            ("glm47", glm_call("f", v=value)),
            ("gemma4", gemma_call("f", f"v:{value}")),
            ("lfm2", lfm2_calls(f"f(v={value})")),
            ("mistral", f'[TOOL_CALLS][{{"name": "f", "arguments": {arguments}}}]'),
            ("openai", harmony_call("f", arguments)),
            ("llama3_json", f'{{"parameters": {arguments}, "name": "f"}}'),
        ]:
            assert arguments_in(text, form, schema) == arguments


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"anyOf": [STRING, INTEGER]}, "01067", '"01067"'),
        ({"anyOf": [STRING, INTEGER]}, "3.0", '"3.0"'),
        (STRING_OR_NUMBER, "1067", "1067"),
        *((STRING_OR_NUMBER, text, f'"{text}"') for text in ("1.10", "1e3", "+49", "1_0", " 1", "[1]", "null")),
        ({"type": ["string", "boolean"]}, "1", '"1"'),
        ({"anyOf": [{"const": "auto"}, NUMBER]}, "1.10", "1.10"),
        ({"enum": ["1", 2]}, "1", '"1"'),
        ({"enum": ["None", None]}, "None", '"None"'),
        ({"enum": ["a", None]}, "7", '"7"'),
        ({"type": "str"}, "12", '"12"'),
        ({}, "01067", '"01067"'),
        ({}, "[a]", '"[a]"'),
        (INTEGER, "None", "null"),
        (INTEGER, " 05 ", "5"),
        (INTEGER, "9007199254740993123.0", "9007199254740993123"),
        (INTEGER, '"3"', "3"),
        (NUMBER, "+.50", "0.50"),
        (NUMBER, "NaN", '"NaN"'),
        ({"type": "boolean"}, "TRUE", "true"),
        ({"type": "boolean"}, "0", "false"),
        ({"type": "array"}, "('a', 2,)", '["a", 2]'),
        ({"type": "array"}, '["a\nb", "\\/"]', '["a\\nb", "/"]'),
        ({"type": "object"}, "{1: True, 'b': null,}", '{"1": true, "b": null}'),
        ({"type": "array", "prefixItems": [STRING], "items": INTEGER}, "[1.10, '2']", '["1.10", 2]'),
    ],
)
def test_the_schema_says_what_text_between_tags_is(schema, written, expected):
    for form, write in [("qwen3_coder", qwen3_call), ("glm47", glm_call)]:
        assert arguments_in(write("f", v=written), form, schema) == f'{{"v": {expected}}}'


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        *((STRING, text, text) for text in ("Paris", "New York", "Paris, France", "12:30", "a[0]", "'tis", "")),
        *((STRING, text, text) for text in ("01067", "1.10", "1e3", "12345678901234567890.5", "True")),
        (STRING, "None", None),
        (STRING, '"a, b:c"', "a, b:c"),
        ({}, "True", True),
        ({}, "01067", "01067"),
        ({}, "[a, b c,]", ["a", "b c"]),
        (STRINGS, "[1.10,01067]", ["1.10", "01067"]),
        ({"additionalProperties": STRING}, "{`a`: 1.10}", {"a": "1.10"}),
        (INTEGER, "`3`", 3),
        (INTEGER, "`01067`", "01067"),
    ],
)
def test_gemmas_words_without_quotes(schema, written, expected):
    assert arguments_in(gemma_call("f", f"v:{written},w:3"), "gemma4", schema) == json.dumps({"v": expected, "w": 3})


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("'it's'", "it's"),
        ("'print('a', 'b')'", "print('a', 'b')"),
        ("'''a'\nb'''", "a'\nb"),
        (r"'\d\/'", r"\d\/"),
        (r"r'\n'", r"\n"),
    ],
)
def test_lfm2s_strings(written, expected):
    text = lfm2_calls(f"f(v={written}, w=3,)")
    assert arguments_in(text, "lfm2", STRING) == json.dumps({"v": expected, "w": 3})
