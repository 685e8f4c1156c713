"""Reads the body of POST /v1/embeddings, and writes its vectors."""

from typing import Any, Literal, Self

import pybase64
from pydantic import Field, PrivateAttr

from intarsia.server.protocol.base import EngineRequest
from intarsia.server.protocol.chat_request import ChatFields
from intarsia.server.protocol.completion_request import PromptFields, Prompts
from intarsia.server.routes.writers import Writer
from intarsia.server.settings import Settings
from intarsia.serving.entrypoints.calls.pooling import Embedder
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from intarsia.serving.service import Service
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.outputs import CompletionOutput, RequestOutput
from intarsia.serving.types.sampling_params import SamplingParams


class EmbeddingRequest(PromptFields, ChatFields, EngineRequest):
    """A request for embeddings has `input`, `prompt_embeds`, `prompt_parts` or `messages`."""

    prompt: Prompts | None = Field(None, alias="input")
    pooling: Literal["last", "mean"] | None = Field(None, description="Default: as modules.json says, or last.")
    normalize: bool | None = Field(None, description="Default: as modules.json says, or true.")
    prompt_name: str | None = Field(None, description="One of the folder's sentence-transformers prompts.")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    add_generation_prompt: bool = False
    _embedder: Embedder = PrivateAttr()

    @classmethod
    def parse(cls, content: Any, service: Service, settings: Settings) -> Self:
        body = super().parse(content, service, settings)
        body._embedder = Embedder(service, body.pooling, body.normalize, body.prompt_name)
        return body

    @property
    def embedder(self) -> Embedder:
        return self._embedder

    def take_prompts(self, settings: Settings) -> list[Any]:
        return [self.embedder.prepare(prompt) for prompt in self._take_as_sent(settings)]

    def _take_as_sent(self, settings: Settings) -> list[Any]:
        if not self.messages:
            self.refuse_chat_fields()
            return self.take_plain_prompts(settings, "input")
        if self.prompt or self.prompt_embeds or self.prompt_parts or self.prompt_token_ids or self.position_ids:
            raise InputError("messages cannot be sent with another input.", "messages")
        return [self.take_conversation(settings)]

    def tokenization(self) -> Tokenization:
        return self.embedder.tokenization(super().tokenization())

    def sampling_params(self, service: Service, settings: Settings) -> SamplingParams:
        size = service.sentence_model.size
        if self.dimensions not in (None, size):
            raise InputError(f"dimensions other than the model's {size} are not supported.", "dimensions")
        return self.embedder.params


class EmbeddingWriter(Writer[EmbeddingRequest]):
    body_type = EmbeddingRequest
    id_prefix = "embd"
    response_object = "list"
    chunk_object = "list"
    items_key = "data"

    def write(self, output: RequestOutput, completion: CompletionOutput) -> dict[str, Any]:
        # As at OpenAI, the floats are little-endian.
        vector = self._body.embedder.vector(output, self._prompt_index).astype("<f4")
        is_base64 = self._body.encoding_format == "base64"
        embedding = pybase64.b64encode_as_string(vector.tobytes()) if is_base64 else vector.tolist()
        return {"data": [{"object": "embedding", "index": self._prompt_index, "embedding": embedding}]}
