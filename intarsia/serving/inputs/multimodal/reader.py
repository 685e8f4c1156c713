"""Defines what the sources of spans for images, videos and audio have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic

from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.inputs.multimodal.kinds import MEDIA
from intarsia.serving.inputs.multimodal.placeholders import Placeholder
from intarsia.serving.inputs.multimodal.urls import UrlReader
from intarsia.serving.inputs.processor_cache import Content, ProcessorCache
from intarsia.serving.inputs.prompt.context import PromptContext
from intarsia.serving.inputs.prompt.parts import DataPart
from intarsia.serving.inputs.prompt.plan import Segment
from intarsia.serving.types.errors import InputError, context_length_is


class MediaReader(ABC, Generic[Content]):
    kind: ClassVar[str]

    def __init__(self, placeholder: Placeholder, options: EngineConfig, limits: Limits) -> None:
        self.placeholder = placeholder
        self._options = options
        self._limits = limits
        domains = ["*"] if options.allowed_media_domains is None else options.allowed_media_domains
        self._urls = UrlReader(tuple(domains), options.allowed_local_media_path)
        self._cache: ProcessorCache[Content] = ProcessorCache()

    @abstractmethod
    def split(self, given: Any, field: str) -> Sequence[Any]:
        """Returns the single images or clips in what a user gave. None stands for one that is named by its uuid."""

    @abstractmethod
    def plan(self, part: DataPart, context: PromptContext) -> Sequence[Segment | str]: ...

    def check_count(self, count: int, field: str) -> None:
        limit = self._options.media_limit(self.kind)
        if 0 < limit < count:
            several = MEDIA[self.kind].several
            raise InputError(f"The prompt has {count} {several}; limit_mm_per_prompt is {limit}.", field)

    def _single(self, part: DataPart) -> Any:
        items = self.split(part.content, part.field)
        if len(items) > 1:
            several = MEDIA[self.kind].several
            raise InputError(f"{part.field} holds {len(items)} {several}; send each as a part of its own.", part.field)
        return items[0] if items else None

    def _check_embeddings(self, rows: int, field: str) -> None:
        if not self._options.enable_mm_embeds:
            raise InputError(f"{field} holds embeddings, which enable_mm_embeds=False has switched off.", field)
        context_length = self._limits.max_model_len
        if rows >= context_length:
            raise InputError(f"{field} has {rows} rows. {context_length_is(context_length)}", field)
