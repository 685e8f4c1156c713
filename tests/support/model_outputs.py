"""Outputs in each family's format, a tokenizer that has all their markers, and a way to parse them."""

import json

from intarsia.server.tool_parsers.buffered_parser import BufferedToolParser
from intarsia.server.tool_parsers.formats import TOOL_FORMATS
from intarsia.server.tool_parsers.json_parser import JsonToolParser
from intarsia.server.tool_parsers.message_parser import MessageParser
from intarsia.server.tool_parsers.schemas import FunctionSchema
from intarsia.serving.reasoning.harmony import HarmonySplitter
from tests.support import tiny

# Keeps only the end of a prompt, since the text of its tools would fill the tiny model's context.
SHORT_PROMPT = {"truncate_prompt_tokens": 16}
SPECIAL_MARKERS = (
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("<|tool_call_start|>", "<|tool_call_end|>"),
    *("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
)


def save_tokenizer_with_markers(folder, markers=SPECIAL_MARKERS):
    """Its template gives the last message as it is, so that a test can write the end of the prompt."""
    return tiny.save_tokenizer(folder, markers, template="{{ messages[-1].content }}")


def cuts(text):
    """Whole, by character, and in two at every place."""
    return [[text], list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]


def parse(pieces, form, splitter=None, *, parameters=None, allow_parallel=True, is_cut_off=False, **options):
    """Returns the reasoning, the content and the calls of an output, whose one tool is `f`.

    The arguments stay JSON text, since Python takes True for 1 and rounds numbers.
    """
    if form == "openai":
        splitter = HarmonySplitter("undecided")
    tool_parser = None
    if form:
        parser_type = JsonToolParser if TOOL_FORMATS[form].streams_arguments else BufferedToolParser
        tool_parser = parser_type(TOOL_FORMATS[form], {"f": FunctionSchema(parameters)}, allow_parallel)
    parser = MessageParser(splitter, tool_parser, **options)
    deltas = [parser.feed(piece, at + 1 == len(pieces), not is_cut_off) for at, piece in enumerate(pieces)]

    calls = []
    for call in (call for delta in deltas for call in delta.tool_calls):
        if "id" in call:
            calls.append((call["function"]["name"], ""))
        assert call["index"] == len(calls) - 1
        name, arguments = calls[-1]
        calls[-1] = name, arguments + call["function"]["arguments"]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas), calls


def qwen3_call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def glm_call(name, **arguments):
    pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}{pairs}</tool_call>"


def gemma_call(name, arguments=""):
    """A backtick stands for Gemma's quote."""
    return f"<|tool_call>call:{name}{{{arguments}}}<tool_call|>".replace("`", '<|"|>')


def lfm2_calls(calls):
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


def _as_text(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _objects(calls):
    return json.dumps([{"name": name, "arguments": arguments} for name, arguments in calls])


def _deepseek(bodies, separator):
    calls = separator.join(f"<｜tool▁call▁begin｜>{body}<｜tool▁call▁end｜>" for body in bodies)
    return f"<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>"


def _deepseek_v3(calls):
    bodies = [f"function<｜tool▁sep｜>{name}\n```json\n{json.dumps(arguments)}\n```" for name, arguments in calls]
    return _deepseek(bodies, "\n")


def _deepseek_v31(calls):
    return _deepseek([f"{name}<｜tool▁sep｜>{json.dumps(arguments)}" for name, arguments in calls], "")


def _deepseek_v32(calls):
    lines = ["<｜DSML｜function_calls>"]
    for name, arguments in calls:
        lines.append(f'<｜DSML｜invoke name="{name}">')
        for key, value in arguments.items():
            is_string = json.dumps(isinstance(value, str))
            lines.append(f'<｜DSML｜parameter name="{key}" string="{is_string}">{_as_text(value)}</｜DSML｜parameter>')
        lines.append("</｜DSML｜invoke>")
    return "\n".join([*lines, "</｜DSML｜function_calls>"])


def _minimax_m2(calls):
    lines = ["<minimax:tool_call>"]
    for name, arguments in calls:
        lines.append(f'<invoke name="{name}">')
        lines += [f'<parameter name="{key}">{_as_text(value)}</parameter>' for key, value in arguments.items()]
        lines.append("</invoke>")
    return "\n".join([*lines, "</minimax:tool_call>"])


def _seed_oss(calls):
    lines = []
    for name, arguments in calls:
        lines += ["<seed:tool_call>", f"<function={name}>"]
        lines += [f"<parameter={key}>{_as_text(value)}</parameter>" for key, value in arguments.items()]
        lines += ["</function>", "</seed:tool_call>"]
    return "\n".join(lines)


def _kimi_k2(calls):
    text = "<|tool_calls_section_begin|>"
    for number, (name, arguments) in enumerate(calls):
        text += f"<|tool_call_begin|>functions.{name}:{number}"
        text += f"<|tool_call_argument_begin|>{json.dumps(arguments)}<|tool_call_end|>"
    return text + "<|tool_calls_section_end|>"


def _olmo3(calls):
    lines = []
    for name, arguments in calls:
        keywords = ", ".join(f"{key}={json.dumps(value)}" for key, value in arguments.items())
        lines.append(f"{name}({keywords})")
    return "<function_calls>" + "\n".join(lines) + "</function_calls>"


def _apertus(calls):
    return f"<|tools_prefix|>{json.dumps([{name: arguments} for name, arguments in calls])}<|tools_suffix|>"


def _cohere(calls):
    lines = []
    for number, (name, arguments) in enumerate(calls):
        lines.append("    " + json.dumps({"tool_call_id": str(number), "tool_name": name, "parameters": arguments}))
    return "<|START_ACTION|>[\n" + ",\n".join(lines) + "\n]<|END_ACTION|>"


# Each of these writes the calls of one turn, which are pairs of a name and arguments, as its family does.
TURN_WRITERS = {
    "apertus": _apertus,
    "cohere_command3": _cohere,
    "deepseek_v3": _deepseek_v3,
    "deepseek_v31": _deepseek_v31,
    "deepseek_v32": _deepseek_v32,
    "granite": lambda calls: f"<|tool_call|>{_objects(calls)}",
    "hunyuan_a13b": lambda calls: f"<tool_calls>{_objects(calls)}</tool_calls>",
    "kimi_k2": _kimi_k2,
    "minimax_m2": _minimax_m2,
    "olmo3": _olmo3,
    "phi4_mini_json": lambda calls: f"functools{_objects(calls)}",
    "seed_oss": _seed_oss,
}


def turn(form, name="f", /, **arguments):
    """Writes a turn with one call."""
    return TURN_WRITERS[form]([(name, arguments)])


def harmony_call(name, arguments):
    """From its channel on, and without the `<|call|>` that ends the output."""
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"
