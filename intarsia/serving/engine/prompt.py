"""A prompt is ids plus spans of rows. No later layer knows where a span came from."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from intarsia.serving.engine.encoding import Encoding
from intarsia.serving.threads import in_shares


@dataclass(frozen=True, eq=False)
class Placement:
    """How a span's rows stand in the prompt, if not just as tokens would."""

    shown_id: int = 0  # what `prompt_token_ids` has there
    attends_both_ways: bool = False
    # For the rotary embedding: each row's position from the span's own, and how far on the next token is.
    positions: Int[np.ndarray, "rows 3"] | None = None
    extent: int = 0
    # The rows are the model's own hidden states, filled in as they are computed.
    is_latent: bool = False


@dataclass(frozen=True, eq=False)
class Span:
    start: int
    rows: Float[np.ndarray, "rows hidden"] | Encoding
    placement: Placement = Placement()

    @property
    def end(self) -> int:
        return self.start + len(self.rows)

    @property
    def is_plain(self) -> bool:
        """Whether each row is its own content, so that spans that begin alike share pages."""
        placement = self.placement
        is_special = placement.attends_both_ways or placement.is_latent or placement.positions is not None
        return isinstance(self.rows, np.ndarray) and not is_special

    @property
    def mark(self) -> int:
        """What stands in for its ids in a page's key: a number below 0 that says how to read its `content`."""
        if isinstance(self.rows, Encoding) or self.placement.is_latent:
            return -1 - self.placement.is_latent
        return -3 - 2 * ("bfloat16", "float16", "float32").index(self.rows.dtype.name) - self.is_plain

    def content(self, first: int, last: int) -> memoryview | bytes:
        """Bytes that identify these of its rows to the prefix cache."""
        if self.placement.is_latent:  # they follow from what is before them
            return b""
        if isinstance(self.rows, np.ndarray) and self.is_plain:
            return self.rows[first:last].view(np.uint8).data
        return self._key + np.array([first, last], np.int64).tobytes()

    @cached_property
    def _key(self) -> bytes:
        placement = self.placement
        whole = hashlib.sha256(
            repr((len(self.rows), placement.attends_both_ways, placement.extent, self.mark)).encode()
        )
        whole.update(self.rows.key if isinstance(self.rows, Encoding) else self.rows.view(np.uint8).data)
        whole.update(b"" if placement.positions is None else placement.positions.tobytes())
        return whole.digest()


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: Int[np.ndarray, " tokens"]
    # False at rows that came without an id. They count for no penalty and get no logprob.
    has_id: Bool[np.ndarray, " tokens"]
    # In order, and not overlapping. Every position outside them is looked up by its id.
    spans: tuple[Span, ...] = ()
    text: str | None = None
    cache_salt: str | None = None
    # Rotary position less index, if a span has positions of its own. The last entry holds for all that follows.
    rotary_offsets: Int[np.ndarray, "tokens+1 3"] | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def row_bytes(self) -> int:
        return sum(span.rows.nbytes for span in self.spans)

    def cut_before(self, position: int) -> int:
        """The last place up to `position` that is not inside a span that attends both ways."""
        for span, _, _ in self.overlaps(position, position + 1):
            if span.placement.attends_both_ways:
                return span.start
        return position

    def overlaps(self, start: int, end: int) -> Iterator[tuple[Span, int, int]]:
        """Each span that reaches into positions `start:end`, with the positions that it covers there."""
        for index in range(bisect_right(self.spans, start, key=lambda span: span.end), len(self.spans)):
            span = self.spans[index]
            if span.start >= end:
                return
            yield span, max(start, span.start), min(end, span.end)


class PageKeys:
    """One key per full page: a hash of all that the model has been fed up to that page's end."""

    def __init__(self, keys: list[bytes], unfinished: "hashlib._Hash", page_size: int, prompt_length: int) -> None:
        self.keys = keys
        self._unfinished, self._page_size, self._prompt_length = unfinished, page_size, prompt_length

    @classmethod
    def of(cls, prompt: Prompt, page_size: int, adapter: bytes = b"") -> "PageKeys":
        """Reads every row, so it runs before the engine's thread gets the request."""
        # Ids under rows do not reach the model; a negative mark stands for a row instead.
        fed = prompt.ids.astype(np.int32)
        for span in prompt.spans:
            fed[span.start : span.end] = span.mark

        def digests(starts: range) -> list[bytes]:
            hashes = [hashlib.sha256() for _ in starts]
            for rows, start in zip(hashes, starts, strict=True):
                for span, first, last in prompt.overlaps(start, start + page_size):
                    rows.update(span.content(first - span.start, last - span.start))
            return [rows.digest() for rows in hashes]

        starts = range(0, len(prompt) + 1, page_size)
        keys = [hashlib.sha256(ascii((prompt.cache_salt, adapter)).encode()).digest()]
        for start, rows in zip(starts, in_shares(digests, starts, prompt.row_bytes), strict=True):
            page = hashlib.sha256(keys[-1] + rows + fed[start : start + page_size].tobytes())
            keys.append(page.digest())
        return cls(keys[1:-1], page, page_size, len(prompt))

    def copy(self) -> "PageKeys":
        return PageKeys(self.keys.copy(), self._unfinished.copy(), self._page_size, self._prompt_length)

    def extend(self, output_ids: list[int]) -> list[bytes]:
        """The keys, with those of the pages that generated tokens have filled since the last call."""
        while (end := (len(self.keys) + 1) * self._page_size - self._prompt_length) <= len(output_ids):
            self._unfinished.update(np.array(output_ids[max(end - self._page_size, 0) : end], np.int32).tobytes())
            self.keys.append(self._unfinished.digest())
            self._unfinished = hashlib.sha256(self.keys[-1] + _NO_ROWS)
        return self.keys


_NO_ROWS = hashlib.sha256().digest()
