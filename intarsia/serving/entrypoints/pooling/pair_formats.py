"""Writes a query and a document as the one prompt that a reranker reads."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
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

    def __post_init__(self) -> None:
        if not isinstance(self.instruction, str | None):
            raise InputError(f"instruction must be text, got {type(self.instruction).__name__}.", "instruction")
        if not isinstance(self.variables, Mapping | None):
            raise InputError("chat_template_kwargs must be a dict.", "chat_template_kwargs")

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

    def __init__(self, service: Service, source: str, options: TemplateOptions, requested: Tokenization) -> None:
        self._source = source
        rules = service.abilities.pair_rules
        self._variables = {**(rules.chat_options or {}), **(options.variables or {})}
        self._variables.pop("chat_template", None)
        self._adds_generation_prompt = self._variables.pop("add_generation_prompt", False)
        self._opening: list[dict[str, Any]] = []
        if instruction := options.instruction or rules.prompts.get(rules.default_prompt_name or ""):
            self._place(instruction)

        # Truncation keeps what the template writes after the pair, since the score is read at its end.
        samples = (Side.of_text(text, "documents") for text in ("a", "b"))
        chats = (self.prompt(sample, sample, {}) for sample in samples)
        first, second = (service.tokenize(chat, requested.add_special_tokens) for chat in chats)
        self.tokenization = replace(requested, chat_ending=common_ending(first, second))

    def prompt(self, query: Side, document: Side, extras: Mapping[str, Any]) -> Conversation:
        for side in (query, document):
            if "ids" in side.kinds:
                raise InputError(f"{side.field} has token ids, and a score template takes text or rows.", side.field)
        pair = [{"role": "query", "content": query.parts}, {"role": "document", "content": document.parts}]
        return Conversation(
            self._opening + pair,
            chat_template=self._source,
            add_generation_prompt=self._adds_generation_prompt,
            chat_template_kwargs=self._variables,
            extras=extras,
            part_separator="",
        )

    def _place(self, instruction: str) -> None:
        """Makes the instruction a system message, unless the template reads it only as a variable."""
        if re.search(r"\binstruction\b", self._source) and not _names_role(self._source, "system"):
            self._variables["instruction"] = instruction
        else:
            self._opening = [{"role": "system", "content": instruction}]


class PlainPairs:
    """Joins and cuts the two as the tokenizer does a pair of texts, with its special tokens around them."""

    def __init__(self, service: Service, requested: Tokenization, is_one_text: bool) -> None:
        """`is_one_text` has two texts joined before they are tokenized, as vLLM does for a model that generates."""
        self._service = service
        self._requested = requested
        self._is_one_text = is_one_text
        self._before, self._between, self._after = self._special_tokens()
        self.tokenization = replace(requested, add_special_tokens=False, parts_ending=len(self._after))
        self._ids_of = lru_cache(2)(Side.ids)  # One query may come with many documents.

    def prompt(self, query: Side, document: Side, extras: Mapping[str, Any]) -> dict[str, Any]:
        first, second = (side.framed_parts(self._service.multimodal.media) for side in (query, document))
        tokenizer = self._service.tokenizer
        if query.text is not None and document.text is not None:
            if self._is_one_text:
                first, second = [query.text + document.text], []
            elif tokenizer and self._requested.truncate_prompt_tokens:
                ids = self._cut(self._ids_of(query, tokenizer), self._ids_of(document, tokenizer))
                first, second = [ids[0]], [ids[1]]
        return {"prompt_parts": [self._before, *first, self._between, *second, self._after], **extras}

    def _special_tokens(self) -> tuple[list[int], list[int], list[int]]:
        """Returns the ids before the pair, between its two sides, and after it."""
        tokenizer = self._service.tokenizer
        if tokenizer is None or self._requested.add_special_tokens is False:
            return [], [], []
        if self._is_one_text:
            return tokenizer.leading_ids, [], tokenizer.trailing_ids
        probe = tokenizer.backend.encode("a", "b")
        specials: tuple[list[int], list[int], list[int]] = [], [], []
        place = 0
        for token, sequence in zip(probe.ids, probe.sequence_ids, strict=True):
            if sequence is None:
                specials[place].append(token)
            else:
                place = sequence + 1
        return specials

    def _cut(self, query: list[int], document: list[int]) -> list[list[int]]:
        """Takes tokens from the longer of the two first, so that a long query does not leave the document out."""
        length = self._requested.truncate_prompt_tokens
        if length is None or length == -1:
            length = self._service.limits.max_model_len
        room = max(length - len(self._before + self._between + self._after), 0)
        of_shorter = min(len(query), len(document), room // 2)
        counts = [of_shorter, room - of_shorter]
        if len(query) > len(document):
            counts.reverse()
        by_side = zip((query, document), counts, strict=True)
        if self._requested.keeps_beginning:
            return [ids[:count] for ids, count in by_side]
        return [ids[max(len(ids) - count, 0) :] for ids, count in by_side]


def pair_format(service: Service, options: TemplateOptions, requested: Tokenization) -> TemplatedPairs | PlainPairs:
    if source := _score_template(service, options.chat_template):
        return TemplatedPairs(service, source, options, requested)
    options.refuse_any("the model has no score template")
    head = service.abilities.head
    is_of_tokens = head is not None and isinstance(head.block, TokenHead)
    if is_of_tokens:
        _warn_of_no_template(service.model_name)
    return PlainPairs(service, requested, is_one_text=is_of_tokens)


def _score_template(service: Service, of_call: Templates | None) -> str | None:
    """Returns a template that names the two roles, or else one that a user or the folder has chosen.

    Any other is left from the reranker's base model, and is of no use.
    """
    templates = of_call or service.chat_template or {}
    sources = dict(templates) if isinstance(templates, dict) else {"default": templates}
    of_folder = service.abilities.pair_rules.chat_options
    if not of_call and not service.options.chat_template and of_folder and "chat_template" in of_folder:
        return sources.get(of_folder["chat_template"], of_folder["chat_template"])  # It is a name, or else Jinja.
    for source in sources.values():
        if _names_role(source, "query") and _names_role(source, "document"):
            return source
    if of_call or service.options.chat_template or of_folder is not None:
        return sources.get("default")
    return None


def _names_role(source: str, role: str) -> bool:
    return re.search(f"""['"]{role}['"]""", source) is not None


@cache
def _warn_of_no_template(model: str) -> None:
    logger.warning(
        "%s has no score template, so a query and a document are joined with nothing around them. Unless they hold "
        "the prompt that the model was trained with, give that as chat_template.",
        model,
    )
