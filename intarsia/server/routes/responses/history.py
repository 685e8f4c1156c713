"""The conversation behind a stored response, with all that a later turn needs in order to go on from it."""

import pickle
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from intarsia.serving.fair_cache import Sized
from intarsia.serving.inputs.caller import PartName

Message = dict[str, Any]


@dataclass(frozen=True)
class History:
    """Holds a conversation's messages as bytes, so that their size is known and they keep no request's body alive.

    A turn's uuids get a random prefix. So they go on naming what they named then, whatever the client does with them.
    """

    turns: tuple[bytes, ...] = ()  # Each is a list of messages, which we pickled ourselves.
    cache_salt: str | None = None
    # These are the contents of the parts that had only a uuid.
    contents: Mapping[PartName, Sized[Any]] = field(default_factory=dict)
    _uuid_prefix: str = ""  # This is the last turn's prefix.
    _added_tools: tuple[bytes, ...] = ()  # Each is a tool that an item has added, which we pickled too.

    @property
    def size(self) -> int:
        pickled = sum(map(len, self.turns + self._added_tools))
        return pickled + sum(content.size for content in self.contents.values())

    def messages(self) -> list[Message]:
        return [message for turn in self.turns for message in pickle.loads(turn)]

    def added_tools(self) -> list[dict[str, Any]]:
        return [pickle.loads(tool) for tool in self._added_tools]

    def with_tools(self, tools: Iterable[dict[str, Any]]) -> "History":
        return replace(self, _added_tools=(*self._added_tools, *map(pickle.dumps, tools)))

    def with_turn(self, messages: list[Message], cache_salt: str | None) -> "History":
        prefix = uuid.uuid4().hex
        turn = pickle.dumps([_with_prefixed_uuids(message, prefix) for message in messages])
        return replace(self, turns=(*self.turns, turn), cache_salt=cache_salt, _uuid_prefix=prefix)

    def with_contents(self, recalled: Mapping[PartName, Sized[Any]]) -> "History":
        """Adds what the uuids of the last turn have turned out to name."""
        renamed = {name._replace(uuid=self._uuid_prefix + name.uuid): content for name, content in recalled.items()}
        return replace(self, contents={**self.contents, **renamed})


def _with_prefixed_uuids(message: Message, prefix: str) -> Message:
    if not isinstance(message.get("content"), list):
        return message
    parts = []
    for part in message["content"]:
        if isinstance(part.get("uuid"), str) and part["uuid"]:
            part = part | {"uuid": prefix + part["uuid"]}
        parts.append(part)
    return message | {"content": parts}
