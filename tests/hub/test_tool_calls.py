"""The calls that a published chat template writes are read back by the tool parser for its format."""

import json

import pytest

from intarsia.server.tool_parsers.formats import TOOL_FORMATS
from tests.hub.test_templates import SOURCES
from tests.support import chats
from tests.support.model_outputs import parse

pytestmark = pytest.mark.hub

# A template has the first of these formats whose text is in it.
_TELLTALES = {
    "deepseek_v32": "dsml_token + 'function_calls>",
    "deepseek_v3": "+ '```json' +",
    "deepseek_v31": "['name'] + '<｜tool▁sep｜>'",
    "kimi_k2": "<|tool_call_argument_begin|>",
    "minimax_m2": "<minimax:tool_call>",
    "seed_oss": "<seed:tool_call>",
    "apertus": "<|tools_prefix|>",
    "cohere_command3": "<|START_ACTION|>",
    "hunyuan_a13b": "<tool_calls>[",
    "olmo3": "'<function_calls>'",
    "qwen3_coder": "<tool_call>\\n<function=",
    "glm47": "<arg_key>",
    "hermes": '<tool_call>\\n{"name": "',
}
_ARGUMENTS = [{"s": 'é "a" <b>\n\tc', "n": 3, "o": {"x": [True, None]}}, {"s": "12"}]
_PARAMETERS = {
    "type": "object",
    "properties": {"s": {"type": "string"}, "n": {"type": "integer"}, "o": {"type": "object"}},
    "required": ["s"],
}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "A tool.", "parameters": _PARAMETERS}}]


def _templates_with_formats():
    for path, source in sorted(SOURCES.items()):
        forms = [form for form, telltale in _TELLTALES.items() if telltale in source]
        if forms:
            yield path, forms[0]


@pytest.mark.parametrize(("path", "form"), list(_templates_with_formats()))
def test_what_the_template_writes_is_read_back(path, form):
    calls = [
        {"id": f"functions.f:{number}", "type": "function", "function": {"name": "f", "arguments": json.dumps(one)}}
        for number, one in enumerate(_ARGUMENTS)
    ]
    messages = [
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": call["id"], "content": "RESULT"} for call in calls),
    ]
    prompt = chats.Template(SOURCES[path]).prompt(messages, _TOOLS)
    after_question = prompt.partition("QUESTION")[2]
    turn = after_question[after_question.index(TOOL_FORMATS[form].start_tag) :]

    for pieces in ([turn], list(turn)):
        _, _, read = parse(pieces, form, parameters=_PARAMETERS)
        assert [(name, json.loads(arguments)) for name, arguments in read] == [("f", one) for one in _ARGUMENTS]
