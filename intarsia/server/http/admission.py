"""Limits what requests may make the server hold, from their first byte until their responses end."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from intarsia.server.http import heap
from intarsia.server.http.errors import ApiError
from intarsia.server.settings import Settings
from intarsia.serving.thread_pools.cancellable import check_cancelled

# Such a function reserves room for (requests, bytes), in place of what its caller had reserved before.
# It raises ApiError if there is no room.
Reserve = Callable[[int, int], None]

# A tenant with several claims may hold this many times what stays free. Alone, it can thus take 7/8 of a limit.
_HELD_PER_FREE = 7
_SWEEP_SECONDS = 0.1
_WORTH_TRIMMING_BYTES = 2**28


class Upload(Protocol):
    """A body that is still arriving."""

    @property
    def has_stalled(self) -> bool: ...

    def drop(self) -> None:
        """Makes the upload end soon. Any thread may call this."""


class Output(Protocol):
    """A response that grows while the model runs."""

    @property
    def generated_bytes(self) -> int: ...

    def fail(self, error: ApiError) -> None: ...


class Claim:
    """The room that one HTTP request holds. Close it when the response has ended."""

    def __init__(self, admission: "Admission", tenant: str | None = None) -> None:
        self._admission = admission
        self.tenant = tenant
        self.requests = 0
        self.size = 0
        self.row_bytes = 0  # These have been handed to the engine, and are no longer a part of `size`.
        self.is_open = True
        self._field_bytes = 0
        self._body_bytes = 0
        self._reserved_bytes = 0

    def hold_fields(self, size: int) -> None:
        """Adds this size to each later `reserve`, since a parsed body lives as long as its response."""
        self._field_bytes = size

    def reserve(self, requests: int, size: int) -> None:
        check_cancelled()  # A reader whose client has left takes no more memory.
        self._reserved_bytes = size + self._field_bytes
        self._admission.resize(self, requests, max(self._reserved_bytes, self._body_bytes))

    @contextmanager
    def keeping_body(self) -> Iterator[None]:
        """Keeps the claim at the body's size or above while that is read, however little is reserved meanwhile."""
        self._body_bytes = self.size
        yield
        self._body_bytes = 0
        self._admission.resize(self, self.requests, min(self._reserved_bytes, self.size))

    def hand_over_rows(self, row_bytes: int) -> None:
        """Leaves the counting of these rows to the engine. They count against the tenant until the claim closes."""
        self._admission.hand_over_rows(self, row_bytes)

    def set_upload(self, upload: Upload | None) -> None:
        """Registers the body while it arrives, so that it can be dropped if it stalls. None ends that."""
        self._admission.set_upload(self, upload)

    def follow(self, output: Output) -> None:
        """Counts the output as it grows. Call it on the event loop."""
        self._admission.follow(self, output)

    def close(self) -> None:
        self._admission.close(self)


