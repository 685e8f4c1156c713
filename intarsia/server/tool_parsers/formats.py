"""Says how each family of models writes a tool call. The table's keys are the values of --tool-call-parser."""

import secrets
import string

from intarsia.server.tool_parsers.literals import GEMMA_QUOTE
from intarsia.server.tool_parsers.readers.literal_calls import GemmaCalls, HarmonyCalls, MistralCalls, PythonCalls
from intarsia.server.tool_parsers.readers.tagged_calls import TaggedCalls
from intarsia.server.tool_parsers.tool_format import NAME, ArgumentSyntax, CallSyntax, ToolFormat
from intarsia.serving.reasoning import harmony


def _mistral_call_id() -> str:
    """Returns nine random letters and digits, since Mistral's chat templates refuse any other id."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


_HERMES = ToolFormat(
    start_tag="<tool_call>",
    end_tag="</tool_call>",
    syntax=CallSyntax('<tool_call>\n{"name": "$name", "arguments": $arguments}\n</tool_call>', separator="\n"),
)

_LLAMA3_JSON = ToolFormat(
    start_tag="",
    end_tag="",
    optional_tag="<|python_tag|>",
    syntax=CallSyntax('{"name": "$name", "parameters": $arguments}', separator="; "),
)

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
    head="<function=",
    reader=TaggedCalls(
        head=rf"<function=\s*({NAME})\s*>",
        opening=r"<\s*parameter\s*=([^<>]+)>",
        closing=r"</\s*parameter\s*>",
        # One of the two tags may be missing, and the second may be cut off.
        tail=r"(?:</function>(?:\s*</tool_call>|\s*<[/a-z_]*\Z)?|</tool_call>)",
        inner_call=rf"<function={NAME}>\s*<parameter=.*?(?:</function>|\Z)",
        last_tags=r"</function>\s*</tool_call>",
        padding="\n",
    ),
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
    older_syntax=CallSyntax(
        '{"name": "$name", "arguments": $arguments}', separator=", ", before="[TOOL_CALLS][", after="]"
    ),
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
