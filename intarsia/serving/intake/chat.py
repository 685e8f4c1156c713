"""Renders messages with the model's chat template, into text with images and rows between."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from intarsia.serving.errors import InputError
from intarsia.serving.intake.chat_template import ChatTemplate, ContentForms, Lists, TemplateError, Templates
from intarsia.serving.intake.forms import Tokenization
from intarsia.serving.intake.messages import Message, read_messages, with_wrapped_arguments
from intarsia.serving.intake.parts import Insert, Segments
from intarsia.serving.tokenizer import Tokenizer

# Markers stand in the text while the template runs. No user can type one, since no user knows the secret.
_SECRET = secrets.token_hex(12)
_BREAK = f"<{_SECRET}>"
_FORMATS = ("auto", "string", "openai")
# A message's content on its way to the template: texts, and None for each image that the template is to place.
_Texts = list[str | None]


@dataclass(frozen=True)
class Conversation:
    """A prompt that is still messages. The fields are vLLM's, but for the last two."""

    messages: Sequence[Any]
    chat_template: str | None = None
    chat_template_content_format: str = "auto"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    # What a dict prompt could have beside its content, such as cache_salt.
    extras: Mapping[str, Any] = field(default_factory=dict)
    # What goes between a message's parts, in place of a newline or of whatever the template puts there.
    part_separator: str | None = None


def as_prompt(given: Any) -> tuple[Any, Tokenization]:
    """A list of messages becomes a `Conversation`."""
    is_chat = isinstance(given, list) and given and isinstance(given[0], Mapping)
    return Conversation(given) if is_chat else given, Tokenization()