class Admission:
    """Counts the claims, the rows that the engine holds, and what clients have loaded.

    With several API keys it also counts by tenant, and one that already holds something must leave room for others.

    Nobody knows beforehand how long an output will be, and the whole context would be far too much to set aside. So
    outputs are counted as they grow, and one is ended if they come to exceed the limit.
    """

    def __init__(self, settings: Settings, bytes_in_engine: Callable[[], int] = lambda: 0) -> None:
        self._bytes_in_engine = bytes_in_engine
        self._settings = settings
        self._has_several_tenants = len(set(settings.api_key or ())) > 1
        self._lock = threading.Lock()
        self._requests = 0
        self._bytes = 0
        self._requests_by_tenant: Counter[str | None] = Counter()
        self._bytes_by_tenant: Counter[str | None] = Counter()  # Unlike `_bytes`, these include the engine's rows.
        self._uploads: dict[Claim, Upload] = {}
        self._outputs: dict[Claim, Output] = {}
        self._generated: dict[Claim, int] = {}  # These are as of the last sweep, and are included in `_bytes`.
        self._failed: set[Claim] = set()
        self._will_sweep = False

    @property
    def held_bytes(self) -> int:
        return self._bytes + self._bytes_in_engine()

    def resize(self, claim: Claim, requests: int, size: int) -> None:
        """Sets what the claim holds. Raises ApiError if it would grow and there is no room."""
        with self._lock:
            if not claim.is_open:  # A reader thread may outlive a request that was cancelled.
                return
            if requests > claim.requests:
                self._check_requests(claim, requests)
            if size > claim.size:
                self._make_room_for_bytes(claim, size)
            self._set(claim, requests, size)

    def hand_over_rows(self, claim: Claim, row_bytes: int) -> None:
        with self._lock:
            self._set(claim, claim.requests, max(claim.size - row_bytes, 0))
            claim.row_bytes = row_bytes
            self._bytes_by_tenant[claim.tenant] += row_bytes

    def set_upload(self, claim: Claim, upload: Upload | None) -> None:
        with self._lock:
            self._uploads.pop(claim, None)
            if upload:
                self._uploads[claim] = upload

    def follow(self, claim: Claim, output: Output) -> None:
        self._outputs[claim] = output
        self._plan_sweep()

    def close(self, claim: Claim) -> None:
        if claim.size >= _WORTH_TRIMMING_BYTES:
            heap.trim_soon()
        with self._lock:
            self._set(claim, 0, 0)
            self._add_bytes(claim, -self._generated.pop(claim, 0))
            self._bytes_by_tenant[claim.tenant] -= claim.row_bytes
            claim.row_bytes = 0
            claim.is_open = False
        self._outputs.pop(claim, None)
        self._failed.discard(claim)

    def _check_requests(self, claim: Claim, requests: int) -> None:
        held = self._requests - claim.requests
        held_by_tenant = self._requests_by_tenant[claim.tenant] - claim.requests
        self._check_limit("requests", requests, held, held_by_tenant, self._settings.max_waiting_requests)

    def _check_bytes(self, claim: Claim, size: int) -> None:
        held = self.held_bytes - claim.size
        held_by_tenant = self._bytes_by_tenant[claim.tenant] - claim.size
        self._check_limit("bytes", size, held, held_by_tenant, self._settings.max_waiting_bytes)

    def _check_limit(self, unit: str, needed: int, held: int, held_by_tenant: int, limit: int) -> None:
        """Raises ApiError unless `needed` fits beside what all other claims hold, and the tenant's among them."""
        if needed > limit:
            raise ApiError(413, f"This request needs {needed} {unit}; --max-waiting-{unit} is {limit}.")
        free = limit - held - needed
        if free < 0:
            raise ApiError(429, f"The server is full: --max-waiting-{unit} is {limit}. Try again later.")
        must_leave_room = self._has_several_tenants and held_by_tenant > 0
        if must_leave_room and held_by_tenant + needed > _HELD_PER_FREE * free:
            raise ApiError(
                429,
                f"This API key already holds {held_by_tenant} {unit}, and must leave room for other keys: "
                f"--max-waiting-{unit} is {limit} for all. Try again later.",
            )

    def _make_room_for_bytes(self, claim: Claim, size: int) -> None:
        """Drops the stalled uploads if the claim cannot grow beside them. Raises ApiError if that is not enough."""
        try:
            self._check_bytes(claim, size)
        except ApiError as refusal:
            if refusal.status == 413:
                raise
            self._drop_stalled_uploads(asker=claim)
            self._check_bytes(claim, size)

    def _set(self, claim: Claim, requests: int, size: int) -> None:
        self._requests += requests - claim.requests
        self._requests_by_tenant[claim.tenant] += requests - claim.requests
        self._add_bytes(claim, size - claim.size)
        claim.requests = requests
        claim.size = size

    def _add_bytes(self, claim: Claim, change: int) -> None:
        self._bytes += change
        self._bytes_by_tenant[claim.tenant] += change

    def _drop_stalled_uploads(self, asker: Claim | None = None) -> None:
        for claim, upload in list(self._uploads.items()):
            if claim is not asker and claim.size and upload.has_stalled:
                upload.drop()
                self._set(claim, 0, 0)
                claim.is_open = False

    def _plan_sweep(self, seconds: float = _SWEEP_SECONDS) -> None:
        if self._outputs and not self._will_sweep:
            self._will_sweep = True
            asyncio.get_running_loop().call_later(seconds, self._sweep)

    def _sweep(self) -> None:
        """Counts the outputs anew, and makes room if they have grown past the limit."""
        self._will_sweep = False
        started = time.monotonic()
        generated = {claim: output.generated_bytes for claim, output in self._outputs.items()}
        limit = self._settings.max_waiting_bytes
        with self._lock:
            for claim, size in generated.items():
                self._add_bytes(claim, size - self._generated.get(claim, 0))
            self._generated = generated
            if self.held_bytes > limit:
                self._drop_stalled_uploads()
        # The outputs that have been ended grow no more, and are on their way out.
        if self.held_bytes - sum(generated[claim] for claim in self._failed) > limit:
            self._end_one_output()
        # With tens of thousands of prompts a sweep takes a while, and sweeps must not come to fill the event loop.
        self._plan_sweep(max(_SWEEP_SECONDS, 20 * (time.monotonic() - started)))

    def _end_one_output(self) -> None:
        """Ends the largest output of the tenant that holds the most, among those whose outputs grow."""
        growing = [claim for claim, size in self._generated.items() if size and claim not in self._failed]
        if not growing:
            return
        victim = max(growing, key=lambda claim: (self._bytes_by_tenant[claim.tenant], self._generated[claim]))
        self._failed.add(victim)
        size = self._generated[victim]
        limit = self._settings.max_waiting_bytes
        status = 413 if victim.size + size > limit else 429
        message = f"The output has grown to {size} bytes; --max-waiting-bytes is {limit} for all."
        self._outputs[victim].fail(ApiError(status, message))
