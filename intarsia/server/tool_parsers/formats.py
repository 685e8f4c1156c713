"""Says how each family of models writes a tool call. The table's keys are the values of --tool-call-parser."""

import re
import secrets
import string

from intarsia.server.tool_parsers.literals import GEMMA_QUOTE
from intarsia.server.tool_parsers.readers.literal_calls import (
    GemmaCalls,
    HarmonyCalls,
    HeadedCall,
    ListedCalls,
    MistralCalls,
    PythonCall,
    PythonCalls,
    call_from_cohere_object,
    call_from_only_member,
)
from intarsia.server.tool_parsers.readers.sections import Section
from intarsia.server.tool_parsers.readers.tagged_calls import TaggedCalls, TypedTaggedCalls
from intarsia.server.tool_parsers.tool_format import NAME, ArgumentSyntax, CallSyntax, ToolFormat
from intarsia.serving.reasoning import harmony

_JSON_CALL = '{"name": "$name", "arguments": $arguments}'
_QUOTE = "[\"']?"  # Models write an attribute in either kind of quotes, or in none.
_DEEPSEEK_SEPARATOR = "<｜tool▁sep｜>"


def _mistral_call_id() -> str:
    """Returns nine random letters and digits, since Mistral's chat templates refuse any other id."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def _like_hermes(start_tag: str, end_tag: str) -> ToolFormat:
    """Returns a format in which each call is a JSON object between two tags."""
    return ToolFormat(start_tag, end_tag, CallSyntax(f"{start_tag}\n{_JSON_CALL}\n{end_tag}", separator="\n"))


def _like_qwen3_coder(start_tag: str, end_tag: str, padding: str) -> ToolFormat:
    """Returns a format with `<function=` and `<parameter=`. `padding` stands on both sides of a value."""
    end = re.escape(end_tag)
    arguments = ArgumentSyntax(
        f"<parameter=$key>{padding}$value{padding}</parameter>\n",
        values="text",
        reserved=("</parameter>", "<parameter="),
    )
    return ToolFormat(
        start_tag=start_tag,
        end_tag=end_tag,
        syntax=CallSyntax(
            f"{start_tag}\n<function=$name>\n$arguments</function>\n{end_tag}", separator="\n", arguments=arguments
        ),
        head="<function=",
        reader=TaggedCalls(
            first_tag=re.escape(start_tag),
            head=rf"<function=\s*({NAME})\s*>",
            opening=r"<\s*parameter\s*=([^<>]+)>",
            closing=r"</\s*parameter\s*>",
            # One of the two tags may be missing, and the second may be cut off.
            tail=rf"(?:</function>(?:\s*{end}|\s*<[/a-z_:]*\Z)?|{end})",
            inner_call=rf"<function={NAME}>\s*<parameter=.*?(?:</function>|\Z)",
            last_tags=rf"</function>\s*{end}",
            padding=padding,
        ),
    )


def _with_invoke_tags(section: str, prefix: str = "", is_typed: bool = False) -> ToolFormat:
    """Returns a format with `<invoke name="F">` and `<parameter name="K">`, all within one `section` tag.

    `prefix` is a token that begins the name of each tag. With `is_typed`, a tag says whether its value is a string.
    """
    start_tag = f"<{prefix}{section}>"
    end_tag = f"</{prefix}{section}>"
    invoke = f"{prefix}invoke"
    parameter = f"{prefix}parameter"
    type_attribute = ' string="$is_string"' if is_typed else ""
    reader_type = TypedTaggedCalls if is_typed else TaggedCalls
    call_reader = reader_type(
        first_tag=f"(?:{start_tag})?",
        head=rf"<{invoke}\s+name={_QUOTE}({NAME}){_QUOTE}\s*>",
        opening=rf'<{parameter}\s+name={_QUOTE}([^<>"]+?){_QUOTE}(?:\s+string="\w+")?\s*>',
        closing=f"</{parameter}>",
        tail=f"</{invoke}>",
        inner_call=rf"<{invoke} name=[^<>]+>\s*<{parameter} name=.*?(?:</{invoke}>|\Z)",
        last_tags=rf"</{invoke}>(?:\s*{end_tag})?",
    )
    arguments = ArgumentSyntax(
        f'<{parameter} name="$key"{type_attribute}>$value</{parameter}>\n',
        values="text",
        reserved=(f"</{parameter}>", f"</{invoke}>", f"<{parameter} name="),
    )
    return ToolFormat(
        start_tag=start_tag,
        end_tag=end_tag,
        inner_markers=(prefix,),
        syntax=CallSyntax(
            f'<{invoke} name="$name">\n$arguments</{invoke}>\n',
            arguments=arguments,
            before=f"{start_tag}\n",
            after=end_tag,
        ),
        reader=Section(call_reader, end_tag),
    )


def _like_deepseek(call: str, separator: str, header: str, footer: str = "") -> ToolFormat:
    """Returns a format with DeepSeek's tokens. `header` and `footer` match what `call` has around the arguments."""
    start_tag = "<｜tool▁calls▁begin｜>"
    end_tag = "<｜tool▁calls▁end｜>"
    call_start = "<｜tool▁call▁begin｜>"
    call_end = "<｜tool▁call▁end｜>"
    return ToolFormat(
        start_tag=start_tag,
        end_tag=end_tag,
        inner_markers=(call_start, _DEEPSEEK_SEPARATOR, call_end),
        syntax=CallSyntax(call_start + call + call_end, separator=separator, before=start_tag, after=end_tag),
        reader=Section(HeadedCall(rf"{call_start}\s*{header}", rf"{footer}\s*{call_end}"), end_tag),
    )


