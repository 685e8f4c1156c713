"""Finds the chat template, and probes whether it takes each role's content as a string or as a list."""

import json
import logging
import re
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from intarsia.formats.json_file import read_json
from intarsia.serving.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# One template, or several by name.
Templates = str | dict[str, str]
_PROBES = ("first_probe_text", "second_probe_text")
_CALL_ID = "abcdefghi"  # Mistral's templates demand nine characters


class TemplateError(Exception):
    """The template has raised on these messages."""


class ListSupport(Enum):
    """What a template shows of a list of parts."""

    NOTHING = auto()  # or only the list's repr
    ONE_PART = auto()
    ALL_PARTS = auto()


class ContentSupport(NamedTuple):
    takes_string: bool
    lists: ListSupport


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self.content_support = lru_cache(16)(self._probe_role)
        self.places = lru_cache(16)(self._probe_media)

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, self.source, variables)
        except Exception as error:  # a template is a program, and may raise anything
            cause = str(error).partition("Final message to continue")[0][:300]  # the rest would quote the prompt
            raise TemplateError(cause) from error

    def _probe_role(self, role: str) -> ContentSupport:
        """Templates treat roles differently: many take a list from the user and only a string from the system."""
        parts = [{"type": "text", "text": text} for text in _PROBES]
        if self._shows(role, parts, _PROBES):
            lists = ListSupport.ALL_PARTS
        elif self._shows(role, parts[:1], _PROBES[:1]):
            lists = ListSupport.ONE_PART
        else:
            lists = ListSupport.NOTHING
        takes_string = self._shows(role, _PROBES[0], _PROBES[:1])
        if role != "user" and not takes_string and lists is ListSupport.NOTHING:
            return self.content_support("user")  # the template may have refused the probe's conversation itself
        return ContentSupport(takes_string, lists)

    def _probe_media(self, kind: str, placeholder: str) -> bool:
        """True if the template writes the placeholder for a part of this type. One for text alone does not."""
        content = [{"type": kind}, {"type": "text", "text": _PROBES[0]}]
        with suppress(TemplateError):
            return placeholder in self.render([{"role": "user", "content": content}], {})
        return False

    def _shows(self, role: str, content: Any, texts: tuple[str, ...]) -> bool:
        """True if each text is rendered, and not just inside the repr of a list."""
        try:
            rendered = self.render(self._conversation_with({"role": role, "content": content}), {})
        except TemplateError:
            return False
        for text in texts:
            is_in_repr = re.search(f"""text['"]: ?['"]{text}""", rendered)
            if text not in rendered or is_in_repr:
                return False
        return True

    def _conversation_with(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        """Builds the shortest conversation that has the message in the usual place for its role."""
        if message["role"] == "user":
            return [message]
        question = self._filler("user")
        if message["role"] in ("system", "developer"):
            return [message, question]
        if message["role"] == "tool":
            call = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": {}}}
            calling = self._filler("assistant") | {"tool_calls": [call]}
            return [question, calling, message | {"tool_call_id": _CALL_ID, "name": "f"}]
        return [question, message]

    def _filler(self, role: str) -> dict[str, Any]:
        content = "a" if self.content_support(role).takes_string else [{"type": "text", "text": "a"}]
        return {"role": role, "content": content}


def find_templates(given: str | None, folder: Path, tokenizer: Tokenizer, has_processor: bool) -> Templates | None:
    """Takes the operator's template, or else, as transformers does, the processor's before the tokenizer's."""
    if given is not None:
        templates = _read_given(given)
        if fault := _fault_in(templates, tokenizer):
            raise ValueError(f"chat_template {fault}")
        return templates
    found = tokenizer.chat_template
    if has_processor or not found:
        found = _of_processor(folder) or found
    fault = _fault_in(found, tokenizer) if found else None
    if fault:
        logger.warning("Chat will fail: the model's chat template %s Give another with chat_template.", fault)
    return found


def _read_given(given: str) -> Templates:
    """Reads Jinja, or JSON as in chat_template.json. Either may be given as text or as a path."""
    text = given
    is_jinja = "{{" in given or "{%" in given
    if given.strip() and not is_jinja:
        try:
            text = Path(given).expanduser().read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise ValueError(f"chat_template is neither a template nor a file that can be read: {error}") from None
    content = None
    with suppress(json.JSONDecodeError):
        content = json.loads(text)
    if not isinstance(content, dict):
        return text
    templates = _templates_in(content)
    if not templates:
        raise ValueError("chat_template is a JSON object without the key chat_template.")
    return templates


def _of_processor(folder: Path) -> Templates | None:
    for name in ("processor_config.json", "chat_template.json"):
        path = folder / name
        if not path.exists():
            continue
        if templates := _templates_in(read_json(path)):
            return templates
    return None


def _templates_in(config: dict[str, Any]) -> Templates | None:
    templates = config.get("chat_template")
    if isinstance(templates, list):  # the way tokenizer_config.json lists several
        return {entry["name"]: entry["template"] for entry in templates}
    return templates


def _fault_in(templates: Templates, tokenizer: Tokenizer) -> str | None:
    """Describes a fault that would fail every chat, if there is one."""
    sources = templates.values() if isinstance(templates, dict) else [templates]
    for source in sources:
        if not source.strip():
            return "is empty."
        try:
            ChatTemplate(source, tokenizer).render([{"role": "user", "content": "a"}], {})
        except TemplateError as error:
            cause = error.__cause__
            if isinstance(cause, jinja2.TemplateSyntaxError):
                return f"has a syntax error in line {cause.lineno}: {cause.message}"
    return None
