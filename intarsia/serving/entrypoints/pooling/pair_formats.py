"""Writes a query and a document as the one prompt that a reranker reads."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from intarsia.model.blocks.score_head import TokenHead
from intarsia.serving.entrypoints.pooling.pairs import Side
from intarsia.serving.entrypoints.pooling.pooler import common_ending
from intarsia.serving.inputs.chat.conversation import Conversation
from intarsia.serving.inputs.chat.templates.files import Templates
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from intarsia.serving.service import Service
from intarsia.serving.types.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TemplateOptions:
    """Holds what a call says about the score template."""

    chat_template: Templates | None = None
    instruction: str | None = None
    variables: Mapping[str, Any] | None = None

    def refuse_any(self, reason: str) -> None:
        given = {
            "chat_template": self.chat_template,
            "instruction": self.instruction,
            "chat_template_kwargs": self.variables,
        }
        for name, value in given.items():
            if value:
                raise InputError(f"{name} would have no effect, since {reason}.", name)


class TemplatedPairs:
    """Gives a template the messages of the roles system, query and document."""

    def __init__(self, service: Service, source: str, options: TemplateOptions) -> None:
        self._service = service
        self._source = source
        self._variables = dict(options.variables or {})
        self._opening: list[dict[str, Any]] = []
        rules = service.abilities.pair_rules
        instruction = options.instruction or rules.prompts.get(rules.default_prompt_name or "")
        if not instruction:
            return
        if _names_role(source, "system"):
            self._opening = [{"role": "system", "content": instruction}]
        elif re.search(r"\binstruction\b", source):
            self._variables["instruction"] = instruction
        else:
            raise InputError("The score template has no place for an instruction.", "instruction")

    def prompt(self, query: Side, document: Side, extras: Mapping[str, Any]) -> Conversation:
        for side in (query, document):
            if side.has_ids:
                raise InputError(f"{side.field} has token ids, and a score template takes text or rows.", side.field)
        pair = [{"role": "query", "content": query.parts}, {"role": "document", "content": document.parts}]
        return Conversation(
            self._opening + pair,
            chat_template=self._source,
            add_generation_prompt=False,
            chat_template_kwargs=self._variables,
            extras=extras,
            part_separator="",
        )

    def tokenization(self, requested: Tokenization) -> Tokenization:
        """Has truncation keep what the template writes after the pair, since the score is read at its end."""
        samples = (Side([text], "documents") for text in ("a", "b"))
        chats = (self.prompt(sample, sample, {}) for sample in samples)
        first, second = (self._service.tokenize(chat, requested.add_special_tokens) for chat in chats)
        return replace(requested, chat_ending=common_ending(first, second))


class PlainPairs:
    """Joins the two as the tokenizer joins a pair of texts, with whatever special tokens it puts around them."""

    def __init__(self, service: Service, add_special_tokens: bool | None) -> None:
        head = service.abilities.head
        self._is_one_text = head is not None and isinstance(head.block, TokenHead)
        self._before: list[int] = []
        self._between: list[int] = []
        self._after: list[int] = []
        tokenizer = service.tokenizer
        if tokenizer is None or add_special_tokens is False:
            return
        if self._is_one_text:  # As in vLLM, a model that generates reads the pair as one text.
            self._before = tokenizer.leading_ids
            self._after = tokenizer.trailing_ids
            return
        probe = tokenizer.backend.encode("a", "b")
        specials = self._before
        for token, sequence in zip(probe.ids, probe.sequence_ids, strict=True):
            if sequence is None:
                specials.append(token)
            else:
                specials = self._after if sequence else self._between

    def prompt(self, query: Side, document: Side, extras: Mapping[str, Any]) -> dict[str, Any]:
        parts = [*query.parts, self._between, *document.parts]
        if self._is_one_text and query.text is not None and document.text is not None:
            parts = [query.text + document.text]
        return {"prompt_parts": [self._before, *parts, self._after], **extras}

    def tokenization(self, requested: Tokenization) -> Tokenization:
        return replace(requested, add_special_tokens=False, parts_ending=len(self._after))


def pair_format(
    service: Service, options: TemplateOptions, add_special_tokens: bool | None
) -> TemplatedPairs | PlainPairs:
    if source := _score_template(service, options.chat_template):
        return TemplatedPairs(service, source, options)
    options.refuse_any("the model has no score template")
    head = service.abilities.head
    if head and isinstance(head.block, TokenHead):
        _warn_of_no_template(service.model_name)
    return PlainPairs(service, add_special_tokens)


def _score_template(service: Service, of_call: Templates | None) -> str | None:
    """Returns the call's template, or the engine's. Most rerankers have their base model's, which is of no use."""
    templates = of_call or service.chat_template or {}
    sources = dict(templates) if isinstance(templates, dict) else {"default": templates}
    for source in sources.values():
        if _names_role(source, "query") and _names_role(source, "document"):
            return source
    was_chosen = of_call or service.options.chat_template
    return sources.get("default") if was_chosen else None


def _names_role(source: str, role: str) -> bool:
    return re.search(f"""['"]{role}['"]""", source) is not None


@cache
def _warn_of_no_template(model: str) -> None:
    logger.warning(
        "%s has no score template, so a query and a document are joined with nothing around them. Unless they hold "
        "the prompt that the model was trained with, give that as chat_template.",
        model,
    )