_HERMES = _like_hermes("<tool_call>", "</tool_call>")
_QWEN3_CODER = _like_qwen3_coder("<tool_call>", "</tool_call>", padding="\n")

_LLAMA3_JSON = ToolFormat(
    start_tag="",
    end_tag="",
    optional_tag="<|python_tag|>",
    syntax=CallSyntax('{"name": "$name", "parameters": $arguments}', separator="; "),
)

_GLM47 = ToolFormat(
    start_tag="<tool_call>",
    end_tag="</tool_call>",
    inner_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    syntax=CallSyntax(
        "<tool_call>$name$arguments</tool_call>",
        arguments=ArgumentSyntax(
            "<arg_key>$key</arg_key><arg_value>$value</arg_value>",
            values="text",
            reserved=("</arg_value>", "<arg_key>"),
        ),
    ),
    reader=TaggedCalls(
        first_tag="<tool_call>",
        head=f"({NAME})",
        opening=r"<arg_key>([^<>]+)</arg_key>\s*<arg_value>",
        closing="</arg_value>",
        tail="</tool_call>",  # Nothing else shows that the last argument has come.
        inner_call=rf"<tool_call>{NAME}\s*<arg_key>.*?(?:</tool_call>|\Z)",
        last_tags="</tool_call>",
    ),
)

_GEMMA4 = ToolFormat(
    start_tag="<|tool_call>",
    end_tag="<tool_call|>",
    inner_markers=(GEMMA_QUOTE,),
    syntax=CallSyntax(
        "<|tool_call>call:$name{$arguments}<tool_call|>",
        arguments=ArgumentSyntax(
            "$key:$value", values="gemma", separator=",", quote=GEMMA_QUOTE, reserved=(GEMMA_QUOTE,)
        ),
    ),
    reader=GemmaCalls(),
)

_LFM2 = ToolFormat(
    start_tag="<|tool_call_start|>",
    end_tag="<|tool_call_end|>",
    syntax=CallSyntax(
        "$name($arguments)",
        separator=", ",
        arguments=ArgumentSyntax("$key=$value", values="python", separator=", "),
        before="<|tool_call_start|>[",
        after="]<|tool_call_end|>",
    ),
    reader=PythonCalls(),
)

_MISTRAL = ToolFormat(
    start_tag="[TOOL_CALLS]",
    end_tag="",
    inner_markers=("[ARGS]", "[CALL_ID]"),
    syntax=CallSyntax("[TOOL_CALLS]$name[ARGS]$arguments"),
    older_syntax=CallSyntax(_JSON_CALL, separator=", ", before="[TOOL_CALLS][", after="]"),
    reader=MistralCalls(),
    new_call_id=_mistral_call_id,
)

# `HarmonySplitter` puts the two tags around each message that has a recipient.
_OPENAI = ToolFormat(
    start_tag=harmony.START,
    end_tag=harmony.CALL,
    inner_markers=(harmony.CHANNEL, harmony.CONSTRAIN, harmony.MESSAGE),
    syntax=CallSyntax(
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments", separator=None
    ),
    reader=HarmonyCalls(),
)

_DEEPSEEK_V3 = _like_deepseek(
    call=f"function{_DEEPSEEK_SEPARATOR}$name\n```json\n$arguments\n```",
    separator="\n",
    header=rf"function\s*{_DEEPSEEK_SEPARATOR}\s*(?P<name>{NAME})\s*(?:```(?:json)?)?",
    footer="(?:```)?",
)

_DEEPSEEK_V31 = _like_deepseek(
    call=f"$name{_DEEPSEEK_SEPARATOR}$arguments", separator="", header=rf"(?P<name>{NAME})\s*{_DEEPSEEK_SEPARATOR}"
)

