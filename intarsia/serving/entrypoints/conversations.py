"""Turns the arguments of `chat` into prompts. They come from Python, and so may name a file, as HTTP's may not."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from intarsia.serving.inputs.chat.conversation import Conversation
from intarsia.serving.inputs.chat.templates.files import Templates, has_jinja, read_templates
from intarsia.serving.service import Service
from intarsia.serving.types.errors import InputError


def conversations_of(service: Service, given: Any, **options: Any) -> Iterable[Conversation]:
    """Returns the conversations in one list of messages, or in many. An iterator of many is read as it is needed."""
    options = _with_template_read(service, options)
    conversations = (Conversation(messages, **options) for messages in _message_lists(given))
    return conversations if _may_be_lazy(given) else list(conversations)


def conversation_of(service: Service, messages: Any, **options: Any) -> Conversation:
    if _may_be_lazy(messages):
        messages = list(messages)
    return Conversation(messages, **_with_template_read(service, options))


def _may_be_lazy(given: Any) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, list | tuple | str | bytes | Mapping)


def _message_lists(given: Any) -> Iterator[Any]:
    if not (isinstance(given, list | tuple) or _may_be_lazy(given)):
        yield given  # It is refused when it is read.
        return
    rest = iter(given)
    head = list(itertools.islice(rest, 1))
    if head and isinstance(head[0], list | tuple):
        yield from itertools.chain(head, rest)
    elif head or not _may_be_lazy(given):
        yield [*head, *rest]


def _with_template_read(service: Service, options: dict[str, Any]) -> dict[str, Any]:
    return options | {"chat_template": read_if_file(service, options.get("chat_template"))}


def read_if_file(service: Service, given: Any) -> Templates | None:
    """Reads the file that `chat_template` names, unless it is Jinja or the name of one of the model's templates."""
    if not given or service.tokenizer is None:
        return None
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"chat_template must be Jinja or a path, got {type(given).__name__}.", "chat_template")
    names = service.chat_template if isinstance(service.chat_template, dict) else ["default"]
    if isinstance(given, str) and (has_jinja(given) or given in names):
        return given
    try:
        return read_templates(os.fspath(given), service.tokenizer)
    except ValueError as error:
        raise InputError(str(error), "chat_template") from None
