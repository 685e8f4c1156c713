"""Reads the body of POST /pooling, and writes the arrays of whichever task it names."""

from typing import Any, Literal

from pydantic import Field, PrivateAttr

from intarsia.server.protocol.pooling_request import InputRequest
from intarsia.server.routes.pooling.writer import PooledWriter, encoded
from intarsia.server.settings import Settings
from intarsia.serving.entrypoints.pooling.pooler import Pooler
from intarsia.serving.entrypoints.pooling.tasks import pooler_for
from intarsia.serving.service import Service
from intarsia.serving.types.outputs import CompletionOutput, RequestOutput
from intarsia.serving.types.pooling_params import PoolingParams
from intarsia.serving.types.sampling_params import SamplingParams

# A number takes this much memory on its way out: as a Python object and as JSON, or as bytes and as their base64.
_BYTES_PER_NUMBER = {"float": 52, "base64": 16}


class PoolingRequest(InputRequest):
    """A request for any pooling task has `input`, `prompt_embeds`, `prompt_parts` or `messages`."""

    task: Literal["embed", "classify", "token_embed", "token_classify"] | None = Field(
        None, description="Default: the model's own."
    )
    normalize: bool | None = Field(
        None, description="Its other name is use_activation. False gives logits, or vectors that are not scaled."
    )
    dimensions: int | None = None
    step_tag_id: int | None = Field(None, description="Only the positions that have this id are scored.")
    encoding_format: Literal["float", "base64"] = "float"
    _numbers_per_position: int = PrivateAttr(0)

    def make_pooler(self, service: Service, settings: Settings) -> Pooler:
        pooler = pooler_for(service, self.task)
        if pooler.task == "token_embed":
            self._numbers_per_position = service.limits.hidden_size
        elif pooler.task == "token_classify" and service.abilities.head:
            self._numbers_per_position = len(service.abilities.head.block.labels)
        return pooler

    def make_options(self) -> PoolingParams:
        return PoolingParams(self.normalize, self.dimensions, self.step_tag_id)

    def bytes_per_position(self, params: SamplingParams, vocab_size: int) -> int:
        return self._numbers_per_position * _BYTES_PER_NUMBER[self.encoding_format]


class PoolingWriter(PooledWriter[PoolingRequest]):
    body_type = PoolingRequest
    id_prefix = "pool"

    def write(self, output: RequestOutput, completion: CompletionOutput) -> dict[str, Any]:
        data = encoded(self._result(output), self._body.encoding_format)
        return {"data": [{"object": "pooling", "index": self._prompt_index, "data": data}]}