# A call's header is its id. The chat template writes the id back, so the client must get it unchanged.
_KIMI_K2 = ToolFormat(
    start_tag="<|tool_calls_section_begin|>",
    end_tag="<|tool_calls_section_end|>",
    inner_markers=("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    syntax=CallSyntax(
        "<|tool_call_begin|>functions.$name:$number<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    reader=Section(
        HeadedCall(
            header=rf"<\|tool_call_begin\|>\s*(?P<id>(?:functions\.)?(?P<name>{NAME}):[0-9]+)"
            r"\s*<\|tool_call_argument_begin\|>",
            footer=r"<\|tool_call_end\|>",
        ),
        end_tag="<|tool_calls_section_end|>",
    ),
)

_OLMO3 = ToolFormat(
    start_tag="<function_calls>",
    end_tag="</function_calls>",
    syntax=CallSyntax(
        "$name($arguments)",
        separator="\n",
        arguments=ArgumentSyntax("$key=$value", values="json", separator=", "),
        before="<function_calls>",
        after="</function_calls>",
    ),
    reader=Section(PythonCall(), end_tag="</function_calls>"),
)

_HUNYUAN_A13B = ToolFormat(
    start_tag="<tool_calls>",
    end_tag="</tool_calls>",
    syntax=CallSyntax(_JSON_CALL, separator=", ", before="<tool_calls>[", after="]</tool_calls>"),
    reader=ListedCalls(end_tag="</tool_calls>"),
)

_GRANITE = ToolFormat(
    start_tag="<|tool_call|>",
    end_tag="",
    head="<tool_call>",  # Granite 3.1 may spell out this tag in place of the token.
    syntax=CallSyntax(_JSON_CALL, separator=", ", before="<|tool_call|>[", after="]"),
    reader=ListedCalls(opening=r"(?:<tool_call>\s*)?\["),
)

# The bracket is a part of the start tag, or else an answer about Python's functools would be held back.
_PHI4_MINI_JSON = ToolFormat(
    start_tag="functools[",
    end_tag="",
    syntax=CallSyntax(_JSON_CALL, separator=", ", before="functools[", after="]"),
    reader=ListedCalls(opening=""),
)

_APERTUS = ToolFormat(
    start_tag="<|tools_prefix|>",
    end_tag="<|tools_suffix|>",
    syntax=CallSyntax('{"$name": $arguments}', separator=", ", before="<|tools_prefix|>[", after="]<|tools_suffix|>"),
    reader=ListedCalls(end_tag="<|tools_suffix|>", to_call=call_from_only_member),
)

_COHERE = ToolFormat(
    start_tag="<|START_ACTION|>",
    end_tag="<|END_ACTION|>",
    syntax=CallSyntax(
        '    {"tool_call_id": "$number", "tool_name": "$name", "parameters": $arguments}',
        separator=",\n",
        before="<|START_ACTION|>[\n",
        after="\n]<|END_ACTION|>",
    ),
    reader=ListedCalls(end_tag="<|END_ACTION|>", to_call=call_from_cohere_object),
)

TOOL_FORMATS = {
    "apertus": _APERTUS,
    "cohere_command3": _COHERE,
    "cohere_command4": _COHERE,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v31": _DEEPSEEK_V31,
    "deepseek_v32": _with_invoke_tags("function_calls", prefix="｜DSML｜", is_typed=True),
    "ernie45": _HERMES,
    "gemma4": _GEMMA4,
    "glm45": _GLM47,
    "glm47": _GLM47,
    "granite": _GRANITE,
    "granite4": _HERMES,
    "granite_toolcall_parser": _QWEN3_CODER,
    "hermes": _HERMES,
    "hunyuan_a13b": _HUNYUAN_A13B,
    "kimi_k2": _KIMI_K2,
    "lfm2": _LFM2,
    "llama3_json": _LLAMA3_JSON,
    "longcat": _like_hermes("<longcat_tool_call>", "</longcat_tool_call>"),
    "minimax_m2": _with_invoke_tags("minimax:tool_call"),
    "mistral": _MISTRAL,
    "olmo3": _OLMO3,
    "openai": _OPENAI,
    "phi4_mini_json": _PHI4_MINI_JSON,
    "poolside_v1": _GLM47,
    "qwen3_coder": _QWEN3_CODER,
    "qwen3_json": _HERMES,
    "qwen3_xml": _QWEN3_CODER,
    "seed_oss": _like_qwen3_coder("<seed:tool_call>", "</seed:tool_call>", padding=""),
}
