"""Renders messages with the model's chat template, into text with images and rows between."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from intarsia.model.checkpoint import read_json
from intarsia.serving.errors import InputError
from intarsia.serving.intake.forms import Tokenization
from intarsia.serving.intake.parts import Insert, Segments, read_part
from intarsia.serving.tokenizer import Tokenizer

# Takes a part's place while the template runs. No user can type it, since no user can know it.
_SECRET = secrets.token_hex(12)
_BREAK = f"<{_SECRET}>"
_FORMATS = ("auto", "string", "openai")


@dataclass(frozen=True)
class Conversation:
    """A prompt that is still messages. The fields are vLLM's."""

    messages: Sequence[Any]
    chat_template: str | None = None
    chat_template_content_format: str = "auto"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    # What a dict prompt could have beside its content, such as cache_salt.
    extras: Mapping[str, Any] = field(default_factory=dict)


def as_prompt(given: Any) -> tuple[Any, Tokenization]:
    """Of a prompt, or of a list of messages."""
    is_chat = isinstance(given, list) and given and isinstance(given[0], Mapping)
    return Conversation(given) if is_chat else given, Tokenization(add_special_tokens=not is_chat)


class ChatRenderer:
    def __init__(self, tokenizer: Tokenizer, template: Any, placeholder: str | None, typed: str | None) -> None:
        """`typed` is all that stands for an image in a text, and `placeholder` the token in it that grows."""
        self._tokenizer, self._template, self._placeholder, self._typed = tokenizer, template, placeholder, typed
        self._takes = lru_cache(16)(self._try_content)

    def render(self, chat: Conversation, leads: Callable[[str | Insert], bool]) -> tuple[Segments, Segments]:
        """The parts that go before the template, and the rest."""
        template = chat.chat_template or self._template
        if isinstance(template, dict):
            template = template.get("tool_use" if chat.tools and "tool_use" in template else "default")
        if not template:
            raise InputError("The model has no chat template; give one with chat_template.", "messages")
        if chat.chat_template_content_format not in _FORMATS:
            raise InputError(f"chat_template_content_format must be one of {_FORMATS}.", "chat_template_content_format")
        if chat.continue_final_message and chat.add_generation_prompt:
            raise InputError(
                "continue_final_message needs add_generation_prompt to be false.", "continue_final_message"
            )

        messages = _read_messages(chat.messages)
        leading: Segments = [part for message in messages for part in message["content"] if leads(part)]
        for message in messages:
            message["content"] = [part for part in message["content"] if not leads(part)]
            if message["role"] == "developer" and "developer" not in template:  # which would drop it
                message["role"] = "system"
        parts = [part for message in messages for part in message["content"]]
        inserts = [part for part in parts if isinstance(part, Insert)]
        images, rows = [p for p in inserts if p.kind == "image"], [p for p in inserts if p.kind != "image"]
        if images and not self._placeholder:
            raise InputError(
                f"{images[0].field} is an image, but this model takes only text and rows.", images[0].field
            )
        typed = sum(part.count(self._placeholder) for part in parts if isinstance(part, str) and self._placeholder)
        places_images = 0 < typed == len(images)
        numbers = {id(insert): number for number, insert in enumerate(rows)}

        def as_text(part: str | Insert) -> str | None:
            """None for an image that the template is to place."""
            if isinstance(part, str):
                return part if places_images else self._defused(part)
            return f"<{_SECRET}:{numbers[id(part)]}>" if part.kind != "image" else None

        try:
            shown = [
                self._defused(message | {"content": None})
                | {"content": self._content(message["content"], as_text, places_images, template, chat)}
                for message in messages
            ]
            options = self._defused({"tools": chat.tools or None, **(chat.chat_template_kwargs or {})})
            options |= {name: getattr(chat, name) for name in ("add_generation_prompt", "continue_final_message")}
            text = self._tokenizer.apply_chat_template(shown, template, options)
        except Exception as error:  # a template may raise anything
            cause = str(error).partition("Final message to continue")[0][:300]  # the rest would quote the prompt
            raise InputError(f"The chat template refused the messages: {cause}", "messages") from None
        return leading, self._split(text, images, rows)

    def _content(
        self,
        parts: list[str | Insert],
        as_text: Callable[[str | Insert], str | None],
        places_images: bool,
        template: str,
        chat: Conversation,
    ) -> str | list[dict[str, str]]:
        texts = [text for text in map(as_text, parts) if not (text is None and places_images)]
        form = chat.chat_template_content_format
        if form == "auto":
            is_plain = len(texts) <= 1 and None not in texts and self._takes(template, False)
            form = "openai" if self._takes(template, True) and not is_plain else "string"
        if form == "openai":
            return [{"type": "image"} if text is None else {"type": "text", "text": text} for text in texts]
        return "\n".join([self._typed or ""] * texts.count(None) + [text for text in texts if text is not None])

    def _try_content(self, template: str, as_list: bool) -> bool:
        """Whether the template shows content of this form as its text, and not as nothing or as a repr."""
        content = [{"type": "text", "text": _SECRET}] if as_list else _SECRET
        try:
            text = self._tokenizer.apply_chat_template([{"role": "user", "content": content}], template, {})
        except Exception:
            return False
        return _SECRET in text and not re.search(f"""text['"]: ?['"]{_SECRET}""", text)

    def _defused(self, value: Any) -> Any:
        """With a break inside each typed placeholder, so that it is tokenized as the characters that it is."""
        if isinstance(value, str) and self._placeholder:
            return value.replace(self._placeholder, self._placeholder[:1] + _BREAK + self._placeholder[1:])
        if isinstance(value, dict):
            return {self._defused(key): self._defused(item) for key, item in value.items()}
        return [self._defused(item) for item in value] if isinstance(value, list | tuple) else value

    def _split(self, text: str, images: list[Insert], rows: list[Insert]) -> Segments:
        marks = [rf"<{_SECRET}(?::\d+)?>", *([re.escape(self._placeholder)] if images and self._placeholder else [])]
        pieces = re.split(f"({'|'.join(marks)})", text)
        inserts: dict[str, list[Insert]] = {f"<{_SECRET}:{number}>": [insert] for number, insert in enumerate(rows)}
        inserts[self._placeholder or ""] = images[::-1]
        segments: Segments = [pieces[0]]
        for mark, after in zip(pieces[1::2], pieces[2::2], strict=True):
            if mark != _BREAK and not inserts[mark]:
                raise InputError("The chat template repeats an image or a prompt_embeds part.", "messages")
            segments += [None if mark == _BREAK else inserts[mark].pop(), after]
        if dropped := [insert for left in inserts.values() for insert in left]:
            raise InputError(f"The chat template leaves out {dropped[0].field}.", "messages")
        return segments


