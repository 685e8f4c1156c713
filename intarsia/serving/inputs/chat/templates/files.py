"""Finds the chat template, among the model's files or in the one that the operator names."""

import json
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2

from intarsia.formats.json_file import read_json
from intarsia.serving.inputs.chat.templates.template import ChatTemplate, TemplateError
from intarsia.serving.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# A model has one template, or several by name.
Templates = str | dict[str, str]

_CODE_FENCE = re.compile(r"\s*```[^\n]*\n(?P<code>.*?)\r?\n?```\s*", re.DOTALL)
_QUOTED = re.compile(r"""\s*["'“‘].*["'”’],?\s*""", re.DOTALL)
_COPYING_ADVICE = "If it comes from tokenizer_config.json, give that whole file."


def find_templates(given: str | None, folder: Path, tokenizer: Tokenizer, has_processor: bool) -> Templates | None:
    """Returns the operator's template, or else, as transformers does, the processor's before the tokenizer's."""
    if given is not None:
        return read_templates(given, tokenizer)
    found = tokenizer.chat_template
    if has_processor or not found:
        found = _of_processor(folder) or found
    if found and (fault := _fault_in(found, tokenizer)):
        logger.warning("Chat will fail: the model's chat template %s Give another with chat_template.", fault)
    return found


def read_templates(given: str, tokenizer: Tokenizer) -> Templates:
    """Reads and checks what the owner of the engine gave as `chat_template`."""
    templates = _read_given(given)
    if fault := _fault_in(templates, tokenizer):
        raise ValueError(f"chat_template {fault}")
    return templates


def _read_given(given: str) -> Templates:
    """Reads Jinja, or JSON as in chat_template.json. Either may be given as text or as a path."""
    text = given
    if given.strip() and not has_jinja(given):
        try:
            raw = Path(given).expanduser().read_bytes()
            text = raw.decode(json.detect_encoding(raw))
        except (OSError, ValueError) as error:
            raise ValueError(f"chat_template is neither a template nor a file that can be read: {error}") from None
    if fenced := _CODE_FENCE.fullmatch(text):
        text = fenced["code"]
    content = None
    with suppress(json.JSONDecodeError):
        content = json.loads(text)
    if isinstance(content, str):  # The value in tokenizer_config.json was copied with its quotes.
        return content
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
    if isinstance(templates, list):  # This is how tokenizer_config.json lists several.
        return {entry["name"]: entry["template"] for entry in templates}
    return templates


def _fault_in(templates: Templates, tokenizer: Tokenizer) -> str | None:
    """Describes a fault that would spoil every chat, if there is one."""
    sources = templates.values() if isinstance(templates, dict) else [templates]
    return next(filter(None, (_fault_in_source(source, tokenizer) for source in sources)), None)


def _fault_in_source(source: str, tokenizer: Tokenizer) -> str | None:
    if not source.strip():
        return "is empty."
    if not has_jinja(source):
        return "has no Jinja in it, and so cannot show a message. Is it a Git LFS pointer, or another file?"
    if _QUOTED.fullmatch(source):
        return f"stands in quotes, which would go into the prompt. {_COPYING_ADVICE}"
    try:
        rendered = ChatTemplate(source, tokenizer).render([{"role": "user", "content": "a"}], {})
    except TemplateError as error:
        cause = error.__cause__
        if isinstance(cause, jinja2.TemplateSyntaxError):
            return f"has a syntax error in line {cause.lineno}: {cause.message}"
        return None
    if "\\n" in rendered and "\n" not in source.strip():
        return f"writes a backslash and an n for a line break, as JSON does. {_COPYING_ADVICE}"
    return None


def has_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
