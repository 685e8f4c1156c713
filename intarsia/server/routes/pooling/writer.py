"""Defines the base class of the writers whose prompts go through a `Pooler`."""

from typing import Any, TypeVar

import pybase64

from intarsia.server.protocol.pooling_request import PooledRequest
from intarsia.server.routes.writers import Writer
from intarsia.server.settings import Settings
from intarsia.serving.entrypoints.pooling.pooler import Pooled
from intarsia.serving.output_processor.generation import Generation
from intarsia.serving.service import Service
from intarsia.serving.types.outputs import RequestOutput

Body = TypeVar("Body", bound=PooledRequest)


class PooledWriter(Writer[Body]):
    response_object = "list"
    chunk_object = "list"
    items_key = "data"

    def __init__(
        self, body: Body, generation: Generation, prompt_index: int, service: Service, settings: Settings
    ) -> None:
        super().__init__(body, generation, prompt_index, service, settings)
        body.pooler.watch(generation, prompt_index, body.options)

    def _result(self, output: RequestOutput) -> Pooled:
        return self._body.pooler.result(output, self._prompt_index, self._body.options)


def encoded(array: Pooled, encoding_format: str) -> Any:
    """Writes an array as lists, or as the base64 of its numbers. As at OpenAI, those are little-endian float32."""
    if encoding_format == "base64":
        return pybase64.b64encode_as_string(array.astype("<f4").tobytes())
    if array.ndim == 1:
        return array.tolist()
    return [vector.tolist() for vector in array]  # One call for all would hold the GIL for too long.