def find_template(given: str | None, folder: Path, tokenizer: Tokenizer) -> Any:
    """The operator's, as a file or as text; else the processor's, which knows of images; else the tokenizer's."""
    if given and "{" in given and ("{{" in given or "{%" in given):
        return given
    if given:
        try:
            return Path(given).expanduser().read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise ValueError(f"chat_template is neither a template nor a file that can be read: {error}") from None
    if (folder / "chat_template.json").exists() and not (folder / "chat_template.jinja").exists():
        return read_json(folder / "chat_template.json").get("chat_template")
    return tokenizer.chat_template


def _read_messages(given: Any) -> list[dict[str, Any]]:
    """Copies of the messages, each with its content as a list of texts and inserts."""
    if not isinstance(given, list | tuple) or not given:
        raise InputError("messages must be a list with at least one message.", "messages")
    messages = []
    for index, message in enumerate(given):
        where = f"messages[{index}]"
        message = message.model_dump() if hasattr(message, "model_dump") else message  # as the openai client gives it
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f"{where} must be an object with a role.", where)
        content = message.get("content") or ""
        if not isinstance(content, str | list | tuple):
            raise InputError(f"{where}.content must be text or a list of parts.", where)
        parts = [content] if isinstance(content, str) else content
        read = {name: value for name, value in message.items() if value is not None and value != []}
        read["content"] = [_chat_part(part, f"{where}.content[{at}]") for at, part in enumerate(parts)]
        if "tool_calls" in read:
            read["tool_calls"] = _with_parsed_arguments(read["tool_calls"], f"{where}.tool_calls")
        messages.append(read)
    return messages


def _chat_part(part: Any, where: str) -> str | Insert:
    if isinstance(read := read_part(part, where), Insert) and read.kind == "ids":
        raise InputError(f"{where} is token ids, which a message cannot hold.", where)
    return read


def _with_parsed_arguments(calls: Any, where: str) -> list[dict[str, Any]]:
    """The protocol has a call's arguments as JSON text, and templates expect an object."""
    try:
        functions = [(call, call["function"], call["function"].get("arguments") or {}) for call in calls]
        return [
            {**call, "function": {**function, "arguments": json.loads(given) if isinstance(given, str) else given}}
            for call, function, given in functions
        ]
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise InputError(f"{where} must list calls that each have a function, with arguments in JSON.", where) from None
