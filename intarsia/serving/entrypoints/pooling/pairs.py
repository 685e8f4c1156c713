"""Reads the queries and the documents that are to be scored, each of which is a list of parts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

from intarsia.serving.inputs.multimodal.reader import MediaReader
from intarsia.serving.inputs.part_types import read_part
from intarsia.serving.inputs.prompt.fields import read_fields
from intarsia.serving.inputs.prompt.parts import DataPart, kind_of
from intarsia.serving.inputs.tensors.conversion import is_array_of_numbers, is_array_of_rows
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.errors import InputError

_MAX_CHARACTERS = 2**22  # A longer text is not tokenized, even to be cut.
# A dict prompt that has only one of these keys is a part of that type, with its content under that key.
_PART_OF_PROMPT = {
    "prompt": ("text", "text"),
    "prompt_token_ids": ("token_ids", "token_ids"),
    "prompt_embeds": ("prompt_embeds", "data"),
}


@dataclass(frozen=True, eq=False)
class Side:
    """Holds a query or a document."""

    parts: list[Any]  # They are as the user wrote them, but that any text is a plain string.
    kinds: list[str]  # Each part has one.
    field: str  # Errors call it by this.

    @classmethod
    def of_text(cls, text: str, field: str) -> "Side":
        return cls([text], ["text"], field)

    @cached_property
    def text(self) -> str | None:
        """Returns the text, if there is nothing else."""
        return "".join(self.parts) if set(self.kinds) <= {"text"} else None

    def framed_parts(self, media: Mapping[str, MediaReader[Any]]) -> list[Any]:
        """Returns the parts for a prompt without a template. Media get the tokens that a chat puts around them."""
        framed = []
        for part, kind in zip(self.parts, self.kinds, strict=True):
            placeholder = media[kind].placeholder if kind in media else None
            if placeholder and placeholder.token and placeholder.text != placeholder.token:
                before, _, after = placeholder.text.partition(placeholder.token)
                framed += [before, part, after]
            else:
                framed.append(part)
        return framed

    def ids(self, tokenizer: Tokenizer) -> list[int]:
        """Tokenizes a side that is only text."""
        assert self.text is not None
        if len(self.text) > _MAX_CHARACTERS:
            message = f"{self.field} has {len(self.text)} characters; expected at most {_MAX_CHARACTERS}."
            raise InputError(message, self.field)
        return tokenizer.encode(self.text, add_special_tokens=False, field=self.field)

    def cut_to(self, most: int, tokenizer: Tokenizer | None, option: str) -> "Side":
        """Keeps a text's first tokens. As in vLLM, 0 keeps all."""
        if not most:
            return self
        if self.text is None or tokenizer is None:
            raise InputError(f"{option} cuts only text, and {self.field} is none; use truncate_prompt_tokens.", option)
        ids = self.ids(tokenizer)
        if len(ids) <= most:
            return self
        return self.of_text(tokenizer.backend.decode(ids[:most], skip_special_tokens=False), self.field)


def read_sides(given: Any, field: str) -> list[Side]:
    """Reads one query or document, or a list of them."""
    if _is_one(given):
        return [read_side(given, field)]
    listed = list(given)
    if not listed:
        raise InputError(f"{field} is empty; expected at least one.", field)
    if isinstance(listed[0], Integral):
        return [read_side(listed, field)]
    return [read_side(one, f"{field}[{index}]") for index, one in enumerate(listed)]


def read_side(given: Any, field: str) -> Side:
    """Reads `{"content": parts}`, a dict prompt, or a single part such as a text, ids, rows or a picture."""
    parts = []
    kinds = []
    is_listed = isinstance(given, Mapping) and "content" in given
    for index, written in enumerate(_parts_of(given, field)):
        part = read_part(written, f"{field}.content[{index}]" if is_listed else field)
        parts.append(written if isinstance(part, DataPart) else part)
        kinds.append(kind_of(part))
    return Side(parts, kinds, field)


def paired(queries: list[Side], documents: list[Side]) -> list[tuple[int, int]]:
    """Pairs one query with every document, or else each with its own. Returns the places of the two in their lists."""
    if len(queries) == 1:
        return [(0, place) for place in range(len(documents))]
    if len(queries) != len(documents):
        raise InputError(
            f"There are {len(queries)} queries and {len(documents)} documents; expected one query, or one for each.",
            documents[0].field.partition("[")[0],
        )
    return [(place, place) for place in range(len(queries))]


def _is_one(given: Any) -> bool:
    if is_array_of_rows(given):
        return given.ndim < 3
    return isinstance(given, str | bytes | Mapping) or is_array_of_numbers(given) or not isinstance(given, Iterable)


def _parts_of(given: Any, field: str) -> list[Any]:
    if given is None:
        raise InputError(f"{field} is missing.", field)
    if not isinstance(given, Mapping) or "type" in given:
        return [given]
    fields = dict(given) if "content" in given else read_fields(given)
    key, content = fields.popitem()
    if fields or key not in ("content", "prompt_parts", *_PART_OF_PROMPT):
        raise InputError(f"{field} has several keys; give all that it holds as {{'content': parts}}.", field)
    if key in _PART_OF_PROMPT:
        part_type, content_key = _PART_OF_PROMPT[key]
        return [{"type": part_type, content_key: content}]
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list | tuple):
        raise InputError(f"{field}.{key} must be a list of parts, got {type(content).__name__}.", field)
    return list(content)
