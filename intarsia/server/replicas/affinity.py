"""Chooses the replica for a request: the one that holds its uuids or its conversation, or else the least busy."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from intarsia.serving.fair_cache import ENTRY_BYTES, FairCache
from intarsia.serving.inputs.tensors.conversion import Base64

_REMEMBERED = 2**18
# A conversation leaves its replica once that has twice the requests of the least busy one, and this many more.
_SPARE_REQUESTS = 8
_CONVERSATION_NAMES = ("session_id", "prompt_cache_key")
_MESSAGE_LISTS = ("messages", "input")
_TENSOR_SAMPLE = 4096  # This much of either end of a tensor is enough to tell conversations apart.


class Keys(NamedTuple):
    """What a replica may hold of a request. Each key is a digest, so that the router keeps no client's text."""

    uuids: list[bytes]
    conversation: bytes | None
    continues_response: bool

    @classmethod
    def of(cls, body: Any) -> "Keys":
        if not isinstance(body, dict):
            return cls([], None, False)
        salt = body.get("cache_salt")
        opening = _opening_of(body)
        return cls(
            uuids=list(dict.fromkeys(_digest(["uuid", salt, uuid]) for uuid in _uuids_in(body))),
            conversation=_digest(["conversation", salt, body.get("model"), opening]) if opening else None,
            continues_response=bool(body.get("previous_response_id")),
        )


class Balancer:
    def __init__(self, replicas: int) -> None:
        self.requests = [0] * replicas  # The router counts here what each replica has under way.
        self._homes: FairCache[int] = FairCache(_REMEMBERED * ENTRY_BYTES)
        self._last_idle = replicas - 1

    def choose(self, tenant: str | None, keys: Keys) -> int:
        holders = Counter(home.value for key in keys.uuids if (home := self._homes.get(tenant, key)))
        if holders:  # A request may have only the uuid, so no other replica could serve it.
            return holders.most_common(1)[0][0]
        home = self._homes.get(tenant, keys.conversation)
        if home and self.requests[home.value] < 2 * min(self.requests) + _SPARE_REQUESTS:
            return home.value
        # Among equals, the replicas take turns, so that their caches fill evenly.
        count = len(self.requests)
        in_turn = [(self._last_idle + step) % count for step in range(1, count + 1)]
        self._last_idle = min(in_turn, key=self.requests.__getitem__)
        return self._last_idle

    def remember(self, tenant: str | None, keys: Keys, replica: int, *, is_served: bool) -> None:
        """Notes where a request has gone. A uuid moves only with a request that was served, and so had its content."""
        if keys.conversation:
            self._homes.put(tenant, keys.conversation, replica, size=0)
        for key in keys.uuids:
            if is_served or self._homes.get(tenant, key) is None:
                self._homes.put(tenant, key, replica, size=0)


def _opening_of(body: dict[str, Any]) -> Any:
    """Returns what all turns of a conversation share: its name, or else all up to the user's first message."""
    for name in _CONVERSATION_NAMES:
        if body.get(name):
            return body[name]
    for name in _MESSAGE_LISTS:
        messages = body.get(name)
        for index, message in enumerate(messages if isinstance(messages, list) else ()):
            if not isinstance(message, dict):
                break
            if message.get("role") == "user":
                return messages[: index + 1]  # type: ignore[index]
    return None


def _uuids_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if "type" in value and isinstance(value.get("uuid"), str):
            yield value["uuid"]
        for item in value.values():
            yield from _uuids_in(item)
    elif isinstance(value, list) and value and not isinstance(value[0], int | float):
        for item in value:
            yield from _uuids_in(item)


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(repr(_comparable(value)).encode(), digest_size=16).digest()


def _comparable(value: Any) -> Any:
    """Leaves out the hints for caches, which clients move from turn to turn."""
    if isinstance(value, dict):
        return {name: _comparable(item) for name, item in value.items() if name != "cache_control"}
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    if isinstance(value, Base64):
        value = value.text
    if isinstance(value, bytes | memoryview):
        return bytes(value[:_TENSOR_SAMPLE]), bytes(value[-_TENSOR_SAMPLE:])
    return value
