"""Reads the body of POST /classify, and writes each prompt's labels."""

from typing import Any

from pydantic import Field

from intarsia.server.protocol.pooling_request import InputRequest
from intarsia.server.routes.pooling.writer import PooledWriter
from intarsia.server.settings import Settings
from intarsia.serving.entrypoints.pooling.classifier import Classifier
from intarsia.serving.service import Service
from intarsia.serving.types.outputs import CompletionOutput, RequestOutput
from intarsia.serving.types.pooling_params import PoolingParams


class ClassifyRequest(InputRequest):
    """A request for labels has `input`, `prompt_embeds`, `prompt_parts` or `messages`."""

    use_activation: bool | None = Field(None, description="False gives logits.")

    def make_pooler(self, service: Service, settings: Settings) -> Classifier:
        return Classifier(service)

    def make_options(self) -> PoolingParams:
        return PoolingParams(self.use_activation)


class ClassifyWriter(PooledWriter[ClassifyRequest]):
    body_type = ClassifyRequest
    id_prefix = "classify"

    def write(self, output: RequestOutput, completion: CompletionOutput) -> dict[str, Any]:
        classifier = self._body.pooler
        assert isinstance(classifier, Classifier)
        probs = self._result(output)
        item = {
            "index": self._prompt_index,
            "label": classifier.label_of(probs),
            "probs": probs.tolist(),
            "num_classes": len(probs),
        }
        return {"data": [item]}
