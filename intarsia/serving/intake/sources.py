"""The sources of spans, one for each kind of part that is not text. Media and encoders have theirs in their folders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol, TypeVar

import numpy as np
from jaxtyping import Float

from intarsia.serving.engine.constraints import check_ids
from intarsia.serving.errors import InputError
from intarsia.serving.intake.parts import DataPart
from intarsia.serving.intake.plan import Segment
from intarsia.serving.intake.prompt_fields import read_vector
from intarsia.serving.intake.raw_rows import read_rows
from intarsia.serving.intake.soft_prompts import SoftPrompt
from intarsia.serving.intake.tokenization import LengthLimit

Loaded = TypeVar("Loaded")
_MAX_ENCODER_BYTES = 2**30  # of one prompt


@dataclass
class PromptContext:
    """What the parts of one prompt share: its options, and running totals that bound its cost."""

    limit: LengthLimit
    cache_salt: str | None
    mm_processor_kwargs: Any
    pixels: int = 0
    encoder_bytes: int = 0

    def add_encoder_bytes(self, size: int, field: str) -> None:
        """The request's size is no bound, since a few bytes of data can be padded or decoded into many."""
        self.encoder_bytes += size
        if self.encoder_bytes > _MAX_ENCODER_BYTES:
            raise InputError(f"The prompt's encoder inputs take over {_MAX_ENCODER_BYTES} bytes.", field)


class SpanSource(Protocol):
    def plan(self, part: DataPart, context: PromptContext) -> Sequence[Segment | str]:
        """Checks a part and returns what takes its place, with rows as views where possible.

        A text among the results is tokenized together with the text around it.
        """


@dataclass(frozen=True)
class IdSource:
    vocab_size: int

    def plan(self, part: DataPart, context: PromptContext) -> list[Segment]:
        return [self.segment(part.content, part.field)]

    def segment(self, given: Any, field: str) -> Segment:
        ids = read_vector(given, field, "iu")
        check_ids(ids, field, self.vocab_size)
        return Segment(field, ids)


@dataclass(frozen=True)
class RowSource:
    hidden_size: int
    is_enabled: bool

    def plan(self, part: DataPart, context: PromptContext) -> list[Segment]:
        return [Segment(part.field, rows=self.read(part.content, part.field))]

    def read(self, given: Any, field: str) -> Float[np.ndarray, "tokens hidden"]:
        if not self.is_enabled:
            raise InputError(f"{field} holds rows, which enable_prompt_embeds=False has switched off.", field)
        return read_rows(given, self.hidden_size, field)


@dataclass(frozen=True)
class EmbedsPromptSource:
    """Reads a whole `EmbedsPrompt`, whose rows may come with ids and with a mask that chooses between the two."""

    ids: IdSource
    rows: RowSource

    def plan(self, part: DataPart, context: PromptContext) -> list[Segment]:
        fields = part.content
        rows = self.rows.read(fields["prompt_embeds"], "prompt_embeds")
        if "prompt_token_ids" not in fields:
            return [Segment("prompt_embeds", rows=rows)]
        ids = read_vector(fields["prompt_token_ids"], "prompt_token_ids", "iu", len(rows))
        if "prompt_is_token_ids" not in fields:
            check_ids(ids, "prompt_token_ids", self.ids.vocab_size)
            return [Segment("prompt_embeds", ids, rows)]

        is_token = read_vector(fields["prompt_is_token_ids"], "prompt_is_token_ids", "biu", len(rows)).astype(bool)
        context.limit.check_so_far(len(rows), "prompt_embeds")
        switches = np.flatnonzero(np.diff(is_token)) + 1
        segments = []
        # The value that the mask does not choose is filler, so it is not checked.
        for start, end in pairwise([0, *switches.tolist(), len(rows)]):
            if is_token[start]:
                segments.append(self.ids.segment(ids[start:end], "prompt_token_ids"))
            else:
                segments.append(Segment("prompt_embeds", rows=rows[start:end]))
        return segments


@dataclass(frozen=True)
class SoftPromptSource:
    soft_prompts: Mapping[str, SoftPrompt]

    def plan(self, part: DataPart, context: PromptContext) -> list[Segment]:
        return [Segment(part.field, rows=self.find(part).rows)]

    def find(self, part: DataPart) -> SoftPrompt:
        return find_by_name(self.soft_prompts, part)


def find_by_name(loaded: Mapping[str, Loaded], part: DataPart) -> Loaded:
    if part.name is None or part.name not in loaded:
        names = ", ".join(loaded) or "none"
        raise InputError(f"{part.field} names no {part.kind} that is loaded; these are: {names}.", part.field)
    return loaded[part.name]
