"""Turns Anthropic's messages and their content blocks into a chat's messages."""

from collections.abc import Iterator

from intarsia.server.protocol.base import PART_TYPES
from intarsia.server.routes.messages.tools import OfferedTools
from intarsia.server.routes.translated.request import Object, object_at, objects_in, text_at
from intarsia.serving.types.errors import InputError

# Claude Code sends such a block first. It differs between requests, so with it no prefix would be reused.
_BILLING_PREFIX = "x-anthropic-billing-header"
_ERROR_NOTE = {"type": "text", "text": "The tool failed."}  # A chat's tool message has no flag for this.


def system_messages(system: str | list[Object]) -> list[Object]:
    """Returns one system message, or none if there is nothing to say."""
    parts = [part for block, field in _blocks_in(system, "system") for part in _parts_of(block, field)]
    parts = [part for part in parts if not _says_nothing(part)]
    return [{"role": "system", "content": parts}] if parts else []


def chat_messages(messages: list[Object], tools: OfferedTools) -> Iterator[Object]:
    """Yields the chat's messages, and tells `tools` of each block that changes them."""
    last_user = max((index for index, message in enumerate(messages) if message.get("role") == "user"), default=0)
    for index, message in enumerate(messages):
        field = f"messages[{index}]"
        content, content_field = message.get("content"), f"{field}.content"
        match message.get("role"):
            case "assistant":
                yield _assistant_message(_blocks_in(content, content_field))
            case "user" if content == []:  # It still ends the assistant's turn.
                yield {"role": "user", "content": ""}
            case "user":
                yield from _results_and_message("user", _blocks_in(content, content_field), tools)
            case "system" if message.get("clear_at") == "next_user_message" and index < last_user:
                pass  # It has expired.
            case "system":
                yield from _results_and_message("system", _blocks_in(content or [], content_field), tools)
            case _:
                raise InputError(f"{field} must have the role user, assistant or system.", field)


def _blocks_in(content: object, field: str) -> list[tuple[Object, str]]:
    if isinstance(content, str):
        return [({"type": "text", "text": content}, field)]
    return list(objects_in(content, field, "text or a list of blocks"))


def _says_nothing(part: Object) -> bool:
    return part.get("type") == "text" and (not part["text"] or part["text"].startswith(_BILLING_PREFIX))


def _assistant_message(blocks: list[tuple[Object, str]]) -> Object:
    parts = []
    thoughts = []
    calls = []
    for block, field in blocks:
        match block.get("type"):
            case "thinking":
                thoughts.append(text_at(block, "thinking", field))
            case "redacted_thinking":  # Only Anthropic can read this.
                pass
            case "tool_use":
                function = {"name": text_at(block, "name", field), "arguments": object_at(block, "input", field)}
                calls.append({"id": text_at(block, "id", field), "type": "function", "function": function})
            case _:
                parts += _parts_of(block, field)
    return {"role": "assistant", "content": parts or "", "reasoning": "\n".join(thoughts) or None, "tool_calls": calls}


def _results_and_message(role: str, blocks: list[tuple[Object, str]], tools: OfferedTools) -> Iterator[Object]:
    """Yields a tool message for each result, and then a message with the other blocks, if there are any."""
    parts = []
    for block, field in blocks:
        match block.get("type"):
            case "tool_result":
                yield _tool_message(block, field, tools)
            case "tool_addition":
                tools.add(block, field)
            case "tool_removal":
                tools.remove(block, field)
            case _:
                parts += _parts_of(block, field)
    if parts:
        yield {"role": role, "content": parts}


def _tool_message(result: Object, field: str, tools: OfferedTools) -> Object:
    parts = [_ERROR_NOTE] if result.get("is_error") else []
    for block, block_field in _blocks_in(result.get("content") or "", f"{field}.content"):
        if block.get("type") == "tool_reference":
            name = text_at(block, "tool_name", block_field)
            tools.show(name)
            parts.append(_text_part(f"{name} can now be called."))
        else:
            parts += _parts_of(block, block_field)
    return {"role": "tool", "tool_call_id": text_at(result, "tool_use_id", field), "content": parts}


def _parts_of(block: Object, field: str) -> list[Object]:
    """Returns a block as a chat's parts. Rows, audio and our other parts have that form already."""
    match block.get("type"):
        case "text":
            return [_text_part(text_at(block, "text", field))]
        case "image":
            return [{"type": "image_url", "image_url": _image_url(block, field), "uuid": block.get("uuid")}]
        case "document":
            return _document_parts(block, field)
        case kind if kind in PART_TYPES:
            return [block]
    kinds = "text, image, document, a user's tool_result, an assistant's thinking or tool_use, or a part of a chat"
    raise InputError(f"{field} must be of the type {kinds}.", field)


def _text_part(text: str) -> Object:
    return {"type": "text", "text": text}


def _image_url(block: Object, field: str) -> str | None:
    if block.get("uuid") and block.get("source") is None:
        return None
    source = object_at(block, "source", field)
    field = f"{field}.source"
    match source.get("type"):
        case "base64":  # The file itself says what its format is.
            return f"data:;base64,{text_at(source, 'data', field)}"
        case "url":
            return text_at(source, "url", field)
    raise InputError(f"{field} must be of the type base64 or url. There are no stored files.", field)


def _document_parts(block: Object, field: str) -> list[Object]:
    source = object_at(block, "source", field)
    if source.get("type") != "text":
        raise InputError(f"{field}.source must be of the type text. Send a PDF as its text, or as images.", field)
    texts = [text_at(block, key, field, default="") for key in ("title", "context")]
    texts.append(text_at(source, "data", f"{field}.source"))
    return [_text_part(text) for text in texts if text]
