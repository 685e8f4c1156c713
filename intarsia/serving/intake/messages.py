"""Checks chat messages, and reads their parts."""

import json
from collections.abc import Mapping
from typing import Any

from intarsia.serving.errors import InputError
from intarsia.serving.intake.parts import Insert, read_part

# Its "content" is a list of texts and inserts.
Message = dict[str, Any]


def read_messages(given: Any) -> list[Message]:
    """Copies, which the caller may change."""
    if not isinstance(given, list | tuple) or not given:
        raise InputError("messages must be a list with at least one message.", "messages")
    return [_read_message(message, f"messages[{index}]") for index, message in enumerate(given)]


def with_wrapped_arguments(message: Message) -> Message:
    """For a template that needs an object, where a call's arguments are text that is no JSON."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        calls.append(call if isinstance(arguments, Mapping) else _with_arguments(call, {"arguments": arguments}))
    return message | {"tool_calls": calls} if calls else message


def _read_message(given: Any, where: str) -> Message:
    if hasattr(given, "model_dump"):  # as the openai client gives it
        given = given.model_dump()
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InputError(f"{where} must be an object with a role.", where)
    content = given.get("content")
    if not isinstance(content, str | list | tuple | None):
        raise InputError(f"{where}.content must be text or a list of parts.", where)
    parts = content if isinstance(content, list | tuple) and content else [content or ""]

    message = {name: value for name, value in given.items() if value is not None and value != []}
    message["content"] = [_read_part(part, f"{where}.content[{index}]") for index, part in enumerate(parts)]
    if "tool_calls" in message:
        message["tool_calls"] = _read_tool_calls(message["tool_calls"], f"{where}.tool_calls")
    return message


def _read_part(part: Any, where: str) -> str | Insert:
    read = read_part(part, where)
    if isinstance(read, Insert) and read.kind == "ids":
        raise InputError(f"{where} is token ids, which a message cannot hold.", where)
    return read


def _read_tool_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    """The protocol has a call's arguments as JSON text, and templates expect an object."""
    if not isinstance(calls, list | tuple) or not all(map(_has_function, calls)):
        raise InputError(f"{where} must list calls that each have a function.", where)
    return [_with_arguments(call, _parsed(call["function"].get("arguments") or {})) for call in calls]


def _has_function(call: Any) -> bool:
    return isinstance(call, Mapping) and isinstance(call.get("function"), Mapping)


def _parsed(arguments: Any) -> Any:
    """Text that is no JSON stays as it is: max_tokens may have cut a call that the client now sends back."""
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (RecursionError, ValueError):
        return arguments


def _with_arguments(call: Mapping[str, Any], arguments: Any) -> dict[str, Any]:
    return {**call, "function": {**call["function"], "arguments": arguments}}
