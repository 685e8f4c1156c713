"""Holds what the parts of one prompt share while it is read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from intarsia.serving.engine.features.lora import Adapter
from intarsia.serving.inputs.caller import Caller, PartName
from intarsia.serving.inputs.processor_cache import Content, ProcessorCache
from intarsia.serving.inputs.prompt.parts import DataPart
from intarsia.serving.inputs.prompt.tokenization import LengthLimit
from intarsia.serving.types.errors import InputError

_MAX_ENCODER_BYTES = 2**30  # The limit is for one prompt.
_UNGUESSABLE_LENGTH = 32  # A random UUID has this many digits.


@dataclass
class PromptContext:
    """Holds a prompt's options, and the running totals that bound its cost."""

    limit: LengthLimit
    caller: Caller
    cache_salt: str | None  # The salt has the caller's tenant in it.
    mm_processor_kwargs: Any
    video_io_options: Mapping[str, Any]  # These are from media_io_kwargs.
    adapter: Adapter | None  # It may change the rows by which a video is pruned.
    pixels: int = 0
    encoder_bytes: int = 0
    held_bytes: int = 0

    def hold(self, size: int) -> None:
        """Counts memory that reading the prompt takes, and raises if the caller has no room for it.

        A request's size is no bound, since a few bytes can be decoded into many. A negative size gives memory back.
        """
        self.held_bytes += size
        self.caller.admit_reading(self.held_bytes)

    def add_encoder_bytes(self, size: int, field: str) -> None:
        """Holds an encoder's inputs, which have a limit of their own for callers that have no other."""
        self.encoder_bytes += size
        if self.encoder_bytes > _MAX_ENCODER_BYTES:
            raise InputError(f"The prompt's encoder inputs take over {_MAX_ENCODER_BYTES} bytes.", field)
        self.hold(size)

    def without_guessable_uuid(self, part: DataPart) -> DataPart:
        """Drops a uuid by which a stranger could reach the part's content, and refuses one that comes alone."""
        is_public = self.caller.is_anonymous and self.cache_salt is None
        if not is_public or part.uuid is None or len(part.uuid) >= _UNGUESSABLE_LENGTH:
            return part
        if part.content is None:
            raise InputError(
                f"{part.field} has only a uuid, which another client could guess. Send it with a cache_salt, or use "
                f"one of {_UNGUESSABLE_LENGTH} characters or more, both here and where its content is sent.",
                part.field,
            )
        return replace(part, uuid=None)

    def recall(self, cache: ProcessorCache[Content], part: DataPart, namespace: str = "") -> Content:
        """Returns the content that a part names by its uuid. `namespace` goes before the uuid in the cache."""
        if part.uuid is None:
            raise InputError(f"{part.field} is empty, and has no uuid.", part.field)
        name = PartName(part.kind, part.name, part.uuid)
        if name in self.caller.kept:
            return self.caller.kept[name].value
        entry = cache.find(self.cache_salt, namespace + part.uuid, part.field)
        if self.caller.recalled is not None:
            self.caller.recalled[name] = entry
        return entry.value
