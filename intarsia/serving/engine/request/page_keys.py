"""The keys of the prefix cache: for each full page, a hash of all that the model has been fed up to its end."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from intarsia.serving.engine.request.prompt import Prompt, Span
from intarsia.serving.engine.request.spans.encoding import Encoding
from intarsia.serving.engine.request.spans.host_rows import HostRows
from intarsia.serving.engine.request.spans.kv_prefix import KVPrefix
from intarsia.serving.engine.request.spans.latent import LatentRows
from intarsia.serving.thread_pools.shares import in_shares

# Most models never see the ids under rows. In a key, a negative marker takes their place and tells the row's kind.
_ENCODED_MARKER = -1
_LATENT_MARKER = -2
_PLAIN_MARKERS = {"bfloat16": -3, "float16": -4, "float32": -5}
_PLACED_MARKERS = {"bfloat16": -6, "float16": -7, "float32": -8}
_PREFIX_MARKER = -9
_NO_ROWS = hashlib.sha256().digest()


@dataclass
class PageKeys:
    keys: list[bytes]
    _last_page: "hashlib._Hash"  # This is the running hash of the page that is not full yet.
    _page_size: int
    _prompt_length: int
    _steered_pages: dict[int, bytes]  # By its index, a page has a digest of the steering that begins in it.
    _shares_keys: bool = False

    @classmethod
    def of(
        cls,
        prompt: Prompt,
        page_size: int,
        adapter_key: bytes = b"",
        reads_ids: bool = False,
        known: Sequence[bytes] = (),
    ) -> "PageKeys":
        """Reads every row, so it runs before the engine's thread gets the request.

        `reads_ids` is for a model that reads ids beside its rows. `known` has the keys of the first pages, if an
        earlier piece of a stream has hashed them.
        """
        ids = prompt.ids.astype(np.int32)
        for span in prompt.spans:
            ids[span.start : span.end] = _marker(span)
        first_new = len(known) * page_size
        new_spans = (span for span, _, _ in prompt.overlaps(first_new, len(prompt)))
        span_keys = {span: key for span in new_spans if (key := _span_key(span, prompt))}
        steered_pages = _steered_pages(prompt, page_size)

        def digest_of_rows(start: int) -> bytes:
            digest = hashlib.sha256(steered_pages.get(start // page_size, b""))
            digest.update(_position_jumps(prompt, start, start + page_size))
            for span, first, last in prompt.overlaps(start, start + page_size):
                if reads_ids:
                    digest.update(np.where(prompt.has_id[first:last], prompt.ids[first:last], -1).astype(np.int32).data)
                first -= span.start
                last -= span.start
                if span in span_keys:
                    digest.update(span_keys[span] + np.array([first, last], np.int64).tobytes())
                elif isinstance(span.rows, np.ndarray):
                    digest.update(span.rows[first:last].view(np.uint8).data)
            return digest.digest()

        starts = range(first_new, len(prompt) + 1, page_size)
        row_digests = in_shares(lambda some: list(map(digest_of_rows, some)), starts, prompt.row_bytes)
        steering_key = prompt.steering.digest(prompt.steering.everywhere) if prompt.steering else _NO_ROWS
        hooks_key = prompt.hooks.key_of_layers if prompt.hooks else b""
        of_all_pages = prompt.cache_salt, adapter_key, steering_key, hooks_key
        chain = [hashlib.sha256(ascii(of_all_pages).encode()).digest(), *known]
        for start, rows in zip(starts, row_digests, strict=True):
            page = hashlib.sha256(chain[-1] + rows + ids[start : start + page_size].tobytes())
            chain.append(page.digest())
        return cls(chain[1:-1], page, page_size, len(prompt), steered_pages)

    def copy(self) -> "PageKeys":
        """Returns a copy that shares the keys until it adds one, since a long prompt may have thousands of samples."""
        self._shares_keys = True
        return replace(self, _last_page=self._last_page.copy())

    def extend(self, output_ids: list[int]) -> list[bytes]:
        """Returns the keys, with those of the pages that generated tokens have filled since the last call."""
        while True:
            end = (len(self.keys) + 1) * self._page_size - self._prompt_length
            if end > len(output_ids):
                return self.keys
            self._last_page.update(np.array(output_ids[max(end - self._page_size, 0) : end], np.int32).tobytes())
            if self._shares_keys:
                self.keys = self.keys.copy()
                self._shares_keys = False
            self.keys.append(self._last_page.digest())
            steering = self._steered_pages.get(len(self.keys))
            rows = hashlib.sha256(steering).digest() if steering else _NO_ROWS
            self._last_page = hashlib.sha256(self.keys[-1] + rows)


def _steered_pages(prompt: Prompt, page_size: int) -> dict[int, bytes]:
    steering = prompt.steering
    if steering is None:
        return {}
    rows = np.arange(steering.everywhere.stop, len(steering.rows))
    # Steering anywhere in a bidirectional span changes the span from its start.
    counted_at = [prompt.cut_before(position) for position in steering.first_positions[rows].tolist()]
    pages = np.array(counted_at, np.int64) // page_size
    return {page: steering.digest(rows[pages == page]) for page in np.unique(pages).tolist()}


def _position_jumps(prompt: Prompt, start: int, end: int) -> bytes:
    """Hashes where the rotary positions do not just count on, and by how much. It is empty if they always do."""
    offsets = prompt.rotary_offsets
    if offsets is None:
        return b""
    jumps = np.diff(offsets[start:end], axis=0, prepend=offsets[start - 1 : start] if start else 0)
    at = np.flatnonzero(jumps.any(1))
    return hashlib.sha256(at.tobytes() + jumps[at].astype(np.int64).tobytes()).digest() if len(at) else b""


def _is_plain(span: Span) -> bool:
    """Returns True if each row's result depends only on the rows up to it, so that like beginnings share pages."""
    placement = span.placement
    return isinstance(span.rows, np.ndarray) and not placement.is_bidirectional and placement.positions is None


def _marker(span: Span) -> int:
    if isinstance(span.rows, Encoding | HostRows):
        return _ENCODED_MARKER
    if isinstance(span.rows, KVPrefix):
        return _PREFIX_MARKER
    if isinstance(span.rows, LatentRows):  # They follow from what is before them.
        return _LATENT_MARKER
    markers = _PLAIN_MARKERS if _is_plain(span) else _PLACED_MARKERS
    return markers[span.rows.dtype.name]


def _span_key(span: Span, prompt: Prompt) -> bytes | None:
    """Hashes a whole span, unless it is plain. For an encoding it hashes the inputs, so a hit needs no encoder."""
    if isinstance(span.rows, LatentRows):
        if span.rows.top_k:
            return hashlib.sha256(repr((span.rows.top_k, span.rows.temperature)).encode()).digest()
        hook = prompt.hooks.for_steps(span.rows) if prompt.hooks else None
        return hook.key if hook else None
    if _is_plain(span):
        return None
    placement = span.placement
    facts = len(span.rows), placement.is_bidirectional, placement.extent, _marker(span)
    key = hashlib.sha256(repr(facts).encode())
    key.update(span.rows.view(np.uint8).data if isinstance(span.rows, np.ndarray) else span.rows.key)
    if placement.positions is not None:
        key.update(placement.positions.tobytes())
    return key.digest()
