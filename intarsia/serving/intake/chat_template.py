"""Finds the chat template, and learns in which form it takes each role's content."""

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


class Lists(Enum):
    """What a template shows of a list of parts."""

    NOTHING = auto()  # or its repr
    ONE_PART = auto()
    ALL_PARTS = auto()


class ContentForms(NamedTuple):
    takes_string: bool
    lists: Lists


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self.content_forms = lru_cache(16)(self._probe_role)

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, self.source, variables)
        except Exception as error:  # a template is a program, and may raise anything
            cause = str(error).partition("Final message to continue")[0][:300]  # the rest would quote the prompt
            raise TemplateError(cause) from error

    def _probe_role(self, role: str) -> ContentForms:
        """Templates treat roles differently: many take a list from the user and only a string from the system."""
        parts = [{"type": "text", "text": text} for text in _PROBES]
        if self._shows(role, parts, _PROBES):
            lists = Lists.ALL_PARTS
        elif self._shows(role, parts[:1], _PROBES[:1]):
            lists = Lists.ONE_PART
        else:
            lists = Lists.NOTHING
        forms = ContentForms(self._shows(role, _PROBES[0], _PROBES[:1]), lists)
        if role != "user" and forms == (False, Lists.NOTHING):  # the probe's conversation may not have suited it
            return self.content_forms("user")
        return forms

    def _shows(self, role: str, content: Any, texts: tuple[str, ...]) -> bool:
        """Whether the texts come out, and not inside the repr of a list."""
        try:
            rendered = self.render(self._conversation_with({"role": role, "content": content}), {})
        except TemplateError:
            return False
        return all(text in rendered and not re.search(f"""text['"]: ?['"]{text}""", rendered) for text in texts)

    def _conversation_with(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        """The shortest in which the message's role is in its usual place."""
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
        content = "a" if self.content_forms(role).takes_string else [{"type": "text", "text": "a"}]
        return {"role": role, "content": content}


def find_templates(given: str | None, folder: Path, tokenizer: Tokenizer, has_processor: bool) -> Templates | None:
    """The operator's, or else the one that transformers would use: the processor's before the tokenizer's."""
    if given is not None:
        templates = _read_given(given)
        if fault := _fault_in(templates, tokenizer):
            raise ValueError(f"chat_template {fault}")
        return templates
    if has_processor or not tokenizer.chat_template:
        found = _of_processor(folder) or tokenizer.chat_template
    else:
        found = tokenizer.chat_template
    if found and (fault := _fault_in(found, tokenizer)):
        logger.warning("Chat will fail: the model's chat template %s Give another with chat_template.", fault)
    return found


def _read_given(given: str) -> Templates:
    """Jinja, or a JSON file such as chat_template.json; as text or as a path."""
    text = given
    if given.strip() and "{{" not in given and "{%" not in given:
        try:
            text = Path(given).expanduser().read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise ValueError(f"chat_template is neither a template nor a file that can be read: {error}") from None
    content = None
    with suppress(json.JSONDecodeError):
        content = json.loads(text)
    if not isinstance(content, dict):
        return text
    if not (templates := _templates_in(content)):
        raise ValueError("chat_template is a JSON object without the key chat_template.")
    return templates


def _of_processor(folder: Path) -> Templates | None:
    for name in ("processor_config.json", "chat_template.json"):
        if (folder / name).exists() and (templates := _templates_in(read_json(folder / name))):
            return templates
    return None


def _templates_in(config: dict[str, Any]) -> Templates | None:
    templates = config.get("chat_template")
    if isinstance(templates, list):  # as tokenizer_config.json has several
        return {entry["name"]: entry["template"] for entry in templates}
    return templates


def _fault_in(templates: Templates, tokenizer: Tokenizer) -> str | None:
    """What would fail on any messages."""
    for source in templates.values() if isinstance(templates, dict) else [templates]:
        if not source.strip():
            return "is empty."
        try:
            ChatTemplate(source, tokenizer).render([{"role": "user", "content": "a"}], {})
        except TemplateError as error:
            if isinstance(cause := error.__cause__, jinja2.TemplateSyntaxError):
                return f"has a syntax error in line {cause.lineno}: {cause.message}"
    return None
