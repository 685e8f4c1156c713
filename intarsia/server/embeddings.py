"""POST /v1/embeddings."""

from dataclasses import replace
from typing import Any, Literal

import pybase64
from pydantic import Field

from intarsia.server.chat_request import ChatFields
from intarsia.server.completion_request import PromptFields, Prompts
from intarsia.server.protocol import EngineRequest
from intarsia.server.settings import Settings
from intarsia.server.writers import Writer
from intarsia.serving.api.pooling import pooled, pooling_params
from intarsia.serving.errors import InputError
from intarsia.serving.intake.tokenization import Tokenization
from intarsia.serving.outputs import CompletionOutput, RequestOutput
from intarsia.serving.sampling_params import SamplingParams
from intarsia.serving.service import Service


class EmbeddingRequest(PromptFields, ChatFields, EngineRequest):
    """Has `input`, `prompt_embeds`, `prompt_parts` or `messages`."""

    prompt: Prompts | None = Field(None, alias="input")
    pooling: Literal["last", "mean"] = "last"
    normalize: bool = True
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    add_generation_prompt: bool = False

    def take_prompts(self, settings: Settings) -> list[Any]:
        if not self.messages:
            self.refuse_chat_fields()
            return self.take_plain_prompts(settings, "input")
        if self.prompt or self.prompt_embeds or self.prompt_parts or self.prompt_token_ids or self.position_ids:
            raise InputError("messages cannot be sent with another input.", "messages")
        return [self.take_conversation(settings)]

    def tokenization(self) -> Tokenization:
        return replace(super().tokenization(), for_pooling=True)

    def sampling_params(self, service: Service, settings: Settings) -> SamplingParams:
        hidden_size = service.limits.hidden_size
        if self.dimensions not in (None, hidden_size):
            raise InputError(f"dimensions other than the model's {hidden_size} are not supported.", "dimensions")
        return pooling_params(self.pooling)


class EmbeddingWriter(Writer[EmbeddingRequest]):
    body_type = EmbeddingRequest
    id_prefix = "embd"
    response_object = "list"
    chunk_object = "list"
    items_key = "data"

    def write(self, output: RequestOutput, completion: CompletionOutput) -> dict[str, Any]:
        vector = pooled(output, self._body.normalize).astype("<f4")  # little-endian float32, as at OpenAI
        is_base64 = self._body.encoding_format == "base64"
        embedding = pybase64.b64encode_as_string(vector.tobytes()) if is_base64 else vector.tolist()
        return {"data": [{"object": "embedding", "index": self._prompt_index, "embedding": embedding}]}
