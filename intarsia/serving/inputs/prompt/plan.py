"""Describes a prompt whose sizes are known and whose rows have not been copied yet."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Int

from intarsia.serving.engine.request.prompt import Placement, Prompt, Span, SpanContent
from intarsia.serving.engine.request.spans.host_rows import HostRows
from intarsia.serving.engine.request.spans.kv_prefix import KVPrefix
from intarsia.serving.engine.request.spans.latent import LatentRows
from intarsia.serving.inputs.prompt.positions import GivenPositions
from intarsia.serving.inputs.tensors.raw_rows import own_copy, stored_bytes
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.sampling_params import SamplingParams


@dataclass(frozen=True)
class Segment:
    """Holds a run of positions with ids, rows or both. The rows are still a view of what the user sent."""

    field: str  # Errors call the input by this.
    ids: Int[np.ndarray, " tokens"] | None = None
    rows: SpanContent | None = None
    placement: Placement | None = None  # A segment that has a placement cannot be cut.
    positions: GivenPositions | None = None

    def __len__(self) -> int:
        if self.ids is not None:
            return len(self.ids)
        assert self.rows is not None
        return len(self.rows)

    def cut(self, start: int, end: int) -> "Segment":
        if end - start == len(self):
            return self
        if self.placement or isinstance(self.rows, LatentRows | KVPrefix):
            raise InputError(f"truncate_prompt_tokens would cut through {self.field}.", "truncate_prompt_tokens")
        ids = None if self.ids is None else self.ids[start:end].copy()  # A view would keep the cut-off ids alive.
        rows = None if self.rows is None else self.rows[start:end]
        positions = GivenPositions.of(self.positions.by_row[start:end]) if self.positions else None
        return Segment(self.field, ids, rows, positions=positions)


@dataclass(frozen=True)
class PromptPlan:
    segments: list[Segment]
    dtype: np.dtype
    text: str | None = None
    cache_salt: str | None = None
    before: Prompt | None = None  # In a stream or a session, this holds all that has been fed.

    def __len__(self) -> int:
        return sum(map(len, self.segments)) + len(self.before or ())

    @property
    def row_bytes(self) -> int:
        """Counts the memory that the built prompt's rows will take."""
        total = 0
        for segment in self.segments:
            if isinstance(segment.rows, np.ndarray):
                total += stored_bytes(segment.rows, self.dtype)
            elif segment.rows is not None:
                total += segment.rows.nbytes
        return total

    def keep_ends(self, head: int, tail: int) -> "PromptPlan":
        """Keeps the first `head` and the last `tail` positions, and drops empty segments."""
        length = len(self)
        segments = self._between(0, head) + self._between(length - tail, length)
        is_whole = head + tail == length
        return replace(self, segments=segments, text=self.text if is_whole else None)

    def with_steps_after(self, params: SamplingParams) -> "PromptPlan":
        latent = Segment("latent_steps", rows=LatentRows(params.latent_steps))
        soft = Segment("soft_steps", rows=LatentRows(params.soft_steps, params.soft_top_k, params.temperature or 1.0))
        return replace(self, segments=[*self.segments, *filter(len, (latent, soft))])

    def check_encoders(self) -> None:
        """Raises if an encoder on the host has failed. The engine reports that for the prompts that it runs."""
        for segment in self.segments:
            if isinstance(segment.rows, HostRows) and segment.rows.failure:
                raise InputError(segment.rows.failure, segment.field)

    def ids(self) -> Int[np.ndarray, " tokens"]:
        """Returns the id at each position. Rows that came without ids show the id of their placement."""
        ids = [self.before.ids] if self.before else []
        for segment in self.segments:
            if segment.ids is not None:
                ids.append(segment.ids)
            else:
                placement = segment.placement or Placement()
                ids.append(np.full(len(segment), placement.shown_id))
        return np.concatenate(ids, dtype=np.int32, casting="unsafe")

    def build(self) -> Prompt:
        """Makes the engine's prompt. It copies the rows, so call it only after the sizes have been accepted."""
        spans = list(self.before.spans) if self.before else []
        position = len(self.before or ())
        for segment in self.segments:
            rows = segment.rows
            if isinstance(rows, np.ndarray):
                rows = own_copy(rows, self.dtype, segment.field, position)
            if rows is not None:
                spans.append(Span(position, rows, segment.placement or Placement()))
            position += len(segment)
        offsets = _rotary_offsets(self.segments, self.before)
        steering, hooks = (self.before.steering, self.before.hooks) if self.before else (None, None)
        return Prompt(self.ids(), self._has_id(), tuple(spans), self.text, self.cache_salt, offsets, steering, hooks)

    def _has_id(self) -> Bool[np.ndarray, " tokens"]:
        has_ids = [segment.ids is not None for segment in self.segments]
        lengths = [len(segment) for segment in self.segments]
        own = np.repeat(np.array(has_ids, bool), np.array(lengths, np.int64))
        return np.concatenate([self.before.has_id, own]) if self.before else own

    def _between(self, start: int, end: int) -> list[Segment]:
        kept = []
        position = 0
        for segment in self.segments:
            local_start = max(start - position, 0)
            local_end = min(end - position, len(segment))
            if local_start < local_end:
                kept.append(segment.cut(local_start, local_end))
            position += len(segment)
        return kept


def _rotary_offsets(segments: Sequence[Segment], before: Prompt | None) -> Int[np.ndarray, "tokens+1 3"] | None:
    """Returns each rotary position minus its index, or None if all of those differences are 0."""
    start = len(before) if before else 0
    earlier = before.rotary_offsets if before else None
    if earlier is None and not any(_has_positions(segment) for segment in segments):
        return None
    offsets = np.zeros((start + sum(map(len, segments)) + 1, 3), np.int32)
    if earlier is not None:
        offsets[: start + 1] = earlier.take(np.arange(start + 1), 0, mode="clip")

    for segment in segments:
        end = start + len(segment)
        first_position = start + offsets[start, 0]
        offsets[start : end + 1] = offsets[start, 0]
        given = segment.positions
        if segment.placement and segment.placement.positions is not None:
            given = GivenPositions(
                first_position + segment.placement.positions, first_position + segment.placement.extent
            )
        if given:
            offsets[start:end] = given.by_row - np.arange(start, end)[:, None]
            offsets[end] = given.next - end
        start = end
    return offsets


def _has_positions(segment: Segment) -> bool:
    return segment.positions is not None or (segment.placement is not None and segment.placement.positions is not None)
