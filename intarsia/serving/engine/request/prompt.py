"""A prompt is ids plus spans of rows. No later layer knows where a span came from."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from intarsia.serving.engine.request.hooks import UsedHooks
from intarsia.serving.engine.request.spans.encoding import Encoding
from intarsia.serving.engine.request.spans.host_rows import HostRows
from intarsia.serving.engine.request.spans.kv_prefix import KVPrefix
from intarsia.serving.engine.request.spans.latent import LatentRows
from intarsia.serving.engine.request.steering import Steering

_MOST_JOINED_ROWS = 32
SpanContent = Float[np.ndarray, "rows hidden"] | Encoding | HostRows | LatentRows | KVPrefix


@dataclass(frozen=True, eq=False)
class Placement:
    """How a span's rows stand in the prompt, if not just as tokens would."""

    shown_id: int = 0  # `prompt_token_ids` has this id there.
    is_bidirectional: bool = False  # If True, its rows all see each other.
    # These give each row's rotary position, counted from the span's own, and how far on the next token is.
    positions: Int[np.ndarray, "rows 3"] | None = None
    extent: int = 0
    modality: str = "rows"  # It may also be "image", "video", "audio" or "kv_prefix". It is only for display.


@dataclass(frozen=True, eq=False)
class Span:
    start: int
    rows: SpanContent
    placement: Placement = Placement()

    @property
    def end(self) -> int:
        return self.start + len(self.rows)

    def host_rows(self, first: int, last: int) -> Float[np.ndarray, "rows width"] | None:
        """Returns the rows at these positions of the prompt, or None if the host has none to upload."""
        if isinstance(self.rows, Encoding | LatentRows | KVPrefix):
            return None
        return self.rows[first - self.start : last - self.start]


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: Int[np.ndarray, " tokens"]
    # This is False at rows that came without an id. They count for no penalty and get no logprob.
    has_id: Bool[np.ndarray, " tokens"]
    # They are in order, and do not overlap. Every position outside them is looked up by its id.
    spans: tuple[Span, ...] = ()
    text: str | None = None
    cache_salt: str | None = None
    # If some positions were given, each entry is a rotary position less its index. The last holds for all that follows.
    rotary_offsets: Int[np.ndarray, "tokens+1 3"] | None = None
    steering: Steering | None = None
    hooks: UsedHooks | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def row_bytes(self) -> int:
        steering_bytes = self.steering.rows.nbytes if self.steering else 0
        return steering_bytes + sum(span.rows.nbytes for span in self.spans)

    @property
    def kv_prefix(self) -> KVPrefix | None:
        first = self.spans[0].rows if self.spans else None
        return first if isinstance(first, KVPrefix) else None

    @property
    def prefix_length(self) -> int:
        """Counts the positions of the KV prefix, which have no hidden states."""
        return len(self.kv_prefix or ())

    def token_at(self, position: int) -> int:
        """Returns the id at this position, or -1 if it is within a span."""
        return -1 if any(self.overlaps(position, position + 1)) else int(self.ids[position])

    def with_last_rows_joined(self) -> "Prompt":
        """Joins the last two spans if they are like steps or short runs of plain rows, so that a session has few."""
        if len(self.spans) < 2:
            return self
        first, second = self.spans[-2:]
        rows = _joined(first, second) if first.end == second.start else None
        return self if rows is None else replace(self, spans=(*self.spans[:-2], replace(first, rows=rows)))

    @cached_property
    def _latent_spans(self) -> list[Span]:
        return [span for span in self.spans if isinstance(span.rows, LatentRows)]

    @cached_property
    def given_length(self) -> int:
        """Returns the prompt's length without the latent steps at its end."""
        return self.resume_before(len(self) - 1) + 1

    def rotary_offset_at(self, position: int) -> int:
        """Returns the offset of a position that is generated or latent, and so has the same on all axes."""
        return 0 if self.rotary_offsets is None else int(self.rotary_offsets[min(position, len(self)), 0])

    def next_latent_span(self, position: int) -> Span | None:
        """Returns the first run of latent steps that ends after `position`."""
        index = bisect_right(self._latent_spans, position, key=lambda span: span.end)
        return self._latent_spans[index] if index < len(self._latent_spans) else None

    def resume_before(self, position: int) -> int:
        """Returns the last position up to this one that needs no hidden state from before it, as a latent step does."""
        while (span := self.next_latent_span(position)) and span.start <= position:
            position = span.start - 1
        return position

    def bidirectional_span_at(self, position: int) -> Span | None:
        for span, _, _ in self.overlaps(position, position + 1):
            if span.placement.is_bidirectional:
                return span
        return None

    def cut_before(self, position: int) -> int:
        """Returns the last place up to `position` at which a cut splits no bidirectional span."""
        span = self.bidirectional_span_at(position)
        return span.start if span else position

    def overlaps(self, start: int, end: int) -> Iterator[tuple[Span, int, int]]:
        """Yields each span that reaches into positions `start:end`, with the positions that it covers there."""
        for index in range(bisect_right(self.spans, start, key=lambda span: span.end), len(self.spans)):
            span = self.spans[index]
            if span.start >= end:
                return
            yield span, max(start, span.start), min(end, span.end)


def _joined(first: Span, second: Span) -> SpanContent | None:
    count = second.end - first.start
    if isinstance(first.rows, LatentRows) and isinstance(second.rows, LatentRows):
        steps = replace(first.rows, steps=count)
        return steps if steps == replace(second.rows, steps=count) else None
    if not (isinstance(first.rows, np.ndarray) and isinstance(second.rows, np.ndarray)) or count > _MOST_JOINED_ROWS:
        return None
    are_plain = first.placement.modality == second.placement.modality == "rows"
    return np.concatenate([first.rows, second.rows]) if are_plain and first.rows.dtype == second.rows.dtype else None
