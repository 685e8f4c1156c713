"""The base classes of the bodies that ask for embeddings or scores."""

from abc import abstractmethod
from typing import Any, Self

from pydantic import Field, PrivateAttr

from intarsia.server.protocol.base import EngineRequest
from intarsia.server.protocol.chat_request import ChatFields
from intarsia.server.protocol.completion_request import PromptFields, Prompts
from intarsia.server.settings import Settings
from intarsia.serving.entrypoints.pooling.pooler import Pooler
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from intarsia.serving.service import Service
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.pooling_params import PoolingParams
from intarsia.serving.types.sampling_params import SamplingParams


class PooledRequest(EngineRequest):
    """The fields of every route whose prompts go through a `Pooler`."""

    _pooler: Pooler = PrivateAttr()
    _options: PoolingParams = PrivateAttr()

    @classmethod
    def parse(cls, content: Any, service: Service, settings: Settings) -> Self:
        body = super().parse(content, service, settings)
        body._pooler = body.make_pooler(service, settings)
        body._options = body.make_options()
        body._pooler.check(body._options)
        return body

    @abstractmethod
    def make_pooler(self, service: Service, settings: Settings) -> Pooler: ...

    @abstractmethod
    def make_options(self) -> PoolingParams: ...

    @abstractmethod
    def take_as_sent(self, settings: Settings) -> list[Any]:
        """Moves the prompts out of the body, as they are before the pooler has written them."""

    @property
    def pooler(self) -> Pooler:
        return self._pooler

    @property
    def options(self) -> PoolingParams:
        return self._options

    def take_prompts(self, settings: Settings) -> list[Any]:
        return [self.pooler.prepare(prompt, index) for index, prompt in enumerate(self.take_as_sent(settings))]

    def sampling_params(self, service: Service, settings: Settings) -> SamplingParams:
        return self.pooler.params


class InputRequest(PromptFields, ChatFields, PooledRequest):
    """Such a request has `input`, `prompt_embeds`, `prompt_parts` or `messages`."""

    prompt: Prompts | None = Field(None, alias="input")
    add_generation_prompt: bool = False

    def take_as_sent(self, settings: Settings) -> list[Any]:
        if not self.messages:
            self.refuse_chat_fields()
            return self.take_plain_prompts(settings, "input")
        if self.prompt or self.prompt_embeds or self.prompt_parts or self.prompt_token_ids or self.position_ids:
            raise InputError("messages cannot be sent with another input.", "messages")
        return [self.take_conversation(settings)]

    def tokenization(self) -> Tokenization:
        return self.pooler.tokenization(super().tokenization())
