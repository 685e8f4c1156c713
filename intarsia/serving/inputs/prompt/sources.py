"""Turns each kind of part that is not text into segments. The sources for media and encoders are in `multimodal/`."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Integral
from typing import Any, Protocol, TypeVar

import numpy as np
from jaxtyping import Float

from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.request.constraints import check_ids
from intarsia.serving.engine.request.spans.kv_prefix import KVPrefix
from intarsia.serving.engine.request.spans.latent import LatentRows
from intarsia.serving.inputs.processor_cache import ProcessorCache
from intarsia.serving.inputs.prompt.context import PromptContext
from intarsia.serving.inputs.prompt.fields import read_vector
from intarsia.serving.inputs.prompt.kv_prefixes import prefix_segment
from intarsia.serving.inputs.prompt.parts import DataPart
from intarsia.serving.inputs.prompt.plan import Segment
from intarsia.serving.inputs.prompt.positions import GivenPositions, read_position_ids
from intarsia.serving.inputs.prompt.soft_prompts import SoftPrompt
from intarsia.serving.inputs.tensors.raw_rows import own_copy, read_rows, stored_bytes
from intarsia.serving.types.errors import InputError

Loaded = TypeVar("Loaded")
_ROWS_NAMESPACE = "rows "  # This goes before each uuid, since encoders share the cache.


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
    limits: Limits
    is_enabled: bool
    by_uuid: ProcessorCache[Any]

    def plan(self, part: DataPart, context: PromptContext) -> list[Segment]:
        if part.content is None:
            segment = replace(context.recall(self.by_uuid, part, _ROWS_NAMESPACE), field=part.field)
        else:
            segment = Segment(part.field, rows=self.read(part.content, part.field))
        if part.position_ids is not None:
            positions = read_position_ids(part.position_ids, len(segment), self.limits, f"{part.field}.position_ids")
            segment = replace(segment, positions=positions)
        if part.uuid and part.content is not None:
            segment = self._keep(segment, _ROWS_NAMESPACE + part.uuid, context)
        return [segment]

    def read(self, given: Any, field: str) -> Float[np.ndarray, "tokens hidden"]:
        if not self.is_enabled:
            raise InputError(f"{field} holds rows, which enable_prompt_embeds=False has switched off.", field)
        return read_rows(given, self.limits.hidden_size, field)

    def _keep(self, segment: Segment, uuid: str, context: PromptContext) -> Segment:
        assert isinstance(segment.rows, np.ndarray)
        context.limit.check_so_far(len(segment), segment.field)  # The check comes before the rows are copied.
        context.hold(stored_bytes(segment.rows, self.limits.activation_dtype))
        rows = own_copy(segment.rows, self.limits.activation_dtype, segment.field)
        digest = hashlib.sha256(repr((rows.shape, rows.dtype.name)).encode())
        digest.update(rows.view(np.uint8).data)
        if segment.positions:
            digest.update(segment.positions.by_row.tobytes())
        segment = replace(segment, rows=rows)
        self.by_uuid.put(context.cache_salt, digest.digest(), segment, rows.nbytes, uuid)
        return segment


@dataclass(frozen=True)
class LatentSource:
    max_steps: int

    def plan(self, part: DataPart, context: PromptContext) -> list[Segment]:
        steps = part.content
        if not isinstance(steps, Integral) or isinstance(steps, bool) or not 0 <= int(steps) <= self.max_steps:
            raise InputError(f"{part.field}.steps must be an integer from 0 to {self.max_steps}.", part.field)
        hook = part.options.get("hook")
        if not isinstance(hook, str | None):
            raise InputError(f"{part.field}.hook must be the name of one of the engine's hooks.", part.field)
        return [Segment(part.field, rows=LatentRows(int(steps), hook=hook or None))]


@dataclass(frozen=True)
class EmbedsPromptSource:
    """Reads a whole `EmbedsPrompt`, whose rows may come with ids and with a mask that chooses between the two."""

    ids: IdSource
    rows: RowSource

    def plan(self, part: DataPart, context: PromptContext) -> list[Segment]:
        fields = part.content
        rows = self.rows.read(fields["prompt_embeds"], "prompt_embeds")
        positions = read_position_ids(fields.get("position_ids"), len(rows), self.rows.limits, "position_ids")
        if "prompt_token_ids" not in fields:
            return [Segment("prompt_embeds", rows=rows, positions=positions)]
        ids = read_vector(fields["prompt_token_ids"], "prompt_token_ids", "iu", len(rows))
        if "prompt_is_token_ids" not in fields:
            check_ids(ids, "prompt_token_ids", self.ids.vocab_size)
            return [Segment("prompt_embeds", ids, rows, positions=positions)]

        is_token = read_vector(fields["prompt_is_token_ids"], "prompt_is_token_ids", "biu", len(rows)).astype(bool)
        context.limit.check_so_far(len(rows), "prompt_embeds")
        switches = np.flatnonzero(np.diff(is_token)) + 1
        segments = []
        # The value that the mask does not choose is filler, so it is not checked.
        for start, end in pairwise([0, *switches.tolist(), len(rows)]):
            if is_token[start]:
                segment = self.ids.segment(ids[start:end], "prompt_token_ids")
            else:
                segment = Segment("prompt_embeds", rows=rows[start:end])
            if positions:
                segment = replace(segment, positions=GivenPositions(positions.by_row[start:end], positions.next))
            segments.append(segment)
        return segments


@dataclass(frozen=True)
class SoftPromptSource:
    soft_prompts: Mapping[str, SoftPrompt]

    def plan(self, part: DataPart, context: PromptContext) -> list[Segment]:
        rows = self.find(part).rows
        return [prefix_segment(rows, part.field) if isinstance(rows, KVPrefix) else Segment(part.field, rows=rows)]

    def find(self, part: DataPart) -> SoftPrompt:
        return find_by_name(self.soft_prompts, part)


def find_by_name(loaded: Mapping[str, Loaded], part: DataPart) -> Loaded:
    found = loaded.get(part.name or "")  # It takes one look-up, since another thread may unload it.
    if found is None:
        names = ", ".join(loaded) or "none"
        raise InputError(f"{part.field} names no {part.kind} that is loaded; these are: {names}.", part.field)
    return found
