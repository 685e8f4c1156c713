"""A prompt whose sizes are known and whose rows have not been copied yet."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from intarsia.serving.engine.encoding import Encoding
from intarsia.serving.engine.host_rows import HostRows
from intarsia.serving.engine.latent import LatentRows
from intarsia.serving.engine.prompt import Placement, Prompt, Span
from intarsia.serving.errors import InputError
from intarsia.serving.intake.raw_rows import own_copy, stored_dtype


@dataclass(frozen=True)
class Segment:
    """A run of positions with ids, rows or both. Rows are still a view of what the user sent."""

    field: str  # names the input in errors
    ids: Int[np.ndarray, " tokens"] | None = None
    rows: Float[np.ndarray, "tokens hidden"] | Encoding | HostRows | LatentRows | None = None
    placement: Placement | None = None  # a segment that has one cannot be cut

    def __len__(self) -> int:
        if self.ids is not None:
            return len(self.ids)
        assert self.rows is not None
        return len(self.rows)

    def cut(self, start: int, end: int) -> "Segment":
        if end - start == len(self):
            return self
        if self.placement:
            raise InputError(f"truncate_prompt_tokens would cut through {self.field}.", "truncate_prompt_tokens")
        ids = None if self.ids is None else self.ids[start:end].copy()  # a view would keep the cut-off ids alive
        rows = None if self.rows is None else self.rows[start:end]
        return Segment(self.field, ids, rows)


@dataclass(frozen=True)
class PromptPlan:
    segments: list[Segment]
    dtype: np.dtype
    text: str | None = None
    cache_salt: str | None = None

    def __len__(self) -> int:
        return sum(map(len, self.segments))

    @property
    def row_bytes(self) -> int:
        """The memory that the built prompt's rows will take."""
        total = 0
        for segment in self.segments:
            if isinstance(segment.rows, np.ndarray):
                total += segment.rows.size * stored_dtype(segment.rows, self.dtype).itemsize
            elif segment.rows is not None:
                total += segment.rows.nbytes
        return total

    def keep_ends(self, head: int, tail: int) -> "PromptPlan":
        """Keeps the first `head` and the last `tail` positions, and drops empty segments."""
        length = len(self)
        segments = self._between(0, head) + self._between(length - tail, length)
        is_whole = head + tail == length
        return replace(self, segments=segments, text=self.text if is_whole else None)

    def with_latent_steps(self, count: int, hidden_size: int) -> "PromptPlan":
        if not count:
            return self
        latent = Segment("latent_steps", rows=LatentRows(count, hidden_size, self.dtype))
        return replace(self, segments=[*self.segments, latent])

    def check_encoders(self) -> None:
        """For a prompt that no engine is to run, and so to fail."""
        for segment in self.segments:
            if isinstance(segment.rows, HostRows) and segment.rows.failure:
                raise InputError(segment.rows.failure, segment.field)

    def ids(self) -> Int[np.ndarray, " tokens"]:
        """Rows that came without ids show the id of their placement."""
        ids = []
        for segment in self.segments:
            if segment.ids is not None:
                ids.append(segment.ids)
            else:
                placement = segment.placement or Placement()
                ids.append(np.full(len(segment), placement.shown_id))
        return np.concatenate(ids, dtype=np.int32, casting="unsafe")

    def build(self) -> Prompt:
        """Copies the rows, so call it only after the sizes have been accepted."""
        spans = []
        position = 0
        for segment in self.segments:
            rows = segment.rows
            if isinstance(rows, np.ndarray):
                rows = own_copy(rows, self.dtype, segment.field, position)
            if rows is not None:
                spans.append(Span(position, rows, segment.placement or Placement()))
            position += len(segment)
        rotary_offsets = _rotary_offsets(spans, length=position)
        return Prompt(self.ids(), self._has_id(), tuple(spans), self.text, self.cache_salt, rotary_offsets)

    def _has_id(self) -> Bool[np.ndarray, " tokens"]:
        has_ids = [segment.ids is not None for segment in self.segments]
        lengths = [len(segment) for segment in self.segments]
        return np.repeat(has_ids, lengths)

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


def _rotary_offsets(spans: list[Span], length: int) -> Int[np.ndarray, "tokens+1 3"] | None:
    """Each rotary position less its index. None if no span has positions of its own."""
    offsets = None
    for span in spans:
        positions = span.placement.positions
        if positions is None:
            continue
        if offsets is None:
            offsets = np.zeros((length + 1, 3), np.int32)
        offsets[span.start : span.end] += positions - np.arange(len(positions))[:, None]
        offsets[span.end :] += span.placement.extent - len(positions)
    return offsets
