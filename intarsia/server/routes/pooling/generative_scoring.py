"""Reads the body of POST /generative_scoring, and writes how likely the first label is to follow each item."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from pydantic import Field, PrivateAttr

from intarsia.server.protocol.base import EngineRequest, Ids
from intarsia.server.protocol.pair_fields import OneSide, Sides, check_repeats, read_limited
from intarsia.server.routes.writers import Writer
from intarsia.server.settings import Settings
from intarsia.serving.entrypoints.pooling.pairs import read_side
from intarsia.serving.inputs.multimodal.reader import MediaReader
from intarsia.serving.service import Service
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.outputs import CompletionOutput, RequestOutput
from intarsia.serving.types.sampling_params import MAX_LISTED_IDS, RequestOutputKind, SamplingParams


class GenerativeScoringRequest(EngineRequest):
    query: OneSide
    items: Sides
    label_token_ids: Ids = Field(description="The score is the probability of the first.")
    apply_softmax: bool = Field(True, description="True takes it among the labels, and false among all tokens.")
    item_first: bool = False
    _media: Mapping[str, MediaReader[Any]] = PrivateAttr()

    @classmethod
    def parse(cls, content: Any, service: Service, settings: Settings) -> Self:
        body = super().parse(content, service, settings)
        body._media = service.multimodal.media
        return body

    def take_prompts(self, settings: Settings) -> list[Any]:
        query = read_side(self.query, "query")
        items = read_limited(self.items, "items")
        check_repeats(query, len(items))
        self.query = self.items = ""
        prompts = []
        for item in items:
            sides = (item, query) if self.item_first else (query, item)
            parts = [part for side in sides for part in side.framed_parts(self._media)]
            prompts.append({"prompt_parts": parts} | self.prompt_extras(settings))
        return prompts

    def sampling_params(self, service: Service, settings: Settings) -> SamplingParams:
        service.check_generates()
        labels = list(dict.fromkeys(self.label_token_ids))
        if not 1 <= len(labels) <= MAX_LISTED_IDS:
            raise InputError(f"label_token_ids must have 1 to {MAX_LISTED_IDS} ids.", "label_token_ids")
        vocab_size = service.limits.vocab_size
        if not all(0 <= label < vocab_size for label in labels):
            raise InputError(f"label_token_ids must be from 0 to {vocab_size - 1}.", "label_token_ids")
        # The other options are neutral, so that the logprobs are the model's own under any logprobs_mode.
        return SamplingParams(
            max_tokens=1, logprob_token_ids=labels, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY
        )


class GenerativeScoringWriter(Writer[GenerativeScoringRequest]):
    body_type = GenerativeScoringRequest
    id_prefix = "generative-scoring"
    response_object = "list"
    chunk_object = "list"
    items_key = "data"

    def write(self, output: RequestOutput, completion: CompletionOutput) -> dict[str, Any]:
        if not completion.logprobs:
            raise InputError(f"Item {self._prompt_index} was aborted.")
        self.token_counts[0] = len(completion.token_ids)
        by_token = completion.logprobs[0]
        logprobs = [by_token[label].logprob for label in dict.fromkeys(self._body.label_token_ids)]
        logprob = logprobs[0]
        if self._body.apply_softmax and np.isfinite(logprob):
            logprob -= np.logaddexp.reduce(logprobs)
        return {"data": [{"index": self._prompt_index, "object": "score", "score": float(np.exp(logprob))}]}
