"""Reads the body of POST /v1/embeddings, and writes its vectors."""

from typing import Any, Literal

from pydantic import Field

from intarsia.server.protocol.pooling_request import InputRequest
from intarsia.server.routes.pooling.writer import PooledWriter, encoded
from intarsia.server.settings import Settings
from intarsia.serving.entrypoints.pooling.embedder import Embedder
from intarsia.serving.service import Service
from intarsia.serving.types.outputs import CompletionOutput, RequestOutput
from intarsia.serving.types.pooling_params import PoolingParams


class EmbeddingRequest(InputRequest):
    """A request for embeddings has `input`, `prompt_embeds`, `prompt_parts` or `messages`."""

    pooling: Literal["last", "mean"] | None = Field(None, description="Default: as modules.json says, or last.")
    normalize: bool | None = Field(None, description="Default: as modules.json says, or true.")
    prompt_name: str | None = Field(None, description="One of the folder's sentence-transformers prompts.")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    def make_pooler(self, service: Service, settings: Settings) -> Embedder:
        return Embedder(service, self.pooling, self.normalize, self.prompt_name)

    def make_options(self) -> PoolingParams:
        return PoolingParams(dimensions=self.dimensions)


class EmbeddingWriter(PooledWriter[EmbeddingRequest]):
    body_type = EmbeddingRequest
    id_prefix = "embd"

    def write(self, output: RequestOutput, completion: CompletionOutput) -> dict[str, Any]:
        embedding = encoded(self._result(output), self._body.encoding_format)
        return {"data": [{"object": "embedding", "index": self._prompt_index, "embedding": embedding}]}
