"""Turns a request's input items into a chat's messages."""

from collections.abc import Iterator
from typing import Any

from intarsia.server.routes.responses.tools import TOOL_SEARCH, ToolSet, function_name_in
from intarsia.server.routes.translated.request import Object, objects_in, text_at
from intarsia.serving.types.errors import InputError

_ITEMS_WITH_TOOLS = ("tool_search_output", "additional_tools")


def messages_of(items: list[Object]) -> list[Object]:
    """Turns items into a chat's messages. The reasoning, text and calls of one turn make one message."""
    messages: list[Object] = []

    def assistant(lacking: str) -> Object:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(lacking):
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        field = f"input[{index}]"
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                assistant(lacking="content")["content"] = _content(item.get("content"), f"{field}.content")
            case "message":
                role = text_at(item, "role", field)
                messages.append({"role": role, "content": _content(item.get("content"), f"{field}.content")})
            case "reasoning":
                parts = objects_in(item.get("content") or item.get("summary") or [], f"{field}.content")
                turn = assistant(lacking="content")
                pieces = [turn.get("reasoning"), "".join(text_at(part, "text", field) for part, _ in parts)]
                turn["reasoning"] = "\n".join(filter(None, pieces))
            case "function_call" | "custom_tool_call" | "tool_search_call":
                call = {"id": text_at(item, "call_id", field), "type": "function", "function": _function(item, field)}
                assistant(lacking="").setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output" | "tool_search_output":
                call_id = text_at(item, "call_id", field)
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _result(item, field)})
            case "additional_tools":  # These are shown with the request's own tools.
                pass
            case _:
                kinds = "message, reasoning, additional_tools, or a call of a tool of the client's or its output"
                raise InputError(f"{field} must be of the type {kinds}.", field)
    return messages


def tools_in(items: list[Object]) -> Iterator[tuple[Object, str]]:
    """Yields the tools that items add to the conversation, each with the name by which errors call it."""
    for index, item in enumerate(items):
        if item.get("type") in _ITEMS_WITH_TOOLS:
            yield from _listed_tools(item, f"input[{index}]")


def _listed_tools(item: Object, field: str) -> Iterator[tuple[Object, str]]:
    return objects_in(item.get("tools"), f"{field}.tools", "a list of tools")


def _function(call: Object, field: str) -> Object:
    if call["type"] == "tool_search_call":
        return {"name": TOOL_SEARCH, "arguments": call.get("arguments")}
    name = function_name_in(call, field)
    if call["type"] == "custom_tool_call":
        return {"name": name, "arguments": {"input": text_at(call, "input", field)}}
    return {"name": name, "arguments": text_at(call, "arguments", field)}


def _result(item: Object, field: str) -> str | list[Object]:
    if item["type"] != "tool_search_output":
        return _content(item.get("output"), f"{field}.output")
    found = ToolSet()
    found.add(_listed_tools(item, field))
    if not found.names:
        return "No tool was found."
    return f"These tools can now be called: {', '.join(found.names)}."


def _content(given: Any, field: str) -> str | list[Object]:
    if isinstance(given, str):
        return given
    return [_part(part, part_field) for part, part_field in objects_in(given, field)]


def _part(part: Object, field: str) -> Object:
    """Returns the part in a chat's form. Audio and our own parts have that form already."""
    match part.get("type"):
        case "input_text" | "output_text":
            return {"type": "text", "text": text_at(part, "text", field)}
        case "input_image" if not part.get("file_id"):
            return {"type": "image_url", "image_url": part.get("image_url"), "uuid": part.get("uuid")}
        case "input_image" | "input_file":
            raise InputError(f"{field} is a file, which is not supported; send an image_url or its text.", field)
    return part
