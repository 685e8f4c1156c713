"""Renders messages with the model's chat template, into text with the other parts in their places."""

import re
import secrets
from collections import Counter
from collections.abc import Callable, Container, Mapping
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple

from intarsia.serving.errors import InputError
from intarsia.serving.intake.chat import Conversation
from intarsia.serving.intake.chat_template import ChatTemplate, ContentSupport, ListSupport, TemplateError, Templates
from intarsia.serving.intake.media.kinds import MEDIA, not_taken
from intarsia.serving.intake.media.placeholders import Placeholder
from intarsia.serving.intake.messages import Message, read_messages, with_wrapped_arguments
from intarsia.serving.intake.parts import TOKEN_BREAK, DataPart, Part
from intarsia.serving.tokenizer import Tokenizer

# Markers stand in the text while the template runs. No user can type one, since no user knows the secret.
_SECRET = secrets.token_hex(12)
_BREAK = f"<{_SECRET}>"
_FORMATS = ("auto", "string", "openai")


class _Media(NamedTuple):
    """An image or a clip that the template is to place."""

    kind: str


# A message's content on its way to the template.
_Texts = list[str | _Media]


class ChatRenderer:
    def __init__(
        self, tokenizer: Tokenizer, templates: Templates | None, placeholders: Mapping[str, Placeholder]
    ) -> None:
        """`placeholders` has the kinds of media that the model takes."""
        self._templates = templates
        self._placeholders = placeholders
        self._tokens = {kind: placeholder.token for kind, placeholder in placeholders.items() if placeholder.token}
        self._template_of = lru_cache(16)(partial(ChatTemplate, tokenizer=tokenizer))

    def render(self, chat: Conversation, leads: Callable[[Part], bool]) -> tuple[list[Part], list[Part]]:
        """Returns the parts that `leads` picks to go before the template, and then the rendered chat."""
        template = self._choose_template(chat)
        _check_options(chat)
        messages = read_messages(chat.messages)
        leading = _take_parts(messages, leads)
        if "developer" not in template.source:  # such a template would drop a developer's message
            for message in messages:
                if message["role"] == "developer":
                    message["role"] = "system"

        parts = [part for message in messages for part in message["content"] if isinstance(part, DataPart)]
        for part in parts:
            if part.kind in MEDIA and part.kind not in self._tokens:
                raise not_taken(part.kind, self._tokens, part.field, part.field)

        contents = self._as_texts(messages, Counter(part.kind for part in parts))
        messages = [self._escape_placeholders(message | {"content": None}) for message in messages]
        text = self._apply(template, chat, messages, contents)
        rendered = self._split(text, parts)
        self._check_all_texts_show(template, chat, messages, contents)
        return leading, rendered

    def _choose_template(self, chat: Conversation) -> ChatTemplate:
        named = self._templates if isinstance(self._templates, dict) else {"default": self._templates}
        if chat.chat_template:
            source = named.get(chat.chat_template, chat.chat_template)
        elif chat.tools and "tool_use" in named:
            source = named["tool_use"]
        else:
            source = named.get("default")
        if not source:
            raise InputError("The model has no chat template; give one with chat_template.", "messages")
        return self._template_of(source)

    def _as_texts(self, messages: list[Message], counts: Counter[str]) -> list[_Texts]:
        """Writes each message's content for the template, with a numbered marker for each part of rows."""
        texts = [part for message in messages for part in message["content"] if isinstance(part, str)]
        # A user who types one placeholder for each image or clip has said where they go. Any other is plain text.
        placed_by_user = {
            kind for kind, token in self._tokens.items() if 0 < sum(text.count(token) for text in texts) == counts[kind]
        }
        contents = []
        row_count = 0
        for message in messages:
            content: _Texts = []
            for part in message["content"]:
                if isinstance(part, str):
                    content.append(self._escape_placeholders(part, keep=placed_by_user))
                elif part.kind not in MEDIA:
                    content.append(_rows_marker(row_count))
                    row_count += 1
                elif part.kind not in placed_by_user:
                    content.append(_Media(part.kind))
            contents.append(content)
        return contents

    def _apply(
        self, template: ChatTemplate, chat: Conversation, messages: list[Message], contents: list[_Texts]
    ) -> str:
        shown = []
        for message, texts in zip(messages, contents, strict=True):
            shown.append(message | {"content": self._content(texts, template, message["role"], chat)})
        variables = self._escape_placeholders({"tools": chat.tools or None, **(chat.chat_template_kwargs or {})})
        variables["add_generation_prompt"] = chat.add_generation_prompt
        variables["continue_final_message"] = chat.continue_final_message

        attempts = [shown]
        wrapped = [with_wrapped_arguments(message) for message in shown]
        if wrapped != shown:
            attempts.append(wrapped)
        for attempt in attempts:
            try:
                return template.render(attempt, variables)
            except TemplateError as error:
                cause = str(error)
        raise InputError(f"The chat template refused the messages: {cause}", "messages")

    def _content(
        self, texts: _Texts, template: ChatTemplate, role: str, chat: Conversation
    ) -> str | list[dict[str, str]]:
        """Gives one message's content as a string or as a list, whichever the template renders in full."""
        support = template.content_support(role)
        media = [text for text in texts if isinstance(text, _Media)]
        is_placed = all(template.places(kind, self._tokens[kind]) for (kind,) in media)
        separator = chat.part_separator
        if not is_placed or (media and chat.chat_template_content_format == "string"):
            texts = [self._with_media_as_text(texts, separator)]
        elif separator is not None:
            texts = _join_neighbours(texts, separator)
        elif support.lists is ListSupport.ONE_PART:
            texts = _join_neighbours(texts, "\n")

        if _is_sent_as_list(texts, support, chat.chat_template_content_format):
            return [{"type": "text", "text": text} if isinstance(text, str) else {"type": text.kind} for text in texts]
        return self._with_media_as_text(texts, separator)

    def _with_media_as_text(self, texts: _Texts, separator: str | None) -> str:
        if separator is None:  # as in vLLM: media first, and newlines between
            separator = "\n"
            texts = sorted(texts, key=lambda text: isinstance(text, str))
        return separator.join(text if isinstance(text, str) else self._placeholders[text.kind].text for text in texts)

    def _check_all_texts_show(
        self, template: ChatTemplate, chat: Conversation, messages: list[Message], contents: list[_Texts]
    ) -> None:
        """Renders again with a marker after each text, since templates drop what they do not expect without a word.

        The marker is at the end, as templates rightly drop the reasoning that opens an earlier answer. Many also
        drop the text beside a tool call.
        """
        owners: list[int] = []  # by marker: the index of its message
        marked_contents = []
        for index, (message, texts) in enumerate(zip(messages, contents, strict=True)):
            marked: _Texts = []
            for text in texts:
                if isinstance(text, str) and text.strip() and "tool_calls" not in message:
                    text = f"{text}{_SECRET}-{len(owners)}-"
                    owners.append(index)
                marked.append(text)
            marked_contents.append(marked)

        rendered = self._apply(template, chat, messages, marked_contents)
        shown = set(re.findall(rf"{_SECRET}-(\d+)-", rendered))
        for number, index in enumerate(owners):
            if str(number) not in shown:
                role = messages[index]["role"][:32]
                raise InputError(f"The chat template leaves out text of messages[{index}] ({role}).", "messages")

    def _escape_placeholders(self, value: Any, keep: Container[str] = ()) -> Any:
        """Puts a break inside each typed placeholder, so that it is tokenized as ordinary characters."""
        if isinstance(value, str):
            for kind, token in self._tokens.items():
                if kind not in keep:
                    value = value.replace(token, token[:1] + _BREAK + token[1:])
            return value
        if isinstance(value, dict):
            return {self._escape_placeholders(key): self._escape_placeholders(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape_placeholders(item) for item in value]
        return value

    def _split(self, text: str, given: list[DataPart]) -> list[Part]:
        """Cuts the rendered text at its markers and placeholders, and puts the parts there."""
        rows = [part for part in given if part.kind not in MEDIA]
        unplaced = {_rows_marker(number): [part] for number, part in enumerate(rows)}
        patterns = [rf"<{_SECRET}(?::\d+)?>"]
        for kind, token in self._tokens.items():
            if media := [part for part in reversed(given) if part.kind == kind]:
                unplaced[token] = media
                patterns.append(re.escape(token))
        any_marker = "|".join(patterns)
        first, *rest = re.split(f"({any_marker})", text)
        parts: list[Part] = [first]
        for marker, text_after in zip(rest[::2], rest[1::2], strict=True):
            if marker == _BREAK:
                parts += [TOKEN_BREAK, text_after]
            elif unplaced[marker]:
                parts += [unplaced[marker].pop(), text_after]
            else:
                raise InputError("The chat template repeats an image, a clip or a prompt_embeds part.", "messages")
        for left_out in unplaced.values():
            if left_out:
                raise InputError(f"The chat template leaves out {left_out[0].field}.", "messages")
        return parts


def _check_options(chat: Conversation) -> None:
    if chat.chat_template_content_format not in _FORMATS:
        raise InputError(f"chat_template_content_format must be one of {_FORMATS}.", "chat_template_content_format")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise InputError("continue_final_message needs add_generation_prompt to be false.", "continue_final_message")
    if not isinstance(chat.part_separator, str | None):
        raise InputError("part_separator must be text.", "part_separator")
    if not isinstance(chat.chat_template_kwargs, Mapping | None):
        raise InputError("chat_template_kwargs must be a dict.", "chat_template_kwargs")


def _take_parts(messages: list[Message], is_taken: Callable[[Part], bool]) -> list[Part]:
    """Removes the matching parts from the messages, and returns them in order."""
    taken = []
    for message in messages:
        taken += [part for part in message["content"] if is_taken(part)]
        message["content"] = [part for part in message["content"] if not is_taken(part)]
    return taken


def _is_sent_as_list(texts: _Texts, support: ContentSupport, content_format: str) -> bool:
    if content_format != "auto":
        return content_format == "openai"
    if any(isinstance(text, _Media) for text in texts):
        return True
    if support.lists is ListSupport.NOTHING:
        return False
    return not (len(texts) <= 1 and support.takes_string)


def _rows_marker(number: int) -> str:
    return f"<{_SECRET}:{number}>"


def _join_neighbours(texts: _Texts, separator: str) -> _Texts:
    """Joins each run of texts into one. Media stay where they are."""
    joined: _Texts = []
    for is_text, run in groupby(texts, lambda text: isinstance(text, str)):
        if is_text:
            joined.append(separator.join(map(str, run)))
        else:
            joined += run
    return joined