class ChatRenderer:
    def __init__(
        self, tokenizer: Tokenizer, templates: Templates | None, placeholder: str | None, image_text: str | None
    ) -> None:
        """`image_text` is all that stands for an image in a text, and `placeholder` the token in it that grows."""
        self._templates = templates
        self._placeholder = placeholder
        self._image_text = image_text or ""
        self._template_of = lru_cache(16)(partial(ChatTemplate, tokenizer=tokenizer))

    def render(self, chat: Conversation, leads: Callable[[str | Insert], bool]) -> tuple[Segments, Segments]:
        """The parts that go before the template, and the rest."""
        template = self._choose_template(chat)
        _check_options(chat)
        messages = read_messages(chat.messages)
        leading: Segments = [part for message in messages for part in message["content"] if leads(part)]
        for message in messages:
            message["content"] = [part for part in message["content"] if not leads(part)]
            if message["role"] == "developer" and "developer" not in template.source:  # which would drop it
                message["role"] = "system"

        parts = [part for message in messages for part in message["content"]]
        images = [part for part in parts if isinstance(part, Insert) and part.kind == "image"]
        rows = [part for part in parts if isinstance(part, Insert) and part.kind != "image"]
        if images and not self._placeholder:
            where = images[0].field
            raise InputError(f"{where} is an image, but this model takes only text and rows.", where)

        contents = self._as_texts(messages, len(images))
        messages = [self._defused(message | {"content": None}) for message in messages]
        segments = self._split(self._apply(template, chat, messages, contents), images, rows)
        self._check_all_texts_show(template, chat, messages, contents)
        return leading, segments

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

    def _as_texts(self, messages: list[Message], image_count: int) -> list[_Texts]:
        """Each message's content, with a numbered marker for each part of rows."""
        texts = [part for message in messages for part in message["content"] if isinstance(part, str)]
        typed_count = sum(text.count(self._placeholder) for text in texts) if self._placeholder else 0
        user_places_images = 0 < typed_count == image_count
        contents = []
        row_count = 0
        for message in messages:
            content: _Texts = []
            for part in message["content"]:
                if isinstance(part, str):
                    content.append(part if user_places_images else self._defused(part))
                elif part.kind != "image":
                    content.append(_rows_marker(row_count))
                    row_count += 1
                elif not user_places_images:
                    content.append(None)
            contents.append(content)
        return contents

    def _apply(
        self, template: ChatTemplate, chat: Conversation, messages: list[Message], contents: list[_Texts]
    ) -> str:
        shown = [
            message | {"content": self._content(texts, template.content_forms(message["role"]), chat)}
            for message, texts in zip(messages, contents, strict=True)
        ]
        variables = self._defused({"tools": chat.tools or None, **(chat.chat_template_kwargs or {})})
        variables["add_generation_prompt"] = chat.add_generation_prompt
        variables["continue_final_message"] = chat.continue_final_message
        wrapped = list(map(with_wrapped_arguments, shown))
        for attempt in [shown] if wrapped == shown else [shown, wrapped]:
            try:
                return template.render(attempt, variables)
            except TemplateError as error:
                cause = str(error)
        raise InputError(f"The chat template refused the messages: {cause}", "messages")

    def _content(self, texts: _Texts, forms: ContentForms, chat: Conversation) -> str | list[dict[str, str]]:
        """One message's content, in a form of which the template shows all."""
        separator = chat.part_separator
        if separator is not None:
            texts = _join_neighbours(texts, separator)
        elif forms.lists is Lists.ONE_PART:
            texts = _join_neighbours(texts, "\n")

        as_list = chat.chat_template_content_format == "openai"
        if chat.chat_template_content_format == "auto":
            is_one_text = len(texts) <= 1 and None not in texts
            as_list = forms.lists is not Lists.NOTHING and not (is_one_text and forms.takes_string)
        if as_list:
            return [{"type": "image"} if text is None else {"type": "text", "text": text} for text in texts]
        if separator is None:  # as in vLLM
            separator = "\n"
            texts = sorted(texts, key=lambda text: text is not None)
        return separator.join(self._image_text if text is None else text for text in texts)

    def _check_all_texts_show(
        self, template: ChatTemplate, chat: Conversation, messages: list[Message], contents: list[_Texts]
    ) -> None:
        """Renders again with a marker after each text, since templates drop what they do not expect without a word.

        The marker is at the end, as templates rightly drop the reasoning that opens an earlier answer. Many also
        drop the text beside a tool call.
        """
        owners: list[int] = []
        marked = []
        for index, (message, texts) in enumerate(zip(messages, contents, strict=True)):
            marked.append(list(texts))
            for place, text in enumerate(texts):
                if text and not text.isspace() and "tool_calls" not in message:
                    marked[-1][place] = f"{text}{_SECRET}-{len(owners)}-"
                    owners.append(index)
        shown = set(re.findall(rf"{_SECRET}-(\d+)-", self._apply(template, chat, messages, marked)))
        for number, index in enumerate(owners):
            if str(number) not in shown:
                role = messages[index]["role"][:32]
                raise InputError(f"The chat template leaves out text of messages[{index}] ({role}).", "messages")

    def _defused(self, value: Any) -> Any:
        """With a break inside each typed placeholder, so that it is tokenized as the characters that it is."""
        if isinstance(value, str) and self._placeholder:
            return value.replace(self._placeholder, self._placeholder[:1] + _BREAK + self._placeholder[1:])
        if isinstance(value, dict):
            return {self._defused(key): self._defused(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._defused(item) for item in value]
        return value

    def _split(self, text: str, images: list[Insert], rows: list[Insert]) -> Segments:
        """Cuts the rendered text at its markers and placeholders, and puts the inserts there."""
        unplaced = {_rows_marker(number): [insert] for number, insert in enumerate(rows)}
        patterns = [rf"<{_SECRET}(?::\d+)?>"]
        if images and self._placeholder:
            unplaced[self._placeholder] = images[::-1]
            patterns.append(re.escape(self._placeholder))
        first, *rest = re.split(f"({'|'.join(patterns)})", text)
        segments: Segments = [first]
        for marker, after in zip(rest[::2], rest[1::2], strict=True):
            if marker == _BREAK:
                segments += [None, after]
            elif unplaced[marker]:
                segments += [unplaced[marker].pop(), after]
            else:
                raise InputError("The chat template repeats an image or a prompt_embeds part.", "messages")
        for inserts in unplaced.values():
            if inserts:
                raise InputError(f"The chat template leaves out {inserts[0].field}.", "messages")
        return segments


def _check_options(chat: Conversation) -> None:
    if chat.chat_template_content_format not in _FORMATS:
        raise InputError(f"chat_template_content_format must be one of {_FORMATS}.", "chat_template_content_format")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise InputError("continue_final_message needs add_generation_prompt to be false.", "continue_final_message")
    if not isinstance(chat.part_separator, str | None):
        raise InputError("part_separator must be text.", "part_separator")
    if not isinstance(chat.chat_template_kwargs, Mapping | None):
        raise InputError("chat_template_kwargs must be a dict.", "chat_template_kwargs")


def _rows_marker(number: int) -> str:
    return f"<{_SECRET}:{number}>"


def _join_neighbours(texts: _Texts, separator: str) -> _Texts:
    """Each run of texts as one. Images stay where they are."""
    joined: _Texts = []
    for is_image, run in groupby(texts, lambda text: text is None):
        if is_image:
            joined += run
        else:
            joined.append(separator.join(text or "" for text in run))
    return joined
