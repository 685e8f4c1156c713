"""How each family of models writes a tool call: the values of --tool-call-parser."""

import json
import re
import secrets
import string
from typing import Any

from intarsia.server.tools.tool_format import ArgumentSyntax, CallSyntax, CallTemplate, ToolFormat
from intarsia.serving import harmony

_NAME = r"(?P<name>[\w.\-]+)"
_JSON_STRING = r'"(?:[^"\\]+|\\.)*"?'
_PYTHON_STRING = _JSON_STRING + r"|'(?:[^'\\]+|\\.)*'?"
_GEMMA_QUOTE = '<|"|>'
_GEMMA_STRING = r'<\|"\|>(.*?)(?:<\|"\|>|\Z)'


def _call(arguments: str) -> dict[str, Any]:
    """The shape in which `ResponseParser` recognises a call, and casts its arguments to the tool's types."""
    return {"function": {"name": "{name}", "arguments": arguments}}


def _json_after(head: str, **more: Any) -> dict[str, Any]:
    return {"open_pattern": rf"\A{head}", "content": "json", "transform": _call("{content}"), **more}


def _list_of_calls(content: str, **more: Any) -> dict[str, Any]:
    each = {"transform": _call("{arguments}"), "transform_each": True}
    return {"open_pattern": r"\A\s*(?=\[)", "content": content, **each, **more}


def _tagged_arguments(head: str, argument: str, tail: str) -> dict[str, Any]:
    """`xml-inline` skips whatever is not an argument, so the look-ahead first checks the call to its end."""
    return {
        "open_pattern": rf"\A\s*{head}(?=(?>\s*{argument})*\s*{tail}\Z)",
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument},
        "transform": _call("{content}"),
    }


def _text_without(tags: str) -> str:
    """Matches up to the first of the tags, which each begin with "<" or a line break."""
    return rf"(?>(?:[^<\n]+|(?!{tags})[<\n])*)"


def _gemma_to_json(text: str) -> str:
    """The dialect options of `ResponseParser` do not take a key such as `file-path`."""

    def quote(match: re.Match[str]) -> str:
        if match[0].startswith('"'):
            return match[0]
        return json.dumps(match[1] if match[2] is None else match[2].strip())

    closed_string = r'<\|"\|>(.*?)<\|"\|>'
    bare_key = r'(?<=[{,])([^{}\[\],:<"]+)(?=:)'
    return re.sub(f"{closed_string}|{bare_key}|{_JSON_STRING}", quote, text, flags=re.DOTALL)


def _escape_line_breaks(text: str) -> str:
    """LFM2 writes them into its strings as they are, which Python does not allow."""

    def escape(match: re.Match[str]) -> str:
        return match[0].replace("\n", r"\n").replace("\r", r"\r")

    return re.sub(_PYTHON_STRING, escape, text, flags=re.DOTALL)


def _mistral_call_id() -> str:
    """Mistral's chat templates refuse any id but nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


_HERMES = ToolFormat(
    start_tag="<tool_call>",
    end_tag="</tool_call>",
    syntax=CallSyntax('<tool_call>\n{"name": "$name", "arguments": $arguments}\n</tool_call>', separator="\n"),
)

_LLAMA3_JSON = ToolFormat(
    start_tag="",
    end_tag="",
    syntax=CallSyntax('{"name": "$name", "parameters": $arguments}', separator="; "),
)

_QWEN3_VALUE = _text_without(r"\n?</parameter>|<parameter=")
_QWEN3_CODER = ToolFormat(
    start_tag="<tool_call>",
    end_tag="</tool_call>",
    syntax=CallSyntax(
        "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
        separator="\n",
        arguments=ArgumentSyntax(
            "<parameter=$key>\n$value\n</parameter>\n", values="text", reserved=("</parameter>", "<parameter=")
        ),
    ),
    template=CallTemplate(
        fields=(
            _tagged_arguments(
                head=f"<function={_NAME}>",
                # One line break on each side belongs to the tags. Any other white space belongs to the value.
                argument=rf"<parameter=(?P<key>[^<>]+)>\n?+(?P<value>{_QWEN3_VALUE})\n?</parameter>",
                tail=r"</function>\s*(?:</tool_call>)?",
            ),
        ),
        string_pattern=f"<parameter={_QWEN3_VALUE}",
    ),
)

_GLM_VALUE = _text_without("</arg_value>|<arg_key>")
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
    template=CallTemplate(
        fields=(
            _tagged_arguments(
                head=f"(?>{_NAME})",
                argument=rf"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>(?P<value>{_GLM_VALUE})</arg_value>",
                tail="</tool_call>",  # nothing else shows that the last argument has come
            ),
        ),
        string_pattern=f"<arg_value>{_GLM_VALUE}",
    ),
)

_GEMMA4 = ToolFormat(
    start_tag="<|tool_call>",
    end_tag="<tool_call|>",
    inner_markers=(_GEMMA_QUOTE,),
    syntax=CallSyntax(
        "<|tool_call>call:$name{$arguments}<tool_call|>",
        arguments=ArgumentSyntax(
            "$key:$value", values="gemma", separator=",", quote=_GEMMA_QUOTE, reserved=(_GEMMA_QUOTE,)
        ),
    ),
    template=CallTemplate(
        fields=(_json_after(rf"\s*call:{_NAME}", close_pattern=r"<tool_call\|>\Z"),),
        string_pattern=_GEMMA_STRING,
        normalize=_gemma_to_json,
    ),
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
    template=CallTemplate(
        fields=(_list_of_calls("python-call-list", close_pattern=r"<\|tool_call_end\|>\Z"),),
        string_pattern=_PYTHON_STRING,
        normalize=_escape_line_breaks,
    ),
)

_MISTRAL = ToolFormat(
    start_tag="[TOOL_CALLS]",
    end_tag="",
    inner_markers=("[ARGS]", "[CALL_ID]"),
    syntax=CallSyntax("[TOOL_CALLS]$name[ARGS]$arguments"),
    older_syntax=CallSyntax(
        '{"name": "$name", "arguments": $arguments}', separator=", ", before="[TOOL_CALLS][", after="]"
    ),
    template=CallTemplate(
        fields=(_json_after(rf"\s*{_NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?"), _list_of_calls("json")),
        string_pattern=_JSON_STRING,
    ),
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
    template=CallTemplate(
        fields=(_json_after(rf"(?>[^{{]*?to=functions\.{_NAME}).*?<\|message\|>", close_pattern=r"<\|call\|>\Z"),),
        string_pattern=_JSON_STRING,
    ),
)

TOOL_FORMATS = {
    "gemma4": _GEMMA4,
    "glm47": _GLM47,
    "hermes": _HERMES,
    "lfm2": _LFM2,
    "llama3_json": _LLAMA3_JSON,
    "mistral": _MISTRAL,
    "openai": _OPENAI,
    "qwen3_coder": _QWEN3_CODER,
    "qwen3_xml": _QWEN3_CODER,
}
