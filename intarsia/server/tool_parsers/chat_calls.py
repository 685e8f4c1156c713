"""Writes a chat's earlier tool calls in the format of --tool-call-parser, for a template that cannot."""

from collections.abc import Mapping, Sequence
from string import Template
from typing import Any

from intarsia.server.tool_parsers.tool_format import ArgumentSyntax, CallSyntax
from intarsia.serving.inputs.chat.calls import Call, to_json


def calls_as_text(syntax: CallSyntax, calls: Sequence[Call]) -> str:
    template = Template(syntax.call)
    written = [
        template.substitute(name=call.name, number=call.number, arguments=_arguments(call, syntax)) for call in calls
    ]
    return syntax.before + (syntax.separator or "").join(written) + syntax.after


def _arguments(call: Call, syntax: CallSyntax) -> str:
    if syntax.arguments is None:
        return call.arguments_text
    return _members(call.named_arguments, syntax.arguments)


def _members(members: Mapping[str, Any], syntax: ArgumentSyntax) -> str:
    member = Template(syntax.argument)
    return syntax.separator.join(
        member.substitute(key=key, is_string=to_json(isinstance(item, str)), value=_value(item, syntax))
        for key, item in members.items()
    )


def _value(value: Any, syntax: ArgumentSyntax) -> str:
    if syntax.values == "python":
        return repr(value)
    if isinstance(value, str) and syntax.values != "json":
        return syntax.quote + value + syntax.quote
    if syntax.values == "gemma" and isinstance(value, Mapping):
        return f"{{{_members(value, syntax)}}}"
    if syntax.values == "gemma" and isinstance(value, list):
        return f"[{','.join(_value(item, syntax) for item in value)}]"
    return to_json(value)
