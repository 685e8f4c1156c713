"""Checks chat messages, and reads their parts."""

import json
from collections.abc import Mapping
from typing import Any

from intarsia.serving.errors import InputError
from intarsia.serving.intake.parts import Part, kind_of, read_part

# Its "content" is a list of `Part`s.
Message = dict[str, Any]


def read_messages(given: Any) -> list[Message]:
    """Returns copies, which the caller may change."""
    if not isinstance(given, list | tuple) or not given:
        raise InputError("messages must be a list with at least one message.", "messages")
    return [_read_message(message, f"messages[{index}]") for index, message in enumerate(given)]


def with_wrapped_arguments(message: Message) -> Message:
    """Wraps tool call arguments that are no object in one, for templates that can render nothing else."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, Mapping):
            call = _with_arguments(call, {"arguments": arguments})
        calls.append(call)
    if not calls:
        return message
    return message | {"tool_calls": calls}


def _read_message(given: Any, field: str) -> Message:
    if hasattr(given, "model_dump"):  # as the openai client gives it
        given = given.model_dump()
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InputError(f"{field} must be an object with a role.", field)
    content = given.get("content")
    if not isinstance(content, str | list | tuple | None):
        raise InputError(f"{field}.content must be text or a list of parts.", field)
    content = content or ""
    parts = [content] if isinstance(content, str) else content

    message = {name: value for name, value in given.items() if value is not None and value != []}
    message["content"] = [_read_part(part, f"{field}.content[{index}]") for index, part in enumerate(parts)]
    if "tool_calls" in message:
        message["tool_calls"] = _read_tool_calls(message["tool_calls"], f"{field}.tool_calls")
    return message


def _read_part(given: Any, field: str) -> Part:
    part = read_part(given, field)
    if kind_of(part) == "ids":
        raise InputError(f"{field} is token ids, which a message cannot hold.", field)
    return part


def _read_tool_calls(calls: Any, field: str) -> list[dict[str, Any]]:
    """The protocol has a call's arguments as JSON text, and templates expect an object."""
    if not isinstance(calls, list | tuple) or not all(map(_has_function, calls)):
        raise InputError(f"{field} must list calls that each have a function.", field)
    return [_with_arguments(call, _parse_arguments(call)) for call in calls]


def _has_function(call: Any) -> bool:
    return isinstance(call, Mapping) and isinstance(call.get("function"), Mapping)


def _parse_arguments(call: Mapping[str, Any]) -> Any:
    arguments = call["function"].get("arguments") or {}
    if not isinstance(arguments, str):
        return arguments
    try:
        return json.loads(arguments)
    except (RecursionError, ValueError):
        return arguments  # max_tokens may have cut off a call that the client now sends back


def _with_arguments(call: Mapping[str, Any], arguments: Any) -> dict[str, Any]:
    return {**call, "function": {**call["function"], "arguments": arguments}}
