"""A prompt is ids plus spans of rows. No later layer knows where a span came from."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int


@dataclass(frozen=True, eq=False)
class Span:
    start: int
    rows: Float[np.ndarray, "rows hidden"]

    @property
    def end(self) -> int:
        return self.start + len(self.rows)

    def content(self, first: int, last: int) -> np.ndarray:
        """Bytes that identify these of its rows to the prefix cache."""
        return self.rows[first:last].view(np.uint8)


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: Int[np.ndarray, " tokens"]
    # False at rows that came without an id. Their id is 0, and they count for no penalty and get no logprob.
    has_id: Bool[np.ndarray, " tokens"]
    # In order, and not overlapping. Every position outside them is looked up by its id.
    spans: tuple[Span, ...] = ()
    text: str | None = None
    cache_salt: str | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def row_bytes(self) -> int:
        return sum(span.rows.nbytes for span in self.spans)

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
    def of(cls, prompt: Prompt, page_size: int) -> "PageKeys":
        """Reads every row, so it runs before the engine's thread gets the request."""
        # Ids under rows do not reach the model; -1 marks the position as a row instead.
        fed = prompt.ids.astype(np.int32)
        for span in prompt.spans:
            fed[span.start : span.end] = -1
        keys = [hashlib.sha256(ascii(prompt.cache_salt).encode()).digest()]
        for start in range(0, len(prompt) + 1, page_size):
            rows = hashlib.sha256()
            for span, first, last in prompt.overlaps(start, start + page_size):
                rows.update(span.content(first - span.start, last - span.start).data)
            page = hashlib.sha256(keys[-1] + rows.digest() + fed[start : start + page_size].tobytes())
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
